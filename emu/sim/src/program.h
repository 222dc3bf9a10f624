// A kernel, decoded once: each instruction is a function that a warp calls.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ptx/syntax.h"

namespace fpemu::sim {

inline constexpr int kWarpSize = 32;
using Lanes = uint32_t;  // a bit for each thread of a warp
inline constexpr Lanes kAllLanes = ~0U;
// The number of a register. Constants and special registers have one too.
using Slot = uint32_t;

// Each kind of memory has a window of generic addresses. Within the window of shared memory, an
// address is the block's rank in its cluster times 2^24, plus an offset from kSharedStart on.
inline constexpr int kWindowBits = 40;
inline constexpr uint64_t kSharedWindow = uint64_t{0x1001} << kWindowBits;
inline constexpr uint64_t kLocalWindow = uint64_t{0x1002} << kWindowBits;
inline constexpr uint64_t kConstantWindow = uint64_t{0x1003} << kWindowBits;  // parameters too
inline constexpr uint64_t kFirstBufferWindow = uint64_t{0x2000} << kWindowBits;
inline constexpr int kRankShift = 24;
inline constexpr int64_t kSharedStart = 1024;

class Warp;
using Operation = std::function<void(Warp& warp, Lanes lanes)>;

struct Instruction {
  Operation run;
  std::optional<Slot> guard;
  bool guard_negated = false;
  bool has_effects = false;  // beyond registers, so its guard must be defined
  bool settles = false;      // it names a register whose value may be deferred
};

// What a slot holds when a warp starts.
struct Preset {
  Slot slot = 0;
  std::function<uint64_t(const Warp& warp, int lane)> value;
  bool by_lane = false;
};

struct Program {
  std::string name;
  int capability = 0;
  Function source;  // a statement for each instruction
  std::vector<Instruction> instructions;
  Slot slots = 0;
  std::vector<Preset> presets;
  std::vector<Parameter> parameters;  // the first of the constants
  std::vector<uint8_t> constants;
  std::map<std::string, Parameter> constant_variables;
  int64_t static_shared_end = kSharedStart;
  int64_t local_bytes = 0;
  bool uses_tensor_memory = false;
  // The order of its blocks shows: it prints, or has atomics or flags in global memory.
  bool runs_in_order = false;
  bool takes_over_clusters = false;  // with clusterlaunchcontrol

  SourceLine LineOf(uint32_t instruction) const;
  // ", called at kernel.cu:40" if that line lies in a function that the kernel calls. Else empty.
  std::string CallerOf(uint32_t instruction) const;
  // "st.shared.b32 at kernel.py:12"
  std::string Describe(uint32_t instruction) const;
};

// `addresses` are those of Module.
Program Decode(Function source, std::string name, int capability,
               const std::map<std::string, uint64_t>& addresses);

}  // namespace fpemu::sim
