#include "selftest/probe_inputs.h"

#include <algorithm>
#include <initializer_list>

#include "fpemu/emu/dot.h"
#include "fpemu/emu/random.h"
#include "fpemu/formats/tensor.h"

namespace fpemu::cuda {
namespace {

int OneOf(Random& random, std::initializer_list<int> choices) {
  return choices.begin()[random.Below(static_cast<int>(choices.size()))];
}

int HighestExponent(const FloatFormat& format) {
  return Unpack(format, MaxFiniteCode(format)).exponent;
}

// How the codes of one operand, or of C, are drawn.
class Style {
 public:
  Style(const FloatFormat& format, int exponent, bool specials, Random& random)
      : format_(format),
        exponent_(exponent),
        spread_(OneOf(random, {0, 1, 2, 4, 8, 14, 30})),
        zero_percent_(OneOf(random, {0, 0, 10, 50, 75, 90})),
        significands_(random.Below(5)),
        signs_(random.Below(6)),
        specials_(specials) {}

  // Sparse powers of two close together: their sums are ties, which the smallest term decides.
  Style ForTies() const {
    Style style = *this;
    style.spread_ = 3;
    style.zero_percent_ = 50;
    style.significands_ = 0;
    return style;
  }

  uint32_t Draw(Random& random) const {
    const auto bits = static_cast<uint32_t>(random.Next());
    const bool negative = signs_ < 2 ? signs_ == 1 : random.Below(2) == 1;
    // The bits that tf32 ignores are never clean.
    const uint32_t rest =
        (negative ? SignBit(format_) : 0) | (bits >> 16 & ((1U << format_.padding_bits) - 1));
    if (random.Below(100) < zero_percent_) return rest;
    if (specials_ && random.Below(40) == 0) {
      const uint32_t infinity = OverflowCode(format_, false);
      return rest | infinity | (random.Below(4) == 0 ? bits & NanCode(format_) : 0);
    }
    const uint32_t ones = (1U << format_.mantissa_bits) - 1;
    const uint32_t one_bit = 1U << random.Below(format_.mantissa_bits);
    const int field = exponent_ + format_.bias + random.Below(2 * spread_ + 1) - spread_;
    uint32_t fraction = bits & ones;
    if (significands_ == 0) fraction = field > 0 ? 0 : one_bit;
    if (significands_ == 1) fraction = ones ^ (bits & one_bit);
    const uint32_t code = std::clamp(field, 0, HighestExponent(format_) + format_.bias)
                              << format_.mantissa_bits |
                          fraction;
    return rest | std::min(code << format_.padding_bits, MaxFiniteCode(format_));
  }

 private:
  FloatFormat format_;
  int exponent_;
  int spread_;
  int zero_percent_;
  int significands_;  // 0: powers of two, which make ties; 1: nearly all ones; else random
  int signs_;         // 0: positive; 1: negative; else random
  bool specials_;
};

// With `mirror`, the second half of each row repeats the first, times that sign.
void FillOperand(uint32_t (&rows)[ProbeTile::kSide][8], const BlockFormat& format, int depth,
                 const Style& style, int mirror, Random& random) {
  const int bytes = format.item_bytes();
  for (auto& row : rows) {
    for (int k = 0; k < depth; ++k) {
      uint32_t code = style.Draw(random);
      if (mirror != 0 && k >= depth / 2 && random.Below(depth) != 0) {
        code = ProbeCode(row, format, k - depth / 2) ^ (mirror < 0 ? SignBit(format.element) : 0);
      }
      StoreItem(reinterpret_cast<uint8_t*>(row) + k * bytes, bytes, code);
    }
  }
}

}  // namespace

uint32_t ProbeCode(const uint32_t (&row)[8], const BlockFormat& format, int k) {
  const int bytes = format.item_bytes();
  return LoadItem(reinterpret_cast<const uint8_t*>(row) + k * bytes, bytes);
}

ProbeFactors::ProbeFactors(const ProbeTile& tile, const Datapath& datapath, int depth)
    : depth_(depth) {
  for (int r = 0; r < ProbeTile::kSide; ++r) {
    for (int k = 0; k < depth; ++k) {
      a_[r][k] = ReadFactor(datapath.a, ProbeCode(tile.a[r], datapath.a.format, k), 0);
      b_[r][k] = ReadFactor(datapath.b, ProbeCode(tile.b[r], datapath.b.format, k), 0);
    }
  }
}

uint32_t ProbeFactors::Result(const Datapath& datapath, int row, int column, uint32_t c) const {
  return RunSteps(datapath, a_[row], b_[column], 0, depth_, c);
}

void FillProbe(ProbeTile& tile, const Datapath& datapath, int depth, uint64_t seed) {
  Random random(seed, 0);
  const FloatFormat& a = datapath.a.format.element;
  const FloatFormat& b = datapath.b.format.element;
  const FloatFormat& c = datapath.accumulator;
  const auto between = [&](int low, int high) { return low + random.Below(high - low + 1); };
  const int lowest = MinExponent(a) + MinExponent(b);
  const int highest = HighestExponent(a) + HighestExponent(b);
  const int aim = OneOf(random, {datapath.min_exponent, MinExponent(c), HighestExponent(c), 0,
                                 between(lowest, highest)});
  const bool ties = random.Below(12) == 0;
  const int product =
      std::clamp(ties ? datapath.min_exponent - 7 : aim + between(-8, 2), lowest, highest);
  const int of_a = between(std::max(MinExponent(a), product - HighestExponent(b)),
                           std::min(HighestExponent(a), product - MinExponent(b)));
  const bool specials = random.Below(8) == 0;
  const int mirror = random.Below(4) == 0 ? 1 : 0;
  const auto style_of = [&](const FloatFormat& format, int exponent) {
    const Style style(format, exponent, specials, random);
    return ties ? style.ForTies() : style;
  };
  tile = {};
  FillOperand(tile.a, datapath.a.format, depth, style_of(a, of_a), -mirror, random);
  FillOperand(tile.b, datapath.b.format, depth, style_of(b, product - of_a), mirror, random);

  const ProbeFactors factors(tile, datapath, depth);
  const Style style(c, product + OneOf(random, {-24, -12, 0, 0, 12, 24}), specials, random);
  const int kind = ties ? 0 : random.Below(6);
  for (int row = 0; row < ProbeTile::kSide; ++row) {
    for (int column = 0; column < ProbeTile::kSide; ++column) {
      uint32_t code = style.Draw(random);
      if (kind < 2) code &= SignBit(c);
      // Within a few units of cancelling the products.
      if (kind == 2) code = factors.Result(datapath, row, column, 0) ^ SignBit(c) ^ (code & 3);
      tile.c[row][column] = code;
    }
  }
}

}  // namespace fpemu::cuda
