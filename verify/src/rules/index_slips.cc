// Slips in the indices themselves: shifted, scaled, interleaved, or with bits lost or exchanged.
#include <fmt/core.h>

#include <algorithm>

#include "fpemu/formats/float_format.h"
#include "rules/rule.h"

namespace fpemu::rules {
namespace {

constexpr double kScalingBits = 7;
constexpr double kShiftBits = 7;
constexpr double kInterleavingBits = 8;
constexpr double kFieldBits = 10;
constexpr double kExchangeBits = 11;
constexpr double kSwizzleBits = 14;
constexpr double kEdgeBits = 1.5;

// Some neighbouring bits of an index.
struct Field {
  Dim dim;
  int low;
  int width;

  int64_t mask() const { return ((int64_t{1} << width) - 1) << low; }
  int64_t Of(const Index& index) const { return (index[dim] & mask()) >> low; }
  bool Overlaps(const Field& other) const {
    return dim == other.dim && (mask() & other.mask()) != 0;
  }
  std::string Name(const Site& site) const {
    return width == 1 ? fmt::format("bit {} of the {}", low, site.nouns[dim])
                      : fmt::format("bits {}-{} of the {}", low, low + width - 1, site.nouns[dim]);
  }
};

int WidthOf(const Site& site, Dim dim) { return BitWidth(site.size()[dim] - 1); }

std::vector<Field> FieldsOf(const Site& site) {
  std::vector<Field> fields;
  for (const Dim dim : kDims) {
    for (int low = 0; low < WidthOf(site, dim); ++low) {
      for (int width = 1; low + width <= WidthOf(site, dim); ++width)
        fields.push_back({dim, low, width});
    }
  }
  return fields;
}

// Index i along `dim` gets the item of index `source(i)`, which `formula` spells.
template <typename Source, typename Formula>
Rule AlongRule(const Site& site, Dim dim, double bits, Source source, Formula formula) {
  const Rule::Words words = [=, noun = site.nouns[dim]](std::string_view verb) {
    return fmt::format("{0} i {1} {0} {2}", noun, verb, formula());
  };
  if (dim != kColumn)
    return RowRule(
        site, bits, [=](Index& i) { i[dim] = source(i[dim]); }, words);
  return IndexRule(
      site, bits, [=](Index& i) { i[kColumn] = source(i[kColumn]); }, words);
}

void AddShifts(const Site& site, Dim dim, Rules& rules) {
  constexpr int64_t kEveryShiftUpTo = 256;
  constexpr int64_t kThenMultiplesOf = 16;
  constexpr double kSimpleShiftBits = 7;  // such shifts may also wrap around
  const int64_t size = site.size()[dim];
  for (int64_t far = 1; far < size; far += far < kEveryShiftUpTo ? 1 : kThenMultiplesOf) {
    for (const int64_t by : {far, -far}) {
      const double bits = kShiftBits + 1 + BitsOf(by);
      const auto sum = [by] { return fmt::format("i {} {}", by < 0 ? '-' : '+', std::abs(by)); };
      rules.push_back(AlongRule(
          site, dim, bits, [by](int64_t i) { return i + by; }, sum));
      if (BitsOf(by) > kSimpleShiftBits) continue;
      rules.push_back(AlongRule(
          site, dim, bits + kEdgeBits,
          [=](int64_t i) {
            return i + by + (i + by < 0 ? size : i + by < size ? 0 : -size);
          },
          [=] { return fmt::format("({}) modulo {}", sum(), size); }));
      if (!std::has_single_bit<uint64_t>(far)) continue;
      rules.push_back(AlongRule(
          site, dim, bits + kEdgeBits,
          [=](int64_t i) { return std::clamp<int64_t>(i + by, 0, size - 1); },
          [=] { return fmt::format("{}, clamped at the {}", sum(), by < 0 ? "start" : "end"); }));
      for (int64_t tile = 4 * far; tile < size; tile *= 2) {
        rules.push_back(AlongRule(
            site, dim, bits + 3 * kEdgeBits,
            [=](int64_t i) { return (i & -tile) | ((i + by) & (tile - 1)); },
            [=] { return fmt::format("{}, wrapping around within each {}", sum(), tile); }));
      }
    }
  }
}

void AddScalings(const Site& site, Dim dim, Rules& rules) {
  const int64_t size = site.size()[dim];
  for (int shift = 1; shift <= WidthOf(site, dim); ++shift) {
    const double bits = kScalingBits + std::log2(shift);
    rules.push_back(AlongRule(
        site, dim, bits, [=](int64_t i) { return i << shift; },
        [=] { return fmt::format("{}i", 1 << shift); }));
    if (shift == WidthOf(site, dim)) break;
    rules.push_back(AlongRule(
        site, dim, bits, [=](int64_t i) { return i >> shift; },
        [=] { return fmt::format("i / {}", 1 << shift); }));
  }
  rules.push_back(AlongRule(
      site, dim, kFieldBits, [=](int64_t i) { return size - 1 - i; },
      [=] { return fmt::format("{} - i", size - 1); }));
  // The offset of a tile is never added. AddFields has the tiles that are powers of two.
  constexpr int64_t kLargestTile = 256;
  for (int64_t tile = 3; tile < std::min(size, kLargestTile); ++tile) {
    if (std::has_single_bit<uint64_t>(tile) || (size % tile != 0 && tile % 16 != 0)) continue;
    rules.push_back(AlongRule(
        site, dim, kScalingBits + BitsOf(tile), [=](int64_t i) { return i % tile; },
        [=] { return fmt::format("i modulo {}", tile); }));
  }
}

// Runs of `run` items are dealt out `ways` ways within each `period` of runs.
void AddInterleaving(const Site& site, Dim dim, int64_t run, int64_t period, int64_t ways,
                     Rules& rules) {
  const int64_t share = period / ways;
  const double bits = kInterleavingBits + BitsOf(run) + BitsOf(std::min(ways, share));
  const int run_bits = BitWidth(run) - 1;
  const auto edit = [=](Index& index) {
    const uint32_t place =
        static_cast<uint32_t>(index[dim] >> run_bits) % static_cast<uint32_t>(period);
    const uint32_t round = place / static_cast<uint32_t>(ways);
    index[dim] += ((place - round * ways) * share + round - place) * run;
  };
  rules.push_back(IndexRule(site, bits, edit, [=, noun = site.nouns[dim]](std::string_view verb) {
    if (run == 1) return InterleavingWords(noun, verb, period, ways);
    return fmt::format("counting in runs of {} {}, {}", run, Plural(noun),
                       InterleavingWords("run", verb, period, ways));
  }));
}

void AddInterleavings(const Site& site, Dim dim, Rules& rules) {
  const int64_t size = site.size()[dim];
  for (int64_t run = 1; 4 * run < 2 * size; run *= 2) {
    for (int64_t period = 4; period * run < 2 * size; period *= 2) {
      for (int64_t ways = 2; ways < period; ways *= 2)
        AddInterleaving(site, dim, run, period, ways, rules);
    }
    const int64_t runs = size / run;
    if (size % run != 0 || std::has_single_bit<uint64_t>(runs)) continue;
    for (int64_t ways = 2; ways < runs; ++ways) {
      if (runs % ways == 0) AddInterleaving(site, dim, run, runs, ways, rules);
    }
  }
}

void AddField(const Site& site, const Field& field, Rules& rules) {
  const int64_t mask = field.mask();
  const int64_t step = int64_t{1} << field.low;
  const bool top = field.low + field.width == WidthOf(site, field.dim);
  rules.push_back(AlongRule(
      site, field.dim, top ? kScalingBits : kFieldBits, [=](int64_t i) { return i & ~mask; },
      [=, &site] {
        if (top) return step == 1 ? std::string("0") : fmt::format("i modulo {}", step);
        return step == 1 ? fmt::format("i rounded down to a multiple of {}", mask + 1)
                         : fmt::format("i with {} cleared", field.Name(site));
      }));
  rules.push_back(AlongRule(
      site, field.dim, kFieldBits + (field.width == 1 ? -2 : 2),
      [=](int64_t i) { return i ^ mask; }, [=] { return fmt::format("i xor {}", mask); }));
}

void AddFieldPair(const Site& site, const Field& x, const Field& y, Rules& rules) {
  constexpr int kWidestSwizzle = 3;  // as in the 128-byte swizzle of shared memory
  if (std::pair(x.dim, x.low) < std::pair(y.dim, y.low)) {
    const auto exchange = [=](Index& i) {
      const int64_t differ = x.Of(i) ^ y.Of(i);
      i[x.dim] ^= differ << x.low;
      i[y.dim] ^= differ << y.low;
    };
    rules.push_back(IndexRule(site, kExchangeBits, exchange, [=, &site](auto) {
      return fmt::format("{} and {} are exchanged", x.Name(site), y.Name(site));
    }));
  }
  if (x.width == 1 && x.dim < y.dim) {
    const auto flip = [=](Index& i) {
      i[x.dim] ^= x.mask();
      i[y.dim] ^= y.mask();
    };
    rules.push_back(IndexRule(site, kSwizzleBits, flip, [=, &site](auto) {
      return fmt::format("{} and {} are both flipped", x.Name(site), y.Name(site));
    }));
  }
  if (x.width > kWidestSwizzle || x.dim == kBatch || y.dim == kBatch) return;
  rules.push_back(IndexRule(
      site, kSwizzleBits + (y.dim == kRow && x.dim == kColumn ? 0 : 3),
      [=](Index& i) { i[x.dim] ^= y.Of(i) << x.low; },
      [=, &site](auto) {
        return fmt::format("{} {} xored with {}, as in a swizzle", x.Name(site),
                           x.width == 1 ? "is" : "are", y.Name(site));
      }));
}

}  // namespace

void AddIndexSlips(const Site& site, Rules& rules) {
  for (const Dim dim : kDims) {
    if (site.size()[dim] == 1) continue;
    AddShifts(site, dim, rules);
    AddScalings(site, dim, rules);
    AddInterleavings(site, dim, rules);
  }
  const std::vector<Field> fields = FieldsOf(site);
  for (const Field& x : fields) {
    AddField(site, x, rules);
    for (const Field& y : fields) {
      if (x.width == y.width && !x.Overlaps(y)) AddFieldPair(site, x, y, rules);
    }
  }
}

}  // namespace fpemu::rules
