// gate-up and activation: the dual GEMM's halves are confused, or gated in another way.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "diagnosis/fault.h"
#include "fpemu/formats/names.h"

namespace fpemu::diagnosis {
namespace {

// Rows are numbered through the fused matrix [B1; B2].
struct Mixing {
  std::function<int64_t(int64_t branch, int64_t row)> source;
  std::string text;
  bool common = false;
};

std::vector<Mixing> Mixings(int64_t n) {
  std::vector<Mixing> mixings = {
      {[n](int64_t branch, int64_t row) { return (1 - branch) * n + row; }, "exchanges gate and up",
       true}};
  for (const int64_t run : {1, 8, 16, 32, 64, 128}) {
    if (n % run != 0 || n == run) continue;
    const std::string runs = run == 1 ? "row by row" : fmt::format("in runs of {} rows", run);
    for (const int64_t flip : {0, 1}) {
      const std::string first = flip == 0 ? "" : ", up first";
      mixings.push_back(
          {[=](int64_t branch, int64_t row) {
             return (row / run * 2 + (branch ^ flip)) * run + row % run;
           },
           fmt::format("takes gate and up to alternate {}{}, but they are two halves", runs, first),
           run == 1 && flip == 0});
    }
    mixings.push_back(
        {[=](int64_t branch, int64_t row) {
           const int64_t fused = branch * n + row;
           return fused / run % 2 * n + fused / (2 * run) * run + fused % run;
         },
         fmt::format("takes gate and up to be two halves, but they alternate {}", runs)});
  }
  return mixings;
}

void AddMixings(const Model& model, Faults& faults) {
  const int64_t n = model.problem.n;
  const bool scaled =
      model.operands[1]->scale_block() != 0 && model.operands[2]->scale_block() != 0;
  for (const Mixing& mixing : Mixings(n)) {
    // Which of data (1), scales (2) and alphas (4) move.
    for (const int moved : {3, 7, 1, 2}) {
      const bool exchanges = mixing.source(0, 0) == n && mixing.source(1, 0) == 0;
      if ((!scaled && moved < 3) || (moved == 7 && !(exchanges && model.problem.branches[0].alpha)))
        continue;
      const auto apply = [=](Model& changed) {
        const std::array before = {changed.operands[1], changed.operands[2]};
        for (const int64_t branch : {0, 1}) {
          const auto mixed = [&](RowSource OperandModel::*member) -> RowSource {
            return [=](int64_t batch, int64_t row, std::span<uint32_t> items) {
              const int64_t source = mixing.source(branch, row);
              return (*before[source / n].*member)(batch, source % n, items);
            };
          };
          OperandModel& operand = changed.Edit(branch + 1);
          if ((moved & 1) != 0) operand.codes = mixed(&OperandModel::codes);
          if ((moved & 2) != 0 && scaled) operand.scales = mixed(&OperandModel::scales);
        }
        if (moved == 7)
          changed.Adjust(
              [](const Position&, EpilogueInputs& in) { std::swap(in.alpha1, in.alpha2); });
      };
      faults.push_back(
          {{{.id = "gate-up",
             .operand = moved == 2 ? "sfb1" : "b1",
             .text = fmt::format("The kernel {}{}.", mixing.text,
                                 moved == 1   ? ", in the data only"
                                 : moved == 2 ? ", in the scales only"
                                              : ""),
             .fix = "The activation goes on B1, the gate. Reorder data and scales alike, once."}},
           kBranches,
           apply,
           mixing.common && moved == 3});
    }
  }
}

void AddActivations(const Model& model, Faults& faults) {
  const Activation own = model.problem.activation;
  const Activation plain;
  std::vector<Activation> seen = {own};
  for (const float limit : {own.limit, plain.limit, 7.0F, 10.0F}) {
    for (const float slope : {own.slope, plain.slope, 1.702F}) {
      for (const float shift : {own.shift, 1 - own.shift}) {
        const Activation other = {slope, limit, shift};
        if (std::ranges::count(seen, other) > 0) continue;
        seen.push_back(other);
        std::vector<std::string> changes;
        if (limit != own.limit)
          changes.push_back(std::isinf(limit) ? "does not clamp"
                                              : fmt::format("clamps at {:g}", limit));
        if (slope != own.slope)
          changes.push_back(fmt::format("has {:g} inside the sigmoid, not {:g}", slope, own.slope));
        if (shift != own.shift)
          changes.emplace_back(shift != 0 ? "adds 1 to the up branch"
                                          : "does not add 1 to the up branch");
        Fault fault = {
            {{.id = "activation",
              .text = fmt::format("The kernel's activation {}.", ListNames(changes, "and")),
              .fix = "Pass the model's limit, slope and shift through to this back end."}},
            kActivation,
            [other](Model& changed) { changed.problem.activation = other; },
            changes.size() == 1 && (std::isinf(limit) || limit == own.limit)};
        // No setting takes a limit away again.
        if (!std::isinf(limit) || (shift == 0 && !model.settings.Has(key::kActivationLimit))) {
          fault.redescription["activation"] = shift != 0          ? "swiglu_oai"
                                              : std::isinf(limit) ? "silu"
                                                                  : "silu_clamped";
          if (!std::isinf(limit)) fault.redescription["activation_limit"] = fmt::to_string(limit);
          if (slope != (shift != 0 ? 1.702F : 1) || model.settings.Has(key::kActivationSlope))
            fault.redescription["activation_slope"] = fmt::to_string(slope);
        }
        faults.push_back(fault);
      }
    }
  }
}

// Another function in place of the case's, or none, or one that a single product does not name.
void AddFunctions(const Model& model, Faults& faults) {
  const Problem& problem = model.problem;
  const auto add = [&](const std::string& text, const std::function<void(Problem&)>& change) {
    return &faults.emplace_back(
        Fault{{{.id = "activation",
                .text = text,
                .fix = "Pass the model's activation through to this back end."}},
              kActivation,
              [change](Model& changed) { change(changed.problem); },
              problem.dual() || problem.activates});
  };
  if (problem.activates)
    add("The kernel applies no activation.", [](Problem& changed) { changed.activates = false; });
  for (const char* name : {"silu", "gelu", "gelu_tanh", "relu", "relu2"}) {
    const Activation other = ActivationOf(Settings().Set("activation", name));
    if ((problem.dual() || problem.activates) && other.function == problem.activation.function)
      continue;
    add(fmt::format("The kernel's activation is {}.", name), [other](Problem& changed) {
      changed.activation = other;
      changed.activates = !changed.dual();
    })->redescription["activation"] = name;
  }
}

}  // namespace

void AddGateFaults(const Model& model, Faults& faults) {
  AddFunctions(model, faults);
  if (!model.problem.dual()) return;
  if (model.problem.activation.function == Activation::Function::kSigmoid)
    AddActivations(model, faults);
  AddMixings(model, faults);
}

}  // namespace fpemu::diagnosis
