#include "drift/wording.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "text.h"

namespace fpemu::drift {
namespace {

using Json = nlohmann::ordered_json;

std::string SplitLine(const ErrorSplit& split, int64_t outputs) {
  std::vector<std::string> parts;
  for (const auto& [name, size] : PartsOf(split))
    parts.push_back(fmt::format("{} {:.3g}", name, size.rms));
  return fmt::format("RMS error against the unquantized product: {} ({} of it), on {}",
                     fmt::join(parts, ", "), Percent(split.total.rms / split.rms_unquantized),
                     SampleLabel(split.sampled, outputs));
}

std::string GrowthLine(const DriftStudy& study) {
  const UnitDrift& own = study.units.front();
  if (std::ranges::max(own.growth) == 0) return "no error in the sums of the same outputs";
  std::vector<std::string> points;
  for (size_t i = 0, count = study.depths.size(); i < count; ++i) {
    if (i == 0 || i == count / 2 || i == count - 1)
      points.push_back(fmt::format("{:.2g} at K = {}", own.growth[i], study.depths[i]));
  }
  return fmt::format("RMS error of the same outputs' sums: {}", fmt::join(points, ", "));
}

std::string UnitsLine(const DriftStudy& study, int64_t outputs) {
  const auto [best, worst] =
      std::ranges::minmax(study.units, {}, [](const UnitDrift& x) { return x.error.rms; });
  const int64_t differing = std::ranges::max(study.units, {}, &UnitDrift::differing).differing;
  return fmt::format(
      "on {}, {}; {}", SampleLabel(study.sampled, outputs),
      differing == 0 ? "all give the same bits"
                     : fmt::format("another would change up to {}",
                                   Percent(static_cast<double>(differing) / study.sampled)),
      best.error.rms == worst.error.rms
          ? fmt::format("RMS error before the cast {:.2g}", best.error.rms)
          : fmt::format("RMS error before the cast from {:.2g} ({}) to {:.2g} ({})", best.error.rms,
                        best.units.front(), worst.error.rms, worst.units.front()));
}

Json SizeJson(const ErrorSize& size) {
  return {{"rms_error", size.rms}, {"max_error", size.max}, {"bias", size.bias}};
}

Json SplitJson(const ErrorSplit& split) {
  return {{"sampled", split.sampled},
          {"rms_unquantized", split.rms_unquantized},
          {"quantization", SizeJson(split.quantization)},
          {"accumulation", SizeJson(split.accumulation)},
          {"output_rounding", SizeJson(split.output_rounding)},
          {"unexplained", SizeJson(split.unexplained)},
          {"total", SizeJson(split.total)}};
}

}  // namespace

std::string SampleLabel(int64_t sampled, int64_t outputs) {
  return fmt::format("{} {} outputs", sampled == outputs ? "all" : "a sample of", Grouped(sampled));
}

std::string UnitsLabel(const UnitDrift& unit) {
  if (unit.units.size() <= 2) return fmt::to_string(fmt::join(unit.units, ", "));
  return fmt::format("{} and {} more", unit.units.front(), unit.units.size() - 1);
}

std::vector<std::pair<std::string, ErrorSize>> PartsOf(const ErrorSplit& split) {
  std::vector<std::pair<std::string, ErrorSize>> parts = {
      {"quantization", split.quantization},
      {"accumulation", split.accumulation},
      {"output rounding", split.output_rounding}};
  if (split.unexplained.max > 0) parts.emplace_back("unexplained", split.unexplained);
  parts.emplace_back("total", split.total);
  return parts;
}

std::vector<std::pair<std::string, std::string>> StudyLines(const Report& report) {
  if (!report.study) return {};
  const DriftStudy& study = *report.study;
  std::vector<std::pair<std::string, std::string>> lines;
  if (study.split) lines.emplace_back("split", SplitLine(*study.split, report.outputs));
  // Beside a fault, these two would only distract.
  if (report.verdict == Verdict::kWrong) return lines;
  lines.emplace_back("units", UnitsLine(study, report.outputs));
  lines.emplace_back("along K", GrowthLine(study));
  return lines;
}

Json WithStudy(Json drift, const Report& report) {
  for (const char* key : {"split", "growth", "units"}) drift[key] = nullptr;
  if (!report.study) return drift;
  const DriftStudy& study = *report.study;
  if (study.split) drift["split"] = SplitJson(*study.split);
  drift["growth"] = {{"sampled", study.sampled},
                     {"k", study.depths},
                     {"rms_sum", study.rms_sums},
                     {"rms_error", study.units.front().growth}};
  for (const UnitDrift& unit : study.units) {
    Json entry = {{"units", unit.units},
                  {"sampled", study.sampled},
                  {"differing", unit.differing},
                  {"max_difference", unit.max_difference}};
    entry.update(SizeJson(unit.error));
    entry["growth"] = unit.growth;
    drift["units"].push_back(entry);
  }
  return drift;
}

}  // namespace fpemu::drift
