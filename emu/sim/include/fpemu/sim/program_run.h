// Runs an unchanged program with a stand-in for CUDA's libraries, and collects what it did.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "fpemu/sim/simulator.h"

namespace fpemu::sim {

// In the program's environment: the card's name, and the file to which every process of the program
// adds a line of JSON for each event.
inline constexpr const char* kCardVariable = "FPEMU_SIMULATED_CARD";
inline constexpr const char* kLogVariable = "FPEMU_SIMULATION_LOG";

struct ProgramRun {
  // How often each name or text came.
  using Counts = std::map<std::string, int64_t>;

  std::string card;
  int program_status = 0;  // 128 plus the signal, if one ended the program
  Counts simulated;        // launches, by kernel
  Counts emulated;         // calls of closed libraries
  Counts on_cpu;           // PyTorch's other operators
  int64_t instructions = 0;
  bool used_tcgen05 = false;
  std::vector<Fault> faults;  // the first of each kind at each line
  Counts refusals;            // what could not be simulated
  Counts rejections;          // calls that failed as they would on a card
};

// `stand_in` is the folder lib/fpemu of the installation. `words` are the program and its
// arguments.
ProgramRun RunProgram(const std::string& card, const std::vector<std::string>& words,
                      const std::filesystem::path& stand_in);

// 1 after a fault, 2 after a refusal, and otherwise the program's own.
int StatusOf(const ProgramRun& run);
std::string ToText(const ProgramRun& run);
std::string ToJson(const ProgramRun& run);

}  // namespace fpemu::sim
