// Judging tensors that lie in a GPU's memory. Copying them to the host takes many times as long as
// emulating their product, so the GPU compares the outputs itself, and the host gets only counts, a
// bit for each output, and the few rows on which it searches.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "fpemu/emu/engine.h"
#include "fpemu/emu/grade.h"

namespace fpemu {

// A set of outputs: number i is bit i % 32 of word i / 32. An empty set may have no words.
using OutputSet = std::vector<uint32_t>;

// A kernel's whole output beside the exact result.
struct Survey {
  struct Output {
    int64_t index = -1;  // by batch, row and column
    uint32_t code = 0;
    float exact = 0;  // before the cast
  };

  GradeSums sums;
  UlpCounts ulps;
  std::vector<Output> worst;  // the kWorstKept worst of the inexact outputs are among these
  OutputSet inexact;
  Matrix exact_sums;  // of the first branch, on the device
};

// Some of a window's outputs.
struct Missed {
  int64_t count = 0;
  std::vector<int64_t> examples;  // in rising order; there is one at least, unless the count is 0
};

// One row of a matrix on the device, and where its items go on the host.
struct Strand {
  const uint8_t* first = nullptr;
  Axis columns;
  int64_t count = 0;
  int item_bytes = 1;
  uint8_t* to = nullptr;
};

// What an engine offers if it can read tensors that are `on_device`. Its Run reads them too, and
// several threads may call it at once.
class Resident {
 public:
  virtual ~Resident() = default;

  // A copy on the host. While the engine lives, it reads the original in place of this copy.
  virtual Tensor ToHost(const Tensor& tensor) = 0;
  virtual void Gather(std::span<const Strand> strands) = 0;

  // These two throw NeedsHost for an output that is too large, or an arithmetic with steps that
  // only the host takes.
  virtual Survey Compare(const Problem& problem, const Arithmetic& exact) = 0;
  // The outputs of the window whose bits the arithmetic does not give.
  virtual Missed Misses(const Problem& problem, const Arithmetic& arithmetic,
                        const Window& window) = 0;
  // Whether the arithmetic runs on tensor cores, so that a corner is not worth trying first.
  virtual bool IsQuick(const Problem& problem, const Arithmetic& arithmetic) = 0;
};

bool IsOnDevice(const Problem& problem);

// A problem on the host with a matrix of 1 x 1 for each position: its output {i, 0, 0} is the given
// problem's positions[i]. It shares no memory with the given problem.
Problem FetchOutputs(const Problem& problem, std::span<const Position> positions,
                     Resident& resident);

}  // namespace fpemu
