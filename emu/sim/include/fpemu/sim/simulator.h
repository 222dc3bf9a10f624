// Runs a kernel's PTX on the CPU, with a card's arithmetic, and checks every access on the way.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "fpemu/formats/progress.h"

namespace fpemu::sim {

using Dim3 = std::array<int64_t, 3>;

// The compute capability of a card that can be simulated: 100 for "b200". Fails for any other name.
int CapabilityOf(std::string_view card);
// The most shared memory that a block may have, in bytes.
int64_t SharedLimit(int capability);

// What TMA knows of a tensor. It lies in memory as these bytes, padded to 128. The innermost
// dimension comes first, and the codes are those of the instruction tensormap.replace.
struct TensorMap {
  static constexpr int kBytes = 128;
  static constexpr int kMostDimensions = 5;

  uint64_t address = 0;
  std::array<uint64_t, kMostDimensions - 1> strides = {};  // in bytes, from the second dimension on
  std::array<uint32_t, kMostDimensions> sizes = {};
  std::array<uint32_t, kMostDimensions> box = {};
  std::array<uint32_t, kMostDimensions> steps = {1, 1, 1, 1, 1};
  uint32_t last_dimension = 0;
  uint32_t type = 0;
  uint32_t swizzle = 0;  // 1, 2 and 3 for spans of 32, 64 and 128 bytes
  uint32_t fills_nan = 0;
  uint32_t interleave = 0;
  uint32_t swizzle_atoms = 0;
};

struct Buffer {
  std::string name;
  std::span<uint8_t> bytes;
};

struct Launch {
  // Returns the address to pass to the kernel. Buffers get addresses far apart, so that no overrun
  // of one reaches another. A buffer's own address works too, as in a table of pointers.
  uint64_t AddBuffer(std::string name, std::span<uint8_t> bytes);
  void AddParameter(std::span<const uint8_t> bytes);
  void AddParameter(const TensorMap& map);

  Dim3 grid = {1, 1, 1};  // in blocks, also where there are clusters
  Dim3 block = {1, 1, 1};
  int64_t cluster = 1;  // blocks along x, unless the kernel says so itself
  int64_t shared_bytes = 0;
  // A block, or a cluster of them, that runs more warp instructions is taken for an endless loop.
  int64_t most_instructions = 500'000'000;
  std::vector<Buffer> buffers;  // all the global memory that the kernel can reach
  std::vector<std::vector<uint8_t>> parameters;
};

struct Fault {
  std::string id;  // out-of-bounds, misaligned, uninitialized, race, deadlock or assertion
  std::string text;
  std::string file;  // "ptx" if the code does not say where it came from
  int line = 0;
  Dim3 block = {};
  Dim3 thread = {};
};

// "FILE:LINE: ID: TEXT (block 0, 0, 0; thread 5, 0, 0)"
std::string ToText(const Fault& fault);

struct Outcome {
  int64_t instructions = 0;    // counted once for each warp
  std::optional<Fault> fault;  // the first one of the first block that has any
};

struct Program;

class Kernel {
 public:
  // Fails, naming the line, if the PTX is malformed or has an instruction that is not covered.
  // Unless `fuses` is off, multiplies and adds are fused as ptxas does it.
  Kernel(std::string_view ptx, std::string_view name, int capability, bool fuses = true);

  // Whether it has tcgen05 instructions, whose model has met no card.
  bool uses_tensor_memory() const;
  Outcome Run(const Launch& launch, const Progress& progress = {}) const;

 private:
  std::shared_ptr<const Program> program_;
};

}  // namespace fpemu::sim
