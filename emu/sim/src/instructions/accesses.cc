// Loads, stores and atomics, by single threads and by the rows of 8 x 8 matrices.
#include <cmath>
#include <cstring>

#include "instructions/lanewise.h"
#include "instructions/rounding.h"
#include "machine/memory.h"

namespace fpemu::sim {
namespace {

using Word = uint64_t;
constexpr int kLargestAccess = 64;

size_t TakeVector(Decoder& d) { return size_t{1} << (d.TakeOneOf({"v2", "v4", "v8"}) + 1); }

int BytesOf(const Decoder& d, const Type& type) {
  if (type.total_bits() < 8) d.Refuse("its type is smaller than a byte");
  return type.total_bits() / 8;
}

Word WordAt(const uint8_t* bytes, int size) {
  Word word = 0;
  std::memcpy(&word, bytes, sizeof(word));
  return Low(word, 8 * size);
}

Operation Load(Decoder& d) {
  const Address address = d.AddressAt(1, d.TakeSpace());
  const std::vector<Slot> outs = d.Outs(0, TakeVector(d));
  const Type& type = d.TakeType();
  return [=, &type, size = BytesOf(d, type)](Warp& warp, Lanes lanes) {
    const int64_t all = size * std::ssize(outs);
    Taint taint = {0, warp.instruction()};
    ForEachLane(lanes, [&](int lane) {
      const Memory memory(warp, lane);
      const Word at = warp.AddressIn(address, lane);
      memory.RequireAligned(at, all);
      uint8_t bytes[kLargestAccess + sizeof(Word)] = {};
      if (!memory.Read(at, all, bytes).some_defined) taint.lanes |= 1U << lane;
      for (size_t i = 0; i < outs.size(); ++i) {
        const Word word = WordAt(bytes + i * size, size);
        warp[outs[i]][lane] = type.is_signed() ? type.Extended(word) : word;
      }
    });
    for (const Slot out : outs) warp.Define(out, lanes, taint);
  };
}

Operation Store(Decoder& d) {
  const Address address = d.AddressAt(0, d.TakeSpace());
  const std::vector<Slot> ins = d.Ins(d.Operand(1), TakeVector(d));
  return [=, size = BytesOf(d, d.TakeType())](Warp& warp, Lanes lanes) {
    const int64_t all = size * std::ssize(ins);
    const Taint in_any = TaintOf(warp, ins);
    const Taint in_all = TaintOf(warp, ins, Spreads::kFromAll);
    ForEachLane(lanes, [&](int lane) {
      const Memory memory(warp, lane);
      const Word at = warp.AddressIn(address, lane);
      memory.RequireAligned(at, all);
      uint8_t bytes[kLargestAccess + sizeof(Word)];
      for (size_t i = 0; i < ins.size(); ++i)
        std::memcpy(bytes + i * size, &warp[ins[i]][lane], sizeof(Word));
      memory.Write(at, all, bytes, IsShared(at) ? in_all : in_any);
    });
  };
}

// The new value, from the old one and the operands.
Slowly UpdateOf(Decoder& d, const Type& type, bool is_shared) {
  const int mode =
      d.RequireOneOf({"add", "min", "max", "and", "or", "xor", "exch", "cas", "inc", "dec"});
  if (!type.is_float()) {
    return [mode, &type](Word old, Word x, Word y) {
      x = Low(x, type.bits);
      const bool less = type.is_signed() ? Signed(x, type.bits) < Signed(old, type.bits) : x < old;
      return std::array{old + x,
                        less ? x : old,
                        less ? old : x,
                        old & x,
                        old | x,
                        old ^ x,
                        x,
                        old == x ? y : old,
                        old >= x ? 0 : old + 1,
                        old == 0 || old > x ? x : old - 1}[mode];
    };
  }
  if (mode > 2) d.Refuse("it does not take floats");
  d.Take("noftz");
  const Rounder round = {.type = &type, .flushes = type.format == &kF32 && !is_shared};
  const Slowly one = [=, &type](Word old, Word operand, Word) {
    const double x = FlushedValue(type, old, round.flushes);
    const double y = FlushedValue(type, operand, round.flushes);
    return round(mode == 0 ? x + y : mode == 1 ? std::fmin(x, y) : std::fmax(x, y));
  };
  return type.count == 1 ? one : Slowly(OnBothHalves(type.bits, one));
}

// The threads of a warp go in the order of their lanes.
Operation Atomic(Decoder& d) {
  const uint64_t window = d.TakeSpace();
  const bool is_shared = window == kSharedWindow;
  d.program().has_global_atomics |= !is_shared;
  const size_t count = TakeVector(d);
  const size_t first = d.opcode() == "atom" ? 1 : 0;
  const Type& type = d.TakeType();
  const std::vector<Slot> ins = d.Ins(d.Operand(first + 1), count);
  const Slot other = d.Has("cas") ? d.In(first + 2) : ins[0];
  const std::vector<Slot> outs = first == 1 ? d.Outs(0, count) : std::vector<Slot>();
  return [=, address = d.AddressAt(first, window), update = UpdateOf(d, type, is_shared),
          size = BytesOf(d, type)](Warp& warp, Lanes lanes) {
    warp.RequireDefined(TaintOf(warp, ins), lanes, "the operand of an atomic");
    ForEachLane(lanes, [&](int lane) {
      const Memory memory(warp, lane);
      const Word at = warp.AddressIn(address, lane);
      memory.RequireAligned(at, size * std::ssize(ins));
      uint8_t* bytes = memory.Unwatched(at, size * std::ssize(ins));
      for (size_t i = 0; i < count; ++i, bytes += size) {
        Word old = 0;
        std::memcpy(&old, bytes, size);
        const Word updated = Low(update(old, warp[ins[i]][lane], warp[other][lane]), 8 * size);
        if (updated != old) warp.cluster().NoteProgress();
        std::memcpy(bytes, &updated, size);
        if (!outs.empty()) warp[outs[i]][lane] = old;
      }
    });
    for (const Slot out : outs) warp.Define(out, lanes);
  };
}

// Lane 8m + r gives the address of row r of matrix m. Lane t holds the elements 2(t mod 4) and the
// next of row t / 4, or of that column if the matrix is transposed.
Operation MoveMatrices(Decoder& d) {
  d.Ignore({"sync", "aligned"});
  d.RequireOneOf({"m8n8"});
  d.RequireOneOf({"b16"});
  const size_t count = size_t{1} << d.RequireOneOf({"x1", "x2", "x4"});
  const bool loads = d.opcode() == "ldmatrix";
  const Address address = d.AddressAt(loads ? 1 : 0, d.TakeSpace());
  const std::vector<Slot> slots = loads ? d.Outs(0, count) : d.Ins(d.Operand(1), count);
  return [=, transposed = d.Take("trans")](Warp& warp, Lanes /*lanes*/) {
    if (!warp.Gather()) return;
    Word rows[kWarpSize];
    for (int lane = 0; lane < 8 * std::ssize(slots); ++lane) {
      rows[lane] = warp.AddressIn(address, lane);
      Memory(warp, lane).RequireAligned(rows[lane], 16);
    }
    for (int m = 0; m < std::ssize(slots); ++m) {
      uint16_t matrix[8][8];
      const auto element = [&](int lane, int half) -> uint16_t& {
        return transposed ? matrix[lane % 4 * 2 + half][lane / 4]
                          : matrix[lane / 4][lane % 4 * 2 + half];
      };
      // The lanes that hold a part of row r.
      const auto holders = [&](int r) { return transposed ? 0x11111111U << r / 2 : 0xFU << 4 * r; };
      Word* words = warp[slots[m]];
      for (int lane = 0; !loads && lane < kWarpSize; ++lane) {
        for (const int half : {0, 1})
          element(lane, half) = static_cast<uint16_t>(words[lane] >> 16 * half);
      }
      Lanes defined = 0;
      for (int r = 0; r < 8; ++r) {
        const Memory memory(warp, 8 * m + r);
        const bool undefined = (~warp.TaintOf(slots[m]).lanes & holders(r)) == 0;
        if (!loads) memory.Write(rows[8 * m + r], 16, matrix[r], {undefined ? kAllLanes : 0});
        if (loads && memory.Read(rows[8 * m + r], 16, matrix[r]).some_defined)
          defined |= holders(r);
      }
      if (!loads) continue;
      for (int lane = 0; lane < kWarpSize; ++lane)
        words[lane] = Word{element(lane, 1)} << 16 | element(lane, 0);
      warp.Define(slots[m], kAllLanes, {~defined, warp.instruction()});
    }
  };
}

constexpr Row kMemoryRows[] = {{"ld", Load, true},
                               {"ldu", Load, true},
                               {"st", Store, true},
                               {"atom", Atomic, true},
                               {"red", Atomic, true},
                               {"ldmatrix", MoveMatrices, true},
                               {"stmatrix", MoveMatrices, true}};

}  // namespace

std::span<const Row> MemoryRows() { return kMemoryRows; }

}  // namespace fpemu::sim
