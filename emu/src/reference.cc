#include "fpemu/emu/reference.h"

#include <algorithm>
#include <bit>

#include "fpemu/emu/dot.h"
#include "fpemu/emu/host_steps.h"
#include "fpemu/emu/row_reader.h"
#include "fpemu/formats/parallel.h"

namespace fpemu {
namespace {

class ReferenceEngine : public Engine {
 public:
  std::string device() const override { return "cpu"; }

  void Run(const Problem& problem, const Arithmetic& arithmetic, const Window& window,
           std::span<uint32_t> codes) override {
    const Plan plan = MakePlan(problem, arithmetic);
    const RowReader a(problem.a, plan.datapath.a, problem.k);
    std::vector<RowReader> b;
    b.reserve(problem.branches.size());
    for (const Branch& branch : problem.branches)
      b.emplace_back(branch.b, plan.datapath.b, problem.k);
    ParallelFor(window.lines(), [&](int64_t line, int /*thread*/) {
      Position at = window.LineStart(line);
      const std::vector<Unpacked> row = a.Read(at.batch, at.row);
      for (int64_t i = 0; i < window.columns.count; ++i, ++at.column) {
        const auto sum = [&](const RowReader& reader) {
          return ReferenceSum(plan.datapath, plan.path, row, reader.Read(at.batch, at.column),
                              AccAt(problem, at));
        };
        EpilogueInputs inputs = EpilogueInputsAt(problem, at.batch, at.row, at.column);
        inputs.sum = sum(b.front());
        if (problem.dual()) inputs.sum2 = sum(b.back());
        codes[line * window.columns.count + i] = Finish(plan.epilogue, inputs);
      }
    });
  }
};

}  // namespace

float ReferenceSum(const Datapath& datapath, const Path& path, std::span<const Unpacked> a,
                   std::span<const Unpacked> b, float acc, float factor) {
  return Dot(datapath, path, a.data(), b.data(), std::ssize(a), acc, factor);
}

float PromotedSum(const Problem& problem, size_t branch, const Position& at, const Plan& plan,
                  std::span<const Unpacked> a, std::span<const Unpacked> b, float factor) {
  const auto scale = [&](const Operand& operand, int64_t row, int64_t k) {
    return operand.float_scales ? operand.float_scales->At(at.batch, row, k) : 1.0F;
  };
  const int64_t length = plan.promotion.Length(plan.path);
  const auto promote = [&](float total, int64_t first) {
    const int64_t count = std::min(length, problem.k - first);
    const float partial = ReferenceSum(plan.datapath, Promotion::Within(plan.path),
                                       a.subspan(first, count), b.subspan(first, count), 0);
    return plan.promotion.Add(total, partial, scale(problem.a, at.row, first),
                              scale(problem.branches[branch].b, at.column, first));
  };
  return Promotion::Sum(plan.promotion.Across(plan.path), length, problem.k, AccAt(problem, at),
                        factor, promote);
}

float AccAt(const Problem& problem, const Position& at) {
  return problem.acc ? std::bit_cast<float>(problem.acc->At(at.batch, at.row, at.column)) : 0;
}

std::unique_ptr<Engine> MakeReferenceEngine() {
  return WithHostSteps(std::make_unique<ReferenceEngine>());
}

}  // namespace fpemu
