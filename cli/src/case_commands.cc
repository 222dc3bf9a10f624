// verify, audit, emulate and generate.
#include <cstdio>

#include "case_options.h"
#include "command.h"
#include "fpemu/emu/like.h"
#include "fpemu/formats/advice.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/files.h"
#include "fpemu/formats/names.h"
#include "fpemu/formats/numbers.h"
#include "fpemu/gpu/device.h"
#include "fpemu/ops/emulate.h"
#include "fpemu/verify/audit.h"
#include "fpemu/verify/check.h"
#include "progress_bar.h"
#include "report_files.h"

namespace fpemu::cli {
namespace {

std::unique_ptr<Engine> EngineOf(const Arguments& arguments) {
  return MakeEngine(arguments.Get("device").value_or("cpu"));
}

int RunVerify(const Arguments& arguments) {
  const Verdict required = ParseVerdict(arguments.Get("require").value_or("rounding"));
  const ReportFiles files(arguments, arguments.All("case"));
  const Case input = CaseOf(arguments);
  const Result result = Check(
      input, *EngineOf(arguments),
      {.study_drift = files.any() || arguments.Has("drift"), .progress = ProgressBar().progress()});
  files.Write(result);
  if (result.Passes(required)) return kPassed;
  if (result.Passes())
    fmt::print(stderr, "fpemu: the check failed because {} was required\n", Name(required));
  return kFailed;
}

std::optional<double> Threshold(const Arguments& arguments, const std::string& name) {
  const std::optional<std::string> text = arguments.Get(name);
  if (!text) return std::nullopt;
  const std::optional<double> number = ParseNumber<double>(*text);
  if (!number) {
    Fail("--{} takes a number such as {}, not \"{}\"", name,
         name == "cosine" ? "0.999" : "0.01 or 1e-3", *text);
  }
  return number;
}

int RunAudit(const Arguments& arguments) {
  const Tolerance tolerance = ToleranceOf(
      Threshold(arguments, "rtol"), Threshold(arguments, "atol"), Threshold(arguments, "cosine"));
  const std::optional<std::string> json = arguments.Get("json");
  const std::optional<std::string> output = arguments.Get("output");
  for (const auto& file : {json, output}) {
    if (file) RefuseToOverwrite(*file, arguments.All("case"));
  }
  RefuseSameFile(arguments, "json", "output");
  const Case input = CaseOf(arguments);
  const AuditReport report =
      Audit(input, tolerance, *EngineOf(arguments), ProgressBar().progress());
  std::fputs((json == "-" ? ToJson(report) : ToText(report)).c_str(), stdout);
  if (json && json != "-") WriteTextFile(*json, ToJson(report));
  if (output && report.better_inputs) {
    const Case better = BetterInputs(input, *report.better_inputs);
    WriteTensors(*output, {better.tensors, better.settings.values()});
  } else if (output) {
    fmt::print(stderr, "fpemu: no inputs expose more, so {} was not written\n", *output);
  }
  return kPassed;
}

int RunEmulate(const Arguments& arguments) {
  const std::string output = arguments.Get("output").value();
  RefuseToOverwrite(output, arguments.All("case"));
  const Case input = CaseOf(arguments);
  const ops::Emulation emulation =
      ops::Emulate(input, *EngineOf(arguments), ProgressBar().progress());
  const Op op = ops::OperationOf(input).op;
  const bool multiplies = op == Op::kGemm || op == Op::kMoe;
  std::string how = multiplies ? Describe(emulation.arithmetic) : "the operation " + Name(op);
  if (emulation.steps && op != Op::kQuantize)
    how += " with " + advice::Option(key::kRoundAt, emulation.steps->values().at("round_at"));
  WriteTensors(output, {emulation.outputs, {{"origin", "fpemu emulate: " + how}}});
  for (const auto& [name, out] : emulation.outputs) {
    fmt::print("{}: \"{}\" is {}, by {} ({})\n", output, name, Describe(out), how,
               Explain(emulation.evidence));
  }
  return kPassed;
}

int RunGenerate(const Arguments& arguments) {
  Shape shape = ParseShape(arguments.Get("shape").value());
  const Settings settings = SettingsOf(arguments);
  const Op op = SpelledOut(settings).Get(key::kOp).value_or(Op::kGemm);
  const bool multiplies = op == Op::kGemm || op == Op::kMoe;
  if (!multiplies && shape.size() == 2) shape.push_back(1);
  if (shape.size() != 3) {
    Fail("--shape takes {}, not {}.{}",
         op == Op::kMoe ? "MxHxI, such as 128x7168x512"
         : multiplies   ? "MxNxK, such as 128x4096x7168"
                        : "MxN, such as 128x4096",
         ToString(shape), op == Op::kGemm ? " For a batch add --batch." : "");
  }
  const Case input = ops::Generate(
      {WholeNumber(arguments, "batch", 1), shape[0], shape[1], shape[2],
       arguments.Get("profile").value_or("gaussian"),
       static_cast<uint64_t>(WholeNumber(arguments, "seed", 0)), arguments.Has("dual"), settings,
       WholeNumber(arguments, "experts", GenerateOptions().experts),
       WholeNumber(arguments, "topk", GenerateOptions().topk), arguments.Has("residual")});
  const std::string output = arguments.Get("output").value();
  WriteTensors(output, {input.tensors, input.settings.values()});
  std::vector<std::string> tensors;
  for (const auto& [name, tensor] : input.tensors)
    tensors.push_back(fmt::format("{} {}", name, Describe(tensor)));
  fmt::print("{}: {}\n", output, ListNames(tensors, "and"));
  return kPassed;
}

}  // namespace

std::vector<Command> CaseCommands() {
  const Option device = {"--device", "DEVICE",
                         "Where the emulation runs: cpu (default), cuda or vulkan"};
  const Option output = {"-o,--output", "FILE", "The file to write", /*required=*/true};
  return {
      {"verify", "Say whether a kernel's output is right and, if not, why",
       WithCase(
           {{"--require", "VERDICT",
             "The worst verdict that passes: bit-exact, rounding (default) or lossy"},
            device,
            {"--drift", "", "Also sample how the error grows along K and what other units give"},
            ReportFiles::JsonOption(),
            ReportFiles::HtmlOption()}),
       RunVerify},
      {"audit",
       "List the faults that a test with these inputs and this tolerance would let through",
       WithCase({{"--rtol", "NUMBER", "The test's relative tolerance, as in allclose"},
                 {"--atol", "NUMBER", "Its absolute tolerance"},
                 {"--cosine", "NUMBER", "Or the cosine similarity that it requires"},
                 {"-o,--output", "FILE", "Write inputs of the same shape that expose most of them"},
                 device,
                 ReportFiles::JsonOption()}),
       RunAudit},
      {"emulate", "Compute the bits that a unit gives, as the tensor `out`",
       WithCase({output, device}), RunEmulate},
      {"generate", "Make inputs for a kernel: realistic, a leaderboard's, or adversarial",
       WithSettings({{"--shape", "MxNxK",
                      "A is M x K and B is N x K; MxHxI for moe, and MxN for the other operations",
                      /*required=*/true},
                     output,
                     {"--profile", "NAME", ListNames(NamesOf(Profiles())) + " (default: gaussian)"},
                     {"--batch", "L", "The number of matrices (default: 1)"},
                     {"--dual", "", "Make b1 and b2 for a dual GEMM"},
                     {"--experts", "E", "The experts of a MoE layer (default: 8)"},
                     {"--topk", "COUNT", "The experts of each token (default: 2)"},
                     {"--residual", "", "Make a residual for rmsnorm"},
                     {"--seed", "NUMBER", "Chooses other values (default: 0)"}}),
       RunGenerate},
      DriftCommand(),
      ListCommand(),
  };
}

}  // namespace fpemu::cli
