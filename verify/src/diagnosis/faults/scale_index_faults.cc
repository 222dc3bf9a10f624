// scale-layout: the scales lie where the kernel thinks, but it gives an element the wrong one.
#include <fmt/core.h>

#include "diagnosis/fault.h"

namespace fpemu::diagnosis {
namespace {

void AddIndexings(const Model& model, const Target& target, Faults& faults) {
  const OperandModel& first = *model.operands[target.operands.front()];
  const int64_t block = first.format.block;
  const int64_t blocks = first.stored_scales.columns;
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
  add("The kernel uses only every other scale of {}, each for two blocks.", divide, kGranule,
      [=](int64_t k) { return k / (2 * block) * 2; });
  for (const int64_t tile : {32, 64, 128, 256}) {
    if (tile >= model.problem.k) break;
    add(fmt::format("Every {0} elements of K get the scales of {{}}'s first {0}.", tile),
        "Advance the pointer to the scales in the K loop, along with that to the data.", kGranule,
        [=](int64_t k) { return k % tile / block; });
    if (tile < 64 || 2 * tile >= model.problem.k) continue;
    add(fmt::format("Each tile of {} along K gets {{}}'s scales of the tile before it.", tile),
        "Load the scales in the same stage of the pipeline as their data.", kGranule,
        [=](int64_t k) { return (k < tile ? k : k - tile) / block; });
  }
  add(fmt::format(
          "Element k of {{}} gets scale number k % {}: each row of scales is repeated whole.",
          blocks),
      divide + " That is repeat_interleave in PyTorch, and repeat in NumPy.", 1,
      [=](int64_t k) { return k % blocks; });
}

void AddExchanges(const Model& model, const Target& target, Faults& faults) {
  const std::vector<RowSource> sources = {model.operands[0]->scales, model.operands[1]->scales};
  Fault fault = {.aspects = target.Aspects(kScalesOfA), .apply = [=](Model& changed) {
                   for (const size_t index : target.operands)
                     changed.Edit(index).scales = sources[1 - index];
                 }};
  fault.causes = ForOperands(model, target, "sf",
                             {.id = "scale-layout",
                              .text = "{} gets the scales of the other operand.",
                              .fix = "Check the order of the arguments, and of the two pointers."});
  faults.push_back(fault);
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
}

}  // namespace fpemu::diagnosis
