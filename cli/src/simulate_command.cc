// simulate: an unchanged program, with no GPU.
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <filesystem>

#include "command.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/files.h"
#include "fpemu/sim/program_run.h"

namespace fpemu::cli {
namespace {

std::filesystem::path OwnFile() {
  std::error_code ignored;
  return std::filesystem::read_symlink("/proc/self/exe", ignored);
}

// Seen from bin/ of an installation, from a build folder, or from the folder itself. Empty if none.
std::filesystem::path StandInFolder() {
  for (const char* path : {"../lib/fpemu", "lib/fpemu", "."}) {
    const std::filesystem::path folder = OwnFile().parent_path() / path;
    if (exists(folder / "libfpemu_card.so")) return canonical(folder);
  }
  return {};
}

int Simulate(const Arguments& arguments) {
  const std::string card = arguments.Get("card").value();
  sim::FindCard(card);
  // The parser would take an argument such as [1,2] for a list.
  const auto dashes = std::ranges::find(arguments.words(), "--");
  std::vector<std::string> program = dashes != arguments.words().end()
                                         ? std::vector(dashes + 1, arguments.words().end())
                                         : arguments.All("program");
  if (program.empty() || program.front() != arguments.All("program").front())
    Fail("put -- before the program, as in: fpemu simulate --card b200 -- pytest -x");
  const std::filesystem::path stand_in = StandInFolder();
  if (stand_in.empty())
    Fail("simulate needs the folder lib/fpemu, which is built and installed with fpemu on Linux");
  const std::optional<std::string> json = arguments.Get("json");
  if (json) RefuseToOverwrite(*json, program);
  if (json && !is_directory(std::filesystem::absolute(*json).parent_path()))
    Fail("cannot write {}: there is no such folder", *json);
  if (program.front().ends_with(".py")) {
    const char* of_package = std::getenv("FPEMU_PYTHON");
    program.insert(program.begin(), of_package != nullptr ? of_package : "python3");
  }
  const sim::ProgramRun run = sim::RunProgram(card, program, stand_in);
  std::fputs(ToText(run).c_str(), stderr);
  if (json == "-") std::fputs(ToJson(run).c_str(), stdout);
  if (json && json != "-") WriteTextFile(*json, ToJson(run));
  return StatusOf(run);
}

}  // namespace

void SwitchIfSimulated(char** words) {
  if (std::getenv(sim::kCardVariable) == nullptr) return;
  const std::filesystem::path twin = StandInFolder() / "fpemu_simulated";
  if (twin.is_absolute() && twin != OwnFile()) execv(twin.c_str(), words);
}

Command SimulateCommand() {
  return {"simulate",
          "Run a CUDA or PyTorch program with no GPU, and check its kernels",
          {{"--card", "CARD", "Such as b200, rtx5090, h100, l4 or mi355x", /*required=*/true},
           {"--json", "FILE", "Also write the summary as JSON; - prints it"},
           {"program", "-- PROGRAM ARGS", "The command, as you would run it on that card",
            /*required=*/true, /*repeats=*/true}},
          Simulate};
}

}  // namespace fpemu::cli
