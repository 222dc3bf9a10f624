#include "fpemu/emu/host_steps.h"

#include <algorithm>
#include <utility>

#include "fpemu/emu/resident.h"
#include "fpemu/emu/selection.h"
#include "fpemu/formats/float_environment.h"
#include "fpemu/formats/parallel.h"
#include "promoted_sums.h"

namespace fpemu {
namespace {

class HostStepEngine : public Engine {
 public:
  explicit HostStepEngine(std::unique_ptr<Engine> inner) : inner_(std::move(inner)) {}

  std::string device() const override { return inner_->device(); }
  const Unit* card() const override { return inner_->card(); }
  int64_t redone() const override { return inner_->redone(); }
  int64_t fallbacks() const override { return inner_->fallbacks(); }
  Resident* resident() override { return inner_->resident(); }

  void Run(const Problem& problem, const Arithmetic& arithmetic, const Window& window,
           std::span<uint32_t> codes) override {
    if (IsOnDevice(problem) && resident() == nullptr) throw NeedsHost();
    if (!HasHostSteps(problem, arithmetic) || inner_->TakesSteps(problem, arithmetic))
      return inner_->Run(problem, arithmetic, window, codes);
    const FloatEnvironment environment;
    MakePlan(problem, arithmetic);  // refuses in the terms of the whole case
    if (arithmetic.preparation != Preparation{})
      return RunPrepared(problem, arithmetic, window, codes);
    RunEpilogue(Extract(problem, Selection::Of(window)), arithmetic, codes);
  }

 private:
  void RunPrepared(const Problem& problem, Arithmetic arithmetic, const Window& window,
                   std::span<uint32_t> codes) {
    // Alpha is shared out between A and B by the values in its first row and column, so every
    // window takes those along.
    Selection selection = Selection::Of(window);
    selection.rows.insert(selection.rows.begin(), 0);
    selection.columns.insert(selection.columns.begin(), 0);
    const Problem part =
        Prepared(Extract(problem, selection), std::exchange(arithmetic.preparation, {}));
    Run(part, arithmetic, {{0, part.batch}, {1, part.m - 1}, {1, part.n - 1}}, codes);
  }

  void RunEpilogue(const Problem& part, const Arithmetic& arithmetic, std::span<uint32_t> codes) {
    std::vector<std::vector<float>> sums;
    for (size_t branch = 0; branch < part.branches.size(); ++branch) {
      sums.push_back(arithmetic.scales_slices
                         ? ScaledSlices(part, branch, arithmetic)
                         : Sums(SumsOnly(part, branch), arithmetic, arithmetic.path));
    }
    const Epilogue epilogue = MakePlan(part, arithmetic).epilogue;
    if (!part.dual() && !part.alpha && !part.bias && !epilogue.intermediates) {
      std::ranges::transform(sums.front(), codes.begin(), [&](float sum) {
        return Cast(epilogue.output, sum, epilogue.rounding);
      });
      return;
    }
    ForEachOutput(part, [&](int64_t i, EpilogueInputs inputs) {
      for (size_t branch = 0; arithmetic.scales_slices && branch < sums.size(); ++branch)
        inputs.*AlphaOf(part, branch) = 1;
      inputs.sum = sums.front()[i];
      inputs.sum2 = sums.back()[i];
      codes[i] = Finish(epilogue, inputs);
    });
  }

  // The totals of a branch in which each partial sum is multiplied by alpha before it is stored.
  std::vector<float> ScaledSlices(const Problem& part, size_t branch,
                                  const Arithmetic& arithmetic) {
    const Path& path = arithmetic.path;
    const int64_t length = path.SliceLength(part.k);
    const int64_t accumulators = path.Accumulators(part.k);
    const Path one_accumulator = {
        .k_slice = length, .k_ways = 1, .k_width = path.k_width, .k_residue = path.k_residue};
    Problem product = SumsOnly(part, branch);
    std::vector<float> totals(part.outputs());
    for (int64_t index = 0; index < accumulators; ++index) {
      std::vector<Range> slices;
      for (int64_t first = index * length; first < part.k; first += accumulators * length)
        slices.push_back({first, std::min(length, part.k - first)});
      const std::vector<float> partials =
          Sums(AlongK(product, slices), arithmetic, one_accumulator);
      ForEachOutput(part, [&](int64_t i, const EpilogueInputs& inputs) {
        const float alpha = RoundTo(arithmetic.alpha_format, inputs.*AlphaOf(part, branch));
        totals[i] = Join(path, index, totals[i], alpha * partials[i]);
      });
      product.acc.reset();  // it seeds the first accumulator only
    }
    return totals;
  }

  std::vector<float> Sums(const Problem& product, const Arithmetic& arithmetic, const Path& path) {
    const Arithmetic bare = {arithmetic.unit, arithmetic.widen_to, arithmetic.accumulator, path};
    if (const int64_t block = FloatScaleBlock(product); block != 0) {
      return PromotedSums(product, bare, {block, arithmetic.scale_order, arithmetic.fused_epilogue},
                          *inner_);
    }
    return RunSums(product, bare, *inner_);
  }

  template <typename Visit>
  static void ForEachOutput(const Problem& part, const Visit& visit) {
    ParallelFor(part.batch * part.m, [&](int64_t line, int /*thread*/) {
      for (int64_t c = 0; c < part.n; ++c)
        visit(line * part.n + c, EpilogueInputsAt(part, line / part.m, line % part.m, c));
    });
  }

  std::unique_ptr<Engine> inner_;
};

}  // namespace

bool HasHostSteps(const Problem& problem, const Arithmetic& arithmetic) {
  return arithmetic.preparation != Preparation{} || arithmetic.scales_slices ||
         arithmetic.alpha_format == kTf32 || FloatScaleBlock(problem) != 0 ||
         EpilogueOf(problem, arithmetic).intermediates;
}

std::unique_ptr<Engine> WithHostSteps(std::unique_ptr<Engine> inner) {
  return std::make_unique<HostStepEngine>(std::move(inner));
}

std::vector<double> BareSums(const Problem& problem, size_t branch, Arithmetic arithmetic,
                             Engine& engine) {
  arithmetic.intermediates = {};
  Problem product = SumsOnly(problem, branch);
  if (arithmetic.scales_slices || arithmetic.preparation.folds_alpha)
    product.alpha = problem.dual() ? problem.branches[branch].alpha : problem.alpha;
  const std::vector<float> results = RunSums(product, arithmetic, engine);
  std::vector<double> sums(results.begin(), results.end());
  for (int64_t i = 0; product.alpha && i < product.outputs(); ++i) {
    const int64_t line = i / product.n;
    const float alpha =
        EpilogueInputsAt(product, line / product.m, line % product.m, i % product.n).alpha;
    sums[i] /= RoundTo(arithmetic.alpha_format, alpha);
  }
  return sums;
}

std::vector<float> RunSums(const Problem& product, const Arithmetic& arithmetic, Engine& engine) {
  std::vector<float> sums(product.outputs());
  engine.Run(product, arithmetic, WholeOutput(product),
             {reinterpret_cast<uint32_t*>(sums.data()), sums.size()});
  return sums;
}

}  // namespace fpemu
