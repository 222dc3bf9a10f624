// Asynchronous copies: cp.async, its bulk forms, TMA, and the instructions that make tensor maps.
#include <algorithm>
#include <cstddef>

#include "instructions/memory/tensor_box.h"
#include "instructions/memory/updates.h"

namespace fpemu::sim {
namespace {

// A fourth operand says how many of the bytes to read, or as a predicate to read none. The others
// become zero.
Operation CopyByThreads(Decoder& d) {
  const bool has_policy = d.Has("L2::cache_hint");
  const Address to = d.AddressAt(0, d.TakeSpace());
  const auto size = static_cast<int64_t>(d.Literal(2));
  if (size != 4 && size != 8 && size != 16) d.Refuse("it copies 4, 8 or 16 bytes");
  const bool is_cut = d.operands() > (has_policy ? 4 : 3);
  const bool may_ignore = is_cut && d.Operand(3).is_predicate;
  return [=, from = d.AddressAt(1), count = d.In(is_cut ? 3 : 2)](Warp& warp, Lanes lanes) {
    const Moment group = warp.OpenGroup(Queue::kCopies);
    ForEachLane(lanes, [&](int lane) {
      const Memory memory(warp, lane, group);
      uint8_t bytes[16] = {};
      const int64_t given = warp.Steering(count, lane);
      if (const int64_t read = may_ignore ? (~given & 1) * size : std::min(given, size); read > 0) {
        memory.RequireAligned(warp.AddressIn(from, lane), size);
        memory.Read(warp.AddressIn(from, lane), read, bytes);
      }
      memory.RequireAligned(warp.AddressIn(to, lane), size);
      memory.Write(warp.AddressIn(to, lane), size, bytes);
    });
  };
}

Operation ArriveAfterCopies(Decoder& d) {
  d.Take("arrive");
  d.TakeType();
  return
      [counts = d.Take("noinc"), address = d.AddressAt(0, d.TakeSpace())](Warp& warp, Lanes lanes) {
        const Moment group = warp.Commit(Queue::kCopies);
        ForEachLane(lanes, [&](int lane) {
          Mbarrier& barrier = Memory(warp, lane).MbarrierAt(warp.AddressIn(address, lane));
          barrier.arriving.Learn(group.agent, group.tick);
          warp.Release(barrier.arriving);
          if (counts) barrier.Update(1, 0);
        });
      };
}

// The far side of a bulk copy: a box of a tensor, or a plain run of bytes.
class FarSide {
 public:
  // `window` is that of Address. With `update`, a store is a reduction.
  FarSide(Decoder& d, size_t operand, uint64_t window, std::optional<int> update = std::nullopt)
      : address_(d.AddressAt(operand, window)), update_(update) {
    if (!d.Take("tensor")) {
      size_ = d.In(2);
      if (update) type_ = &d.TakeType();
      if (update && (type_->bits < 16 || type_->count != 1)) d.Refuse("its type is not covered");
      return;
    }
    d.Take("tile");
    gathers_ = d.TakeOneOf({"tile::gather4", "tile::scatter4"}) >= 0;
    const size_t dimensions = d.RequireOneOf({"1d", "2d", "3d", "4d", "5d"}) + 1;
    const std::vector<Term>& parts = d.Operand(operand).parts;
    if (parts.size() != 2) d.Refuse("it has no coordinates");
    coordinates_ = d.Ins(parts[1], gathers_ ? 5 : dimensions);
  }

  bool is_tensor() const { return !coordinates_.empty(); }

  // Returns the bytes that count toward an mbarrier.
  int64_t Copy(Warp& warp, int lane, const Memory& memory, uint64_t shared, bool loads) const {
    const uint64_t far = warp.AddressIn(address_, lane);
    if (is_tensor()) {
      std::vector<int32_t> coordinates;
      coordinates.reserve(coordinates_.size());
      for (const Slot slot : coordinates_)
        coordinates.push_back(static_cast<int32_t>(warp.Steering(slot, lane)));
      const TensorBox box(memory, far, coordinates, gathers_);
      memory.RequireAligned(shared, 128);
      loads ? box.Load(memory, shared)
            : box.Store(shared, MoverOf(warp, memory, update_ ? &box.type() : nullptr));
      return box.bytes();
    }
    const int64_t size = warp.Steering(size_, lane);
    for (const uint64_t address : {shared, far, far + size}) memory.RequireAligned(address, 16);
    const TensorBox::Mover move = MoverOf(warp, memory, type_);
    for (int64_t byte = 0; byte < size; byte += 16)
      move((loads ? far : shared) + byte, (loads ? shared : far) + byte, 16);
    return size;
  }

 private:
  // `type` is that of a reduction's elements.
  TensorBox::Mover MoverOf(const Warp& warp, const Memory& memory, const Type* type) const {
    const Slowly update = update_ ? UpdateOf(*update_, *type, false) : Slowly();
    return [&memory, update, type, instruction = warp.instruction()](uint64_t from, uint64_t to,
                                                                     int64_t size) {
      uint8_t piece[16];
      const bool undefined = memory.Read(from, size, piece).some_undefined;
      for (int64_t at = 0; update && at < size; at += type->bits / 8) {
        uint64_t old = 0;
        uint64_t operand = 0;
        memory.Read(to + at, type->bits / 8, &old);
        std::memcpy(&operand, piece + at, type->bits / 8);
        const uint64_t updated = update(old, operand, 0);
        std::memcpy(piece + at, &updated, type->bits / 8);
      }
      memory.Write(to, size, piece, {undefined ? kAllLanes : 0, instruction});
    };
  }

  Address address_;
  std::optional<int> update_;
  const Type* type_ = nullptr;
  Slot size_ = 0;
  std::vector<Slot> coordinates_;
  bool gathers_ = false;
};

// A multicast writes to the same place in each block of its mask, and signals the mbarrier there.
// With pairs, it signals that block of each pair whose rank has the parity of the barrier's
// address.
Operation BulkLoad(Decoder& d, uint64_t window) {
  const bool in_pairs = d.TakeOneOf({"cta_group::1", "cta_group::2"}) == 1;
  const FarSide source(d, 1, window);
  const size_t next = source.is_tensor() ? 2 : 3;
  const std::optional<Slot> mask =
      d.Take("multicast::cluster") ? std::optional(d.In(next + 1)) : std::nullopt;
  return [=, to = d.AddressAt(0, kSharedWindow), signal = d.AddressAt(next, kSharedWindow)](
             Warp& warp, Lanes lanes) {
    ForEachLane(lanes, [&](int lane) {
      const auto copy = [&](uint64_t shared, uint64_t address) {
        Memory(warp, lane).Signal(address, [&](const Memory& memory) {
          return source.Copy(warp, lane, memory, shared, true);
        });
      };
      const uint64_t shared = warp.AddressIn(to, lane);
      const uint64_t address = warp.AddressIn(signal, lane);
      if (!mask) return copy(shared, address);
      ForEachLane(Low(warp.Steering(*mask, lane), 16), [&](uint64_t rank) {
        copy(InBlock(shared, rank),
             InBlock(address, in_pairs ? (rank & ~1U) | (address >> kRankShift & 1) : rank));
      });
    });
  };
}

Operation BulkCopy(Decoder& d) {
  d.NeedCapability(d.program().capability >= 90);
  if (d.Take("prefetch")) {
    d.TakeAll();
    return [](Warp& /*warp*/, Lanes /*lanes*/) {};
  }
  const bool between_blocks = !d.Has("global");
  while (d.TakeSpace() != 0) continue;
  std::optional<int> update;
  if (d.Take("reduce")) update = TakeUpdate(d);
  if (update && between_blocks) d.Refuse("a reduction from one block to another is not covered");
  d.program().runs_in_order |= update.has_value();
  if (!update && d.Take("mbarrier::complete_tx::bytes"))
    return BulkLoad(d, between_blocks ? kSharedWindow : 0);
  d.RequireOneOf({"bulk_group"});
  return [target = FarSide(d, 0, 0, update), from = d.AddressAt(1, kSharedWindow)](Warp& warp,
                                                                                   Lanes lanes) {
    ForEachLane(lanes, [&](int lane) {
      const Memory memory(warp, lane, warp.OpenGroup(Queue::kBulkStores));
      target.Copy(warp, lane, memory, warp.AddressIn(from, lane), false);
    });
  };
}

Operation Copy(Decoder& d) {
  d.RequireOneOf({"async"});
  const Queue queue = d.Take("bulk") ? Queue::kBulkStores : Queue::kCopies;
  if (d.Take("commit_group")) return [queue](Warp& warp, Lanes /*lanes*/) { warp.Commit(queue); };
  if (const int wait = d.TakeOneOf({"wait_group", "wait_all"}); wait >= 0) {
    d.Take("read");
    return [=, pending = wait == 0 ? static_cast<uint32_t>(d.Literal(0)) : 0](Warp& warp,
                                                                              Lanes /*lanes*/) {
      if (wait == 1) warp.Commit(queue);
      warp.Await(queue, pending);
    };
  }
  if (queue == Queue::kBulkStores) return BulkCopy(d);
  return d.Take("mbarrier") ? ArriveAfterCopies(d) : CopyByThreads(d);
}

struct MapField {
  std::string_view name;
  size_t offset;
  int bytes;
  size_t count = 1;
};

constexpr size_t kDimensions = TensorMap::kMostDimensions;
constexpr MapField kMapFields[] = {
    {"global_address", offsetof(TensorMap, address), 8},
    {"global_stride", offsetof(TensorMap, strides), 8, kDimensions - 1},
    {"global_dim", offsetof(TensorMap, sizes), 4, kDimensions},
    {"box_dim", offsetof(TensorMap, box), 4, kDimensions},
    {"element_stride", offsetof(TensorMap, steps), 4, kDimensions},
    {"rank", offsetof(TensorMap, last_dimension), 4},
    {"elemtype", offsetof(TensorMap, type), 4},
    {"swizzle_mode", offsetof(TensorMap, swizzle), 4},
    {"fill_mode", offsetof(TensorMap, fills_nan), 4},
    {"interleave_layout", offsetof(TensorMap, interleave), 4},
    {"swizzle_atomicity", offsetof(TensorMap, swizzle_atoms), 4}};

Operation EditTensorMap(Decoder& d) {
  if (d.Take("cp_fenceproxy")) {
    d.TakeAll();
    return [to = d.AddressAt(0), from = d.AddressAt(1, kSharedWindow)](Warp& warp, Lanes lanes) {
      const int lane = std::countr_zero(lanes);
      uint8_t bytes[TensorMap::kBytes];
      Memory(warp, lane).Read(warp.AddressIn(from, lane), sizeof(bytes), bytes);
      Memory(warp, lane).Write(warp.AddressIn(to, lane), sizeof(bytes), bytes);
    };
  }
  d.Ignore({"replace", "tile", "b1024", "b32", "b64"});
  const Address address = d.AddressAt(0, d.TakeSpace());
  for (const MapField& field : kMapFields) {
    if (!d.Take(field.name)) continue;
    const uint64_t index = field.count > 1 ? d.Literal(1) : 0;
    if (index >= field.count) d.Refuse("a tensor map has no such dimension");
    return [=, value = d.In(field.count > 1 ? 2 : 1)](Warp& warp, Lanes lanes) {
      warp.RequireDefined(warp.TaintOf(value), lanes, "a field of a tensor map");
      ForEachLane(lanes, [&](int lane) {
        Memory(warp, lane)
            .Write(warp.AddressIn(address, lane) + field.offset + index * field.bytes, field.bytes,
                   &warp[value][lane]);
      });
    };
  }
  d.Refuse("its field is not covered");
}

constexpr Row kCopyRows[] = {{"cp", Copy, true}, {"tensormap", EditTensorMap, true}};

}  // namespace

std::span<const Row> CopyRows() { return kCopyRows; }

}  // namespace fpemu::sim
