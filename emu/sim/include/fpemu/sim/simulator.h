// Runs a kernel's PTX on the CPU, with a card's arithmetic, and checks every access on the way.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "fpemu/formats/progress.h"
#include "fpemu/sim/card.h"

namespace fpemu::sim {

using Dim3 = std::array<int64_t, 3>;

constexpr int64_t Volume(const Dim3& size) { return size[0] * size[1] * size[2]; }
inline constexpr int64_t kMostThreads = 1024;  // of a block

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
  Dim3 cluster = {1, 1, 1};  // unless the kernel says so itself
  int64_t shared_bytes = 0;
  // So many blocks can be alive together, and wait for each other through global memory.
  int64_t resident_blocks = 128;
  int64_t multiprocessors = 8;
  // Of a cooperative launch: the address of 8 zero bytes, in which the grid counts its arrivals.
  uint64_t grid_barrier = 0;
  // A block, or a cluster of them, that runs more warp instructions is taken for an endless loop.
  int64_t most_instructions = 500'000'000;
  std::vector<Buffer> buffers;  // all the global memory that the kernel can reach
  // An access that misses a buffer's own addresses by less is reported as an overrun of that
  // buffer.
  uint64_t guard_bytes = 1;
  std::vector<std::vector<uint8_t>> parameters;
  // By name, the contents of those `.const` variables that the host may have changed.
  std::map<std::string, std::span<const uint8_t>> constants;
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

// Calls `check`, and every ten seconds says on standard error how far the kernel is. `name`
// replaces the kernel's own there.
Progress WithProgressLines(Progress check, std::string name = "");

struct Outcome {
  int64_t instructions = 0;    // counted once for each warp
  std::optional<Fault> fault;  // the first one of the first block that has any
  std::string printed;         // by printf, in the order in which the warps ran
};

struct Variable {
  enum class Space : uint8_t { kParameter, kGlobal, kConstant, kShared, kDynamicShared, kLocal };

  // `size` bytes of the initial value that hold (the address of `target` + `addend`) >> `shift`.
  struct Pointer {
    int64_t offset = 0;
    int64_t size = 0;
    std::string target;
    uint64_t addend = 0;
    int shift = 0;
  };

  std::string name;
  Space space = Space::kParameter;
  int64_t alignment = 1;
  int64_t size = 0;
  int64_t offset = 0;            // only of a local variable, within the thread's stack
  std::vector<uint8_t> initial;  // zeros follow
  std::vector<Pointer> pointers;
};

struct Outline;
struct Program;

class Module {
 public:
  // Fails, naming the line, if the PTX is malformed outside the bodies of its functions.
  explicit Module(std::string ptx);

  std::vector<std::string> KernelNames() const;
  const std::vector<Variable>& variables() const;

  // By name, where `.global` variables lie among a launch's buffers. Others cannot be written.
  std::map<std::string, uint64_t> addresses;

 private:
  friend class Kernel;

  std::shared_ptr<const std::string> ptx_;
  std::shared_ptr<const Outline> outline_;
};

struct Parameter {
  int64_t offset = 0;
  int64_t size = 0;
};

// What a kernel asks of a launch.
struct Needs {
  std::vector<Parameter> parameters;
  int64_t static_shared_bytes = 0;
  int64_t local_bytes = 0;
  int64_t most_threads = 0;
  Dim3 cluster = {};   // zeros if the launch chooses
  int capability = 0;  // that the PTX was compiled for
};

class Kernel {
 public:
  // Fails, naming the line, if the PTX is malformed or has an instruction that is not covered.
  // Unless `fuses` is off, multiplies and adds are fused as ptxas does it.
  Kernel(const Module& module, std::string_view name, int capability, bool fuses = true);
  Kernel(std::string_view ptx, std::string_view name, int capability, bool fuses = true)
      : Kernel(Module(std::string(ptx)), name, capability, fuses) {}

  Needs needs() const;
  // Why a card would not start that launch. Empty if it would.
  std::string ObjectionTo(const Launch& launch) const;
  // Whether it has tcgen05 instructions, whose model has met no card.
  bool uses_tensor_memory() const;
  Outcome Run(const Launch& launch, const Progress& progress = {}) const;

 private:
  std::shared_ptr<const Program> program_;
};

}  // namespace fpemu::sim
