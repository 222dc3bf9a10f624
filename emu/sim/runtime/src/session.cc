#include "session.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <nlohmann/json.hpp>

#include "fpemu/formats/error.h"
#include "fpemu/sim/program_run.h"

namespace fpemu::stand_in {
namespace {

const char* SettingOfRun(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr) Fail("this CUDA library is a stand-in, and works only in `fpemu simulate`");
  return value;
}

}  // namespace

const sim::Card& TheCard() {
  static const auto* const card = new sim::Card(sim::FindCard(SettingOfRun(sim::kCardVariable)));
  return *card;
}

std::string NeededFlags() {
  const int capability = TheCard().capability;
  const std::string target = fmt::format("compute_{}{}", capability, capability >= 90 ? "a" : "");
  return fmt::format("-lineinfo -gencode arch={0},code={0}", target);
}

// One write for each line, so that the lines of several processes do not mix.
void Log(const nlohmann::json& event) {
  const std::string line =
      event.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
  const char* path = std::getenv(sim::kLogVariable);
  const int file = path != nullptr ? open(path, O_WRONLY | O_APPEND | O_CLOEXEC) : -1;
  if (write(file, line.data(), line.size()) != std::ssize(line)) {
    // A fault that is not logged would be a false pass.
    fmt::print(stderr, "fpemu: cannot write to the log of `fpemu simulate`: {}", line);
    std::_Exit(2);
  }
  close(file);
}

void RejectAndLog(Status status, const std::string& text) {
  Log({{"rejection", text}});
  Reject(status, "{}", text);
}

std::recursive_mutex& TheLock() { return Immortal<std::recursive_mutex>(); }

}  // namespace fpemu::stand_in
