#include "instructions/scalar/lanewise.h"

#include <cmath>

#include "instructions/scalar/rounding.h"

namespace fpemu::sim {
namespace {

enum Relation : uint8_t { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

// Each comparison, with the relations under which it holds.
constexpr std::pair<std::string_view, int> kComparisons[] = {
    {"eq", kEqual},
    {"ne", kLess | kGreater},
    {"lt", kLess},
    {"le", kLess | kEqual},
    {"gt", kGreater},
    {"ge", kGreater | kEqual},
    {"lo", kLess},
    {"ls", kLess | kEqual},
    {"hi", kGreater},
    {"hs", kGreater | kEqual},
    {"equ", kEqual | kUnordered},
    {"neu", kLess | kGreater | kUnordered},
    {"ltu", kLess | kUnordered},
    {"leu", kLess | kEqual | kUnordered},
    {"gtu", kGreater | kUnordered},
    {"geu", kGreater | kEqual | kUnordered},
    {"num", kLess | kEqual | kGreater},
    {"nan", kUnordered}};

template <typename T>
int RelationOf(T x, T y) {
  return (x < y ? kLess : 0) | (x == y ? kEqual : 0) | (x > y ? kGreater : 0) |
         (x != x || y != y ? kUnordered : 0);  // NOLINT(misc-redundant-expression)
}

int TakeRelations(Decoder& d) {
  for (const auto& [name, relations] : kComparisons) {
    if (d.Take(name)) return relations;
  }
  d.Refuse("it names no comparison");
}

}  // namespace

Operation Elementwise(const Decoder& d, const Type& type, const Slowly& compute, size_t operands) {
  if (d.operands() != operands + 1) d.Refuse("it has the wrong number of operands");
  const auto in = [&](size_t i) { return d.In(i < operands ? i + 1 : 1, &type); };
  const Slowly whole = type.count == 1 ? compute : Slowly(OnBothHalves(type.bits, compute));
  return [out = d.Out(), ins = std::array{in(0), in(1), in(2)}, whole](Warp& warp, Lanes lanes) {
    warp.Define(out, lanes, TaintOf(warp, ins));
    ForEachLane(lanes, [&](int lane) {
      warp[out][lane] = whole(warp[ins[0]][lane], warp[ins[1]][lane], warp[ins[2]][lane]);
    });
  };
}

Operation DecodeComparison(Decoder& d) {
  const int relations = TakeRelations(d);
  const bool flushes = d.Take("ftz");
  const Type* result = d.opcode() == "set" ? &d.TakeType() : nullptr;
  const Type& type = d.TakeType();
  if (result == nullptr && !type.is_float() && d.operands() == 3 && d.Operand(0).parts.empty()) {
    // With its sign bit flipped, a signed number compares as an unsigned one.
    const uint64_t flip = type.is_signed() ? uint64_t{1} << 63 : 0;
    return Lanewise<2>(d, &type, [=, shift = 64 - type.bits](uint64_t x, uint64_t y) {
      return (relations & RelationOf((x << shift) ^ flip, (y << shift) ^ flip)) != 0;
    });
  }
  if (result == nullptr && type.name == "f32" && !flushes && d.operands() == 3 &&
      d.Operand(0).parts.empty()) {
    return Lanewise<2>(d, &type, [=](uint32_t x, uint32_t y) {
      return (relations & RelationOf(std::bit_cast<float>(x), std::bit_cast<float>(y))) != 0;
    });
  }
  const auto holds = [=, &type](uint64_t x, uint64_t y) {
    return (relations &
            (type.is_float()
                 ? RelationOf(FlushedValue(type, x, flushes), FlushedValue(type, y, flushes))
             : type.is_signed() ? RelationOf(Signed(x, type.bits), Signed(y, type.bits))
                                : RelationOf(Low(x, type.bits), Low(y, type.bits)))) != 0;
  };
  if (result != nullptr) {
    const uint64_t yes = result->format != nullptr ? Encode(*result->format, 1) : ~uint64_t{0};
    return Elementwise(
        d, type, [=](uint64_t x, uint64_t y, uint64_t) { return holds(x, y) ? yes : 0; }, 2);
  }
  const int joins = d.TakeOneOf({"and", "or", "xor"});
  Term other = joins < 0 ? Term() : d.Operand(3);
  const bool negated = std::exchange(other.negated, false);
  // A second result is the opposite, or for a packed pair the comparison of the high halves.
  const std::vector<Slot> outs = d.Outs(0);
  const std::array ins = {d.In(1, &type), d.In(2, &type), d.In(other)};
  return [=, &type](Warp& warp, Lanes lanes) {
    const Taint taint = TaintOf(warp, ins);
    ForEachLane(lanes, [&](int lane) {
      const uint64_t x = warp[ins[0]][lane];
      const uint64_t y = warp[ins[1]][lane];
      const bool with = ((warp[ins[2]][lane] & 1) != 0) != negated;
      for (size_t i = 0; i < outs.size(); ++i) {
        const bool own = i == 0            ? holds(x, y)
                         : type.count == 2 ? holds(x >> type.bits, y >> type.bits)
                                           : !holds(x, y);
        warp[outs[i]][lane] = joins == 0 ? own && with : joins == 1 ? own || with : own != with;
      }
    });
    for (const Slot out : outs) warp.Define(out, lanes, taint);
  };
}

}  // namespace fpemu::sim
