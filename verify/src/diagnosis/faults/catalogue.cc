#include <fmt/format.h>

#include <algorithm>

#include "diagnosis/fault.h"

namespace fpemu::diagnosis {

uint32_t Target::Aspects(Aspect of_a) const {
  return (operands.front() == 0 ? of_a : 0U) | (operands.back() > 0 ? of_a << 1 : 0U);
}

std::vector<Target> Targets(const Model& model) {
  if (!model.problem.dual()) return {{{1}, "B"}, {{0}, "A"}, {{0, 1}, "A and B"}};
  return {{{1}, "B1"}, {{2}, "B2"}, {{1, 2}, "B"}, {{0}, "A"}, {{0, 1, 2}, "A and B"}};
}

std::vector<Target> ScaledTargets(const Model& model) {
  std::vector<Target> targets = Targets(model);
  std::erase_if(targets, [&](const Target& target) {
    return target.title.size() == 2 || std::ranges::any_of(target.operands, [&](size_t i) {
             return !model.operands[i]->format.scaled() ||
                    !model.operands[i]->stored_scales.in_memory;
           });
  });
  return targets;
}

std::vector<Cause> ForOperands(const Model& model, const Target& target, const std::string& prefix,
                               const Cause& cause) {
  std::vector<Cause> causes;
  for (const size_t operand : target.operands) {
    if (operand == 2 && target.operands.size() > 1) continue;
    causes.push_back(cause);
    causes.back().operand = prefix + model.operands[operand]->stored_codes.name();
    const std::string title = operand == 0                   ? "A"
                              : target.operands.front() == 0 ? "B"
                                                             : target.title;
    causes.back().text = fmt::format(fmt::runtime(cause.text), title);
  }
  return causes;
}

Fault Together(const Fault& first, const Fault& second) {
  Fault both = first;
  both.causes.insert(both.causes.end(), second.causes.begin(), second.causes.end());
  both.aspects |= second.aspects;
  both.apply = [x = first.apply, y = second.apply](Model& model) {
    x(model);
    y(model);
  };
  both.common = false;
  both.provable &= second.provable;
  both.redescription.insert(second.redescription.begin(), second.redescription.end());
  if (first.redescription.empty() || second.redescription.empty()) both.redescription.clear();
  both.bits = std::max(first.bits, second.bits) + 1;
  return both;
}

Faults Catalogue(const Model& model) {
  Faults faults;
  AddAlphaFaults(model, faults);
  AddLayoutFaults(model, faults);
  AddOrderFaults(model, faults);
  AddGateFaults(model, faults);
  AddOtherRecipes(model, faults);
  AddDecodeFaults(model, faults);
  AddFloatScaleFaults(model, faults);
  AddOverrunFaults(model, faults);
  AddShardFaults(model, faults);
  AddScaleIndexFaults(model, faults);
  return faults;
}

}  // namespace fpemu::diagnosis
