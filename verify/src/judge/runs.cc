#include "judge/runs.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "fpemu/formats/error.h"
#include "judge/comparison.h"
#include "text.h"

namespace fpemu::judge {
namespace {

struct Run {
  std::string name;
  Case input;
  Report report;
};

// What each run wrote, in the order of the outputs.
std::vector<Tensor> OutputsOf(const std::vector<Run>& runs) {
  std::vector<Tensor> outputs;
  for (const Run& run : runs) {
    const Problem problem = Resolve(run.input);
    const Placement& from = problem.out.value().placement;
    Tensor view = problem.out.value().tensor;
    view.shape = {problem.batch, problem.m, problem.n};
    view.strides = {from.batch_stride, from.row.modes[0].stride, from.column.modes[0].stride};
    outputs.push_back(Contiguous(view));
  }
  return outputs;
}

uint32_t CodeAt(const Tensor& tensor, int64_t i) {
  return LoadItem(tensor.data + i * tensor.item_bytes(), tensor.item_bytes());
}

// An output on which two runs differ by a good part of one's error, or of the outputs' own size.
std::optional<std::string> FindDisagreement(const std::vector<Run>& runs,
                                            const std::vector<Tensor>& outputs) {
  const Report& first = runs.front().report;
  const FloatFormat& format = first.out_format;
  const auto compare = [&](size_t x, size_t y, int64_t i,
                           double room) -> std::optional<std::string> {
    const double one = Decode(format, CodeAt(outputs[x], i));
    const double other = Decode(format, CodeAt(outputs[y], i));
    if (SameOutput(format, CodeAt(outputs[x], i), CodeAt(outputs[y], i)) ||
        std::abs(one - other) <= room)
      return std::nullopt;
    return fmt::format("[{}, {}] is {:g} in \"{}\" and {:g} in \"{}\"", i / first.n % first.m,
                       i % first.n, one, runs[x].name, other, runs[y].name);
  };
  for (size_t x = 0; x < runs.size(); ++x) {
    const Report& report = runs[x].report;
    for (size_t y = 0; y < runs.size() && report.verdict == Verdict::kWrong; ++y) {
      for (const WorstOutput& worst : report.drift.worst) {
        const int64_t i = (worst.at.batch * first.m + worst.at.row) * first.n + worst.at.column;
        if (auto found = compare(
                x, y, i, std::isfinite(worst.got) ? 0.25 * std::abs(worst.got - worst.exact) : 0))
          return found;
      }
    }
  }
  // Beside a fault that strikes every run, the worst outputs are no guide.
  if (std::ranges::any_of(runs,
                          [](const Run& run) { return run.report.verdict != Verdict::kWrong; }))
    return std::nullopt;
  double squares = 0;
  for (int64_t i = 0; i < first.outputs; ++i) {
    const double value = Decode(format, CodeAt(outputs[0], i));
    squares += std::isfinite(value) ? value * value : 0;
  }
  for (size_t y = 1; y < runs.size(); ++y) {
    for (int64_t i = 0; i < first.outputs; ++i) {
      const double size =
          std::abs(Decode(format, CodeAt(outputs[0], i))) + std::sqrt(squares / first.outputs);
      if (auto found = compare(0, y, i, 0.05 * size)) return found;
    }
  }
  return std::nullopt;
}

// The case with, for each output, a value that two runs share.
Case Consensus(const Case& run, const std::vector<Tensor>& outputs) {
  const Problem problem = Resolve(run);
  const NewTensor agreed(outputs[0].dtype, problem.out_shape);
  const int bytes = agreed.tensor.item_bytes();
  for (int64_t i = 0; i < problem.outputs(); ++i) {
    const auto votes = [&](const Tensor& x) {
      return std::ranges::count(outputs, CodeAt(x, i),
                                [&](const Tensor& y) { return CodeAt(y, i); });
    };
    const int64_t offset = problem.out_placement.Offset(i / problem.n / problem.m,
                                                        i / problem.n % problem.m, i % problem.n);
    StoreItem(agreed.data + offset * bytes, bytes,
              CodeAt(*std::ranges::max_element(outputs, {}, votes), i));
  }
  Case consensus = run;
  consensus.tensors["out"] = agreed.tensor;
  return consensus;
}

}  // namespace

bool IsFurtherRun(const std::string& name) {
  const size_t digits = name.starts_with("out_") || name.starts_with("out.") ? 4 : 3;
  return name.starts_with("out") && name.size() > digits &&
         name.find_first_not_of("0123456789", digits) == std::string::npos;
}

Report JudgeRuns(const Case& input,
                 const std::function<Report(const Case&, bool diagnose)>& judge) {
  Case single = input;
  std::erase_if(single.tensors, [](const auto& entry) { return IsFurtherRun(entry.first); });
  if (single.tensors.size() == input.tensors.size()) return judge(input, true);
  std::vector<Run> runs;
  for (const auto& [name, tensor] : input.tensors) {
    if (name != "out" && !IsFurtherRun(name)) continue;
    single.tensors["out"] = tensor;
    try {
      runs.push_back({name, single, judge(single, false)});
    } catch (const Error& error) {
      Fail("with \"{}\" as the output: {}", name, error.what());
    }
  }
  const Run& worst = *std::ranges::max_element(runs, {}, [](const Run& run) {
    return std::pair(run.report.verdict, run.report.out_of_bound);
  });
  Report report = worst.report.verdict == Verdict::kWrong ? judge(worst.input, true) : worst.report;
  report.warnings.push_back(
      fmt::format("Of {} runs, this report is on the worst, \"{}\".", runs.size(), worst.name));
  const std::vector<Tensor> outputs = OutputsOf(runs);
  const std::optional<std::string> example = FindDisagreement(runs, outputs);
  if (!example) return report;
  // A cause that fits one run's damage is no cause of damage that changes. What the runs have in
  // common may have one.
  if (runs.size() > 2) {
    report.causes = judge(Consensus(worst.input, outputs), true).causes;
  } else {
    for (Cause& cause : report.causes) cause.confirmed &= cause.id == "bad-input";
  }
  report.causes.insert(
      report.causes.begin(),
      {.id = "race",
       .text = fmt::format("The runs differ by more than any order of addition explains: {}. That "
                           "is a race, or memory that nothing wrote.",
                           *example),
       .fix = "Look for a missing barrier or fence, or for shared memory that is reused too early; "
              "compute-sanitizer's racecheck and initcheck help."});
  return report;
}

}  // namespace fpemu::judge
