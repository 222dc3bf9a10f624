#include <fmt/format.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>

#include "fpemu/formats/error.h"
#include "fpemu/sim/program_run.h"

extern char** environ;  // NOLINT(readability-redundant-declaration): macOS does not declare it

namespace fpemu::sim {
namespace {

using Environment = std::map<std::string, std::string>;

Environment EnvironmentFor(const std::string& name, const std::filesystem::path& stand_in,
                           const std::string& log) {
  Environment all;
  for (char** own = environ; *own != nullptr; ++own) {
    const std::string_view entry = *own;
    all.emplace(entry.substr(0, entry.find('=')), entry.substr(entry.find('=') + 1));
  }
  const auto put_first = [&](const char* variable, const std::string& value) {
    all[variable] = all[variable].empty() ? value : value + ':' + all[variable];
  };
  // Once loaded, a library stands for every other of its name, wherever a program would look.
  for (const char* file :
       {"libfpemu_compilers.so", "libcuda.so.1", "libcudart.so.12", "libcudart.so.13"})
    put_first("LD_PRELOAD", stand_in / file);
  put_first("PYTHONPATH", stand_in);
  all[kCardVariable] = name;
  all[kLogVariable] = log;
  all["FPEMU_SIMULATED_VENDOR"] = FindCard(name).capability == 0 ? "amd" : "nvidia";
  // PyTorch's pools would hide an overrun from one tensor into the next.
  all["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1";
  for (const char* variable :
       {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "CUDA_VISIBLE_DEVICES"})
    all.erase(variable);
  // Libraries keep what they compile and tune, so a simulation gets caches of its own.
  const std::string caches = all.contains("XDG_CACHE_HOME") ? all["XDG_CACHE_HOME"]
                             : all.contains("HOME")
                                 ? all["HOME"] + "/.cache"
                                 : std::filesystem::path(log).parent_path().string();
  for (const char* variable : {"TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR",
                               "DG_JIT_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE", "CUPY_CACHE_DIR"})
    all.try_emplace(variable,
                    fmt::format("{}/fpemu/sm{}/{}", caches, FindCard(name).capability, variable));
  return all;
}

std::vector<char*> PointersTo(std::vector<std::string>& texts) {
  std::vector<char*> pointers(texts.size() + 1);
  std::ranges::transform(texts, pointers.begin(), [](std::string& text) { return text.data(); });
  return pointers;
}

std::atomic<pid_t> running_program = 0;

// A terminal sends its Ctrl-C to the program too. A signal from another process is passed on.
void PassSignalOn(int signal, siginfo_t* from, void* /*context*/) {
  if (running_program > 0 && from->si_pid != 0) kill(running_program, signal);
}

int StatusOfCommand(std::vector<std::string> words, const Environment& environment) {
  constexpr std::array kSignals = {SIGINT, SIGTERM, SIGHUP, SIGQUIT};
  std::vector<std::string> entries;
  entries.reserve(environment.size());
  for (const auto& [name, value] : environment)
    entries.push_back(fmt::format("{}={}", name, value));
  pid_t program = 0;
  if (const int error = posix_spawnp(&program, words.at(0).c_str(), nullptr, nullptr,
                                     PointersTo(words).data(), PointersTo(entries).data()))
    Fail("cannot run {}: {}", words[0], std::strerror(error));
  running_program = program;
  struct sigaction passing = {};
  passing.sa_sigaction = PassSignalOn;
  passing.sa_flags = SA_SIGINFO | SA_RESTART;
  std::array<struct sigaction, kSignals.size()> before = {};
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &passing, &before[i]);
  int status = 0;
  const bool ended = waitpid(program, &status, 0) == program;
  running_program = 0;
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &before[i], nullptr);
  if (!ended) Fail("cannot wait for {}", words[0]);
  return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}

void AddEvent(ProgramRun& run, const nlohmann::json& event) {
  for (const auto& [key, counts] : {std::pair("simulated", &run.simulated),
                                    {"emulated", &run.emulated},
                                    {"on_cpu", &run.on_cpu},
                                    {"refusal", &run.refusals},
                                    {"rejection", &run.rejections}}) {
    if (event.contains(key)) ++(*counts)[event.at(key)];
  }
  run.instructions += event.value("instructions", int64_t{0});
  run.used_tcgen05 |= event.value("tcgen05", false);
  if (!event.contains("fault")) return;
  const nlohmann::json& own = event.at("fault");
  const Fault fault = {own.at("id"),   own.at("text"),  own.at("file"),
                       own.at("line"), own.at("block"), own.at("thread")};
  const auto is_same = [&](const Fault& other) {
    return std::tie(other.id, other.file, other.line) == std::tie(fault.id, fault.file, fault.line);
  };
  if (std::ranges::none_of(run.faults, is_same)) run.faults.push_back(fault);
}

class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::string name = absolute(std::filesystem::temp_directory_path() / "fpemu-simulate-XXXXXX");
    if (mkdtemp(name.data()) == nullptr) Fail("cannot make {}: {}", name, std::strerror(errno));
    path_ = name;
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    remove_all(path_, ignored);
  }

  std::filesystem::path operator/(const char* name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

}  // namespace

ProgramRun RunProgram(const std::string& card, const std::vector<std::string>& words,
                      const std::filesystem::path& stand_in) {
  const TemporaryFolder folder;
  // LD_PRELOAD cannot hold a path with a space or a colon, which the installation's may have.
  const bool needs_link = stand_in.string().find_first_of(" :") != std::string::npos;
  if (needs_link) create_directory_symlink(stand_in, folder / "stand-in");
  const Environment environment =
      EnvironmentFor(card, needs_link ? folder / "stand-in" : stand_in, folder / "log");
  std::fstream events(folder / "log", std::ios::in | std::ios::app);
  ProgramRun run = {card, StatusOfCommand(words, environment)};
  for (std::string line; std::getline(events, line);) AddEvent(run, nlohmann::json::parse(line));
  return run;
}

}  // namespace fpemu::sim
