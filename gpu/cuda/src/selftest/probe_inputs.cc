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
    if (specials_ && format_ != kE2M1 && random.Below(40) == 0) {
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
      if (format.element == kE2M1) {
        row[k / 8] |= code << k % 8 * 4;
      } else {
        StoreItem(reinterpret_cast<uint8_t*>(row) + k * bytes, bytes, code);
      }
    }
  }
}

// With `mirror`, the blocks of a row's second half have the scales of its first.
void FillScales(uint32_t (&rows)[ProbeTile::kSide], const BlockFormat& format, int depth,
                int exponent, bool specials, bool mirror, Random& random) {
  const FloatFormat& scale = format.scale;
  const int spread = OneOf(random, {0, 1, 2, 4, 8, 20});
  const int blocks = depth / format.block;
  for (uint32_t& row : rows) {
    for (int i = 0; i < blocks; ++i) {
      const int field = std::max(exponent + scale.bias + random.Below(2 * spread + 1) - spread, 0);
      uint32_t code =
          std::min<uint32_t>(field << scale.mantissa_bits | random.Below(1 << scale.mantissa_bits),
                             MaxFiniteCode(scale));
      if (specials && random.Below(100) == 0) code = NanCode(scale);
      if (mirror && blocks > 1 && i >= blocks / 2) code = row >> 8 * (i - blocks / 2) & 0xFF;
      row |= code << 8 * i;
    }
  }
}

uint32_t ScaleOf(uint32_t row, const BlockFormat& format, int k) {
  return format.scaled() ? row >> 8 * (k / format.block) & 0xFF : 0;
}

// The exponents that an element can have, times its scale.
std::pair<int, int> ExponentsOf(const BlockFormat& format) {
  const bool scaled = format.scaled();
  return {MinExponent(format.element) + (scaled ? MinExponent(format.scale) : 0),
          HighestExponent(format.element) + (scaled ? HighestExponent(format.scale) : 0)};
}

}  // namespace

uint32_t ProbeCode(const uint32_t (&row)[8], const BlockFormat& format, int k) {
  if (format.element == kE2M1) return row[k / 8] >> k % 8 * 4 & 15;
  const int bytes = format.item_bytes();
  return LoadItem(reinterpret_cast<const uint8_t*>(row) + k * bytes, bytes);
}

ProbeFactors::ProbeFactors(const ProbeTile& tile, const Datapath& datapath, int depth)
    : depth_(depth) {
  for (int r = 0; r < ProbeTile::kSide; ++r) {
    for (int k = 0; k < depth; ++k) {
      a_[r][k] = ReadFactor(datapath.a, ProbeCode(tile.a[r], datapath.a.format, k),
                            ScaleOf(tile.sfa[r], datapath.a.format, k));
      b_[r][k] = ReadFactor(datapath.b, ProbeCode(tile.b[r], datapath.b.format, k),
                            ScaleOf(tile.sfb[r], datapath.b.format, k));
    }
  }
}

uint32_t ProbeFactors::Result(const Datapath& datapath, int row, int column, uint32_t c) const {
  return RunSteps(datapath, a_[row], b_[column], 0, depth_, c);
}

void FillProbe(ProbeTile& tile, const Datapath& datapath, int depth, uint64_t seed) {
  Random random(seed, 0);
  const auto [lowest_a, highest_a] = ExponentsOf(datapath.a.format);
  const auto [lowest_b, highest_b] = ExponentsOf(datapath.b.format);
  const FloatFormat& c = datapath.accumulator;
  const auto between = [&](int low, int high) { return low + random.Below(high - low + 1); };
  const int lowest = lowest_a + lowest_b;
  const int highest = highest_a + highest_b;
  const int aim = OneOf(random, {datapath.min_exponent, MinExponent(c), HighestExponent(c), 0,
                                 between(lowest, highest)});
  const bool ties = random.Below(12) == 0;
  const int product =
      std::clamp(ties ? datapath.min_exponent - 7 : aim + between(-8, 2), lowest, highest);
  const int of_a =
      between(std::max(lowest_a, product - highest_b), std::min(highest_a, product - lowest_b));
  const bool specials = random.Below(8) == 0;
  const int mirror = random.Below(4) == 0 ? 1 : 0;
  const auto fill = [&](auto& rows, auto& scales, const BlockFormat& format, int exponent,
                        int sign) {
    // The scales bring elements near 1 to the wanted exponent, as far as they reach.
    const int of_scale = format.scaled() ? std::clamp(exponent, MinExponent(format.scale),
                                                      HighestExponent(format.scale))
                                         : 0;
    const Style style(format.element, exponent - of_scale, specials, random);
    FillOperand(rows, format, depth, ties ? style.ForTies() : style, sign * mirror, random);
    if (format.scaled()) FillScales(scales, format, depth, of_scale, specials, mirror != 0, random);
  };
  tile = {};
  fill(tile.a, tile.sfa, datapath.a.format, of_a, -1);
  fill(tile.b, tile.sfb, datapath.b.format, product - of_a, 1);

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
