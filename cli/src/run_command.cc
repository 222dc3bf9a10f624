// run: a production kernel, perhaps checked in the other GPU API.
#include <algorithm>
#include <cstdio>

#include "case_options.h"
#include "command.h"
#include "fpemu/emu/groups.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/files.h"
#include "fpemu/gpu/cross_check.h"
#include "fpemu/verify/report.h"

namespace fpemu::cli {
namespace {

void Save(const std::string& output, const Case& input, const std::vector<CrossCheck>& runs,
          const TensorMap& outputs) {
  const KernelInfo& kernel = runs.front().kernel;
  for (const CrossCheck& run : runs) {
    if (run.kernel.arithmetic == kernel.arithmetic) continue;
    Fail("a file declares one arithmetic, but the groups need the {} and the {}. Run them apart.",
         kernel.name, run.kernel.name);
  }
  const Case result = WithOutputs(input, kernel.arithmetic, outputs);
  WriteTensors(output, {result.tensors, result.settings.values()});
  for (const auto& [name, out] : outputs) {
    fmt::print("{}: \"{}\" is {}, from the {}, by {}\n", output, name, Describe(out), kernel.name,
               Describe(kernel.arithmetic));
  }
}

// There is a check for each group that has rows.
int Summarize(const Case& input, const std::vector<CrossCheck>& checks, const std::string& device,
              const std::string& checker) {
  if (const std::string& reason = checks.front().copy_reason; !reason.empty()) {
    fmt::print(stderr, "fpemu: the data was copied through the host, because {}\n", reason);
  }
  const std::vector<Case> groups = IsGrouped(input) ? SplitGroups(input) : std::vector{input};
  auto check = checks.begin();
  for (size_t i = 0; i < groups.size(); ++i) {
    if (IsEmptyGroup(groups[i])) continue;
    if (IsGrouped(input)) fmt::print("group {}: ", i);
    const std::string details =
        fmt::format("  kernel: {} ({})\n  arithmetic: {}\n", check->kernel.name, device,
                    Describe(check->kernel.arithmetic));
    fmt::print("{}", ToText(*check++, checker, details));
  }
  return std::ranges::any_of(checks, &CrossCheck::mismatches) ? kFailed : kPassed;
}

int RunOnDevice(const Arguments& arguments) {
  const std::string device = arguments.Get("device").value();
  const std::optional<std::string> checker = arguments.Get("check-with");
  const std::optional<std::string> output = arguments.Get("output");
  if (!output && !checker)
    Fail("run needs -o FILE to save the output, --check-with to check it, or both");
  if (output) RefuseToOverwrite(*output, arguments.All("case"));
  const Case input = CaseOf(arguments);
  if (IsStacked(input))
    Fail("the production kernels take groups with the prefixes 0., 1. and so on.");
  const KernelOptions options = {.portable = arguments.Has("portable"),
                                 .uniform = IsGrouped(input)};
  std::vector<CrossCheck> runs;
  const TensorMap outputs = ComputeOutputs(input, [&](const Case& one) -> TensorMap {
    if (checker) {
      runs.push_back(RunAndCheck(one, device, *checker, options, output.has_value()));
      return {{"out", runs.back().out.value_or(Tensor())}};
    }
    const KernelRun run = RunKernel(one, device, options);
    runs.push_back({run.kernel});
    return {{"out", run.out}};
  });
  if (output) Save(*output, input, runs, outputs);
  return checker ? Summarize(input, runs, device, *checker) : kPassed;
}

}  // namespace

Command RunCommand() {
  return {"run", "Run one of fpemu's GPU kernels, and save or check its output",
          WithCase({{"--device", "DEVICE", "cuda or vulkan, perhaps with a number as in cuda:1",
                     /*required=*/true},
                    {"-o,--output", "FILE", "The case with its `out` and the kernel's arithmetic"},
                    {"--check-with", "DEVICE",
                     "Compare every bit in the other API, on shared device memory"},
                    {"--portable", "",
                     "On CUDA, keep to the instructions that every GPU from Ampere on has"}}),
          RunOnDevice};
}

}  // namespace fpemu::cli
