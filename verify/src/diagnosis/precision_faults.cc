// output-rounding, alpha-rounding and narrow-partials: the right sum, with precision thrown away.
// Such faults are small, so the evidence for them is in single bits rather than in a bound.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "diagnosis/distance.h"
#include "judge/candidates.h"

namespace fpemu {
namespace {

constexpr int kLeastTelling = 6;

// Whether, of the outputs that the fault would change, nearly all have changed that way.
bool IsFavoured(const Fitting& fitting, const Fault& fault) {
  Model model = fitting.model;
  fault.apply(model);
  const Epilogue plain = fitting.model.epilogue();
  const Epilogue faulty = model.epilogue();
  int telling = 0;
  int nearer = 0;
  for (int64_t cell = 0; cell < fitting.grid.size(); ++cell) {
    const auto miss = [&](const Epilogue& epilogue) {
      return std::abs(Decode(epilogue.output, Finish(epilogue, fitting.prediction.inputs[cell])) -
                      fitting.grid.got()[cell]);
    };
    if (fitting.prediction.usable[cell] == 0 || miss(plain) == miss(faulty)) continue;
    ++telling;
    nearer += miss(faulty) < miss(plain) ? 1 : 0;
  }
  return telling >= kLeastTelling && nearer >= 0.9 * telling;
}

class NarrowPaths {
 public:
  explicit NarrowPaths(const Fitting& fitting)
      : fitting_(fitting),
        epilogue_(fitting.model.epilogue()),
        sums_(AllRunningSums(fitting.grid, fitting.model)) {
    for (int64_t cell = 0; cell < fitting.grid.size(); ++cell) {
      const bool unwritten =
          fitting.model.unwritten && fitting.model.unwritten(fitting.grid.At(cell));
      if (!unwritten && !Equal(cell, fitting.prediction.inputs[cell])) telling_.push_back(cell);
    }
  }

  // The share of the outputs unlike the exact sum's that the path reproduces; 0 if it is small.
  double Share(const Path& path) const {
    int64_t hits = 0;
    for (int64_t i = 0; i < std::ssize(telling_); ++i) {
      EpilogueInputs inputs = fitting_.prediction.inputs[telling_[i]];
      inputs.sum = Total(path, 0, telling_[i]);
      if (epilogue_.dual) inputs.sum2 = Total(path, 1, telling_[i]);
      // With an f32 output, the additions of the partials may have come in another order.
      const double got = fitting_.grid.got()[telling_[i]];
      const double gap = std::abs(got - fitting_.prediction.values[telling_[i]]);
      hits += Equal(telling_[i], inputs) || std::abs(Combine(epilogue_, inputs) - got) < 0.01 * gap
                  ? 1
                  : 0;
      if (2 * hits + 4 < i) return 0;
    }
    return hits < kLeastTelling ? 0 : static_cast<double>(hits) / std::ssize(telling_);
  }

  // How well the errors follow those of rounding each partial, which do not depend on the order of
  // the additions. In standard deviations of chance.
  double Correlation(const Path& path) const {
    double products = 0;
    double squares = 0;
    for (int64_t cell = 0; cell < fitting_.grid.size(); ++cell) {
      const Prediction& p = fitting_.prediction;
      if (p.usable[cell] == 0) continue;
      const double rounding = ValueWith(epilogue_, p.inputs[cell], Total(path, 0, cell),
                                        epilogue_.dual ? Total(path, 1, cell) : 0) -
                              p.values[cell];
      // Against the rounded exact result, as the output's own rounding would follow a single
      // partial.
      const double error =
          fitting_.grid.got()[cell] - Decode(epilogue_.output, Finish(epilogue_, p.inputs[cell]));
      const double product =
          rounding * error /
          std::pow(std::abs(p.values[cell]) + std::abs(p.inputs[cell].alpha) * p.spread[cell], 2);
      if (!std::isfinite(product)) continue;
      // The root tames outliers.
      products += std::copysign(std::sqrt(std::abs(product)), product);
      squares += std::abs(product);
    }
    return squares > 0 ? products / std::sqrt(squares) : 0;
  }

  bool HasEvidence() const { return std::ssize(telling_) >= kLeastTelling; }

 private:
  bool Equal(int64_t cell, const EpilogueInputs& inputs) const {
    return SameOutput(epilogue_.output, Finish(epilogue_, inputs), fitting_.grid.code(cell));
  }

  float Total(const Path& path, size_t branch, int64_t cell) const {
    const auto running = sums_[branch].col(cell);
    const int64_t granules = running.size() - 1;
    const int64_t length = path.k_slice == 0 ? granules : path.k_slice / kGranule;
    float total = 0;
    for (int64_t g = 0; g < granules; g += length) {
      total = Join(
          path, g / length, total,
          static_cast<float>(running[std::min(g + length, granules)] - (g == 0 ? 0 : running[g])));
    }
    return total;
  }

  const Fitting& fitting_;
  Epilogue epilogue_;
  std::vector<Eigen::MatrixXd> sums_;
  std::vector<int64_t> telling_;
};

// For these, cuBLAS may split K in multiples of 8 and keep the partial sums in the output's format.
bool HasWideOperands(const Problem& problem) { return problem.a.format.item_bytes() == 2; }

void FitNarrowPartials(const Fitting& fitting, Faults& faults) {
  const Path& declared = fitting.model.arithmetic.path;
  const NarrowPaths paths(fitting);
  if (!paths.HasEvidence()) return;
  std::vector<int64_t> lengths = SliceLengths(fitting.model.problem.k);
  lengths.insert(lengths.begin(), 0);
  if (fitting.model.problem.k > kGranule && !fitting.model.problem.a.format.scaled())
    lengths.push_back(kGranule);
  if (HasWideOperands(fitting.model.problem)) {
    for (const int64_t length : SplitLengths(fitting.model.problem.k)) {
      if (std::ranges::count(lengths, length) == 0) lengths.push_back(length);
    }
  }
  if (declared.k_slice != 0) lengths = {declared.k_slice};
  std::erase_if(lengths, [](int64_t length) { return length % kGranule != 0; });
  std::pair<double, Path> reproduced = {0.7, {}};
  std::pair<double, Path> correlated = {5.5, {}};
  for (const int64_t length : lengths) {
    for (const FloatFormat& format : {kBf16, kF16}) {
      for (const auto& [partial, total] :
           {std::pair(format, kF32), {format, format}, {kF32, format}}) {
        const Path path = {.k_slice = length, .partial = partial, .total = total};
        if (const double share = paths.Share(path); share > reproduced.first)
          reproduced = {share, path};
      }
    }
  }
  if (reproduced.second != Path{}) {
    faults.push_back(NarrowPartialsFault(reproduced.second));
    const Problem& problem = fitting.model.problem;
    if (!HasWideOperands(problem) || problem.out_format == kF32 || reproduced.second.k_slice == 0)
      return;
    faults.back().causes[0].fix += fmt::format(
        " In PyTorch, set torch.backends.cuda.matmul.allow_{}_reduced_precision_reduction to "
        "False.",
        problem.out_format == kF16 ? "fp16" : "bf16");
    return;
  }
  const bool small = std::ranges::count_if(Indices(fitting.grid.size()), [&](int64_t cell) {
                       const Prediction& p = fitting.prediction;
                       return std::abs(fitting.grid.got()[cell] - p.values[cell]) <
                              0.05 * std::abs(p.values[cell]);
                     }) > fitting.grid.size() / 2;
  for (const int64_t length : lengths) {
    if (!small || length == 0 || length * 32 < fitting.model.problem.k) continue;
    for (const FloatFormat& format : {kBf16, kF16}) {
      const Path path = {.k_slice = length, .partial = format};
      if (const double z = paths.Correlation(path); z > correlated.first) correlated = {z, path};
    }
  }
  if (correlated.second == Path{}) return;
  correlated.second.total = correlated.second.partial;
  Fault fault = NarrowPartialsFault(correlated.second);
  fault.causes[0].text = fmt::format(
      "The errors are consistent with slices of {} whose sums are rounded to {} and added in no "
      "fixed order, as atomics do.",
      correlated.second.k_slice, correlated.second.partial.name);
  fault.provable = false;
  faults.push_back(fault);
}

}  // namespace

Fault TruncationFault() {
  return {{{.id = "output-rounding",
            .operand = "out",
            .text = "The output is truncated toward zero, not rounded to nearest.",
            .fix = "Cast with round-to-nearest-even (cvt.rn), not by dropping bits."}},
          kPrecision,
          [](Model& model) { model.arithmetic.out_rounding = Rounding::kTowardZero; },
          true,
          true,
          {{"out_rounding", "zero"}}};
}

Fault AlphaRoundingFault(const Problem& problem, const FloatFormat& format) {
  return {{{.id = "alpha-rounding",
            .operand = problem.alpha ? "alpha" : "alpha1",
            .text = fmt::format("Alpha is rounded to {} before it is applied.", format.name),
            .fix = "Keep per-tensor scales in f32."}},
          kAlphaPrecision,
          [format](Model& model) { model.arithmetic.alpha_format = format; },
          true,
          true,
          {{"alpha_dtype", std::string(format.name)}}};
}

Fault NarrowPartialsFault(const Path& path) {
  const std::string_view narrow = (path.partial != kF32 ? path.partial : path.total).name;
  const std::string text =
      path.k_slice == 0
          ? fmt::format("The sum is narrowed to {} before the epilogue or the last cast.", narrow)
      : path.partial == kF32
          ? fmt::format("The accumulator is rounded to {} after every {} of K.", narrow,
                        path.k_slice)
          : fmt::format("K is split into slices of {}, whose sums are stored {}in {}.",
                        path.k_slice, path.total == kF32 ? "" : "and added ", narrow);
  Fault fault = {{{.id = "narrow-partials",
                   .text = text,
                   .fix = "Keep accumulators and split-K partials in f32 until the last cast."}},
                 kPrecision,
                 [path](Model& model) {
                   model.arithmetic.path = path;
                   model.settings.Set("k_slice", std::to_string(path.k_slice));
                 },
                 true};
  if (path.k_slice != 0) fault.redescription["k_slice"] = std::to_string(path.k_slice);
  if (path.partial != kF32) fault.redescription["partial_dtype"] = path.partial.name;
  if (path.total != kF32) fault.redescription["total_dtype"] = path.total.name;
  return fault;
}

void FitPrecision(const Fitting& fitting, Faults& faults) {
  const Problem& problem = fitting.model.problem;
  const Settings& settings = fitting.model.settings;
  Faults simple;
  if (problem.out_format != kF32 && !settings.Has("out_rounding"))
    simple.push_back(TruncationFault());
  for (const FloatFormat& format : {kBf16, kF16}) {
    const bool scaled =
        problem.alpha || problem.branches.front().alpha || problem.branches.back().alpha;
    if (scaled && !settings.Has("alpha_dtype"))
      simple.push_back(AlphaRoundingFault(problem, format));
  }
  std::ranges::copy_if(simple, std::back_inserter(faults),
                       [&](const Fault& fault) { return IsFavoured(fitting, fault); });
  if (!settings.Has("partial_dtype") && !settings.Has("total_dtype"))
    FitNarrowPartials(fitting, faults);
}

}  // namespace fpemu
