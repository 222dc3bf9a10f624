// The page of `fpemu verify`.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "drift/wording.h"
#include "fpemu/formats/advice.h"
#include "fpemu/formats/float_environment.h"
#include "fpemu/formats/names.h"
#include "fpemu/verify/check.h"
#include "fpemu/verify/html.h"
#include "html/charts.h"
#include "text.h"

namespace fpemu {
namespace html {
namespace {

Markup Number(double value) { return Format("{:.3g}", value); }

Markup Heading(const Report& report) {
  if (const std::optional<LayerInfo>& layer = report.layer) {
    return Format(
        "<header class=\"{0}\"><h1><span class=badge>{0}</span> {1}</h1><p class=note>fpemu verify "
        "· {2} · {3}{4} → {5} · {6} × {7} outputs · emulated on {8}</p></header>\n",
        Name(report.verdict), Headline(report), Name(layer->op), report.a_format,
        layer->multiplies ? " × " + report.b_format : "", report.out_format.name, report.m,
        report.n, report.device);
  }
  return Format(
      "<header class=\"{0}\"><h1><span class=badge>{0}</span> {1}</h1><p class=note>fpemu verify · "
      "{2} × {3} → {4} · M = {5}, N = {6}, K = {7}{8} · emulated on {9}</p></header>\n",
      Name(report.verdict), Headline(report), report.a_format, report.b_format,
      report.out_format.name, report.m, report.n, report.k,
      report.batch > 1 ? fmt::format(", batch of {}", report.batch) : "", report.device);
}

Markup CauseBox(const Cause& cause) {
  Markup text = Format("<p>{}</p>", cause.text);
  if (!cause.fix.empty()) text += Format("<p><b>Fix.</b> {}</p>", cause.fix);
  if (!cause.settings.values().empty()) {
    text += Format("<p>If the kernel is meant to work this way, add <code>{}</code></p>",
                   advice::Options(cause.settings.values()));
  }
  if (!cause.alternatives.empty())
    text += Format("<p>These inputs cannot tell it from {}.</p>", ListNames(cause.alternatives));
  return Callout(cause.confirmed ? "cause" : "suspect",
                 fmt::format("{}: {}{}", cause.confirmed ? "Confirmed cause" : "Suspected cause",
                             cause.id, cause.operand ? " in " + *cause.operand : ""),
                 text);
}

Markup FindingBox(const Finding& finding) {
  constexpr size_t kMostValues = 64;
  Markup data;
  for (const auto& [name, values] : finding.data) {
    const auto end = values.begin() + std::min(values.size(), kMostValues);
    data += Format("<p><code>{}: {}{}</code></p>", name,
                   fmt::format("{:.7g}", fmt::join(values.begin(), end, ", ")),
                   end == values.end() ? "" : ", …");
  }
  Markup text = Format("<p>{}</p>", finding.text);
  if (finding.residual)
    text += Format("<p>This leaves {} of the error unexplained.</p>", Percent(*finding.residual));
  if (!finding.data.empty()) text += Format("<details><summary>Data</summary>{}</details>", data);
  return Callout("finding", "Finding: " + finding.id, text);
}

Markup Explanations(const Report& report) {
  Markup boxes;
  for (const Cause& cause : report.causes) {
    if (cause.id != "bad-input") boxes += CauseBox(cause);  // a warning says the same
  }
  for (const Finding& finding : report.findings) boxes += FindingBox(finding);
  if (report.verdict != Verdict::kWrong || report.layer)
    boxes +=
        Callout(Name(report.verdict), "Arithmetic", Format("<p>{}</p>", ArithmeticLine(report)));
  for (const std::string& warning : report.warnings)
    boxes += Callout("warning", "Warning", Format("<p>{}</p>", warning));
  return boxes;
}

Markup Figures(const Report& report) {
  const Drift& drift = report.drift;
  Markup figures = Figure(Percent(static_cast<double>(drift.equal) / report.outputs),
                          "have the exact result's bits");
  figures += Figure(fmt::format("{:.3g}", drift.max_error), "largest finite error");
  figures += Figure(fmt::format("{:.3g}", drift.rms_error), "RMS error");
  figures += Figure(fmt::format("{:+.3g}", drift.bias), "mean error");
  figures += Figure(fmt::format("{:.4g}", drift.rms_exact), "RMS of the exact result");
  if (report.telling < report.outputs * 0.9)
    figures += Figure(Grouped(report.telling), "outputs tell anything");
  Markup all = Format("<div class=figures>{}</div>\n", figures);
  if (report.verdict == Verdict::kRounding || report.verdict == Verdict::kWrong)
    all += Format("<p class=note>Bound: {}.</p>\n", BoundLine(report));
  return all;
}

Markup UlpSection(const Report& report) {
  std::vector<Bin> bins;
  for (const UlpBucket& bucket : report.drift.histogram) {
    const std::string range = bucket.least == bucket.most
                                  ? Grouped(bucket.most)
                                  : Grouped(bucket.least) + " to " + Grouped(bucket.most);
    bins.push_back({bucket.most < 10000 ? std::to_string(bucket.most)
                                        : fmt::format("2^{}", BitWidth(bucket.most) - 1),
                    bucket.count,
                    fmt::format("{} ulp: {} outputs, {} of them toward zero", range,
                                Grouped(bucket.count), Grouped(bucket.toward_zero))});
  }
  return Section(
      "Distance from the exact result",
      fmt::format("All finite outputs, in units in the last place of {}.", report.out_format.name),
      Histogram(bins, "ulp, at most"));
}

Markup WorstSection(const Report& report) {
  if (report.drift.worst.empty()) return {};
  const int digits = CeilDiv(CodeBits(report.out_format), 4);
  std::vector<Row> rows;
  for (const WorstOutput& x : report.drift.worst) {
    rows.push_back({Format("[{}{}, {}]", report.batch > 1 ? fmt::format("{}, ", x.at.batch) : "",
                           x.at.row, x.at.column),
                    Format("{:.9g}", x.got), Format("<code>0x{:0{}X}</code>", x.got_bits, digits),
                    Format("{:.9g}", x.exact),
                    Format("<code>0x{:0{}X}</code>", x.exact_bits, digits), Number(x.got - x.exact),
                    Markup(x.ulps < 0 ? "–" : Grouped(x.ulps))});
  }
  return Section("Worst outputs", "The exact value is shown before its cast, and its bits after.",
                 Table({{"Position"},
                        {"Kernel", true},
                        {"Bits", true},
                        {"Exact", true},
                        {"Bits", true},
                        {"Error", true},
                        {"ulp", true}},
                       rows));
}

Markup GrowthSection(const Report& report, const DriftStudy& study) {
  std::vector<Series> series;
  for (const UnitDrift& unit : study.units) {
    Series& one = series.emplace_back(Series{drift::UnitsLabel(unit), {}, series.empty()});
    for (size_t i = 0; i < study.depths.size(); ++i)
      one.points.emplace_back(study.depths[i], unit.growth[i]);
    if (std::ranges::max(unit.growth) == 0) one.name += " (no error)";
  }
  const Markup plot = Plot(series, {"elements of K summed", "RMS error of the sum", true});
  return Section("Accumulation error along K",
                 fmt::format("Emulated on {}.", drift::SampleLabel(study.sampled, report.outputs)),
                 plot.str().empty() ? Format("<p>Every unit sums these without error.</p>") : plot);
}

Markup UnitSection(const Report& report, const DriftStudy& study) {
  std::vector<Row> rows;
  for (const UnitDrift& unit : study.units) {
    rows.push_back({Format(rows.empty() ? "<b>{}</b>" : "{}", ListNames(unit.units, "and")),
                    Number(unit.error.rms), Number(unit.error.max),
                    Format("{:+.3g}", unit.error.bias),
                    Markup(Percent(static_cast<double>(unit.differing) / study.sampled)),
                    Number(unit.max_difference)});
  }
  return Section("Other units on these inputs",
                 fmt::format("Emulated on {}. Errors are against the true result, before the "
                             "output's cast. Outputs are compared with those of {}.",
                             drift::SampleLabel(study.sampled, report.outputs),
                             Describe(report.arithmetic.arithmetic)),
                 Table({{"Unit"},
                        {"RMS error", true},
                        {"Largest", true},
                        {"Mean", true},
                        {"Outputs that differ", true},
                        {"By up to", true}},
                       rows));
}

Markup SplitSection(const Report& report, const ErrorSplit& split) {
  std::vector<Row> rows;
  for (const auto& [name, size] : drift::PartsOf(split)) {
    // Eight decades fill the bar, which is about what f32 resolves.
    const double share = size.rms / split.rms_unquantized;
    const double length = share > 0 ? std::clamp(1 + std::log10(share) / 8, 0.0, 1.0) : 0;
    rows.push_back({Markup(name), Number(size.rms), Number(size.max), Format("{:+.3g}", size.bias),
                    Markup(Percent(share)),
                    Format("<div class=bar style=\"width:{:.0f}px\"></div>", 280 * length)});
  }
  return Section(
      "Error against the unquantized product",
      fmt::format("Measured on {}. The unquantized product has an RMS of {:.3g}.",
                  drift::SampleLabel(split.sampled, report.outputs), split.rms_unquantized),
      Table({{"Part"},
             {"RMS", true},
             {"Largest", true},
             {"Mean", true},
             {"Of the product", true},
             {"On a logarithmic scale"}},
            rows));
}

Markup StageSection(const std::vector<StageDrift>& stages) {
  if (stages.empty()) return {};
  std::vector<Row> rows;
  rows.reserve(stages.size());
  for (const StageDrift& stage : stages)
    rows.push_back({Markup(stage.stage), Markup(Percent(stage.share))});
  return Section(
      "Error of each stage",
      "On a sample of rows, as a share of the stage's own values. Elsewhere on this page, "
      "the exact result is that of the arithmetic above, before it is stored.",
      Table({{"Stage"}, {"RMS error", true}}, rows));
}

Markup Body(const Report& report, std::string_view command) {
  const std::optional<DriftStudy>& study = report.study;
  Markup body = Heading(report);
  body += Explanations(report);
  body += ErrorMapSection(report);
  body += Figures(report);
  body += Format("<div class=pair>{}{}</div>\n", UlpSection(report),
                 study ? GrowthSection(report, *study) : Format("<section></section>"));
  if (study && study->split) body += SplitSection(report, *study->split);
  if (study) body += UnitSection(report, *study);
  if (report.layer) body += StageSection(report.layer->stages);
  body += WorstSection(report);
  body += CommandSection(command);
  return body;
}

Markup Body(const QuantizerReport& report, std::string_view command) {
  return Format("<h1>fpemu verify: {}</h1>\n<pre>{}</pre>\n{}", Name(report.verdict),
                ToText(report), CommandSection(command));
}

Markup Body(const Result& result, std::string_view command) {
  const bool grouped = result.worst().group.has_value();
  if (result.parts.size() == 1 && !grouped) {
    return std::visit([&](const auto& report) { return Body(report, command); },
                      result.worst().report);
  }
  std::vector<Row> rows;
  Markup pages;
  for (const Part& part : result.parts) {
    const auto& group = std::get<Report>(part.report);
    rows.push_back({grouped ? Format("{}", part.group.value()) : Markup(part.name),
                    grouped ? Format("{} x {} x {}", group.m, group.n, group.k)
                            : Format("{} x {}", group.m, group.n),
                    Markup(Name(group.verdict))});
    if (group.verdict != result.verdict()) continue;
    pages += Section(grouped ? fmt::format("Group {}", part.group.value()) : part.name, "",
                     Body(group, ""));
  }
  Markup body = grouped
                    ? Section("Grouped GEMM", "The groups with the worst verdict follow in full.",
                              Table({{"Group", true}, {"M x N x K"}, {"Verdict"}}, rows))
                    : Section(result.op, "The parts with the worst verdict follow in full.",
                              Table({{"Part"}, {"Outputs"}, {"Verdict"}}, rows));
  body += pages;
  body += CommandSection(command);
  return body;
}

}  // namespace
}  // namespace html

std::string ToHtml(const Result& result, std::string_view command) {
  const FloatEnvironment environment;
  return html::Page(fmt::format("fpemu verify: {}", Name(result.verdict())),
                    html::Body(result, command));
}

std::string ToHtmlFragment(const Result& result, std::string_view command) {
  const FloatEnvironment environment;
  return html::Fragment(html::Body(result, command)).str();
}

std::string ToHtml(const Report& report, std::string_view command) {
  const FloatEnvironment environment;
  return html::Page(fmt::format("fpemu verify: {}", Name(report.verdict)),
                    html::Body(report, command));
}

std::string ToHtmlFragment(const Report& report, std::string_view command) {
  const FloatEnvironment environment;
  return html::Fragment(html::Body(report, command)).str();
}

}  // namespace fpemu
