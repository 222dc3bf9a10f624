#include <sstream>

#include "command.h"
#include "fpemu/verify/checkpoint_drift.h"
#include "progress_bar.h"
#include "report_files.h"

namespace fpemu::cli {
namespace {

std::vector<std::string> RecipeNames(const Arguments& arguments) {
  std::vector<std::string> names;
  for (const std::string& list : arguments.All("recipe")) {
    std::istringstream stream(list);
    for (std::string name; std::getline(stream, name, ',');) names.push_back(name);
  }
  return names;
}

int RunDrift(const Arguments& arguments) {
  const std::vector<std::string>& paths = arguments.All("input");
  if (paths.size() > 2) {
    Fail("drift takes one path or two, not {}. For a checkpoint in shards, name its folder.",
         paths.size());
  }
  const ReportFiles files(arguments, paths);
  const auto other = paths.size() == 2 ? std::optional(paths[1]) : std::nullopt;
  const CheckpointDrift drift =
      MeasureDrift(paths[0], other, RecipeNames(arguments), ProgressBar().progress());
  files.Write(drift);
  return kPassed;
}

}  // namespace

Command DriftCommand() {
  return {
      "drift",
      "Measure quantization error, tensor by tensor",
      {{"input", "PATH",
        "A file of tensors, a model's folder, or NAME=FILE:TENSOR; a second is compared with it",
        /*required=*/true, /*repeats=*/true},
       {"--recipe", "NAME", "One of `fpemu list recipes`, or all (default: four FP4 recipes)",
        /*required=*/false, /*repeats=*/true},
       ReportFiles::JsonOption(),
       ReportFiles::HtmlOption()},
      RunDrift};
}

}  // namespace fpemu::cli
