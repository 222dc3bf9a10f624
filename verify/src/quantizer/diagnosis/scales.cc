// Judges the scales: first whether a rule gives their values, and then whether they are misplaced.
#include <fmt/core.h>

#include <algorithm>

#include "quantizer/diagnosis/verdicts.h"
#include "text.h"

namespace fpemu::quantizer {
namespace {

using rules::Direction;

Verdicts OneValueOfScales(const Dump& dump, double value, const std::string& where) {
  const std::string& name = dump.subject().scales_name;
  const std::string text = fmt::format("Every scale{} is {:g}", where, value);
  const bool has_global = dump.recipe().format == kNvfp4 && where.empty();
  if (has_global && value == MaxFinite(kUE4M3)) {
    return {{{"global-scale", name, true,
              text + ", the largest there is, as under a global scale that is far too large or "
                     "upside down.",
              "Pass 2688 over the tensor's largest magnitude, as a divisor."}}};
  }
  Cause cause = Unwritten(name, true, text + ", as if never written.");
  if (where.empty()) {
    cause.alternatives = {has_global ? "global-scale" : "recipe"};
    cause.text +=
        has_global ? " A global scale that is far too small, or upside down, would look the same."
                   : " A cast by value would look the same.";
  }
  if (has_global && value <= 0x1p-6) std::swap(cause.id, cause.alternatives[0]);
  return {{cause}};
}

}  // namespace

Verdicts JudgeScales(const Dump& dump) {
  const Subject& subject = dump.subject();
  const rules::Site& site = dump.scale_site();
  const RightScales& right = dump.right_scales();
  std::vector<char> bad(dump.blocks());
  std::vector<double> values;  // of the bad ones
  for (int64_t block = 0; block < dump.blocks(); ++block) {
    if (right.Allows(block, dump.StoredScale(block)) || !std::isfinite(dump.Largest(block)))
      continue;
    bad[block] = 1;
    values.push_back(dump.StoredScale(block));
  }
  if (values.empty()) return {.right = true, .factor = 1};
  if (!dump.with_these_scales().empty()) {
    return {{{"recipe", subject.scales_name, true,
              fmt::format("The scales are exactly those of {}, not of {}.",
                          RecipeNames(dump.with_these_scales()), dump.recipe().name),
              fmt::format("Follow {}'s rule for the scale; docs/recipes.md compares them.",
                          dump.recipe().name)}},
            {},
            false,
            1};
  }
  const rules::Zone zone = ZoneAround(site, bad);
  const std::string where = Where(zone, site);
  const bool alike = std::ranges::all_of(
      values, [&](double x) { return x == values[0] || (std::isnan(x) && std::isnan(values[0])); });
  for (const rules::Zone& own : alike             ? std::vector<rules::Zone>()
                                : zone.bits() > 0 ? std::vector{rules::Zone(), zone}
                                                  : std::vector{zone}) {
    if (std::optional<Verdicts> law = FitScaleLaw(dump, own, bad)) {
      if (own.bits() > 0) law->causes[0].text += fmt::format(" That is so only{}.", where);
      return *law;
    }
  }
  const rules::Match written = [&](const rules::Index& item, int64_t address) {
    return right.Allows(site.Number(item), dump.ScaleAt(address));
  };
  if (const std::optional<rules::Trace> trace = Traced(site, written, [&](int64_t address) {
        return std::bit_cast<uint64_t>(dump.ScaleAt(address));
      })) {
    Verdicts verdicts = Misplaced("scale-layout", subject.scales_name, "scales", *trace);
    if (trace->rule.kind == rules::Rule::Kind::kLayout && trace->rule.layout != nullptr &&
        trace->direction == Direction::kWrites && trace->zone.bits() == 0 &&
        trace->lost + trace->unexplained == 0 && subject.scale_layout != nullptr) {
      verdicts.causes[0].settings.Set(std::string(subject.scale_layout_setting),
                                      trace->rule.layout->name);
    }
    return verdicts;
  }
  if (const std::optional<std::string> by_size = SizeOfBadBlocks(dump, bad)) {
    return {{{"recipe", subject.scales_name, alike,
              fmt::format("{}, the scale is {}.", *by_size,
                          alike ? fmt::format("{:g}", values[0]) : "wrong"),
              fmt::format("Clamp the scale as {} does, before its cast.", dump.recipe().name)}},
            {},
            false,
            1};
  }
  int64_t in_zone = 0;
  int64_t filled = 0;
  for (int64_t block = 0; alike && block < dump.blocks(); ++block) {
    if (!zone.Has(site.Item(block))) continue;
    ++in_zone;
    filled += bad[block] != 0 || dump.StoredScale(block) == values[0] ? 1 : 0;
  }
  // A value that the right scales seldom have is a blank wherever it lies.
  const bool foreign = std::ranges::count(right.values, values[0]) == 0;
  if (alike && std::ssize(values) >= kFewestBlank && (filled == in_zone || foreign))
    return OneValueOfScales(dump, values[0], filled == in_zone ? where : where + " that is wrong");
  return {
      {},
      {{"scales", fmt::format("{} of {} scales are not those of {}{}, by no rule that was found.",
                              Grouped(std::ssize(values)), Grouped(dump.blocks()),
                              dump.recipe().name, where)}}};
}

}  // namespace fpemu::quantizer
