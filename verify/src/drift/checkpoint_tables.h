// The tables that the text and the page of `fpemu drift` both show.
#pragma once

#include <string>
#include <vector>

#include "fpemu/verify/checkpoint_drift.h"

namespace fpemu::drift {

struct TextTable {
  size_t words = 1;  // how many columns hold words; the rest hold numbers
  std::vector<std::string> headings;
  std::vector<std::vector<std::string>> rows;
};

// "12 tensors under 4 recipes"
std::string Subject(const CheckpointDrift& drift);
// A row for each series.
TextTable TotalsTable(const CheckpointDrift& drift);
// The `most` worst tensors of one series.
TextTable WorstTable(const CheckpointDrift& drift, size_t series, size_t most);
// The SNR of the `most` worst tensors under each series.
TextTable SnrTable(const CheckpointDrift& drift, size_t most);

}  // namespace fpemu::drift
