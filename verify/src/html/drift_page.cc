// The page of `fpemu drift`. Lists are cut short, so that no checkpoint makes it large.
#include <algorithm>
#include <cmath>

#include "drift/checkpoint_tables.h"
#include "fpemu/formats/float_environment.h"
#include "html/charts.h"
#include "text.h"

namespace fpemu {
namespace html {
namespace {

constexpr size_t kMostRows = 200;

Markup Render(const drift::TextTable& table) {
  constexpr size_t kLongest = 300;
  std::vector<Column> columns;
  columns.reserve(table.headings.size());
  for (const std::string& heading : table.headings)
    columns.push_back({heading, columns.size() >= table.words});
  std::vector<Row> rows;
  for (const std::vector<std::string>& cells : table.rows) {
    Row& row = rows.emplace_back();
    for (const std::string& cell : cells)
      row.emplace_back(cell.size() > kLongest ? cell.substr(0, kLongest) + "…" : cell);
  }
  return Table(columns, rows);
}

// A list that opens on a click; nothing if it is empty.
Markup Folded(std::string_view summary, drift::TextTable table, size_t of) {
  if (table.rows.empty()) return {};
  table.rows.resize(std::min(table.rows.size(), kMostRows));
  const std::string count = Grouped(static_cast<int64_t>(of));
  return Format("<details><summary>{} ({})</summary>{}</details>\n", summary,
                table.rows.size() < of ? fmt::format("{} of {}", table.rows.size(), count) : count,
                Render(table));
}

// The finite SNRs of a series, worst first.
std::vector<double> Ratios(const CheckpointDrift& drift, size_t series) {
  std::vector<double> ratios;
  for (const TensorDrift& tensor : drift.tensors) {
    const std::optional<ValueError>& error = tensor.errors[series];
    if (error && std::isfinite(error->snr())) ratios.push_back(error->snr());
  }
  std::ranges::sort(ratios);
  return ratios;
}

Markup RankSection(const CheckpointDrift& drift) {
  constexpr size_t kMostPoints = 200;
  std::vector<Series> all;
  for (size_t s = 0; s < drift.series.size(); ++s) {
    const std::vector<double> ratios = Ratios(drift, s);
    Series& series = all.emplace_back(Series{drift.series[s].name});
    const size_t step = ratios.size() / kMostPoints + 1;
    for (size_t i = 0; i < ratios.size(); ++i) {
      if (i % step == 0 || i + 1 == ratios.size()) series.points.emplace_back(i + 1, ratios[i]);
    }
  }
  return Section("Every tensor's SNR", "Tensors with no error are left out.",
                 Plot(all, {"tensors, worst first", "SNR, dB"}));
}

Markup HistogramSection(const std::string& name, const std::vector<double>& ratios) {
  double width = 0.125;
  while ((ratios.back() - ratios.front()) / width > 20) width *= 2;
  const double first = std::floor(ratios.front() / width);
  std::vector<Bin> bins(static_cast<size_t>(std::floor(ratios.back() / width) - first) + 1);
  for (const double ratio : ratios)
    ++bins[static_cast<size_t>(std::floor(ratio / width) - first)].count;
  for (size_t i = 0; i < bins.size(); ++i) {
    const double low = (first + static_cast<double>(i)) * width;
    bins[i].label = fmt::format("{:.4g}", low);
    bins[i].tip = fmt::format("{} to {} dB: {}", low, low + width, Grouped(bins[i].count));
  }
  return Section("Tensors by SNR", fmt::format("For {}.", name), Histogram(bins, "dB, at least"));
}

Markup Body(const CheckpointDrift& drift, std::string_view command) {
  constexpr size_t kWorstShown = 12;
  Markup body = Format("<header><h1><span class=badge>drift</span> {}</h1></header>\n",
                       drift::Subject(drift));
  for (size_t i = 0; i < std::min(drift.warnings.size(), kWorstShown); ++i)
    body += Callout("warning", "Warning", Format("<p>{}</p>", drift.warnings[i]));
  body += Section("In all",
                  "An element is clipped if it is beyond the largest value that its block's scale "
                  "allows, and flushed if it became zero.",
                  Render(drift::TotalsTable(drift)));
  if (const std::vector<double> ratios = Ratios(drift, 0); ratios.size() > 1) {
    body += Format("<div class=pair>{}{}</div>\n", RankSection(drift),
                   HistogramSection(drift.series[0].name, ratios));
  }
  const bool several = drift.series.size() > 1;
  Markup worst = Render(several ? drift::SnrTable(drift, kWorstShown)
                                : drift::WorstTable(drift, 0, kWorstShown));
  for (size_t s = 0; s < drift.series.size(); ++s) {
    if (!several && drift.tensors.size() <= kWorstShown) break;
    worst += Folded(several ? "In detail, under " + drift.series[s].name : "More tensors",
                    drift::WorstTable(drift, s, std::min(kMostRows, 2000 / drift.series.size())),
                    drift.series[s].worst_first.size());
  }
  drift::TextTable skipped = {2, {"tensor", "reason"}};
  for (const SkippedTensor& tensor : drift.skipped)
    skipped.rows.push_back({tensor.name, tensor.reason});
  worst += Folded("Tensors left out", skipped, skipped.rows.size());
  drift::TextTable metadata = {2, {"key", "value"}};
  for (const auto& [key, value] : drift.metadata) metadata.rows.push_back({key, value});
  worst += Folded("Metadata of " + drift.path, metadata, metadata.rows.size());
  body +=
      Section("Worst tensors", several ? "Their SNR in dB under each recipe." : "By SNR.", worst);
  body += CommandSection(command);
  return body;
}

}  // namespace
}  // namespace html

std::string ToHtml(const CheckpointDrift& drift, std::string_view command) {
  const FloatEnvironment environment;
  return html::Page("fpemu drift: " + drift.path, html::Body(drift, command));
}

std::string ToHtmlFragment(const CheckpointDrift& drift, std::string_view command) {
  const FloatEnvironment environment;
  return html::Fragment(html::Body(drift, command)).str();
}

}  // namespace fpemu
