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

CheckpointDrift Measure(const Arguments& arguments) {
  const std::vector<std::string>& paths = arguments.All("input");
  ProgressBar bar;
  if (paths.size() == 1) {
    const std::vector<const Recipe*> recipes = ChooseRecipes(RecipeNames(arguments));
    return MeasureRecipes(OpenCheckpoint(paths[0]), recipes, bar.progress());
  }
  const Checkpoint original = OpenCheckpoint(paths[0]);
  return CompareCheckpoints(original, OpenCheckpoint(paths[1]), bar.progress());
}

int RunDrift(const Arguments& arguments) {
  const std::vector<std::string>& paths = arguments.All("input");
  if (paths.size() > 2) {
    Fail("drift takes one path or two, not {}. For a checkpoint in shards, name its folder.",
         paths.size());
  }
  if (paths.size() == 2 && arguments.Has("recipe")) {
    Fail(
        "two paths are compared as they are, so --recipe has no use. Give one path, and --recipe "
        "once for each recipe.");
  }
  const ReportFiles files(arguments, paths);
  files.Write(Measure(arguments));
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
