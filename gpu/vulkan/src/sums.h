// The dispatches that compute the partial sums of one accumulator of a path.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "operands.h"

namespace fpemu::vulkan {

// One branch of a problem on the device, for one window.
struct Product {
  const Problem& problem;
  const Plan& plan;
  Window window;
  const Lines& a;
  const Lines& b;
  const Matrix& sums;  // words, which get codes of the accumulator's format
  int64_t accumulator = 0;

  const std::optional<Matrix>& acc() const {
    static const std::optional<Matrix> kNone;
    return accumulator == 0 ? problem.acc : kNone;
  }
  // The element of K at every `stride`-th position of the accumulator's steps; -1 for a zero that
  // fills a step.
  std::vector<int64_t> Elements(int64_t stride) const;
};

using Dispatches = std::vector<Dispatch>;

// The shader for the common case that suits the product, if one does. Such a shader writes kUnsure
// for an output that its method does not cover, and then sets the word at `unsure`.
std::optional<Shader> FastShaderFor(const Product& product, const Adapter& adapter);
// Only Shader::kFp4Gemv takes a `result`, into which it casts the sums.
void AddFastSums(Arena& arena, Shader shader, const Product& product, uint64_t unsure,
                 const std::optional<Matrix>& result, Dispatches& dispatches);

// Any algorithm on any format. The products that it is given share its scratch memory, and must
// have the same window and plan.
class GeneralSums {
 public:
  void Add(Arena& arena, const Product& product, bool only_unsure, Dispatches& dispatches);

 private:
  void Prepare(Arena& arena, const Product& product);

  std::vector<Window> pieces_;
  int64_t run_ = 0;  // positions in one dispatch
  uint64_t state_ = 0;
  // For A and B.
  std::array<uint64_t, 2> factors_ = {};
  std::array<uint64_t, 2> tables_ = {};
};

}  // namespace fpemu::vulkan
