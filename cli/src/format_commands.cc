#include <cmath>

#include "command.h"
#include "fpemu/formats/checkpoint/conversion.h"
#include "fpemu/formats/checkpoint/inspection.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/files.h"
#include "fpemu/formats/layout_manual.h"
#include "fpemu/formats/names.h"
#include "fpemu/formats/numbers.h"
#include "progress_bar.h"

namespace fpemu::cli {
namespace {

// The row of a table that an option names, or null if it was not given.
template <typename Row>
const Row* Chosen(const Arguments& arguments, const std::string& option,
                  const Row& (*find)(std::string_view)) {
  const auto name = arguments.Get(option);
  return name ? &find(*name) : nullptr;
}

const Layout* ChosenLayout(const Arguments& arguments, const std::string& option, LayoutUse use) {
  return FindLayoutFor(arguments.Get(option).value_or("linear"), use);
}

std::optional<float> PositiveNumber(const Arguments& arguments, const std::string& option) {
  const auto text = arguments.Get(option);
  if (!text) return std::nullopt;
  const float value = ParseNumber<float>(*text).value_or(-1);
  if (!std::isfinite(value) || value < 0) {
    Fail("--{} needs a finite number that is not negative, such as 5.25, not \"{}\"", option,
         *text);
  }
  return value;
}

Shape Numbers(const Arguments& arguments, const std::string& option, size_t count,
              std::string_view form) {
  Shape numbers = ParseShape(arguments.All(option).back());
  if (numbers.size() != count)
    Fail("--{} needs the form {}, not \"{}\"", option, form, arguments.All(option).back());
  return numbers;
}

using Job =
    std::function<Outcome(const Checkpoint&, const std::filesystem::path&, const Progress&)>;

int RunJob(const Arguments& arguments, const Job& job) {
  const std::string output = arguments.Get("output").value_or("");
  const Outcome outcome = [&] {
    ProgressBar bar;
    return job(OpenCheckpoint(arguments.All("input").back()), output, bar.progress());
  }();
  for (const std::string& warning : outcome.warnings)
    fmt::print(stderr, "fpemu: warning: {}\n", warning);
  fmt::print("{}", OutcomeText(outcome, output));
  return kPassed;
}

// Those that quantize and convert share.
ConversionOptions SharedOptions(const Arguments& arguments) {
  ConversionOptions options{.convention = Chosen(arguments, "to", FindConvention),
                            .drop = arguments.All("drop"),
                            .other_loader = arguments.Has("other-loader"),
                            .dry_run = arguments.Has("dry-run")};
  if (const auto recipe = arguments.Get("recipe")) options.ChooseRecipe(*recipe);
  if (!options.dry_run && !arguments.Has("output")) Fail("--output is required");
  return options;
}

int RunQuantize(const Arguments& arguments) {
  ConversionOptions options = SharedOptions(arguments);
  options.exclude = arguments.All("exclude");
  options.include = arguments.All("include");
  options.scale = {PositiveNumber(arguments, "amax"), PositiveNumber(arguments, "global-scale")};
  options.scale_layout = ChosenLayout(arguments, "scale-layout", LayoutUse::kScales);
  options.data_layout = ChosenLayout(arguments, "data-layout", LayoutUse::kData);
  return RunJob(arguments, [&](const auto& source, const auto& output, const auto& progress) {
    return QuantizeCheckpoint(source, output, options, progress);
  });
}

int RunDequantize(const Arguments& arguments) {
  const DType dtype = FindValuesDType(arguments.Get("dtype").value_or("f32"));
  return RunJob(arguments, [&](const auto& source, const auto& output, const auto& progress) {
    return DequantizeCheckpoint(source, output, dtype, progress, arguments.All("drop"));
  });
}

int RunRelayout(const Arguments& arguments) {
  RelayoutOptions options{Chosen(arguments, "from", FindLayout),
                          Chosen(arguments, "to", FindLayout)};
  if (const auto shape = arguments.Get("shape")) options.shape = ParseShape(*shape);
  return RunJob(arguments, [&](const auto& source, const auto& output, const auto& progress) {
    return RelayoutCheckpoint(source, output, options, progress);
  });
}

int RunConvert(const Arguments& arguments) {
  ConversionOptions options = SharedOptions(arguments);
  options.requantize = arguments.Has("requantize");
  return RunJob(arguments, [&](const auto& source, const auto& output, const auto& progress) {
    return ConvertCheckpoint(source, output, options, progress);
  });
}

int RunInspect(const Arguments& arguments) {
  const auto json = arguments.Get("json");
  const bool prints_json = json == "-";
  if (json && !prints_json) RefuseToOverwrite(*json, arguments.All("input"));
  const Checkpoint checkpoint = OpenCheckpoint(arguments.All("input").back());
  const std::vector<Defect> defects = Inspect(checkpoint, ProgressBar().progress());
  if (json && !prints_json) WriteTextFile(*json, InspectionJson(checkpoint, defects));
  fmt::print("{}", (prints_json ? InspectionJson : InspectionText)(checkpoint, defects));
  return defects.empty() ? kPassed : kFailed;
}

int RunLayout(const Arguments& arguments) {
  const Shape shape = Numbers(arguments, "shape", 2, "RxC");
  const LaidOutMatrix matrix{FindLayout(arguments.All("name").back()), shape[0], shape[1]};
  std::string text;
  if (arguments.Has("where")) {
    const Shape position = Numbers(arguments, "where", 2, "R,C");
    text += DescribeElement(matrix, {position[0], position[1]});
  }
  if (arguments.Has("offset"))
    text += DescribeOffset(matrix, Numbers(arguments, "offset", 1, "N")[0]);
  if (const auto language = arguments.Get("emit")) text += EmitLayout(matrix, *language);
  if (text.empty()) text = DescribeLayout(matrix);
  if (const auto svg = arguments.Get("svg")) WriteTextFile(*svg, DrawLayout(matrix));
  fmt::print("{}", text);
  return kPassed;
}

}  // namespace

std::vector<Command> FormatCommands() {
  const Option input{"input", "PATH", "A file of tensors, a model's folder, or NAME=FILE:TENSOR",
                     true};
  const Option output{"-o,--output", "PATH", "What to write", true};
  const Option output_or_none{"-o,--output", "PATH", "What to write (required, but for --dry-run)"};
  const Option drop{"--drop", "NAME",
                    "Let the output lose activations, kv-cache, or what a refusal names", false,
                    true};
  const Option other_loader{"--other-loader", "",
                            "Write even what the convention's own loader would misread"};
  const Option dry_run{"--dry-run", "", "Say what would be done, and write nothing"};
  const std::string conventions = ListNames(NamesOf(Conventions()));
  return {
      {"quantize",
       "Turn floats into codes and scales, byte for byte as a library would",
       {input,
        output_or_none,
        {"--recipe", "NAME", "nvfp4, mxfp4 or one of `fpemu list recipes`", true},
        {"--amax", "A", "Stands in for each tensor's largest magnitude (two-level NVFP4)"},
        {"--global-scale", "G", "The global scale itself, as the recipe's library stores it"},
        {"--scale-layout", "NAME", "One of `fpemu list layouts` (default: linear)"},
        {"--data-layout", "NAME", "Likewise, for the codes"},
        {"--to", "CONVENTION", "Write a checkpoint: " + conventions},
        {"--exclude", "PATTERN", "Leave tensors with such names in floats", false, true},
        {"--include", "PATTERN", "Also quantize these, though not known to be linear layers", false,
         true},
        drop,
        other_loader,
        dry_run},
       RunQuantize},
      {"dequantize",
       "Turn quantized weights back into floats",
       {input, output, {"--dtype", "TYPE", "f32 (the default), bf16 or f16"}, drop},
       RunDequantize},
      {"relayout",
       "Move every tensor of a file from one layout to another",
       {input,
        output,
        {"--from", "NAME", "The present layout (default: what the file records, else linear)"},
        {"--shape", "RxC", "Rows and byte columns of the matrix, without padding"},
        {"--to", "NAME", "The new layout (default: linear)"}},
       RunRelayout},
      {"convert",
       "Repack a quantized checkpoint for another library",
       {input,
        output_or_none,
        {"--to", "CONVENTION", conventions, true},
        {"--requantize", "", "Allow quantizing again where the values cannot be kept"},
        {"--recipe", "NAME", "Requantize to this recipe's format, with this recipe"},
        drop,
        other_loader,
        dry_run},
       RunConvert},
      {"inspect",
       "Show what a file or checkpoint holds, and what is wrong with it",
       {input,
        {"--json", "FILE", "Also write the report as JSON; - prints it in place of the text"}},
       RunInspect},
      {"layout",
       "Explain a layout, draw it, or write its index code",
       {{"name", "NAME", "One of `fpemu list layouts`", true},
        {"--shape", "RxC", "Rows and byte columns of the matrix", true},
        {"--where", "R,C", "Say where this element goes"},
        {"--offset", "N", "Say which element this byte is"},
        {"--svg", "FILE", "Draw the layout"},
        {"--emit", "LANGUAGE", "Print index code for cuda, triton or cute"}},
       RunLayout},
  };
}

}  // namespace fpemu::cli
