// The box of a tensor that one TMA instruction copies.
#pragma once

#include "machine/memory.h"

namespace fpemu::sim {

// Swizzling acts last, on the whole address. `span` is 32, 64 or 128 bytes, or 16 for none.
constexpr uint64_t Swizzled(uint64_t address, uint64_t span) {
  return address ^ (address >> 3 & (span - 16));
}

class TensorBox {
 public:
  // With `gathers`, the coordinates are a column and four rows.
  TensorBox(const Memory& memory, uint64_t map_address, std::span<const int32_t> coordinates,
            bool gathers);

  // What counts toward an mbarrier, which includes the elements outside the tensor.
  int64_t bytes() const { return rows_ * row_bytes_; }
  // Elements outside the tensor load as zero, and are not stored.
  void Load(const Memory& memory, uint64_t shared) const;
  // `move` gets each piece of at most 16 bytes.
  using Mover = std::function<void(uint64_t from, uint64_t to, int64_t size)>;
  void Store(uint64_t shared, const Mover& move) const;
  // Fails for elements that no reduction takes.
  const Type& type() const;

 private:
  // The bytes of one row of the box that lie within the tensor.
  struct Inside {
    uint64_t address = 0;
    int64_t first = 0;
    int64_t count = 0;
  };

  Inside InsideOf(int64_t row) const;
  // The box lies densely in shared memory, in pieces of 16 bytes. Padded FP4 fills only half of
  // each.
  uint64_t PieceAt(uint64_t shared, int64_t row, int64_t byte) const;

  TensorMap map_;
  std::vector<int32_t> coordinates_;
  bool gathers_;
  int bits_ = 0;  // of an element
  int64_t piece_bytes_ = 16;
  int64_t rows_ = 1;
  int64_t row_bytes_ = 0;
};

}  // namespace fpemu::sim
