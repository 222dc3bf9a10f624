// All the dispatches for one window of a problem on the device.
#pragma once

#include <vector>

#include "fpemu/formats/recipe.h"
#include "sums.h"

namespace fpemu::vulkan {

// A problem and how to compute it. With `a_recipe`, problem.a is plain bf16, which a shader
// quantizes.
struct Task {
  Problem problem;
  Arithmetic arithmetic;
  const Recipe* a_recipe = nullptr;
};

// Splits a window into pieces small enough that one Job can hold a piece and its inputs.
std::vector<Window> Pieces(const Problem& problem, const Window& window, const Limits& limits);

class Job {
 public:
  // Uploads the tables that the shaders need. `out` has items of 2 or 4 bytes, for the codes.
  Job(Arena& arena, Task task, const Window& window, Matrix out);

  // Records the fast shaders where they apply. Some outputs may be wrong until Complete.
  void Launch() const;
  // Waits, and has the general shaders redo what the fast ones could not. Returns whether there
  // was any such output.
  bool Complete();

 private:
  Operand Quantized();
  Dispatches Build(bool repair);
  void AddJoin(const Matrix& totals, bool first, Dispatches& dispatches) const;
  void AddFinish(Dispatches& dispatches) const;
  std::vector<Window> LinearPieces(const Window& box) const;

  Arena& arena_;
  Task task_;
  Plan plan_;
  Window window_;
  Matrix out_;
  Dispatches dispatches_;
  std::vector<Lines> lines_;    // of A, then of each branch
  std::vector<Matrix> totals_;  // of each branch
  std::optional<Matrix> partials_;
  GeneralSums general_;
  uint64_t unsure_ = 0;
};

}  // namespace fpemu::vulkan
