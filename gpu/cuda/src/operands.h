// From a problem on the device to what kernels take.
#pragma once

#include <functional>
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

// From the tensor's first item to the end of its last.
int64_t ExtentInBytes(const Tensor& tensor);
// The bytes of a matrix's tensor that hold a box of its items, from an aligned offset on.
Range BytesOfBox(const Matrix& matrix, const Window& box);
// Has `place` move each of the problem's matrices, and tells it which items the window needs.
Problem PlaceWindow(Problem problem, const Window& window,
                    const std::function<void(Matrix&, const Window& box)>& place);

}  // namespace fpemu::cuda
