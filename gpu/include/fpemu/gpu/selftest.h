// Runs a card's own matrix instructions on adversarial inputs, against the table of units, and
// its approximate instructions on every input.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "fpemu/formats/progress.h"

namespace fpemu {

struct InstructionCheck {
  std::string instruction;
  std::string unit;
  int64_t outputs = 0;
  int64_t mismatches = 0;
  // Of "F" and "E_min": those for which the card contradicts both neighbouring values.
  std::vector<std::string> pinned;
  std::vector<std::string> examples;  // the first mismatches, with their inputs
};

struct SelfTestReport {
  std::string card;
  std::vector<InstructionCheck> checks;
  std::string untested;       // what else the card has; may be empty
  bool is_simulated = false;  // it ran inside `fpemu simulate`
  bool has_block_scales = false;
};

struct SelfTestOptions {
  int64_t outputs = 20'000'000;  // at least this many, over all matrix instructions
  uint64_t seed = 0;
};

SelfTestReport SelfTest(std::string_view device, const SelfTestOptions& options = {},
                        const Progress& progress = {});

}  // namespace fpemu
