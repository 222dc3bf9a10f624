// Faults that show in a layer's result alone: a factor on right values, or right values that are
// quantized or stored wrongly.
#include <fmt/format.h>

#include <algorithm>

#include "fpemu/formats/error.h"
#include "judge/comparison.h"
#include "layers/diagnosis/inquiry.h"
#include "quantizer/diagnosis/diagnose.h"
#include "rules/trace.h"
#include "spread.h"
#include "text.h"

namespace fpemu::layers {
namespace {

// By how much a kernel's values may differ from the emulated ones: a few roundings to bf16.
constexpr double kSlack = 0.015;

// The least-squares factors from the emulated values to the kernel's, for groups of outputs.
struct Gains {
  std::vector<double> factors;
  double residual = 1;  // the share of the error's RMS that they leave, corrected for their number
};

template <typename GroupOf>
Gains FitGains(const ops::Coded& got, const ops::Coded& right, int64_t groups,
               const GroupOf& group_of) {
  std::vector<double> products(groups);
  std::vector<double> squares(groups);
  double errors = 0;
  for (int64_t i = 0; i < got.size(); ++i) {
    const double error = got.At(i) - right.At(i);
    if (!std::isfinite(error)) return {};
    errors += error * error;
    products[group_of(i)] += error * right.At(i);
    squares[group_of(i)] += right.At(i) * right.At(i);
  }
  Gains gains;
  double left = errors;
  for (int64_t group = 0; group < groups; ++group) {
    gains.factors.push_back(squares[group] > 0 ? 1 + products[group] / squares[group] : 1);
    left -= (gains.factors.back() - 1) * products[group];
  }
  if (got.size() > 2 * groups)
    gains.residual = std::sqrt(std::max(left, 0.0) / errors * static_cast<double>(got.size()) /
                               static_cast<double>(got.size() - groups));
  return gains;
}

Fault Scaling(const Cause& cause, const ops::Layer& layer,
              const std::function<double(int64_t row, int64_t column)>& factor) {
  return {.cause = cause, .alter = [factor, last = layer.stages.back().name](ops::Layer& changed) {
            AfterStage(changed, last, [factor](const ops::Context& context, ops::Lines& lines) {
              for (int64_t line = 0; line < lines.count; ++line) {
                for (int64_t c = 0; c < lines.width; ++c)
                  lines[line][c] *= static_cast<float>(
                      factor(context.piece.rows[line], context.piece.columns.first + c));
              }
            });
          }};
}

Fault OneFactor(const ops::Layer& layer, size_t rows, double gain) {
  constexpr double kExact = 0.004;
  const double power = std::exp2(std::round(std::log2(std::abs(gain))));
  const bool is_power = power != 1 && std::abs(gain / power - 1) < kExact;
  if (is_power) gain = power;
  Cause cause = {
      .id = is_power ? "power-of-two" : "global-scale",
      .text = fmt::format("The result is {:.4g} times what it should be.", gain),
      .fix = is_power
                 ? "Check the scales' bias and format: e4m3fnuz in place of e4m3 halves each value."
                 : "Look for a per-tensor scale, or a routed scaling factor, that is missing, "
                   "inverted or applied twice."};
  if (is_power) cause.alternatives = {"global-scale"};
  // A single row cannot tell a factor from a root of too few squares.
  if (layer.norm && rows <= 2) cause.alternatives.emplace_back("k-range");
  if (layer.experts) cause.alternatives.emplace_back("router-weights");
  return Scaling(cause, layer, [gain](int64_t, int64_t) { return gain; });
}

// A row's factor is the right root over the kernel's. Kernels add up too few of the squares, or
// divide their sum by another length.
std::vector<Fault> OtherRoots(const Inquiry& inquiry, const std::vector<int64_t>& rows,
                              const std::vector<double>& factors) {
  const ops::Layer& layer = inquiry.layer();
  const Settings settings = inquiry.ArithmeticFor(layer);
  const auto read = [&](const std::vector<int64_t>& some) {
    const ops::Piece piece = {some, {0, layer.columns}};
    return layer.stages.front().run({layer, settings, piece, inquiry.engine()}, {});
  };
  // Element i is the sum of a row's first i squares.
  const auto running_squares = [](std::span<const float> x) {
    std::vector<double> totals = {0};
    for (const double value : x) totals.push_back(totals.back() + value * value);
    return totals;
  };
  const double eps = layer.norm.value().eps;
  const auto factor_with = [&](const std::vector<double>& totals, Range summed, int64_t divisor) {
    return std::sqrt((totals.back() / layer.columns + eps) /
                     ((totals[summed.end()] - totals[summed.first]) / divisor + eps));
  };
  constexpr int64_t kFittedRows = 8;
  const ops::Lines x = read(rows);
  std::vector<std::vector<double>> fitted;
  for (int64_t line = 0; line < std::min(x.count, kFittedRows); ++line)
    fitted.push_back(running_squares(x[line]));
  std::tuple<double, int64_t, int64_t, int64_t> best = {HUGE_VAL, 0, 0, 0};
  constexpr int64_t kFineEdge = 64;  // within which of either end the counts go in steps of 8
  for (int64_t count = 8; count < layer.columns; count += 8) {
    if (count % 32 != 0 && std::min(count, layer.columns - count) > kFineEdge) continue;
    for (const int64_t first : {int64_t{0}, layer.columns - count}) {
      for (const int64_t divisor : {count, layer.columns}) {
        double misfit = 0;
        for (size_t line = 0; line < fitted.size(); ++line)
          misfit +=
              std::pow(factor_with(fitted[line], {first, count}, divisor) / factors[line] - 1, 2);
        best = std::min(best, {misfit, first, count, divisor});
      }
    }
  }
  const auto [misfit, first, count, divisor] = best;
  if (count == 0) return {};
  const ops::Lines all = read(Indices(layer.rows));
  std::vector<double> by_row(layer.rows);
  for (int64_t row = 0; row < layer.rows; ++row)
    by_row[row] = factor_with(running_squares(all[row]), {first, count}, divisor);
  return {Scaling(
      {.id = "k-range",
       .text = fmt::format("The mean square has only the {} {} of each row's {} elements, over {}.",
                           first == 0 ? "first" : "last", count, layer.columns, divisor),
       .fix = "Reduce over the whole row: check the loop's bound, and that every "
              "warp's sum is added."},
      layer, [by_row](int64_t row, int64_t) { return by_row[row]; })};
}

bool DiagnoseQuantizedResult(const Inquiry& inquiry, const ops::Context& context,
                             const ops::Lines& values) {
  const ops::Layer& layer = inquiry.layer();
  const Recipe* nearest = ops::ResultRecipe(layer, context.settings);
  Shape shape = layer.output.shape;
  quantizer::Subject subject = {"out",
                                "out_scale",
                                CopyTensor(DType::kF32, shape, values.values),
                                layer.output.codes.value(),
                                layer.output.scales.value(),
                                layer.settings.Get(key::kOutRecipe),
                                &FindLayout("linear"),
                                layer.settings.Get(key::kOutScaleLayout),
                                key::kOutRecipe.name,
                                key::kOutScaleLayout.name,
                                !layer.output.global_scales.empty(),
                                kSlack};
  for (const Recipe* recipe : AllRecipes()) {
    const bool alike = nearest != nullptr && recipe->format == nearest->format &&
                       recipe->floats.given == nearest->floats.given &&
                       recipe->floats.integers == nearest->floats.integers;
    const bool takes_global =
        recipe->nv.form != GlobalForm::kNone || layer.output.global_scales.empty();
    if (alike && takes_global && !recipe->nv.hadamard &&
        (recipe->of.empty() || recipe == subject.recipe))
      subject.candidates.push_back(recipe);
  }
  subject.quantize = [&](const Recipe& recipe, double gain) {
    ops::Lines scaled = values;
    for (float& value : scaled.values) value *= static_cast<float>(gain);
    const Settings settings = Settings(context.settings).Set(key::kOutRecipe, &recipe);
    return ops::QuantizeResult({layer, settings, context.piece, context.engine}, scaled);
  };
  quantizer::Diagnosis found = quantizer::Diagnose(subject);
  // Codes that are unrelated to the values may as well come from an earlier stage.
  std::erase_if(found.causes,
                [](const Cause& cause) { return !cause.confirmed && cause.id != "unwritten"; });
  if (found.both_wrong) found.causes.clear();
  for (Cause& cause : found.causes) {
    cause.stage = "quantize";
    if (cause.id == "recipe" && found.is_a_gain) {
      cause.alternatives = {"global-scale"};
      if (layer.norm) cause.alternatives.emplace_back("k-range");
      cause.text += " A factor on the values before the quantizer may look the same.";
    }
    if (cause.id == "unwritten" || !inquiry.AreAlike()) continue;
    cause.confirmed = false;
    cause.text += kAlikeDoubt;
  }
  Report& report = inquiry.report();
  report.causes = found.causes;
  if (!found.causes.empty()) report.findings = found.findings;
  return std::ranges::any_of(found.causes, &Cause::confirmed);
}

}  // namespace

std::vector<Fault> RecoverGains(const Inquiry& inquiry) {
  constexpr int64_t kOutputs = int64_t{1} << 17;
  constexpr double kExplains = 0.35;
  const ops::Layer& layer = inquiry.layer();
  const int64_t count =
      std::min(kOutputs / layer.columns, layer.experts ? inquiry.Affordable(50, 1) : INT64_MAX);
  const ops::Piece piece = {layer.couples_rows
                                ? Indices(layer.rows)
                                : Spread(inquiry.bad_rows(), std::max<int64_t>(2, count)),
                            {0, layer.columns}};
  const ops::Coded got = inquiry.Got(piece);
  const ops::Coded right = inquiry.Emulated(layer, piece);
  const Gains one = FitGains(got, right, 1, [](int64_t) { return 0; });
  const Gains by_row =
      FitGains(got, right, std::ssize(piece.rows), [&](int64_t i) { return i / layer.columns; });
  const Gains by_column =
      FitGains(got, right, layer.columns, [&](int64_t i) { return i % layer.columns; });
  std::vector<Finding>& findings = inquiry.report().findings;
  // More factors must do clearly better than one.
  constexpr double kClearly = 0.7;
  if (by_column.residual < std::min(kExplains, kClearly * one.residual)) {
    const auto [least, most] = std::ranges::minmax(by_column.factors);
    const std::string text = fmt::format(
        "Each column is off by a factor of its own, from {:.3g} to {:.3g}.", least, most);
    findings.push_back({"gain", text, by_column.residual, {{"by_column", by_column.factors}}});
    if (layer.norm) {
      inquiry.report().causes = {{"norm-weight",
                                  "weight",
                                  false,
                                  text + " So the kernel multiplies by other weights.",
                                  "Check the weight's dtype, its stride and its offset of 1.",
                                  {},
                                  {},
                                  {},
                                  "rmsnorm"}};
    }
    return {};
  }
  if (by_row.residual < std::min(kExplains, kClearly * one.residual)) {
    const auto [least, most] = std::ranges::minmax(by_row.factors);
    findings.push_back(
        {"gain",
         fmt::format("Each bad row is off by a factor of its own, from {:.3g} to {:.3g}.", least,
                     most),
         by_row.residual,
         {{"rows", {piece.rows.begin(), piece.rows.end()}}, {"by_row", by_row.factors}}});
    return layer.norm ? OtherRoots(inquiry, piece.rows, by_row.factors) : std::vector<Fault>();
  }
  if (!(one.residual < 0.5)) return {};
  findings.push_back(
      {"gain",
       fmt::format("The bad rows are about {:.4g} times the right ones.", one.factors[0]),
       one.residual,
       {{"gain", one.factors}}});
  return one.factors[0] > 0 ? std::vector{OneFactor(layer, piece.rows.size(), one.factors[0])}
                            : std::vector<Fault>();
}

bool DiagnoseResult(const Inquiry& inquiry) {
  constexpr int64_t kMostOutputs = int64_t{1} << 24;  // each takes about 20 bytes here
  const ops::Layer& layer = inquiry.layer();
  if (layer.rows * layer.columns > kMostOutputs) return false;
  const ops::Piece all = {Indices(layer.rows), {0, layer.columns}};
  const Settings settings = inquiry.ArithmeticFor(layer);
  const ops::Context context = {layer, settings, all, inquiry.engine()};
  const ops::Lines values = RunStages(context);
  if (layer.output.quantized) return DiagnoseQuantizedResult(inquiry, context, values);

  const ops::Coded got = inquiry.Got(all);
  rules::Site site({1, layer.rows, layer.columns}, FindLayout("linear"), LayoutUse::kAny);
  site.unit = "elements";
  double squares = 0;
  for (const float value : values.values) squares += std::isfinite(value) ? value * value : 0;
  // A code that flips between a MoE layer's products moves every output of its row a little.
  const double absolute =
      layer.experts ? kSlack * std::sqrt(squares / static_cast<double>(got.size())) : 0;
  const double relative = std::max(kSlack, PowerOfTwo(-got.element.mantissa_bits));
  std::vector<float> written(got.size());
  for (int64_t i = 0; i < got.size(); ++i) written[i] = static_cast<float>(got.At(i));
  const auto match = [&](const rules::Index& item, int64_t address) {
    const int64_t i = site.Number(item);
    const bool near = std::abs(written[address] - values.values[i]) <=
                      relative * std::abs(values.values[i]) + absolute;
    return near || (address == i && (inquiry.hearing().marks[i] & judge::kOutOfBound) == 0);
  };
  const std::optional<rules::Trace> trace =
      FindWrites(site, match, [&](int64_t address) { return got.codes[address]; });
  if (!trace || inquiry.AreAlike()) return false;
  Report& report = inquiry.report();
  report.causes = {{"data-layout",
                    layer.output.name,
                    trace->unexplained == 0,
                    "Right values are stored in wrong places: " + trace->Words("outputs"),
                    "Correct the index of the store, or give the output's real strides.",
                    {},
                    {},
                    {},
                    "store"}};
  report.findings = {MapFinding(layer.output.name, site, rules::Direction::kWrites, trace->moves)};
  return report.causes[0].confirmed;
}

}  // namespace fpemu::layers
