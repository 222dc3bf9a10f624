// Integer arithmetic, logic and bit fields. All of it is done in 64 bits, whatever the type.
#include <algorithm>

#include "instructions/scalar/lanewise.h"

namespace fpemu::sim {
namespace {

using Word = uint64_t;

// x + y or x - y, with the thread's carry flag: add.cc sets it, addc adds it, and so on. After a
// subtraction it is a borrow.
Operation WithCarry(Decoder& d, const Type& type, const std::array<Slot, 3>& operands,
                    const Slowly& first_term) {
  const Slot flag = d.Out({Term::Kind::kRegister, "carry flag"});
  const std::array ins = {operands[0], operands[1], operands[2],
                          d.opcode().ends_with('c') ? flag : d.names().Constant(0)};
  return [=, out = d.Out(), sets = d.Take("cc"), subtracts = d.opcode().starts_with("sub"),
          bits = type.bits](Warp& warp, Lanes lanes) {
    const Taint taint = TaintOf(warp, ins);
    ForEachLane(lanes, [&](int lane) {
      const __uint128_t x = Low(first_term(warp[ins[0]][lane], warp[ins[1]][lane], 0), bits);
      const __uint128_t y = __uint128_t{Low(warp[ins[2]][lane], bits)} + warp[ins[3]][lane];
      const __uint128_t sum = subtracts ? x - y : x + y;
      warp[out][lane] = static_cast<Word>(sum);
      if (sets) warp[flag][lane] = static_cast<Word>(sum >> bits) & 1;
    });
    warp.Define(out, lanes, taint);
    if (sets) warp.Define(flag, lanes, taint);
  };
}

bool Carries(const Decoder& d) { return d.Has("cc") || d.opcode().ends_with('c'); }

Word HighHalf(const Type& type, Word x, Word y) {
  const auto wide = [&](Word v) {
    return type.is_signed() ? static_cast<__uint128_t>(Signed(v, type.bits)) : Low(v, type.bits);
  };
  return static_cast<Word>(wide(x) * wide(y) >> type.bits);
}

Operation AddOrSubtract(Decoder& d) {
  const Type& type = d.TakeType();
  if (Carries(d))
    return WithCarry(d, type, {d.In(1), d.In(1), d.In(2)}, [](Word x, Word, Word) { return x; });
  const Word sign = d.opcode() == "add" ? 1 : -1;
  if (d.Take("sat")) {
    return Elementwise(
        d, type,
        [sign](Word x, Word y, Word) {
          return std::clamp<int64_t>(Signed(x, 32) + static_cast<int64_t>(sign) * Signed(y, 32),
                                     INT32_MIN, INT32_MAX);
        },
        2);
  }
  if (type.count == 2)
    return Elementwise(
        d, type, [sign](Word x, Word y, Word) { return x + sign * y; }, 2);
  if (sign == 1) return Lanewise<2>(d, &type, [](Word x, Word y) { return x + y; });
  return Lanewise<2>(d, &type, [](Word x, Word y) { return x - y; });
}

Operation Multiply(Decoder& d) {
  const int part = d.RequireOneOf({"lo", "wide", "hi"});
  const Type type = d.TakeType();
  const bool adds = d.opcode() != "mul";
  const std::array ins = {d.In(1), d.In(2), adds ? d.In(3) : d.names().Constant(0)};
  if (Carries(d))
    return WithCarry(d, type, ins, [=](Word x, Word y, Word) {
      return part == 0 ? x * y : HighHalf(type, x, y);
    });
  if (part == 0) return Lanewise(d.Out(), ins, [](Word x, Word y, Word z) { return x * y + z; });
  if (part == 1)
    return Lanewise(d.Out(), ins, [type](Word x, Word y, Word z) {
      return type.Extended(x) * type.Extended(y) + z;
    });
  return Lanewise(d.Out(), ins,
                  [type](Word x, Word y, Word z) { return HighHalf(type, x, y) + z; });
}

// A card gives all ones for a divisor of zero.
Operation Divide(Decoder& d) {
  const Type& type = d.TakeType();
  return Elementwise(
      d, type,
      [&type, remainder = d.opcode() == "rem"](Word x, Word y, Word) -> Word {
        x = type.Extended(x);
        y = type.Extended(y);
        if (y == 0) return ~Word{0};
        if (!type.is_signed()) return remainder ? x % y : x / y;
        if (y == ~Word{0}) return remainder ? 0 : -x;
        return remainder ? Signed(x, 64) % Signed(y, 64) : Signed(x, 64) / Signed(y, 64);
      },
      2);
}

Operation Extreme(Decoder& d) {
  const bool relu = d.Take("relu");
  const Type& type = d.TakeType();
  return Elementwise(
      d, type,
      [=, &type, least = d.opcode() == "min"](Word x, Word y, Word) {
        const bool less = type.is_signed() ? Signed(x, type.bits) < Signed(y, type.bits)
                                           : Low(x, type.bits) < Low(y, type.bits);
        const Word chosen = less == least ? x : y;
        return relu && Signed(chosen, type.bits) < 0 ? 0 : chosen;
      },
      2);
}

template <Word (*Compute)(Word x, int bits)>
Operation Unary(Decoder& d) {
  const Type& type = d.TakeType();
  return Elementwise(
      d, type, [&type](Word x, Word, Word) { return Compute(x, type.bits); }, 1);
}

Word Negated(Word x, int /*bits*/) { return -x; }
Word Absolute(Word x, int bits) { return Signed(x, bits) < 0 ? -x : x; }
Word Inverted(Word x, int /*bits*/) { return ~x; }
Word IsZero(Word x, int bits) { return Low(x, bits) == 0 ? 1 : 0; }
Word Ones(Word x, int bits) { return std::popcount(Low(x, bits)); }
Word LeadingZeros(Word x, int bits) { return bits - BitWidth(Low(x, bits)); }
Word Reversed(Word x, int bits) {
  Word reversed = 0;
  for (int i = 0; i < bits; ++i) reversed = reversed << 1 | (x >> i & 1);
  return reversed;
}

Operation FindLeadingBit(Decoder& d) {
  const bool as_shift = d.Take("shiftamt");
  const Type& type = d.TakeType();
  return Elementwise(
      d, type,
      [=, &type](Word x, Word, Word) -> Word {
        const int top =
            BitWidth(Low(type.is_signed() && Signed(x, type.bits) < 0 ? ~x : x, type.bits)) - 1;
        return as_shift && top >= 0 ? type.bits - 1 - top : top;
      },
      1);
}

// An operand that alone decides the result, as 0 does in `and`, makes the other's value irrelevant.
template <typename Compute>
Operation Logic(Decoder& d) {
  const Type& type = d.TakeType();
  const bool registers =
      d.Operand(1).kind == Term::Kind::kRegister && d.Operand(2).kind == Term::Kind::kRegister;
  return Lanewise<2>(d, &type, Compute(),
                     registers && d.opcode() != "xor" ? Spreads::kFromAll : Spreads::kFromAny);
}

Operation LogicByTable(Decoder& d) {
  d.TakeType();
  return Lanewise(
      d.Out(), std::array{d.In(1), d.In(2), d.In(3)},
      [table = d.Literal(4)](Word x, Word y, Word z) {
        Word result = 0;
        for (int i = 0; i < 8; ++i)
          result |= -(table >> i & 1) & ((i & 4) != 0 ? x : ~x) & ((i & 2) != 0 ? y : ~y) &
                    ((i & 1) != 0 ? z : ~z);
        return result;
      },
      Spreads::kFromAll);
}

Operation Shift(Decoder& d) {
  const Type type = d.TakeType();
  if (d.opcode() == "shl")
    return Lanewise<2>(d, &type,
                       [](Word x, Word n) { return Low(n, 32) < 64 ? x << Low(n, 6) : 0; });
  return Lanewise<2>(d, &type, [type](Word x, Word n) -> Word {
    if (type.is_signed()) return Signed(x, type.bits) >> std::min<Word>(Low(n, 32), 63);
    return Low(n, 32) < 64 ? Low(x, type.bits) >> Low(n, 6) : 0;
  });
}

Operation FunnelShift(Decoder& d) {
  const bool left = d.RequireOneOf({"l", "r"}) == 0;
  const bool clamps = d.RequireOneOf({"clamp", "wrap"}) == 0;
  return Elementwise(
      d, d.TakeType(),
      [=](Word low, Word high, Word n) {
        const Word both = high << 32 | Low(low, 32);
        n = clamps ? std::min<Word>(Low(n, 32), 32) : Low(n, 5);
        return left ? both << n >> 32 : both >> n;
      },
      3);
}

Operation ExtractField(Decoder& d) {
  const Type type = d.TakeType();
  return Lanewise<3>(d, &type, [type](Word x, Word first, Word length) -> Word {
    const auto start = static_cast<int>(Low(first, 8));
    const int count = std::min(static_cast<int>(Low(length, 8)), 64);
    if (count == 0) return 0;
    if (type.is_signed()) return Signed(Signed(x, type.bits) >> std::min(start, 63), count);
    return start < 64 ? Low(Low(x, type.bits) >> start, count) : 0;
  });
}

Operation InsertField(Decoder& d) {
  return Lanewise<4>(
      d, &d.TakeType(),
      [](Word field, Word into, Word first, Word length) {
        const int count = std::min(static_cast<int>(Low(length, 8)), 64);
        if (count == 0 || Low(first, 8) >= 64) return into;
        const Word mask = Low(~Word{0}, count) << Low(first, 6);
        return (into & ~mask) | (field << Low(first, 6) & mask);
      },
      Spreads::kFromAll);
}

Operation SizeExtend(Decoder& d) {
  const bool clamps = d.RequireOneOf({"clamp", "wrap"}) == 0;
  const Type& type = d.TakeType();
  return Elementwise(
      d, type,
      [=, &type](Word x, Word n, Word) -> Word {
        const auto bits = static_cast<int>(clamps ? std::min<Word>(Low(n, 32), 32) : Low(n, 5));
        return bits == 0 ? 0 : type.is_signed() ? Signed(x, bits) : Low(x, bits);
      },
      2);
}

// Each digit of the selector picks one of eight bytes, or with its high bit that byte's sign.
Operation PermuteBytes(Decoder& d) {
  return Lanewise<3>(
      d, &d.TakeType(),
      [](Word low, Word high, Word selector) {
        const Word bytes = high << 32 | Low(low, 32);
        Word result = 0;
        for (int i = 0; i < 4; ++i) {
          const Word byte = bytes >> 8 * (selector >> 4 * i & 7);
          result |= Low((selector >> 4 * i & 8) != 0 ? Signed(byte, 8) >> 7 : byte, 8) << 8 * i;
        }
        return result;
      },
      Spreads::kFromAll);
}

// dp4a takes four bytes of each operand. dp2a takes two halves of the first, and two bytes.
Operation DotOfBytes(Decoder& d) {
  const int count = d.opcode() == "dp4a" ? 4 : 2;
  const int skipped = count == 2 ? 16 * d.RequireOneOf({"lo", "hi"}) : 0;
  const Type& a = d.TakeType();
  const Type& b = d.TakeType();
  return Elementwise(
      d, a,
      [=, &a, &b](Word x, Word y, Word sum) {
        const auto part = [](const Type& type, Word word, int bits, int i) -> Word {
          return type.is_signed() ? Signed(word >> bits * i, bits) : Low(word >> bits * i, bits);
        };
        for (int i = 0; i < count; ++i)
          sum += part(a, x, 32 / count, i) * part(b, y >> skipped, 8, i);
        return sum;
      },
      3);
}

Operation Multiply24(Decoder& d) {
  const int shift = d.RequireOneOf({"lo", "hi"}) * 16;
  const bool is_signed = d.TakeType().is_signed();
  const std::array ins = {d.In(1), d.In(2),
                          d.opcode() == "mad24" ? d.In(3) : d.names().Constant(0)};
  return Lanewise(d.Out(), ins, [=](Word x, Word y, Word z) {
    const auto value = [&](Word word) -> Word {
      return is_signed ? Signed(word, 24) : Low(word, 24);
    };
    return (value(x) * value(y) >> shift) + z;
  });
}

Operation AddDistance(Decoder& d) {
  const Type& type = d.TakeType();
  return Elementwise(
      d, type,
      [&type](Word x, Word y, Word sum) {
        x = type.Extended(x);
        y = type.Extended(y);
        return sum + ((type.is_signed() ? Signed(x, 64) < Signed(y, 64) : x < y) ? y - x : x - y);
      },
      3);
}

Operation MakeMask(Decoder& d) {
  const bool clamps = d.RequireOneOf({"clamp", "wrap"}) == 0;
  return Elementwise(
      d, d.TakeType(),
      [clamps](Word first, Word length, Word) {
        const auto limited = [&](Word n) {
          return clamps ? std::min<Word>(Low(n, 32), 32) : Low(n, 5);
        };
        return ((Word{1} << limited(length)) - 1) << limited(first);
      },
      2);
}

constexpr Row kIntegerRows[] = {{"add", AddOrSubtract},
                                {"sub", AddOrSubtract},
                                {"addc", AddOrSubtract},
                                {"subc", AddOrSubtract},
                                {"mul", Multiply},
                                {"madc", Multiply},
                                {"mad", Multiply},
                                {"mul24", Multiply24},
                                {"mad24", Multiply24},
                                {"sad", AddDistance},
                                {"bmsk", MakeMask},
                                {"div", Divide},
                                {"rem", Divide},
                                {"min", Extreme},
                                {"max", Extreme},
                                {"neg", Unary<Negated>},
                                {"abs", Unary<Absolute>},
                                {"not", Unary<Inverted>},
                                {"cnot", Unary<IsZero>},
                                {"popc", Unary<Ones>},
                                {"clz", Unary<LeadingZeros>},
                                {"brev", Unary<Reversed>},
                                {"bfind", FindLeadingBit},
                                {"and", Logic<std::bit_and<>>},
                                {"or", Logic<std::bit_or<>>},
                                {"xor", Logic<std::bit_xor<>>},
                                {"lop3", LogicByTable},
                                {"shl", Shift},
                                {"shr", Shift},
                                {"shf", FunnelShift},
                                {"bfe", ExtractField},
                                {"bfi", InsertField},
                                {"szext", SizeExtend},
                                {"prmt", PermuteBytes},
                                {"dp2a", DotOfBytes},
                                {"dp4a", DotOfBytes}};

}  // namespace

std::span<const Row> IntegerRows() { return kIntegerRows; }

}  // namespace fpemu::sim
