// Loads, stores and atomics, by single threads.
#include <cstring>

#include "instructions/memory/updates.h"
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

// Atomic accesses to one word of shared memory are in order, and each passes on all that its warp
// has done. So warps can hand over data with a flag or a counter.
Operation Synchronizing(const Address& address, Operation access) {
  return [address, access = std::move(access)](Warp& warp, Lanes lanes) {
    std::vector<Clock*> flags;
    ForEachLane(lanes, [&](int lane) {
      const Word at = warp.AddressIn(address, lane);
      Clock* flag = IsShared(at) ? &Memory(warp, lane).FlagAt(at) : nullptr;
      if (flag == nullptr || (!flags.empty() && flags.back() == flag)) return;
      warp.past().Learn(*flags.emplace_back(flag));
    });
    access(warp, lanes);
    for (Clock* flag : flags) warp.Publish(*flag);
  };
}

// A volatile access counts only in a kernel that spins on one: see ptx/lower.cc.
bool IsAtomic(const Decoder& d) { return d.Has("acquire") || d.Has("release") || d.Has("relaxed"); }

// Warps and blocks wait for each other with loads that no cache may serve.
Operation Load(Decoder& d) {
  const bool is_atomic = IsAtomic(d);
  const bool may_poll = is_atomic || d.Has("volatile") || d.Has("cv");
  const Address address = d.AddressAt(1, Decoder(d).TakeSpace());
  Operation load = is_atomic ? Synchronizing(address, PlainLoad(d)) : PlainLoad(d);
  if (!may_poll || (address.window != 0 && !is_atomic)) return load;
  d.program().runs_in_order |= address.window == 0;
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

Operation PlainStore(Decoder& d) {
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

Operation Store(Decoder& d) {
  if (d.Take("async")) return StoreAsynchronously(d);
  if (!IsAtomic(d)) return PlainStore(d);
  const Address address = d.AddressAt(0, Decoder(d).TakeSpace());
  return Synchronizing(address, PlainStore(d));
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
  const bool exchanges = d.Has("exch");
  const std::vector<Slot> outs = first == 1 ? d.Outs(0, count) : std::vector<Slot>();
  const Address address = d.AddressAt(first, window);
  return Synchronizing(address, [=, update = UpdateOf(TakeUpdate(d), type, is_shared),
                                 size = BytesOf(d, type)](Warp& warp, Lanes lanes) {
    warp.RequireDefined(TaintOf(warp, ins), lanes, "the operand of an atomic");
    const Word polled = warp.AddressIn(address, std::countr_zero(lanes));
    Taint taint = {0, warp.instruction()};
    bool changed = false;
    ForEachLane(lanes, [&](int lane) {
      const Memory memory(warp, lane);
      const Word at = warp.AddressIn(address, lane);
      memory.RequireAligned(at, size * std::ssize(ins));
      for (size_t i = 0; i < count; ++i) {
        Word old = 0;
        const bool defined = memory.Read(at + i * size, size, &old).some_defined;
        if (!defined) taint.lanes |= 1U << lane;
        const Word updated = Low(update(old, warp[ins[i]][lane], warp[other][lane]), 8 * size);
        if (!outs.empty()) warp[outs[i]][lane] = old;
        if (updated == old && defined) continue;
        memory.Write(at + i * size, size, &updated, exchanges ? Taint() : taint);
        changed = true;
      }
    });
    for (const Slot out : outs) warp.Define(out, lanes, taint);
    if (!changed && !outs.empty()) warp.Poll(polled);
  });
}

constexpr Row kMemoryRows[] = {{"ld", Load, true},
                               {"ldu", Load, true},
                               {"st", Store, true},
                               {"atom", Atomic, true},
                               {"red", Atomic, true}};

}  // namespace

std::span<const Row> MemoryRows() { return kMemoryRows; }

}  // namespace fpemu::sim
