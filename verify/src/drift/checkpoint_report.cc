// `fpemu drift` as text and as JSON.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "drift/checkpoint_tables.h"
#include "fpemu/formats/advice.h"
#include "fpemu/formats/float_environment.h"
#include "text.h"

namespace fpemu::drift {
namespace {

using Json = nlohmann::ordered_json;

std::string Count(size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", Grouped(static_cast<int64_t>(count)), noun, count == 1 ? "" : "s");
}

std::string Snr(const std::optional<ValueError>& error) {
  if (!error) return "-";
  if (error->noise == 0) return error->nonfinite > 0 ? "not finite" : "equal";
  return fmt::format("{:.2f}", error->snr());
}

TextTable ErrorTable(std::vector<std::string> headings, size_t words) {
  headings.insert(headings.end(), {"SNR, dB", "RMS error", "largest", "clipped", "flushed"});
  return {words, std::move(headings)};
}

void AddRow(TextTable& table, std::vector<std::string> row, const ValueError& error) {
  row.insert(row.end(),
             {error.elements + error.nonfinite == 0 ? "-" : Snr(error),
              fmt::format("{:.3g}", error.rms_error()), fmt::format("{:.3g}", error.max_error),
              Percent(error.Share(error.clipped)), Percent(error.Share(error.flushed))});
  table.rows.push_back(std::move(row));
}

std::string Aligned(TextTable table) {
  table.rows.insert(table.rows.begin(), table.headings);
  std::vector<size_t> widths(table.headings.size());
  for (std::vector<std::string>& row : table.rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      row[i] = Printable(row[i]);
      widths[i] = std::max(widths[i], std::min<size_t>(row[i].size(), 80));
    }
  }
  std::string text;
  for (const std::vector<std::string>& row : table.rows) {
    for (size_t i = 0; i < row.size(); ++i)
      text +=
          fmt::format(fmt::runtime(i < table.words ? "  {:<{}}" : "  {:>{}}"), row[i], widths[i]);
    text += '\n';
  }
  return text;
}

// JSON has no infinity: the SNR of equal values is null.
Json ErrorJson(const ValueError& error) {
  return {{"snr_db", error.snr()},
          {"rms_error", error.rms_error()},
          {"max_error", error.max_error},
          {"clipped", error.Share(error.clipped)},
          {"flushed", error.Share(error.flushed)},
          {"changed", error.Share(error.changed)},
          {"elements", error.elements},
          {"nonfinite", error.nonfinite}};
}

}  // namespace

std::string Subject(const CheckpointDrift& drift) {
  const std::string tensors = Count(drift.tensors.size(), "tensor");
  if (drift.other_path)
    return fmt::format("{} of {} against {}", tensors, *drift.other_path, drift.path);
  return fmt::format(
      "{} of {} under {}", tensors, drift.path,
      drift.series.size() == 1 ? drift.series[0].name : Count(drift.series.size(), "recipe"));
}

TextTable TotalsTable(const CheckpointDrift& drift) {
  TextTable table = drift.other_path ? ErrorTable({"checkpoint", "tensors"}, 1)
                                     : ErrorTable({"recipe", "format", "tensors"}, 2);
  for (const DriftSeries& series : drift.series) {
    std::vector<std::string> row = {series.name, Grouped(std::ssize(series.worst_first))};
    if (!drift.other_path) row.insert(row.begin() + 1, series.format);
    AddRow(table, row, series.total);
  }
  return table;
}

TextTable WorstTable(const CheckpointDrift& drift, size_t series, size_t most) {
  TextTable table = ErrorTable({"tensor", "shape", "type"}, 3);
  for (const size_t i : drift.series[series].worst_first) {
    if (table.rows.size() == most) break;
    const TensorDrift& tensor = drift.tensors[i];
    AddRow(table, {tensor.name, ToString(tensor.shape), tensor.type},
           tensor.errors[series].value_or(ValueError()));
  }
  return table;
}

TextTable SnrTable(const CheckpointDrift& drift, size_t most) {
  TextTable table = {1, {"tensor"}};
  for (const DriftSeries& series : drift.series) table.headings.push_back(series.name);
  // Each series names its worst, then each its second worst, and so on.
  std::vector<bool> shown(drift.tensors.size());
  for (size_t rank = 0; rank < drift.tensors.size(); ++rank) {
    for (const DriftSeries& series : drift.series) {
      if (table.rows.size() == most) return table;
      if (rank >= series.worst_first.size() || shown[series.worst_first[rank]]) continue;
      shown[series.worst_first[rank]] = true;
      const TensorDrift& tensor = drift.tensors[series.worst_first[rank]];
      std::vector<std::string>& row = table.rows.emplace_back(1, tensor.name);
      for (const auto& error : tensor.errors) row.push_back(Snr(error));
    }
  }
  return table;
}

}  // namespace fpemu::drift

namespace fpemu {

std::string ToText(const CheckpointDrift& drift) {
  const FloatEnvironment environment;
  constexpr size_t kMostTensors = 10;
  constexpr size_t kMostColumns = 6;
  constexpr size_t kMostSkipped = 3;
  std::string text = fmt::format("{}\n{}", Printable(drift::Subject(drift)),
                                 drift::Aligned(drift::TotalsTable(drift)));
  if (drift.tensors.size() > 1) {
    const bool several = drift.series.size() > 1;
    text +=
        several && drift.series.size() <= kMostColumns
            ? "\nworst tensors, with their SNR in dB\n" +
                  drift::Aligned(drift::SnrTable(drift, kMostTensors))
            : fmt::format("\nworst tensors{}\n{}", several ? " under " + drift.series[0].name : "",
                          drift::Aligned(drift::WorstTable(drift, 0, kMostTensors)));
  }
  if (!drift.skipped.empty())
    text += fmt::format("\n{} left out\n", drift::Count(drift.skipped.size(), "tensor"));
  for (size_t i = 0; i < std::min(drift.skipped.size(), kMostSkipped); ++i)
    text += fmt::format("  {}: {}\n", Printable(drift.skipped[i].name), drift.skipped[i].reason);
  if (drift.skipped.size() > kMostSkipped)
    text += fmt::format("  {} lists them all\n", advice::Json());
  for (const std::string& warning : drift.warnings)
    text += fmt::format("warning: {}\n", Printable(warning));
  return text;
}

std::string ToJson(const CheckpointDrift& drift) {
  const FloatEnvironment environment;
  constexpr size_t kMostWorst = 10;
  drift::Json json = {
      {"schema", 1},
      {"path", drift.path},
      {"other_path", drift.other_path ? drift::Json(*drift.other_path) : drift::Json()},
      {"totals", drift::Json::array()},
      {"tensors", drift::Json::array()},
      {"skipped", drift::Json::array()},
      {"warnings", drift.warnings}};
  const auto entry = [&](size_t series, const ValueError& error) {
    drift::Json fields = {
        {"recipe", drift.other_path ? drift::Json() : drift::Json(drift.series[series].name)}};
    fields.update(drift::ErrorJson(error));
    return fields;
  };
  for (size_t s = 0; s < drift.series.size(); ++s) {
    const std::vector<size_t>& order = drift.series[s].worst_first;
    drift::Json total = entry(s, drift.series[s].total);
    total["tensors"] = order.size();
    total["worst"] = drift::Json::array();
    for (size_t i = 0; i < std::min(order.size(), kMostWorst); ++i)
      total["worst"].push_back(drift.tensors[order[i]].name);
    json["totals"].push_back(total);
  }
  for (const TensorDrift& tensor : drift.tensors) {
    drift::Json errors = drift::Json::array();
    for (size_t s = 0; s < drift.series.size(); ++s) {
      if (const auto& error = tensor.errors[s]) errors.push_back(entry(s, *error));
    }
    json["tensors"].push_back({{"name", tensor.name},
                               {"shape", tensor.shape},
                               {"type", tensor.type},
                               {"errors", errors}});
  }
  for (const SkippedTensor& tensor : drift.skipped)
    json["skipped"].push_back({{"name", tensor.name}, {"reason", tensor.reason}});
  return json.dump(2, ' ', false, drift::Json::error_handler_t::replace) + "\n";
}

}  // namespace fpemu
