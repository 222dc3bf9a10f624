// run: a production kernel, perhaps checked in the other GPU API.
#include <cstdio>

#include "case_options.h"
#include "command.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/files.h"
#include "fpemu/gpu/cross_check.h"
#include "fpemu/verify/report.h"

namespace fpemu::cli {
namespace {

void Save(const std::string& output, const Case& input, const KernelRun& run) {
  const Case result = WithRun(input, run);
  WriteTensors(output, {result.tensors, result.settings.values()});
  fmt::print("{}: \"out\" is {}, from the {}, by {}\n", output, Describe(run.out), run.kernel.name,
             Describe(run.kernel.arithmetic));
}

int Summarize(const CrossCheck& check, const std::string& device, const std::string& checker) {
  if (!check.copy_reason.empty()) {
    fmt::print(stderr, "fpemu: the data was copied through the host, because {}\n",
               check.copy_reason);
  }
  const std::string kernel = fmt::format("  kernel: {} ({})\n  arithmetic: {}\n", check.kernel.name,
                                         device, Describe(check.kernel.arithmetic));
  if (!check.first) {
    fmt::print("bit-exact: {} reproduces all {} outputs in every bit\n{}", checker, check.outputs,
               kernel);
    return kPassed;
  }
  const auto& [at, found, expected] = *check.first;
  fmt::print("wrong: {} gives other bits for {} of {} outputs\n{}", checker, check.mismatches,
             check.outputs, kernel);
  fmt::print(
      "The first is in batch {}, row {}, column {}: the kernel wrote {:#x}, not {:#x}.\n"
      "To find the cause, save the run with -o and give it to `fpemu verify`.\n",
      at.batch, at.row, at.column, found, expected);
  return kFailed;
}

int Run(const Arguments& arguments) {
  const std::string device = arguments.Get("device").value();
  const std::optional<std::string> checker = arguments.Get("check-with");
  const std::optional<std::string> output = arguments.Get("output");
  if (!output && !checker)
    Fail("run needs -o FILE to save the output, --check-with to check it, or both");
  if (output) RefuseToOverwrite(*output, arguments.All("case"));
  const Case input = CaseOf(arguments);
  const KernelOptions options = {.portable = arguments.Has("portable")};
  if (!checker) {
    Save(*output, input, RunKernel(input, device, options));
    return kPassed;
  }
  const CrossCheck check = RunAndCheck(input, device, *checker, options, output.has_value());
  if (output) Save(*output, input, {check.kernel, check.out.value()});
  return Summarize(check, device, *checker);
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
          Run};
}

}  // namespace fpemu::cli
