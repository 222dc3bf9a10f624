// A kernel whose first sums differ in their last bits may store some elements of a MoE layer's
// intermediate as the neighbouring code. One such flip moves every output of its token. This finds
// the elements that could really have flipped, and which of them did.
#pragma once

#include <map>
#include <vector>

#include "layers/ranges.h"
#include "layers/rounding.h"

namespace fpemu::layers {

class Flips {
 public:
  // By expert, the weights of the second GEMM as Explain needs them. They serve every tier.
  using Columns = std::map<int64_t, ops::Lines>;

  Flips(const Evidence& evidence, const Tier& tier, Columns& columns);

  // The change to a token's outputs that those flips can make and that comes nearest to `errors`.
  // `weights` are the inverse variances of the errors. It stops once `suffices` accepts a change.
  std::vector<float> Explain(int64_t row, std::span<const float> errors,
                             std::span<const float> weights,
                             const std::function<bool(const std::vector<float>&)>& suffices);

 private:
  // By element of the intermediate, what a unit of it adds to each output.
  const ops::Lines& ColumnsOf(int64_t expert);

  const ops::Context& context_;
  Ranges changes_;  // of each element, as the second GEMM reads it
  Columns& columns_;
};

}  // namespace fpemu::layers
