#include "case_options.h"
#include "command.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/names.h"
#include "fpemu/gpu/selftest.h"
#include "progress_bar.h"

namespace fpemu::cli {
namespace {

int RunSelfTest(const Arguments& arguments) {
  SelfTestOptions options;
  options.outputs = WholeNumber(arguments, "outputs", options.outputs);
  options.seed = WholeNumber(arguments, "seed", 0);
  const SelfTestReport report =
      SelfTest(arguments.Get("device").value_or("cuda"), options, ProgressBar().progress());
  constexpr std::string_view kRow = "{:<48}{:<15}{:>12}{:>12}  {}\n";
  fmt::print("{}\n\n", report.card);
  fmt::print(kRow, "instruction", "unit", "outputs", "mismatches", "pins down");
  int64_t outputs = 0;
  int64_t mismatches = 0;
  for (const InstructionCheck& check : report.checks) {
    fmt::print(kRow, check.instruction, check.unit, check.outputs, check.mismatches,
               check.pinned.empty() ? "-" : ListNames(check.pinned, "and"));
    for (const std::string& example : check.examples) fmt::print("    {}\n", example);
    outputs += check.outputs;
    mismatches += check.mismatches;
  }
  if (report.is_simulated) {
    fmt::print(
        "\nSimulated, not run on a card: {} of {} outputs differ. The simulator computes with the "
        "model,\nso this checks the test's own kernels, and confirms nothing about hardware.\n",
        mismatches, outputs);
  } else if (mismatches == 0) {
    fmt::print("\nThe model holds on this card: all {} outputs have its bits.\n", outputs);
  } else {
    fmt::print("\nThe model does not hold on this card: {} of {} outputs differ.\n", mismatches,
               outputs);
  }
  if (report.has_block_scales && !report.is_simulated)
    fmt::print("fpemu's authors have run the kernels for block scales only in the simulator.\n");
  if (!report.untested.empty()) fmt::print("Not tested: {}.\n", report.untested);
  return mismatches == 0 ? kPassed : kFailed;
}

}  // namespace

std::vector<Command> DeviceCommands() {
  return {
      RunCommand(),
      SimulateCommand(),
      {"selftest",
       "Check the card's own matrix and approximate instructions against the model",
       {{"--device", "DEVICE", "cuda (default), or cuda:N"},
        {"--outputs", "COUNT", "How many outputs to compare, at least (default: 2e7)"},
        {"--seed", "NUMBER", "Chooses other inputs (default: 0)"}},
       RunSelfTest},
  };
}

}  // namespace fpemu::cli
