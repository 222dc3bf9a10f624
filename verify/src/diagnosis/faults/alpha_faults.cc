// global-scale and fused-scale: the case's own alphas are misused. Likewise its bias and `acc`.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "diagnosis/fault.h"

namespace fpemu::diagnosis {
namespace {

void AddMisuses(const std::string& name, const std::vector<Alpha>& alphas, Faults& faults) {
  struct Misuse {
    float (*value)(float);
    const char* text;
  };
  static constexpr Misuse kMisuses[] = {
      {[](float) { return 1.0F; }, "is not applied"},
      {[](float x) { return 1 / x; }, "is applied upside down, as a divisor"},
      {[](float x) { return x * x; }, "is applied twice"},
      {[](float x) { return std::bit_cast<float>(Cast(kBf16, x) * 0x10001U >> 16); },
       "is passed as bf16 to code that reads an f32"},
      {[](float x) { return std::bit_cast<float>(std::bit_cast<uint32_t>(x) << 16); },
       "is an f32, but its first two bytes are read as bf16"},
  };
  for (const Misuse& misuse : kMisuses) {
    faults.push_back({{{.id = "global-scale",
                        .operand = name.substr(0, name.find(' ')),
                        .text = fmt::format("The per-tensor scale {} {}.", name, misuse.text),
                        .fix = "Multiply by it once, in f32. ModelOpt stores a multiplier, and "
                               "compressed-tensors its reciprocal."}},
                      kGain,
                      [=](Model& model) {
                        model.Adjust([=](const Position&, EpilogueInputs& inputs) {
                          for (const Alpha alpha : alphas)
                            inputs.*alpha = misuse.value(inputs.*alpha);
                        });
                      },
                      &misuse - kMisuses < 2});
  }
}

// Where the case's alpha varies, the kernel takes one of its values for all.
void AddSharedAlphas(const Problem& problem, Faults& faults) {
  const Placement& placement = problem.alpha.value().placement;
  const bool by_column = placement.column.modes[0].stride != 0;
  if (placement.row.modes[0].stride != 0 || (!by_column && placement.batch_stride == 0)) return;
  std::vector<float> values;
  for (int64_t l = 0; l < (placement.batch_stride == 0 ? 1 : problem.batch); ++l) {
    for (int64_t c = 0; c < (by_column ? problem.n : 1); ++c)
      values.push_back(EpilogueInputsAt(problem, l, 0, c).alpha);
  }
  for (const auto& [which, value] : {std::pair("first", values.front()),
                                     {"largest", std::ranges::max(values)},
                                     {"last", values.back()},
                                     {"smallest", std::ranges::min(values)}}) {
    faults.push_back(FusedScaleFault(
        "alpha",
        fmt::format("The kernel uses the {} value of alpha, {:g}, for all {}.", which, value,
                    by_column ? "columns" : "batches"),
        [value = value](const Position&, EpilogueInputs& inputs) { inputs.alpha = value; }));
    faults.back().common = value == values.front();
  }
}

}  // namespace

Fault FusedScaleFault(const std::string& operand, const std::string& text,
                      const std::function<void(const Position&, EpilogueInputs&)>& change) {
  return {{{.id = "fused-scale",
            .operand = operand,
            .text = text,
            .fix = "Give each fused part its own per-tensor scale, or requantize the parts under a "
                   "shared one."}},
          kGain,
          [=](Model& model) { model.Adjust(change); }};
}

void AddSiblingAlphas(const Siblings& siblings, Faults& faults) {
  const auto alpha_of = [&](size_t group) {
    const TensorMap& tensors = siblings.groups[group].tensors;
    const auto alpha = tensors.find("alpha");
    return alpha != tensors.end() && alpha->second.items() == 1 ? Values(alpha->second)[0] : NAN;
  };
  for (size_t group = 0; group < siblings.groups.size(); ++group) {
    const double ratio = alpha_of(group) / alpha_of(siblings.own);
    if (ratio == 1 || !std::isfinite(ratio)) continue;
    faults.push_back(FusedScaleFault(
        "alpha",
        fmt::format("The kernel uses the alpha of group {}, {:g}.", group, alpha_of(group)),
        [ratio](const Position&, EpilogueInputs& in) {
          in.alpha = static_cast<float>(in.alpha * ratio);
        }));
    faults.back().causes[0].fix = "Index alpha by the group, in the order of the groups' weights.";
  }
}

void AddAlphaFaults(const Model& model, Faults& faults) {
  const Problem& problem = model.problem;
  constexpr Alpha kGate = &EpilogueInputs::alpha1;
  constexpr Alpha kUp = &EpilogueInputs::alpha2;
  if (problem.alpha) {
    AddMisuses("alpha", {&EpilogueInputs::alpha}, faults);
    AddSharedAlphas(problem, faults);
  }
  const auto addend = [&](const std::string& text, const std::function<void(Model&)>& apply) {
    faults.push_back({{{.text = text}}, kAddends, apply});
  };
  if (problem.acc)
    addend("The kernel leaves `acc` out.", [](Model& changed) { changed.problem.acc.reset(); });
  if (problem.bias) {
    const auto biased = [&](const std::string& text, float (*bias)(const EpilogueInputs&)) {
      addend(text, [bias](Model& changed) {
        changed.Adjust([bias](const Position&, EpilogueInputs& in) { in.bias = bias(in); });
      });
    };
    biased("The kernel leaves the bias out.", [](const EpilogueInputs&) { return 0.0F; });
    biased("The kernel adds the bias twice.", [](const EpilogueInputs& in) { return 2 * in.bias; });
    biased("The kernel adds the bias before alpha, not after.",
           [](const EpilogueInputs& in) { return in.alpha * in.bias; });
  }
  if (!problem.dual()) return;
  if (problem.branches[0].alpha) AddMisuses("alpha1", {kGate}, faults);
  if (problem.branches[1].alpha) AddMisuses("alpha2", {kUp}, faults);
  if (problem.branches[0].alpha && problem.branches[1].alpha) {
    AddMisuses("alpha1 (and alpha2)", {kGate, kUp}, faults);
    faults.push_back(
        FusedScaleFault("alpha2", "The kernel uses alpha1 for both products.",
                        [](const Position&, EpilogueInputs& in) { in.alpha2 = in.alpha1; }));
    faults.back().common = true;
    faults.push_back(
        FusedScaleFault("alpha1", "The kernel uses alpha2 for both products.",
                        [](const Position&, EpilogueInputs& in) { in.alpha1 = in.alpha2; }));
    faults.push_back(FusedScaleFault(
        "alpha1", "The kernel exchanges alpha1 and alpha2.",
        [](const Position&, EpilogueInputs& in) { std::swap(in.alpha1, in.alpha2); }));
  }
  AddBranchGains(faults);
}

}  // namespace fpemu::diagnosis
