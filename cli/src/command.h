// A command as data. Only main.cc knows the argument parser.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace fpemu::cli {

// The exit status. An Error that a command throws makes it 2.
inline constexpr int kPassed = 0;
inline constexpr int kFailed = 1;

struct Option {
  // "--unit", "-o,--output", or a bare word for a positional argument. Values are looked up by the
  // last name without its dashes.
  std::string names;
  std::string value;  // what help shows for the value; empty for a switch
  std::string help;
  bool required = false;
  bool repeats = false;
};

class Arguments {
 public:
  Arguments(std::map<std::string, std::vector<std::string>> given, std::vector<std::string> words)
      : given_(std::move(given)), words_(std::move(words)) {}

  // The whole command as it was typed.
  const std::vector<std::string>& words() const { return words_; }
  bool Has(const std::string& name) const { return !All(name).empty(); }
  const std::vector<std::string>& All(const std::string& name) const { return given_.at(name); }
  std::optional<std::string> Get(const std::string& name) const {
    return Has(name) ? std::optional(All(name).back()) : std::nullopt;
  }

 private:
  std::map<std::string, std::vector<std::string>> given_;
  std::vector<std::string> words_;
};

struct Command {
  std::string name;
  std::string help;
  std::vector<Option> options;
  std::function<int(const Arguments&)> run;
};

Command DriftCommand();
Command ListCommand();
Command RunCommand();
Command SimulateCommand();
std::vector<Command> CaseCommands();
std::vector<Command> DeviceCommands();
std::vector<Command> FormatCommands();

// Inside `fpemu simulate`, replaces the process with the build whose own kernels can be simulated.
void SwitchIfSimulated(char** words);

}  // namespace fpemu::cli
