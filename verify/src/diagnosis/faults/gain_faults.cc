// global-scale, power-of-two and fused-scale: a wrong factor that is fitted to the output.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "diagnosis/fault.h"
#include "diagnosis/grid.h"

namespace fpemu::diagnosis {
namespace {

std::string PowerText(double gain) { return fmt::format("2^{}", std::ilogb(gain)); }

Fault Scaling(const Cause& cause, double gain,
              const std::vector<Alpha>& alphas = {&EpilogueInputs::alpha}, double slack = 0) {
  return {{cause}, kGain, [=](Model& model) {
            model.slack += slack;
            model.Adjust([=](const Position&, EpilogueInputs& inputs) {
              for (const Alpha alpha : alphas)
                inputs.*alpha = static_cast<float>(inputs.*alpha * gain);
            });
          }};
}

Cause PowerOfTwoCause(const std::string& what, double gain) {
  return {.id = "power-of-two",
          .text = fmt::format("{} exactly {} times what it should be. The output cannot tell which "
                              "operand is at fault.",
                              what, PowerText(gain)),
          .fix =
              "Check the scales' bias (127 for e8m0, 7 for e4m3), and that a doubled value table "
              "has its halved scale."};
}

// One factor for a set of cells, weighted so that each output counts by its precision.
class GainFit {
 public:
  void Add(const Grid& grid, const Prediction& prediction, int64_t cell) {
    if (prediction.usable[cell] == 0) return;
    const double bias = prediction.inputs[cell].bias;
    const double got = grid.got()[cell];
    const double x = prediction.values[cell] - bias;
    if (x == 0) return;
    // Small outputs are relatively noisier, by the errors of the sum.
    const double noise = std::abs(got) + std::abs(got - bias) * 0.05 * prediction.spread[cell] /
                                             std::abs(prediction.sums[0][cell]);
    if (noise > 0) points_.push_back({(got - bias) / x, std::pow((got - bias) / noise, 2)});
  }

  // Fits the gain, leaving out ratios that differ from the median by more than window * |median|.
  void Solve(double window) {
    if (points_.empty()) return;
    std::ranges::sort(points_);
    const double median = points_[points_.size() / 2].first;
    double weights = 0;
    double sum = 0;
    double squares = 0;
    for (const auto& [ratio, weight] : points_) {
      if (std::abs(ratio - median) > window * std::abs(median)) continue;
      weights += weight;
      sum += weight * (ratio - median);
      squares += weight * (ratio - median) * (ratio - median);
      ++inliers;
    }
    gain = median + (weights > 0 ? sum / weights : 0);
    if (weights > 0)
      error = std::sqrt(std::max(0.0, squares / weights - std::pow(sum / weights, 2)) / inliers) /
              std::abs(gain);
  }

  int64_t points() const { return std::ssize(points_); }

  double gain = 1;
  double error = 0;  // relative, of `gain`
  int64_t inliers = 0;

 private:
  std::vector<std::pair<double, double>> points_;
};

// Ratios that differ by no more than this may be the same.
double Resolution(const Problem& problem) {
  return std::max(PowerOfTwo(1 - problem.out_format.mantissa_bits), 2e-3);
}

bool IsNear(double gain, double error, double factor) {
  return std::abs(gain / factor - 1) <= 6 * error + 1e-5;
}

double NearestPower(double gain) { return std::exp2(std::round(std::log2(std::abs(gain)))); }

// Whether one number added to every output comes nearly as close as the factor does.
bool OffsetFitsToo(const Fitting& fitting, double gain) {
  const Prediction& prediction = fitting.prediction;
  double cells = 0;
  double errors = 0;
  double squares = 0;
  double left_by_gain = 0;
  for (int64_t cell = 0; cell < fitting.grid.size(); ++cell) {
    if (prediction.usable[cell] == 0) continue;
    const double error = fitting.grid.got()[cell] - prediction.values[cell];
    const double products = prediction.values[cell] - prediction.inputs[cell].bias;
    ++cells;
    errors += error;
    squares += error * error;
    left_by_gain += std::pow(error - (gain - 1) * products, 2);
  }
  const double left_by_offset = squares - errors * errors / cells;
  return left_by_offset < 0.1 * squares && left_by_offset <= 4 * left_by_gain + 1e-9 * squares;
}

struct Segment {
  int64_t batch;
  Range columns;
  GainFit fit;
};

// Splits a batch into runs of columns that each have one factor, judging by a few rows. Returns
// nothing if the runs are too many or too short, or a factor is zero.
std::optional<std::vector<Segment>> SegmentBatch(const Fitting& fitting, int64_t batch) {
  constexpr int64_t kShortest = 4;
  constexpr size_t kMostSegments = 16;
  const Problem& problem = fitting.grid.problem();
  const double window = 2 * Resolution(problem);
  const std::vector<int64_t> rows = Spread(Indices(problem.m), problem.n == 1 ? 64 : 8);
  std::vector<Segment> segments;
  double level = 0;
  for (int64_t first = 0; first < problem.n; first += 64) {
    std::vector<int64_t> columns = Indices(std::min<int64_t>(64, problem.n - first));
    for (int64_t& column : columns) column += first;
    const Grid grid(problem, fitting.grid.bound(), batch, rows, columns);
    const Prediction prediction = grid.Predict(fitting.model);
    for (int64_t c = 0; c < std::ssize(columns); ++c) {
      GainFit column;
      for (int64_t r = 0; r < std::ssize(rows); ++r)
        column.Add(grid, prediction, c * std::ssize(rows) + r);
      column.Solve(window);
      if (segments.empty() ||
          (column.points() > 0 && std::abs(column.gain - level) > window * std::abs(level))) {
        if (segments.size() == kMostSegments) return std::nullopt;
        segments.push_back({batch, {first + c, 0}});
        level = column.gain;
      }
      ++segments.back().columns.count;
      for (int64_t r = 0; r < std::ssize(rows); ++r)
        segments.back().fit.Add(grid, prediction, c * std::ssize(rows) + r);
    }
  }
  for (Segment& segment : segments) {
    segment.fit.Solve(window);
    if (segment.columns.count < std::min(kShortest, problem.n) || segment.fit.gain == 0)
      return std::nullopt;
  }
  return segments;
}

}  // namespace

Fault PowerOfTwoFault(double gain) {
  return Scaling(PowerOfTwoCause("Every output is", gain), gain);
}

void AddBranchGains(Faults& faults) {
  constexpr Alpha kGate = &EpilogueInputs::alpha1;
  constexpr Alpha kUp = &EpilogueInputs::alpha2;
  // A factor before the activation does not show as a ratio.
  for (const double gain : {2.0, 0.5, 4.0, 0.25, 8.0, 0.125, 16.0, 0.0625}) {
    faults.push_back(
        Scaling(PowerOfTwoCause("Each of the two products is", gain), gain, {kGate, kUp}));
    faults.push_back(Scaling(PowerOfTwoCause("The gate's product is", gain), gain, {kGate}));
  }
}

Fault GainFault(const Model& model, double gain, double error) {
  if (IsNear(gain, error, NearestPower(gain))) return PowerOfTwoFault(NearestPower(gain));
  const EpilogueInputs inputs = EpilogueInputsAt(model.problem, 0, 0, 0);
  for (const FloatFormat& format : {kBf16, kF16}) {
    // For large gate values the activation is linear, so a dual GEMM's alphas act as one factor.
    double rounded = 1;
    for (const float alpha : {inputs.alpha, inputs.alpha1, inputs.alpha2})
      rounded *= double{RoundTo(format, alpha)} / alpha;
    // A sum that truncates shifts the fitted factor a little.
    if (IsNear(gain, error + std::abs(rounded - 1) / 60, rounded))
      return LossFault(model.problem, Settings().Set(key::kAlphaDtype, format));
  }
  if (IsNear(gain, error, -NearestPower(gain))) gain = -NearestPower(gain);
  Cause cause = {.id = "global-scale",
                 .text = fmt::format("Every output is {:.5g} times what it should be.", gain),
                 .fix =
                     "Look for a per-tensor scale that is missing, inverted or applied twice. If "
                     "the kernel rightly applies one, give it as \"alpha\"."};
  if (gain < 0) cause = {.text = cause.text};
  for (const double constant : {6.0, 448.0, 2688.0}) {
    for (const int exponent : {1, -1, 2, -2}) {
      if (IsNear(gain, error, std::pow(constant, exponent)))
        cause.text += fmt::format(" That is {:g}^{}, a constant of NVFP4's global scale.", constant,
                                  exponent);
    }
  }
  Fault fault = Scaling(cause, gain, {&EpilogueInputs::alpha}, 4 * error);
  // Within one unit in the last place, a truncating cast looks like a factor too.
  fault.provable =
      std::abs(gain / NearestPower(gain) - 1) > PowerOfTwo(-model.problem.out_format.mantissa_bits);
  return fault;
}

void FitGain(const Fitting& fitting, Faults& faults) {
  GainFit fit;
  for (int64_t cell = 0; cell < fitting.grid.size(); ++cell)
    fit.Add(fitting.grid, fitting.prediction, cell);
  fit.Solve(4 * Resolution(fitting.grid.problem()));
  if (fit.gain == 0 || !std::isfinite(fit.gain) || IsNear(fit.gain, fit.error, 1)) return;
  // A second fault may blur the gain, so a power of two is offered even if it is only near.
  const double power = NearestPower(fit.gain);
  if (power != 1 && std::abs(fit.gain / power - 1) < 0.25) faults.push_back(PowerOfTwoFault(power));
  if (IsNear(fit.gain, fit.error, power)) return;
  faults.push_back(GainFault(fitting.model, fit.gain, fit.inliers > 8 ? fit.error : 0));
  if (OffsetFitsToo(fitting, fit.gain)) {
    faults.back().doubt =
        " But the sums are so alike that an offset or lost products would look the same.";
  }
}

void FitFusedScales(const Fitting& fitting, Faults& faults) {
  const Grid& grid = fitting.grid;
  const Problem& problem = grid.problem();
  const double window = 2 * Resolution(problem);
  // Reading all of B is worth it only if each column of the grid has a factor of its own.
  const auto rows = std::ssize(grid.rows());
  int64_t inliers = 0;
  std::vector<double> gains;
  for (int64_t c = 0; c < std::ssize(grid.columns()); ++c) {
    GainFit column;
    for (int64_t r = 0; r < rows; ++r) column.Add(grid, fitting.prediction, c * rows + r);
    column.Solve(window);
    inliers += column.inliers;
    gains.push_back(column.gain);
  }
  const auto [least, most] = std::ranges::minmax(gains);
  const bool uniform = most - least <= window * std::abs(most);
  if (inliers < 0.8 * grid.size() ||
      (uniform && (problem.batch == 1 || std::abs(most - 1) <= window)) || problem.batch > 256)
    return;
  std::vector<Segment> segments;
  for (int64_t batch = 0; batch < problem.batch; ++batch) {
    const std::optional<std::vector<Segment>> found = SegmentBatch(fitting, batch);
    if (!found) return;
    segments.insert(segments.end(), found->begin(), found->end());
  }
  const bool by_column = std::ssize(segments) > problem.batch;
  std::vector<std::string> parts;
  std::vector<std::vector<float>> factors(problem.batch, std::vector<float>(problem.n));
  double slack = 0;
  bool varies = false;
  for (const Segment& segment : segments) {
    const bool one = IsNear(segment.fit.gain, segment.fit.error, 1);
    const double gain = one ? 1 : segment.fit.gain;
    // No per-tensor scale is this far off. Such a factor only undoes a scale of byte 0.
    constexpr double kAbsurd = 0x1p100;
    if (std::abs(gain) > kAbsurd) return;
    std::fill_n(factors[segment.batch].begin() + segment.columns.first, segment.columns.count,
                gain);
    slack = std::max(slack, one ? 0 : 4 * segment.fit.error);
    varies |= std::abs(gain - segments.front().fit.gain) > window * std::abs(gain);
    if (parts.size() == 6 || (by_column && segment.batch != grid.batch())) continue;
    parts.push_back(by_column ? fmt::format("{:.4g} in columns {}-{}", gain, segment.columns.first,
                                            segment.columns.end() - 1)
                              : fmt::format("{:.4g} in batch {}", gain, segment.batch));
  }
  if (!varies) return;
  Fault fault = FusedScaleFault(
      "alpha",
      fmt::format("The outputs are off by a factor that is constant within each part: {}.",
                  fmt::join(parts, ", ")),
      [factors](const Position& at, EpilogueInputs& inputs) {
        inputs.alpha *= factors[at.batch][at.column];
      });
  if (!problem.alpha) fault.causes[0].operand.reset();
  fault.apply = [scale = fault.apply, slack](Model& model) {
    scale(model);
    model.slack += slack;
  };
  faults.push_back(fault);
}

}  // namespace fpemu::diagnosis
