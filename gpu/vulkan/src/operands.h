// From the matrices of a problem to what shaders take. A problem "on the device" is one whose
// tensors' `data` are device addresses.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "arena.h"
#include "fpemu/emu/engine.h"

namespace fpemu::vulkan {

inline uint64_t AddressOf(const Matrix& matrix) {
  return reinterpret_cast<uint64_t>(matrix.tensor.data);
}

// A matrix on the device whose item (0, 0, 0) would lie at `address`.
Matrix MatrixAt(uint64_t address, DType dtype, const Placement& placement);
// A matrix on the device that holds just the box, in row-major order from `address` on.
Matrix BoxAt(uint64_t address, DType dtype, const Window& box);

// Calls `visit` with each input of the problem and the box of it that the window's outputs need.
void ForEachInput(Problem& problem, const Window& window,
                  const std::function<void(Matrix& matrix, const Window& box)>& visit);

// The bytes from the first item of a box to its last. The start is rounded down to keep alignment.
Range BytesOf(const Matrix& matrix, const Window& box);

// The problem on the device, with what the window needs of it.
Problem Upload(Arena& arena, Problem problem, const Window& window);

// Halves the window until every piece fits or is a single output.
std::vector<Window> Split(const Window& window, const std::function<bool(const Window&)>& fits);

// With the window's outputs, or some rows of an operand, at its origin.
View ViewOf(const Matrix& matrix, const Window& box);
View ViewOf(const std::optional<Matrix>& matrix, const Window& box);
Extent ExtentOf(const Window& window);
uint FormatOf(const FloatFormat& format);

// Whether the bytes of each row come in runs of this length, which start at multiples of
// `alignment`.
bool HasRuns(const Matrix& matrix, int64_t length, int64_t alignment);

// An operand's rows within a window, as a table of their addresses.
class Lines {
 public:
  Lines(Arena& arena, const Operand& operand, Range batches, Range rows);

  const Operand& operand() const { return operand_; }
  // Uploads the table that locates these elements within a row. A negative index is padding.
  uint64_t UploadColumns(Arena& arena, const std::vector<int64_t>& elements) const;
  Side SideOf(int64_t batch, int64_t row, uint64_t columns) const;

 private:
  Operand operand_;
  Range batches_;
  Range rows_;
  uint64_t table_ = 0;
};

}  // namespace fpemu::vulkan
