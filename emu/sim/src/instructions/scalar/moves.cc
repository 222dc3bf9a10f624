// Moves and choices: within a thread, and between the threads of a warp.
#include <algorithm>
#include <cmath>

#include "instructions/scalar/lanewise.h"

namespace fpemu::sim {
namespace {

using Word = uint64_t;
using Words = std::array<Word, kWarpSize>;

Operation ReadClock(Decoder& d) {
  constexpr Word kTicksBetweenReadings = 256;
  return [out = d.Out()](Warp& warp, Lanes lanes) {
    warp.time += kTicksBetweenReadings;
    ForEachLane(lanes, [&](int lane) { warp[out][lane] = warp.time; });
    warp.Define(out, lanes);
  };
}

Operation Move(Decoder& d) {
  const Type& type = d.TakeType();
  for (const std::string_view clock : {"%clock", "%clock64", "%globaltimer", "%globaltimer_lo"}) {
    if (d.Operand(1).name == clock) return ReadClock(d);
  }
  const std::vector<Slot> outs = d.Outs(0);
  if (outs.size() == 1 && d.Operand(1).parts.size() < 2)
    return Lanewise<1>(d, &type, [](Word x) { return x; });
  const std::vector<Slot> ins = d.Ins(d.Operand(1), outs.size() > 1 ? 1 : 0);
  if (outs.size() == 1 && ins.size() == 2)
    return Lanewise(
        outs[0], std::array{ins[0], ins[1]},
        [half = std::max(type.bits / 2, 1)](Word low, Word high) {
          return Low(low, half) | high << half;
        },
        Spreads::kFromAll);
  const int bits = type.bits / static_cast<int>(std::max(outs.size(), ins.size()));
  if (bits < 8) d.Refuse("it has too many parts");
  return [=](Warp& warp, Lanes lanes) {
    const Taint taint = TaintOf(warp, ins, Spreads::kFromAll);
    Words whole = {};
    for (size_t i = 0; i < ins.size(); ++i) {
      const Word mask = ins.size() > 1 ? Low(~Word{0}, bits) : ~Word{0};
      const Word* in = warp[ins[i]];
      for (int lane = 0; lane < kWarpSize; ++lane) whole[lane] |= (in[lane] & mask) << i * bits;
    }
    for (const Slot out : outs) {
      warp.Store(out, lanes, whole);
      warp.Define(out, lanes, taint);
      for (Word& word : whole) word >>= bits;
    }
  };
}

Operation Select(Decoder& d) {
  const Type& type = d.TakeType();
  return Vectorized([out = d.Out(), yes = d.In(1, &type), no = d.In(2, &type), choice = d.In(3)](
                        Warp& warp, Lanes lanes) {
    Words results;
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const Word bit = warp[choice][lane] & 1;
      results[lane] = (warp[yes][lane] & -bit) | (warp[no][lane] & (bit - 1));
    }
    const Lanes chosen = LanesWhere(warp[choice]);
    const auto within = [&](Slot slot, Lanes some) {
      return Taint{warp.TaintOf(slot).lanes & some, warp.TaintOf(slot).origin};
    };
    warp.Define(out, lanes, warp.TaintOf(choice) | within(yes, chosen) | within(no, ~chosen));
    warp.Store(out, lanes, results);
  });
}

Operation ConvertAddress(Decoder& d) {
  const bool to_space = d.Take("to");
  const uint64_t window = d.TakeSpace();
  return Lanewise<1>(d, &d.TakeType(), [=](Word x) {
    return window == 0 ? x : Low(x, 32) + (to_space ? 0 : window);
  });
}

Operation IsInSpace(Decoder& d) {
  const bool own_block = d.Has("shared") || d.Has("shared::cta");
  const uint64_t window = d.TakeSpace();
  const Slot rank = d.In({Term::Kind::kSymbol, "%cluster_ctarank"});
  return Lanewise(d.Out(), std::array{d.In(1), rank}, [=](Word x, Word own_rank) {
    const Word start = x >> kWindowBits << kWindowBits;
    if (window == 0) return start < kSharedWindow || start > kConstantWindow;
    return start == window && (!own_block || Low(x >> kRankShift, 8) == own_rank);
  });
}

Operation RankOfAddress(Decoder& d) {
  d.TakeSpace();
  return Lanewise<1>(d, &d.TakeType(), [](Word x) { return Low(x >> kRankShift, 8); });
}

// The same place in another block's shared memory. A generic address keeps its high bits.
Operation MapAddress(Decoder& d) {
  d.TakeSpace();
  return Lanewise<2>(d, &d.TakeType(), [](Word x, Word rank) {
    return (x & ~(Word{0xFF} << kRankShift)) | Low(rank, 8) << kRankShift;
  });
}

// The lanes that an instruction's last operand names, once they are all there. None until then.
Lanes Members(Warp& warp, Slot operand, Lanes lanes) {
  const Lanes members = warp.Steering(operand, std::countr_zero(lanes));
  return warp.Gather(members) ? lanes : 0;
}

Operation Shuffle(Decoder& d) {
  d.RequireOneOf({"sync"});
  const int mode = d.RequireOneOf({"up", "down", "bfly", "idx"});
  d.TakeType();
  return [mode, outs = d.Outs(0), value = d.In(1), choice = d.In(2), limits = d.In(3),
          members = d.In(4)](Warp& warp, Lanes lanes) {
    lanes = Members(warp, members, lanes);
    std::array<int, kWarpSize> sources;
    Words valid;
    const Word* steps = warp[choice];
    const Word* bounds = warp[limits];
    const auto find_sources = [&](auto wanted_by) {
      for (int lane = 0; lane < kWarpSize; ++lane) {
        const int segment = static_cast<int>(bounds[lane]) >> 8 & 31;
        const int edge = (lane & segment) | (static_cast<int>(bounds[lane]) & 31 & ~segment);
        const int wanted = wanted_by(lane, static_cast<int>(steps[lane]) & 31, segment);
        const int within = (mode == 0 ? wanted - edge : edge - wanted) >= 0 ? 1 : 0;
        valid[lane] = within;
        sources[lane] = within != 0 ? wanted : lane;
      }
    };
    if (mode < 2)
      find_sources([sign = 2 * mode - 1](int lane, int step, int) { return lane + sign * step; });
    if (mode == 2) find_sources([](int lane, int step, int) { return lane ^ step; });
    if (mode == 3)
      find_sources(
          [](int lane, int step, int segment) { return (lane & segment) | (step & ~segment); });
    Words results;
    for (int lane = 0; lane < kWarpSize; ++lane) results[lane] = warp[value][sources[lane]];
    Taint taint = {0, warp.TaintOf(value).origin};
    const Lanes undefined = warp.TaintOf(value).lanes | ~lanes;
    for (int lane = 0; undefined != 0 && lane < kWarpSize; ++lane)
      taint.lanes |= (undefined >> sources[lane] & 1) << lane;
    for (size_t i = 0; i < outs.size(); ++i) {
      warp.Store(outs[i], lanes, i == 0 ? results : valid);
      warp.Define(outs[i], lanes, i == 0 ? taint : Taint());
    }
  };
}

// Each lane gets the values of the lanes that its own last operand names, folded.
template <typename Fold>
Operation Collective(const Decoder& d, Slot value, Word start, Fold fold) {
  return [=, out = d.Out(), members = d.In(2)](Warp& warp, Lanes lanes) {
    lanes = Members(warp, members, lanes);
    Words results = {};
    Taint taint = {0, warp.TaintOf(value).origin};
    Lanes folded = 0;
    Word result = start;
    ForEachLane(lanes, [&](int lane) {
      const Lanes own = lanes & static_cast<Lanes>(warp[members][lane]);
      if (std::exchange(folded, own) != own) {
        result = start;
        ForEachLane(own, [&](int other) { result = fold(result, warp[value][other], other); });
      }
      results[lane] = result;
      if ((warp.TaintOf(value).lanes & own) != 0) taint.lanes |= 1U << lane;
    });
    warp.Store(out, lanes, results);
    warp.Define(out, lanes, taint);
  };
}

Operation Vote(Decoder& d) {
  d.RequireOneOf({"sync"});
  const int mode = d.RequireOneOf({"all", "any", "ballot"});
  d.TakeType();
  Term vote = d.Operand(1);
  const Word flip = std::exchange(vote.negated, false) ? 1 : 0;
  return Collective(d, d.In(vote), mode == 0 ? 1 : 0, [=](Word total, Word x, int lane) {
    const Word bit = (x ^ flip) & 1;
    return mode == 0 ? total & bit : total | bit << (mode == 2 ? lane : 0);
  });
}

Operation Reduce(Decoder& d) {
  d.RequireOneOf({"sync"});
  const int mode = d.RequireOneOf({"add", "and", "or", "xor", "min", "max"});
  const bool of_sizes = d.Take("abs");
  const bool keeps_nan = d.Take("NaN");
  const Type& type = d.TakeType();
  constexpr Word kNothingYet = Word{1} << 32;
  return Collective(d, d.In(1), kNothingYet, [=, &type](Word total, Word x, int /*lane*/) -> Word {
    x = Low(x, of_sizes ? 31 : 32);
    if (type.is_float() && std::isnan(type.Value(x)))
      return keeps_nan || total == kNothingYet ? NanCode(kF32) : total;
    if (total == kNothingYet) return x;
    if (type.is_float() && total == NanCode(kF32)) return keeps_nan ? total : x;
    // Floats are in the order of their bits, once those of a negative one are inverted.
    const auto rank = [&](Word word) {
      return type.is_float() && Signed(word, 32) < 0 ? ~static_cast<int64_t>(Low(word, 31))
                                                     : static_cast<int64_t>(type.Extended(word));
    };
    const bool less = rank(x) < rank(total);
    return std::array{Low(total + x, 32), total & x,        total | x,
                      total ^ x,          less ? x : total, less ? total : x}[mode];
  });
}

// Which lanes have the same value: each lane's equals, or with .all everyone or no one.
Operation Match(Decoder& d) {
  d.RequireOneOf({"sync"});
  const bool needs_all = d.RequireOneOf({"any", "all"}) == 1;
  return [needs_all, bits = d.TakeType().bits, outs = d.Outs(0), value = d.In(1),
          members = d.In(2)](Warp& warp, Lanes lanes) {
    lanes = Members(warp, members, lanes);
    const Taint taint = warp.TaintOf(value);
    std::array<Words, 2> results = {};
    ForEachLane(lanes, [&](int lane) {
      const Lanes asked = lanes & static_cast<Lanes>(warp[members][lane]);
      Lanes equal = 0;
      ForEachLane(asked, [&](int other) {
        if (Low(warp[value][other] ^ warp[value][lane], bits) == 0) equal |= 1U << other;
      });
      results[0][lane] = !needs_all || equal == asked ? equal : 0;
      results[1][lane] = equal == asked ? 1 : 0;
    });
    for (size_t i = 0; i < outs.size(); ++i) {
      warp.Store(outs[i], lanes, results[i % 2]);
      warp.Define(outs[i], lanes, taint);
    }
  };
}

Operation Elect(Decoder& d) {
  d.RequireOneOf({"sync"});
  return [outs = d.Outs(0, 2), members = d.In(1)](Warp& warp, Lanes lanes) {
    lanes = Members(warp, members, lanes);
    ForEachLane(lanes, [&](int lane) {
      warp[outs[0]][lane] = std::countr_zero(lanes);
      warp[outs[1]][lane] = lane == std::countr_zero(lanes) ? 1 : 0;
    });
    for (const Slot out : outs) warp.Define(out, lanes);
  };
}

Operation ActiveMask(Decoder& d) {
  d.TakeType();
  return [out = d.Out()](Warp& warp, Lanes lanes) {
    ForEachLane(lanes, [&](int lane) { warp[out][lane] = lanes; });
    warp.Define(out, lanes);
  };
}

constexpr Row kMoveRows[] = {{"mov", Move},
                             {"selp", Select},
                             {"setp", DecodeComparison},
                             {"set", DecodeComparison},
                             {"cvt", DecodeConversion},
                             {"cvta", ConvertAddress},
                             {"mapa", MapAddress},
                             {"isspacep", IsInSpace},
                             {"getctarank", RankOfAddress},
                             {"match", Match},
                             {"shfl", Shuffle},
                             {"vote", Vote},
                             {"redux", Reduce},
                             {"elect", Elect},
                             {"activemask", ActiveMask}};

}  // namespace

std::span<const Row> MoveRows() { return kMoveRows; }

}  // namespace fpemu::sim
