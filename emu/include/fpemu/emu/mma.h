// One matrix instruction of an NVIDIA card. An Engine widens operands that a unit cannot take, as a
// kernel would. Mma never does: it is the instruction itself, or it refuses.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "fpemu/emu/unit.h"

namespace fpemu {

enum class Opcode : uint8_t { kMmaSync, kWgmma, kTcgen05 };

struct MmaForm {
  int capability = 0;  // the architecture: 90 for compute capability 9.0
  Opcode opcode = Opcode::kMmaSync;
  BlockFormat a;
  BlockFormat b;
  FloatFormat accumulator = kF32;
  // No output depends on another, so M and N may cover several instructions side by side. K is the
  // instruction's own depth.
  int m = 0;
  int n = 0;
  int k = 0;
};

// "wgmma k32 e4m3 x e5m2 -> f32"
std::string Describe(const MmaForm& form);

// The unit that describes this opcode on that architecture; null if there is none.
const Unit* UnitOf(int capability, Opcode opcode);
// Whether the architecture has the instruction, and fpemu a model of it.
bool IsModelled(const MmaForm& form);

// M or N rows of K elements, packed as in a linear tensor. Strides are in bytes.
struct TileView {
  const uint8_t* codes = nullptr;
  int64_t stride = 0;
  const uint8_t* scales = nullptr;  // only for a scaled format
  int64_t scale_stride = 0;
};

class Mma {
 public:
  // The memory that Run works in, kept from call to call. Each thread needs its own.
  class Workspace {
   public:
    Workspace();
    ~Workspace();

   private:
    friend class Mma;
    struct Buffers;
    std::unique_ptr<Buffers> buffers_;
  };

  // Fails unless IsModelled(form).
  explicit Mma(const MmaForm& form);

  const MmaForm& form() const { return form_; }
  const Unit& unit() const { return *unit_; }
  const Datapath& datapath() const { return choice_.datapath; }
  Evidence evidence() const { return choice_.evidence; }

  // accumulator += A * B^T, on the calling thread. `accumulator` holds M x N codes, row by row.
  // The instruction runs `repeats` times, each time on the next K elements of the rows.
  void Run(TileView a, TileView b, std::span<uint32_t> accumulator, Workspace& workspace,
           int repeats = 1) const;

 private:
  struct FastPath;

  MmaForm form_;
  const Unit* unit_;
  UnitChoice choice_;
  std::shared_ptr<const FastPath> fast_;
};

}  // namespace fpemu
