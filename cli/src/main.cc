#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <new>

#include "command.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/input_files.h"
#include "fpemu/formats/names.h"
#include "fpemu/formats/simd_targets.h"
#include "fpemu/gpu/device.h"

namespace fpemu::cli {
namespace {

constexpr int kUnusable = 2;

std::vector<Command> AllCommands() {
  std::vector<Command> all;
  for (const auto& group : {CaseCommands(), DeviceCommands(), FormatCommands()}) {
    all.insert(all.end(), group.begin(), group.end());
  }
  return all;
}

std::string KeyOf(const Option& option) {
  const std::string last = option.names.substr(option.names.rfind(',') + 1);
  return last.substr(last.find_first_not_of('-'));
}

// Lets --SFA_Layout stand for --sfa-layout.
std::string CanonicalFlag(std::string word) {
  if (!word.starts_with("--")) return word;
  const size_t length = std::min(word.find('='), word.size());
  std::string flag = CanonicalName(word.substr(0, length));
  std::ranges::replace(flag, '_', '-');
  return word.replace(0, length, flag);
}

CLI::Option* Declare(CLI::App& app, const Option& option) {
  if (option.value.empty()) return app.add_flag(option.names)->description(option.help);
  CLI::Option* added = app.add_option(option.names)->description(option.help);
  added->type_name(option.value)->required(option.required);
  if (option.repeats && added->get_positional()) added->expected(1, -1)->allow_extra_args();
  if (option.repeats) added->take_all();
  return added;
}

std::string Version() {
  return fmt::format("fpemu {}\nSIMD targets: {} (using {})\nback ends: {}", FPEMU_VERSION,
                     fmt::join(SimdTargets(), ", "), SimdTargetInUse(),
                     fmt::join(BuiltBackends(), ", "));
}

[[noreturn]] void FailUnknownOption(const Command& command, const std::string& word) {
  const std::string flag = word.substr(0, word.find('='));
  if (command.name == "verify" && (flag == "--rtol" || flag == "--atol"))
    Fail("there is no tolerance to choose: leave out {}. `fpemu audit` judges one.", flag);
  if (flag == "--alpha") Fail("alpha is a tensor: give it as alpha=NUMBER or alpha=FILE");
  std::vector<std::string> known;
  for (const Option& option : command.options) {
    if (option.names.starts_with('-')) known.push_back(KeyOf(option));
  }
  FailUnknownName("option", flag.substr(2), known);
}

// An input that changed under the command voids its result, and explains its failure.
int RunOnSteadyInputs(const Command& command, const Arguments& arguments) {
  int status = kUnusable;
  try {
    status = command.run(arguments);
  } catch (const Error&) {
    RequireUnchangedInputs();
    throw;
  }
  RequireUnchangedInputs();
  return status;
}

int Run(int argc, char** argv) {
  SwitchIfSimulated(argv);
  const char* simd = std::getenv("FPEMU_SIMD");
  if (simd != nullptr && *simd != '\0') LimitSimdTarget(simd);
  CLI::App app(
      "Computes the exact bits that a GPU's matrix unit gives, and checks kernels by them.",
      "fpemu");
  app.set_version_flag("--version", Version);
  app.require_subcommand(0, 1);
  const std::vector<Command> commands = AllCommands();
  std::map<std::string, std::map<std::string, CLI::Option*>> declared;
  for (const Command& command : commands) {
    CLI::App* parser = app.add_subcommand(command.name, command.help);
    for (const Option& option : command.options) {
      declared[command.name][KeyOf(option)] = Declare(*parser, option);
    }
  }
  const bool help = argc > 1 && argv[1] == std::string_view("help");
  if (argc > 1 && argv[1][0] != '-' && !help && !declared.contains(argv[1])) {
    FailUnknownName("command", argv[1], NamesOf(commands));
  }
  std::vector<std::string> reversed;
  const int64_t dashes = std::find(argv, argv + argc, std::string_view("--")) - argv;
  for (int i = argc - 1; i > 0; --i)
    reversed.push_back(i < dashes ? CanonicalFlag(argv[i]) : argv[i]);
  if (help) {
    reversed.pop_back();
    reversed.insert(reversed.begin(), "--help");
  }
  try {
    app.parse(reversed);
  } catch (const CLI::ParseError& error) {
    for (const Command& command : commands) {
      for (const std::string& word : app.get_subcommand(command.name)->remaining()) {
        if (word.starts_with("--") && word.size() > 2) FailUnknownOption(command, word);
      }
    }
    if (error.get_exit_code() != 0) std::fputs("fpemu: ", stderr);
    return app.exit(error) == 0 ? kPassed : kUnusable;
  }
  for (const Command& command : commands) {
    if (!app.got_subcommand(command.name)) continue;
    std::map<std::string, std::vector<std::string>> given;
    for (const auto& [key, option] : declared[command.name]) given[key] = option->results();
    std::vector<std::string> words(argv, argv + argc);
    words.front() = "fpemu";
    const int status = RunOnSteadyInputs(command, Arguments(std::move(given), std::move(words)));
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0)
      Fail("cannot write to standard output");
    return status;
  }
  std::fputs(app.help().c_str(), stderr);
  return kUnusable;
}

}  // namespace
}  // namespace fpemu::cli

int main(int argc, char** argv) {
  try {
    return fpemu::cli::Run(argc, argv);
  } catch (const std::bad_alloc&) {
    std::fputs("fpemu: out of memory\n", stderr);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "fpemu: %s\n", error.what());
  }
  return fpemu::cli::kUnusable;
}
