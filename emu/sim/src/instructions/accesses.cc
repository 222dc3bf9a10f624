// Loads, stores and atomics, by single threads and by the rows of 8 x 8 matrices.
#include <cstring>

#include "instructions/updates.h"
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

// As ForEachLane, with a loop of its own for a whole warp, which the compiler unrolls.
template <typename Visit>
void CopyLanes(Lanes lanes, const Visit& visit) {
  if (lanes != kAllLanes) return ForEachLane(lanes, visit);
  for (int lane = 0; lane < kWarpSize; ++lane) visit(lane);
}

// Calls `visit` with an unsigned number of that many bytes.
template <typename Visit>
void WithItem(int size, const Visit& visit) {
  if (size == 1) visit(uint8_t{});
  if (size == 2) visit(uint16_t{});
  if (size == 4) visit(uint32_t{});
  if (size == 8) visit(uint64_t{});
}

// The whole warp at once. False if nothing was done.
bool LoadFromBuffer(Warp& warp, Lanes lanes, const Address& address, std::span<const Slot> outs,
                    int size) {
  std::array<Word, kWarpSize> offsets;
  const uint8_t* data = PlacesInBuffer(warp, address, lanes, size * std::ssize(outs), offsets);
  if (data == nullptr) return false;
  for (const Slot out : outs) {
    WithItem(size, [&, words = warp[out]](auto item) {
      CopyLanes(lanes, [&, data](int lane) {
        std::memcpy(&item, data + offsets[lane], sizeof(item));
        words[lane] = item;
      });
    });
    warp.Define(out, lanes);
    data += size;
  }
  return true;
}

bool StoreToBuffer(Warp& warp, Lanes lanes, const Address& address, std::span<const Slot> ins,
                   int size) {
  std::array<Word, kWarpSize> offsets;
  uint8_t* data = PlacesInBuffer(warp, address, lanes, size * std::ssize(ins), offsets);
  if (data == nullptr) return false;
  for (const Slot in : ins) {
    WithItem(size, [&, words = warp[in]](auto item) {
      CopyLanes(lanes, [&, data](int lane) {
        std::memcpy(data + offsets[lane], &words[lane], sizeof(item));
      });
    });
    data += size;
  }
  warp.cluster().NoteProgress();
  return true;
}

Operation PlainLoad(Decoder& d) {
  const Address address = d.AddressAt(1, d.TakeSpace());
  const std::vector<Slot> outs = d.Outs(0, TakeVector(d));
  const Type& type = d.TakeType();
  // A parameter that is read by its name is the same for all lanes.
  const bool alike = address.window == kConstantWindow &&
                     d.Operand(1).parts[0].kind == Term::Kind::kSymbol &&
                     !d.Operand(1).parts[0].name.starts_with('%');
  return [=, &type, size = BytesOf(d, type)](Warp& warp, Lanes lanes) {
    if (!type.is_signed() && LoadFromBuffer(warp, lanes, address, outs, size)) return;
    const int64_t all = size * std::ssize(outs);
    const bool once = alike && lanes == kAllLanes;
    const Lanes readers = once ? 1 : lanes;
    Taint taint = {0, warp.instruction()};
    uint8_t bytes[kWarpSize][kLargestAccess];
    const PieceReader reader = Memory(warp, 0).ReaderOf(warp.block());
    const uint64_t base = InBlock(0, warp.block().rank);
    ForEachLane(readers, [&](int lane) {
      const Word at = warp.AddressIn(address, lane);
      if (all == 16 && reader.TryRead(at - base, bytes[lane])) return;
      const Memory memory(warp, lane);
      memory.RequireAligned(at, all);
      if (!memory.Read(at, all, bytes[lane]).some_defined) taint.lanes |= 1U << lane;
    });
    for (size_t i = 0; i < outs.size(); ++i) {
      WithItem(size, [&, words = warp[outs[i]], extends = type.is_signed()](auto item) {
        CopyLanes(readers, [&, i](int lane) {
          std::memcpy(&item, &bytes[lane][i * sizeof(item)], sizeof(item));
          words[lane] = extends ? Signed(item, 8 * sizeof(item)) : item;
        });
      });
    }
    for (const Slot out : outs) {
      if (once) std::fill_n(warp[out] + 1, kWarpSize - 1, Word{warp[out][0]});
      warp.Define(out, lanes, taint);
    }
  };
}

// Blocks wait for each other with loads that no cache may serve.
Operation Load(Decoder& d) {
  const bool may_poll = d.Has("volatile") || d.Has("acquire") || d.Has("relaxed") || d.Has("cv");
  const Address address = d.AddressAt(1, Decoder(d).TakeSpace());
  Operation load = PlainLoad(d);
  if (!may_poll || address.window != 0) return load;
  d.program().runs_in_order = true;
  return [address, load](Warp& warp, Lanes lanes) {
    warp.Poll(warp.AddressIn(address, std::countr_zero(lanes)));
    load(warp, lanes);
  };
}

// To another block's shared memory. The bytes count toward an mbarrier there.
Operation StoreAsynchronously(Decoder& d) {
  d.RequireOneOf({"mbarrier::complete_tx::bytes"});
  const uint64_t window = d.TakeSpace();
  const std::vector<Slot> ins = d.Ins(d.Operand(1), TakeVector(d));
  return [=, address = d.AddressAt(0, window), signal = d.AddressAt(2, window),
          size = BytesOf(d, d.TakeType())](Warp& warp, Lanes lanes) {
    ForEachLane(lanes, [&](int lane) {
      Memory(warp, lane).Signal(warp.AddressIn(signal, lane), [&](const Memory& memory) {
        const Word at = warp.AddressIn(address, lane);
        memory.RequireAligned(at, size * std::ssize(ins));
        for (size_t i = 0; i < ins.size(); ++i)
          memory.Write(at + i * size, size, &warp[ins[i]][lane], warp.TaintOf(ins[i]));
        return size * std::ssize(ins);
      });
    });
  };
}

Operation Store(Decoder& d) {
  if (d.Take("async")) return StoreAsynchronously(d);
  const Address address = d.AddressAt(0, d.TakeSpace());
  const std::vector<Slot> ins = d.Ins(d.Operand(1), TakeVector(d));
  return [=, size = BytesOf(d, d.TakeType())](Warp& warp, Lanes lanes) {
    const int64_t all = size * std::ssize(ins);
    const Taint in_any = TaintOf(warp, ins);
    if ((in_any.lanes & lanes) == 0 && StoreToBuffer(warp, lanes, address, ins, size)) return;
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

// The threads of a warp go in the order of their lanes.
Operation Atomic(Decoder& d) {
  const uint64_t window = d.TakeSpace();
  const bool is_shared = window == kSharedWindow;
  d.program().runs_in_order |= !is_shared;
  const size_t count = TakeVector(d);
  const size_t first = d.opcode() == "atom" ? 1 : 0;
  const Type& type = d.TakeType();
  const std::vector<Slot> ins = d.Ins(d.Operand(first + 1), count);
  const Slot other = d.Has("cas") ? d.In(first + 2) : ins[0];
  const std::vector<Slot> outs = first == 1 ? d.Outs(0, count) : std::vector<Slot>();
  return
      [=, address = d.AddressAt(first, window), update = UpdateOf(TakeUpdate(d), type, is_shared),
       size = BytesOf(d, type)](Warp& warp, Lanes lanes) {
        warp.RequireDefined(TaintOf(warp, ins), lanes, "the operand of an atomic");
        bool changed = false;
        ForEachLane(lanes, [&](int lane) {
          const Memory memory(warp, lane);
          const Word at = warp.AddressIn(address, lane);
          memory.RequireAligned(at, size * std::ssize(ins));
          uint8_t* bytes = memory.Unwatched(at, size * std::ssize(ins));
          for (size_t i = 0; i < count; ++i, bytes += size) {
            Word old = 0;
            std::memcpy(&old, bytes, size);
            const Word updated = Low(update(old, warp[ins[i]][lane], warp[other][lane]), 8 * size);
            changed |= updated != old;
            std::memcpy(bytes, &updated, size);
            if (!outs.empty()) warp[outs[i]][lane] = old;
          }
        });
        for (const Slot out : outs) warp.Define(out, lanes);
        if (changed) warp.cluster().NoteProgress();
        if (!changed && !outs.empty()) warp.Poll(warp.AddressIn(address, std::countr_zero(lanes)));
      };
}

// Of an 8 x 8 matrix, lane t holds the elements 2(t mod 4) and the next of row t / 4, or of that
// column if the matrix is transposed.
using SmallMatrix = std::array<std::array<uint16_t, 8>, 8>;
using Pairs = std::array<uint32_t, kWarpSize>;

SmallMatrix Transposed(const SmallMatrix& matrix) {
  SmallMatrix result;
  for (int i = 0; i < 64; ++i) result[i / 8][i % 8] = matrix[i % 8][i / 8];
  return result;
}

Lanes HoldersOfRow(int row, bool transposed) {
  return transposed ? 0x11111111U << row / 2 : 0xFU << 4 * row;
}

// A row of 16 FP4 elements, with 8 bytes of padding after them, gives each element a byte.
void LoadPaddedFp4(Warp& warp, const Word* rows, int first, bool /*transposed*/, Slot slot) {
  Lanes defined = 0;
  for (int r = 0; r < 8; ++r) {
    Word codes = 0;
    if (Memory(warp, first + r).Read(rows[r], 8, &codes).some_defined)
      defined |= HoldersOfRow(r, false);
    for (int q = 0; q < 4; ++q, codes >>= 16)
      warp[slot][4 * r + q] =
          (codes & 0xF) | (codes & 0xF0) << 4 | (codes & 0xF00) << 8 | (codes & 0xF000) << 12;
  }
  warp.Define(slot, kAllLanes, {~defined, warp.instruction()});
}

// `rows` are addresses, which the lanes from `first` on have given.
void LoadMatrix(Warp& warp, const Word* rows, int first, bool transposed, Slot slot) {
  SmallMatrix matrix;
  const PieceReader reader = Memory(warp, first).ReaderOf(warp.block());
  const uint64_t base = InBlock(0, warp.block().rank);
  Lanes defined = 0;
  for (int r = 0; r < 8; ++r) {
    if (reader.TryRead(rows[r] - base, matrix[r].data()) ||
        Memory(warp, first + r).Read(rows[r], 16, matrix[r].data()).some_defined)
      defined |= HoldersOfRow(r, transposed);
  }
  std::ranges::copy(std::bit_cast<Pairs>(transposed ? Transposed(matrix) : matrix), warp[slot]);
  warp.Define(slot, kAllLanes, {~defined, warp.instruction()});
}

void StoreMatrix(Warp& warp, const Word* rows, int first, bool transposed, Slot slot) {
  Pairs pairs;
  std::copy_n(warp[slot], kWarpSize, pairs.begin());
  auto matrix = std::bit_cast<SmallMatrix>(pairs);
  if (transposed) matrix = Transposed(matrix);
  for (int r = 0; r < 8; ++r) {
    const bool undefined = (~warp.TaintOf(slot).lanes & HoldersOfRow(r, transposed)) == 0;
    Memory(warp, first + r).Write(rows[r], 16, matrix[r].data(), {undefined ? kAllLanes : 0});
  }
}

// Lane 8m + r gives the address of row r of matrix m.
Operation MoveMatrices(Decoder& d) {
  d.Ignore({"sync", "aligned"});
  const bool loads = d.opcode() == "ldmatrix";
  const bool of_fp4 = loads && d.Take("b4x16_p64");
  d.RequireOneOf({of_fp4 ? "m8n16" : "m8n8"});
  d.RequireOneOf({of_fp4 ? "b8x16" : "b16"});
  const auto move = of_fp4 ? LoadPaddedFp4 : loads ? LoadMatrix : StoreMatrix;
  const size_t count = size_t{1} << d.RequireOneOf({"x1", "x2", "x4"});
  const Address address = d.AddressAt(loads ? 1 : 0, d.TakeSpace());
  const std::vector<Slot> slots = loads ? d.Outs(0, count) : d.Ins(d.Operand(1), count);
  return [=, transposed = !of_fp4 && d.Take("trans")](Warp& warp, Lanes /*lanes*/) {
    if (!warp.Gather()) return;
    Word rows[kWarpSize];
    for (int lane = 0; lane < 8 * std::ssize(slots); ++lane) {
      rows[lane] = warp.AddressIn(address, lane);
      Memory(warp, lane).RequireAligned(rows[lane], 16);
    }
    for (int m = 0; m < std::ssize(slots); ++m)
      move(warp, &rows[8 * m], 8 * m, transposed, slots[m]);
  };
}

Operation TransposeMatrix(Decoder& d) {
  d.Ignore({"sync", "aligned", "m8n8", "trans", "b16"});
  return [out = d.Out(), in = d.In(1)](Warp& warp, Lanes /*lanes*/) {
    if (!warp.Gather()) return;
    Pairs pairs;
    std::copy_n(warp[in], kWarpSize, pairs.begin());
    std::ranges::copy(std::bit_cast<Pairs>(Transposed(std::bit_cast<SmallMatrix>(pairs))),
                      warp[out]);
    const Taint taint = warp.TaintOf(in);
    warp.Define(out, kAllLanes, taint.lanes == kAllLanes ? taint : Taint());
  };
}

constexpr Row kMemoryRows[] = {{"ld", Load, true},
                               {"ldu", Load, true},
                               {"st", Store, true},
                               {"atom", Atomic, true},
                               {"red", Atomic, true},
                               {"ldmatrix", MoveMatrices, true},
                               {"stmatrix", MoveMatrices, true},
                               {"movmatrix", TransposeMatrix}};

}  // namespace

std::span<const Row> MemoryRows() { return kMemoryRows; }

}  // namespace fpemu::sim
