// scale-layout: the scales lie where the kernel thinks, but it gives an element the wrong one, in a
// way that no rule for whole blocks describes.
#include <fmt/core.h>

#include "diagnosis/fault.h"

namespace fpemu::diagnosis {
namespace {

void AddIndexings(const Model& model, const Target& target, Faults& faults) {
  const OperandModel& first = *model.operands[target.operands.front()];
  const int64_t block = first.format.block;
  const int64_t blocks = first.stored_scales.columns();
  if (blocks < 2 || model.operands[target.operands.back()]->format.block != block) return;
  const auto add = [&](const std::string& text, const std::string& fix, int run,
                       const std::function<int64_t(int64_t k)>& block_of) {
    faults.push_back(
        {ForOperands(model, target, "sf", {.id = "scale-layout", .text = text, .fix = fix}),
         kScaleIndex, [=](Model& changed) {
           for (const size_t index : target.operands) {
             OperandModel& operand = changed.Edit(index);
             operand.block_of = block_of;
             operand.block_run = run;
           }
         }});
  };
  const std::string divide =
      fmt::format("Element k of a row takes its scale number k / {}.", block);
  const int64_t other = block == 16 ? 32 : 16;
  add(fmt::format(
          "{{}} has a scale for each {} elements, but the kernel steps to the next after {}.",
          block, other),
      divide, kGranule, [=](int64_t k) { return k / other; });
  add(fmt::format(
          "Element k of {{}} gets scale number k % {}: each row of scales is repeated whole.",
          blocks),
      divide + " That is repeat_interleave in PyTorch, and repeat in NumPy.", 1,
      [=](int64_t k) { return k % blocks; });
}

void AddExchanges(const Model& model, const Target& target, Faults& faults) {
  Fault fault = {
      .aspects = target.Aspects(kScalesOfA), .apply = [=](Model& changed) {
        const std::array sources = {changed.operands[0]->scales, changed.operands[1]->scales};
        for (const size_t index : target.operands) changed.Edit(index).scales = sources[1 - index];
      }};
  fault.causes = ForOperands(model, target, "sf",
                             {.id = "scale-layout",
                              .text = "{} gets the scales of the other operand.",
                              .fix = "Check the order of the arguments, and of the two pointers."});
  faults.push_back(fault);
}

Fault ExchangedVectors() {
  return {
      {{.id = "scale-layout",
        .text = "The row-wise scales are exchanged: rows get B's, and columns get A's.",
        .fix = "Check the order of the arguments, also where the kernel transposes the product."}},
      kGain,
      [](Model& changed) {
        changed.Adjust([factors = changed.factors](const Position& at, EpilogueInputs& inputs) {
          inputs.alpha = 1;
          for (const Factor& factor : std::span(factors).first(2)) {
            uint32_t bits = 0;
            const Stored& stored = factor.stored;
            stored.Load(
                stored.site()->Address(stored.StartOf(at.batch, factor.of_a ? at.column : at.row)),
                bits);
            inputs.alpha *= std::bit_cast<float>(bits);
          }
        });
      }};
}

}  // namespace

void AddScaleIndexFaults(const Model& model, Faults& faults) {
  const std::vector<Target> targets = ScaledTargets(model);
  const bool exchangeable = !model.problem.dual() && targets.size() == 3 &&
                            model.operands[0]->format.scale == model.operands[1]->format.scale;
  for (const Target& target : targets) {
    AddIndexings(model, target, faults);
    if (exchangeable) AddExchanges(model, target, faults);
  }
  if (model.factors.size() > 1 && model.factors[1].stored.name() == "sfb")
    faults.push_back(ExchangedVectors());
}

}  // namespace fpemu::diagnosis
