// The values that each stage of a layer may have in an honest kernel, whose sums go in an unknown
// order and whose activation has an unknown form, but which rounds at the known points.
#pragma once

#include <string>
#include <vector>

#include "fpemu/ops/layer.h"

namespace fpemu::layers {

struct Ranges {
  Ranges(int64_t count, int64_t width) : low(count, width), high(count, width) {}

  // The least and the greatest magnitudes in each range.
  Ranges Sizes() const;

  ops::Lines low;
  ops::Lines high;
};

// How coarse a kernel's arithmetic is taken to be.
struct Tier {
  std::string name;  // as in "that of ..."
  double rate = 0;   // of its sums; see judge::Bound
  double lean = 0;   // the largest gain of its sums, if they keep fewer bits than f32 has
  bool narrow_activation = false;  // any step inside the activation may have 16 bits
};

// For the sums of a product whose output is f32: f32 in any order, then what is coarser but still
// honest. The rates are measured on the product's own operands.
std::vector<Tier> TiersOf(const Problem& product, const Settings& declared);

// The first of the piece's products; of a MoE layer's, the second if `last`.
Problem ProductOfPiece(const ops::Context& context, const std::vector<ops::Lines>& trace,
                       bool last);

// The results of one of a MoE layer's GEMMs, given its operand.
Ranges ExpertRanges(const ops::Context& context, const ops::ExpertProducts& products,
                    const ops::Lines& operand, const Tier& tier);

// The result of a layer or, in a MoE layer, its intermediate. `trace` is that of the context.
Ranges ResultRanges(const ops::Context& context, const std::vector<ops::Lines>& trace,
                    const Tier& tier);

// The least and the greatest value that an element in [low, high] is stored as, under this scale.
std::pair<double, double> StoredRange(const FloatFormat& element, double scale, double low,
                                      double high);

}  // namespace fpemu::layers
