// The order of the searches for a layer's fault: the known faults, then what can be recovered.
#include "layers/diagnosis/diagnose.h"

#include <fmt/core.h>

#include "judge/comparison.h"
#include "layers/diagnosis/inquiry.h"
#include "text.h"

namespace fpemu::layers {
namespace {

// If every bad output holds the same zero or NaN.
std::optional<Cause> FindUnwritten(const Inquiry& inquiry) {
  constexpr int64_t kFewest = 8;
  const ops::Layer& layer = inquiry.layer();
  const std::vector<int64_t>& rows = inquiry.bad_rows();
  const int64_t bad = inquiry.report().out_of_bound;
  if (bad < kFewest) return std::nullopt;
  const ops::Coded got = inquiry.Got({rows, {0, layer.columns}});
  int64_t zeros = 0;
  int64_t nans = 0;
  std::vector<char> is_bad(layer.columns);
  for (int64_t i = 0; i < got.size(); ++i) {
    if ((inquiry.hearing().marks[rows[i / got.columns] * got.columns + i % got.columns] &
         judge::kOutOfBound) == 0)
      continue;
    zeros += got.At(i) == 0 ? 1 : 0;
    nans += std::isnan(got.At(i)) ? 1 : 0;
    is_bad[i % got.columns] = 1;
  }
  std::vector<int64_t> columns;
  for (int64_t column = 0; column < layer.columns; ++column) {
    if (is_bad[column] != 0) columns.push_back(column);
  }
  // Single zeros and NaNs come from a cast, not from a missing store.
  if (std::max(zeros, nans) < bad || 2 * bad < std::ssize(rows) * std::ssize(columns))
    return std::nullopt;
  const bool all_columns = 10 * std::ssize(columns) > 9 * layer.columns;
  // Where every output is blank, a factor that flushes or overflows would look the same.
  return Cause{"unwritten",
               layer.output.name,
               std::ssize(rows) < layer.rows || !all_columns,
               fmt::format("Every bad output is {}, in the rows {}{}: nothing was written there.",
                           zeros > 0 ? "zero" : "NaN", Runs(rows),
                           all_columns ? "" : " and the columns " + Runs(columns)),
               "Check the grid and the masks at those rows.",
               {},
               {},
               {},
               "store"};
}

void AddRegion(const Inquiry& inquiry) {
  const std::vector<int64_t>& rows = inquiry.bad_rows();
  const std::vector<int64_t>& experts = inquiry.bad_experts();
  std::vector<Finding>& findings = inquiry.report().findings;
  if (std::ssize(rows) == inquiry.layer().rows) return;
  if (!experts.empty() && rows.size() > 1) {
    findings.insert(
        findings.begin(),
        {.id = "expert",
         .text = fmt::format("All the tokens that go to expert {} are bad.", Runs(experts)),
         .data = {{"expert", {experts.begin(), experts.end()}}}});
  }
  findings.insert(findings.begin(), {.id = "rows",
                                     .text = fmt::format("Only the rows {} are bad.", Runs(rows)),
                                     .data = {{"rows", {rows.begin(), rows.end()}}}});
}

}  // namespace

void Diagnose(const Case& input, const Resolver& resolve, Hearing& hearing, Engine& engine,
              const Progress& progress) {
  Inquiry inquiry(input, resolve, hearing, engine, progress);
  Report& report = hearing.report;
  const std::optional<Cause> unwritten = hearing.passes() ? std::nullopt : FindUnwritten(inquiry);
  // A token that reaches none of its experts is zero too.
  if (unwritten && unwritten->confirmed) {
    report.causes = {*unwritten};
    if (inquiry.layer().experts) report.causes[0].alternatives = {"routing"};
    if (inquiry.layer().experts)
      report.causes[0].text += " Tokens that reach no expert would look the same.";
    return;
  }
  if (inquiry.TryFaults(FaultsOf(input, inquiry.layer()), false) || hearing.passes() ||
      inquiry.bad_rows().empty())
    return;
  if (unwritten) {
    report.causes = {*unwritten};
    return;
  }
  if (progress) progress("recovering what the kernel did", 0);
  // A quantizer's factor on the scales looks like one on the values. Where the scales are rounded,
  // the quantizer's words are better. Float scales take up a factor whole, so the values go first.
  const ops::Layer& layer = inquiry.layer();
  const bool rounds_scales =
      layer.output.quantized && layer.output.scales.value().dtype != DType::kF32;
  if (rounds_scales && DiagnoseResult(inquiry)) return;
  std::vector<Fault> routing = RecoverRouting(inquiry);
  const std::vector<Fault> gains = RecoverGains(inquiry);
  // A factor for each expert may be another expert's alpha, which says more.
  const bool by_expert = !routing.empty() && routing[0].cause.id == "global-scale";
  if (inquiry.TryFaults(gains) || (!by_expert && inquiry.TryFaults(routing))) return;
  if (!rounds_scales && routing.empty() && DiagnoseResult(inquiry)) return;
  if (inquiry.TryFaults(SiftIndexSlips(inquiry)) ||
      inquiry.TryFaults(RecoverExpertSources(inquiry)) ||
      (by_expert && inquiry.TryFaults(routing))) {
    return;
  }
  AddRegion(inquiry);
}

}  // namespace fpemu::layers
