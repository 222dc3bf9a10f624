// The true values here are f64 products, whose own error is some 2^-29 of that of f32 sums.
#include "drift/study.h"

#include <fmt/core.h>

#include <Eigen/Core>
#include <algorithm>
#include <cmath>

#include "drift/patch.h"
#include "fpemu/emu/reference.h"
#include "fpemu/formats/parallel.h"
#include "judge/comparison.h"

namespace fpemu::drift {
namespace {

constexpr int64_t kUnitProducts = int64_t{1} << 20;  // for each unit
constexpr int64_t kSplitProducts = int64_t{1} << 28;

// One value for each output of a patch.
using Array = Eigen::ArrayXd;

class ErrorTally {
 public:
  void Add(double error) {
    if (!std::isfinite(error)) return;
    ++count_;
    sum_ += error;
    squares_ += error * error;
    largest_ = std::max(largest_, std::abs(error));
  }
  void Add(const Array& errors) {
    for (const double error : errors) Add(error);
  }

  ErrorSize size() const {
    const auto count = static_cast<double>(std::max<int64_t>(count_, 1));
    return {std::sqrt(squares_ / count), largest_, sum_ / count};
  }

 private:
  int64_t count_ = 0;
  double sum_ = 0;
  double squares_ = 0;
  double largest_ = 0;
};

// A * B^T over some of the k elements of each row.
Array Product(const std::vector<double>& a, const std::vector<double>& b, int64_t k, Range part) {
  using Columns = Eigen::Map<const Eigen::MatrixXd>;
  const Eigen::MatrixXd product =
      Columns(b.data(), k, std::ssize(b) / k).middleRows(part.first, part.count).transpose() *
      Columns(a.data(), k, std::ssize(a) / k).middleRows(part.first, part.count);
  return product.reshaped().array();
}

Array InitialSums(const Problem& problem, const Patch& patch) {
  return Array::NullaryExpr(patch.size(),
                            [&](Eigen::Index i) -> double { return AccAt(problem, patch.At(i)); });
}

EpilogueInputs InputsOf(const Problem& problem, const Position& at, const judge::WindowSums& sums,
                        int64_t i) {
  EpilogueInputs inputs = EpilogueInputsAt(problem, at.batch, at.row, at.column);
  inputs.sum = sums.front()[i];
  inputs.sum2 = sums.back()[i];
  return inputs;
}

// K, and the powers of two from 64 to half of it. Every block and step divides those.
std::vector<int64_t> Depths(int64_t k) {
  std::vector<int64_t> depths;
  for (int64_t depth = 64; 2 * depth <= k; depth *= 2) depths.push_back(depth);
  depths.push_back(k);
  return depths;
}

struct Contender {
  Arithmetic arithmetic;
  Plan plan;
  UnitDrift drift;
  ErrorTally error;
  std::vector<ErrorTally> growth;
};

// `own`, then every other unit on its slices of K and with its epilogue.
std::vector<Contender> Contenders(const Problem& problem, const Arithmetic& own) {
  std::vector<Contender> all = {{own, MakePlan(problem, own), {{std::string(own.unit->name)}}}};
  for (const Unit& unit : Units()) {
    Arithmetic other = own;
    other.unit = &unit;
    std::optional<Plan> plan = TryPlan(problem, other);
    if (!plan) {
      other.widen_to.reset();
      other.path.k_width = other.path.k_residue = 0;
      plan = TryPlan(problem, other);
    }
    if (!plan || &unit == own.unit) continue;
    const auto twin = std::ranges::find_if(
        all, [&](const Contender& x) { return x.plan.datapath == plan->datapath; });
    (twin == all.end() ? all.emplace_back(Contender{other, *plan}) : *twin)
        .drift.units.emplace_back(unit.name);
  }
  return all;
}

// The true sums of a patch, by depth and then by branch.
std::vector<std::vector<Array>> TrueSums(const Problem& small, const Array& initial,
                                         const std::vector<int64_t>& depths) {
  const std::vector<double> a = OperandValues(small.a, small.m, small.k);
  std::vector<std::vector<Array>> sums(depths.size());
  for (const Branch& branch : small.branches) {
    const std::vector<double> b = OperandValues(branch.b, small.n, small.k);
    Array running = initial;
    for (size_t d = 0; d < depths.size(); ++d) {
      const int64_t first = d == 0 ? 0 : depths[d - 1];
      running += Product(a, b, small.k, {first, depths[d] - first});
      sums[d].push_back(running);
    }
  }
  return sums;
}

DriftStudy CompareUnits(const Problem& problem, const Arithmetic& own) {
  DriftStudy study = {.depths = Depths(problem.k)};
  const size_t depths = study.depths.size();
  std::vector<Contender> contenders = Contenders(problem, own);
  std::vector<ErrorTally> sizes(depths);
  for (const Patch& patch : SamplePatches(problem, kUnitProducts)) {
    study.sampled += patch.size();
    const Problem small = ExtractPatch(problem, patch);
    const auto truth = TrueSums(small, InitialSums(problem, patch), study.depths);
    for (size_t d = 0; d < depths; ++d) {
      for (const Array& sums : truth[d]) sizes[d].Add(sums);
    }
    std::vector<std::vector<uint32_t>> codes(contenders.size());
    // A patch is too small to share between threads, so each takes a unit.
    ParallelFor(std::ssize(contenders), [&](int64_t c, int /*thread*/) {
      Contender& contender = contenders[c];
      contender.growth.resize(depths);
      const std::unique_ptr<Engine> engine = MakeCpuEngine();
      judge::WindowSums sums(small.branches.size());
      for (size_t d = 0; d < depths; ++d) {
        for (size_t b = 0; b < sums.size(); ++b) {
          sums[b] = PatchSums(small, b, study.depths[d], contender.arithmetic, *engine);
          contender.growth[d].Add(Eigen::ArrayXf::Map(sums[b].data(), patch.size()).cast<double>() -
                                  truth[d][b]);
        }
      }
      for (int64_t i = 0; i < patch.size(); ++i) {
        const EpilogueInputs in = InputsOf(problem, patch.At(i), sums, i);
        contender.error.Add(
            Combine(contender.plan.epilogue, in) -
            TrueOutput(problem, in, truth.back().front()[i], truth.back().back()[i]));
        codes[c].push_back(Finish(contender.plan.epilogue, in));
      }
    });
    const FloatFormat& format = problem.out_format;
    for (size_t c = 1; c < contenders.size(); ++c) {
      UnitDrift& drift = contenders[c].drift;
      for (int64_t i = 0; i < patch.size(); ++i) {
        if (codes[c][i] == codes[0][i]) continue;
        ++drift.differing;
        const double gap = std::abs(Decode(format, codes[c][i]) - Decode(format, codes[0][i]));
        if (std::isfinite(gap)) drift.max_difference = std::max(drift.max_difference, gap);
      }
    }
  }
  for (const ErrorTally& size : sizes) study.rms_sums.push_back(size.size().rms);
  for (Contender& contender : contenders) {
    contender.drift.error = contender.error.size();
    for (const ErrorTally& tally : contender.growth)
      contender.drift.growth.push_back(tally.size().rms);
    study.units.push_back(contender.drift);
  }
  return study;
}

// One output, from the ideal to the real.
struct Stages {
  double unquantized = 0;
  double quantized = 0;
  double accumulated = 0;
  double rounded = 0;
  double got = 0;
};

std::vector<Stages> StagesOf(const Problem& problem, const Sources& sources, const Arithmetic& own,
                             const Patch& patch) {
  const Problem small = ExtractPatch(problem, patch);
  const Range all = {0, small.k};
  const std::vector<double> a = OperandValues(small.a, small.m, small.k);
  const std::vector<double> a_source = sources.Rows(0, patch.batch, patch.rows).value_or(a);
  const std::unique_ptr<Engine> engine = MakeCpuEngine();
  std::vector<Array> quantized;
  std::vector<Array> unquantized;
  judge::WindowSums sums;
  for (size_t i = 0; i < small.branches.size(); ++i) {
    const std::vector<double> b = OperandValues(small.branches[i].b, small.n, small.k);
    quantized.push_back(Product(a, b, small.k, all));
    unquantized.push_back(Product(
        a_source, sources.Rows(i + 1, patch.batch, patch.columns).value_or(b), small.k, all));
    sums.push_back(PatchSums(small, i, small.k, own, *engine));
  }
  const Epilogue epilogue = MakePlan(problem, own).epilogue;
  std::vector<Stages> stages;
  for (int64_t i = 0; i < patch.size(); ++i) {
    const Position at = patch.At(i);
    const EpilogueInputs in = InputsOf(problem, at, sums, i);
    const double acc = AccAt(problem, at);
    stages.push_back({UnquantizedOutput(problem, at, unquantized.front()[i], unquantized.back()[i]),
                      TrueOutput(problem, in, acc + quantized.front()[i], quantized.back()[i]),
                      Combine(epilogue, in), Decode(problem.out_format, Finish(epilogue, in)),
                      Decode(problem.out_format, judge::OutputAt(problem, at))});
  }
  return stages;
}

// Quantization leaves a product much as it was. If it did not, the sources are probably wrong.
std::optional<std::string> DoubtSources(const Array& unquantized, const Array& quantized) {
  const auto ideal = unquantized.matrix();
  const auto real = quantized.matrix();
  if (ideal.size() < 16 || (real - ideal).norm() <= 0.45 * ideal.norm()) return std::nullopt;
  if (std::abs(real.dot(ideal)) > 0.9 * real.norm() * ideal.norm()) {
    return fmt::format(
        "The quantized product is about {:.3g} times that of the sources, and the split counts "
        "this "
        "as quantization. With NVFP4 or plain FP8, alpha must be the product of the per-tensor "
        "scales; multiply a source by any other factor in it.",
        real.dot(ideal) / ideal.squaredNorm());
  }
  return "The quantized product has little in common with that of the sources. Check that they are "
         "the matrices that were quantized, and that the case's layouts are right.";
}

std::optional<ErrorSplit> SplitError(const Problem& problem, const Sources& sources,
                                     Report& report) {
  const std::vector<Patch> patches = SamplePatches(problem, kSplitProducts);
  std::vector<std::vector<Stages>> results(patches.size());
  ParallelFor(std::ssize(patches), [&](int64_t i, int /*thread*/) {
    results[i] = StagesOf(problem, sources, report.arithmetic.arithmetic, patches[i]);
  });
  std::vector<Stages> finite;
  for (const std::vector<Stages>& result : results) {
    std::ranges::copy_if(result, std::back_inserter(finite), [](const Stages& x) {
      return std::isfinite(x.unquantized + x.quantized + x.accumulated + x.rounded + x.got);
    });
  }
  if (finite.empty()) {
    report.warnings.emplace_back(
        "The error was not split: each sampled output, or its unquantized value, is NaN or "
        "infinite.");
    return std::nullopt;
  }
  const auto stage = [&](double Stages::*member) -> Array {
    return Array::NullaryExpr(std::ssize(finite),
                              [&](Eigen::Index i) { return finite[i].*member; });
  };
  const auto size = [](const Array& errors) {
    return ErrorSize{std::sqrt(errors.square().mean()), errors.abs().maxCoeff(), errors.mean()};
  };
  const Array unquantized = stage(&Stages::unquantized);
  const Array quantized = stage(&Stages::quantized);
  const Array accumulated = stage(&Stages::accumulated);
  const Array rounded = stage(&Stages::rounded);
  const Array got = stage(&Stages::got);
  if (const auto doubt = DoubtSources(unquantized, quantized)) report.warnings.push_back(*doubt);
  return ErrorSplit{std::ssize(finite),
                    size(unquantized).rms,
                    size(quantized - unquantized),
                    size(accumulated - quantized),
                    size(rounded - accumulated),
                    size(got - rounded),
                    size(got - unquantized)};
}

}  // namespace

void StudyDrift(const Problem& problem, const Sources& sources, bool wanted, Report& report) {
  if (const auto warning = sources.Warning()) report.warnings.push_back(*warning);
  if (!wanted && !sources.complete()) return;
  DriftStudy study = CompareUnits(problem, report.arithmetic.arithmetic);
  if (sources.complete()) study.split = SplitError(problem, sources, report);
  report.study = std::move(study);
}

}  // namespace fpemu::drift
