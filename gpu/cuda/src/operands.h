// From a problem on the device to what kernels take.
#pragma once

#include <optional>
#include <span>

#include "fpemu/emu/arithmetic.h"
#include "fpemu/emu/engine.h"
#include "launch.h"

namespace fpemu::cuda {

// Fails unless each size fits the 32-bit indices of the kernels. Offsets have 64 bits.
void RequireIndexable(const Problem& problem);

// Some rows of an operand.
RawOperand RawOf(const Operand& operand, Range batches, Range rows, int64_t k);

// Each operand where it lies if lanes can read it there, or else a row-major copy. They differ
// only in their `data`. With `scales_in_words`, the kernel reads the aligned words around scales.
std::vector<Rows> RowsOf(std::span<const RawOperand> operands, const BlockFormat& format,
                         Scratch& scratch, bool scales_in_words = false);

// None unless the region's rows are contiguous and aligned.
std::optional<Dense> AsDense(const Region& region);
Dense DenseCopy(const Region& region, Scratch& scratch);
Region Transposed(Region region);

// An alpha, the bias or `acc`, with its origin at that of the window.
Strided<const float> FloatsOf(const std::optional<Matrix>& matrix, const Window& window);

// Where an output goes: item (l, m, n) of the problem is at placement.Offset(l, m, n) - origin.
struct Destination {
  void* data = nullptr;
  Placement placement;
  int item_bytes = 4;
  int64_t origin = 0;
};

// As problem.out_placement has it.
Destination DestinationOf(const Problem& problem, void* out);
Output OutputOf(const Problem& problem, const Epilogue& epilogue, const Window& window,
                const Destination& to);

// As Upload, but only the bytes that the window needs are there.
Problem UploadWindow(const Problem& problem, const Window& window);

}  // namespace fpemu::cuda
