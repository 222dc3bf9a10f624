#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "fpemu/emu/datapath.h"
#include "fpemu/emu/engine.h"
#include "fpemu/emu/problem.h"

namespace fpemu {

// Reads rows of an operand as the factors that a unit multiplies. Threads may share one. The
// operand must outlive it.
class RowReader {
 public:
  RowReader(const Operand& operand, const Reading& reading, int64_t k);

  void Read(int64_t batch, int64_t row, Range elements, Unpacked* factors) const;
  std::vector<Unpacked> Read(int64_t batch, int64_t row) const;

  // What the operand's float scales multiply each factor of a row by; empty if it has none.
  std::vector<float> FloatScalesOf(int64_t batch, int64_t row) const;

  const Reading& reading() const { return reading_; }
  int64_t k() const { return k_; }

 private:
  const Operand& operand_;
  Reading reading_;
  int64_t k_;
  // For formats of at most 8 bits: by scale, then code.
  std::shared_ptr<const std::vector<Unpacked>> table_;
};

}  // namespace fpemu
