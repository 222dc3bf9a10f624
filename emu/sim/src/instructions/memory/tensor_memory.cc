// The tcgen05 instructions that allocate tensor memory, move data in and out, and wait for that.
#include <algorithm>
#include <cstring>

#include "fpemu/formats/numbers.h"
#include "instructions/products/tensor_product.h"
#include "instructions/products/tiles.h"
#include "instructions/scalar/lanewise.h"

namespace fpemu::sim {
namespace {

// Both blocks of a pair allocate alike, and so get the same columns.
Operation Allocate(Decoder& d) {
  d.TakeType();
  return [address = d.AddressAt(0, d.TakeSpace()), columns = d.In(1)](Warp& warp, Lanes lanes) {
    const int lane = std::countr_zero(lanes);
    const uint32_t count = warp.Steering(columns, lane);
    if (count < 32 || count > kTensorColumns || !std::has_single_bit(count))
      warp.Fail("out-of-bounds",
                fmt::format("allocates {} columns, which is no power of two from 32 to 512", count),
                lane);
    for (uint32_t first = 0; first < kTensorColumns; first += count) {
      const std::span own = std::span(warp.block().allocated).subspan(first, count);
      if (std::ranges::count(own, true) > 0) continue;
      std::ranges::fill(own, true);
      return Memory(warp, lane).Write(warp.AddressIn(address, lane), 4, &first);
    }
    warp.Retry();
  };
}

Operation Deallocate(Decoder& d) {
  d.TakeType();
  return [address = d.In(0), columns = d.In(1)](Warp& warp, Lanes lanes) {
    const int lane = std::countr_zero(lanes);
    const int64_t first = ColumnOf(warp.Steering(address, lane));
    const int64_t count = warp.Steering(columns, lane);
    Memory(warp, lane).UnwatchedTensor(warp.block(), 0, first, count);
    std::fill_n(warp.block().allocated.begin() + first, count, false);
    warp.cluster().NoteProgress();
  };
}

// Where register i of thread t lies, from the instruction's address.
struct TransferShape {
  std::string_view name;
  int registers;  // for .x1
  int (*lane)(int t, int i);
  int (*column)(int t, int i);
};

constexpr TransferShape kShapes[] = {
    {"32x32b", 1, [](int t, int) { return t; }, [](int, int i) { return i; }},
    {"16x64b", 1, [](int t, int) { return t / 4 + t % 2 * 8; },
     [](int t, int i) { return 2 * i + t / 2 % 2; }},
    {"16x128b", 2, [](int t, int i) { return t / 4 + i % 2 * 8; },
     [](int t, int i) { return i / 2 * 4 + t % 4; }},
    {"16x256b", 4, [](int t, int i) { return t / 4 + i / 2 % 2 * 8; },
     [](int t, int i) { return i / 4 * 8 + t % 4 * 2 + i % 2; }},
    // The upper half of the warp adds an operand to its columns.
    {"16x32bx2", 1, [](int t, int) { return t % 16; }, [](int, int i) { return i; }}};

// Each thread moves a run of columns of its own lane at once. False if a value is undefined or the
// lanes are not the warp's, and then the transfer must be done again, word by word.
bool TransferRows(Warp& warp, Moment group, uint64_t at, std::span<const Slot> slots, bool loads) {
  if (LaneOf(at) != warp.index() % 4 * kWarpSize || (!loads && TaintOf(warp, slots).lanes != 0))
    return false;
  const int64_t count = std::ssize(slots);
  for (int t = 0; t < kWarpSize; ++t) {
    const Memory memory(warp, t, group);
    uint32_t cells[kTensorColumns];
    if (loads) {
      if (memory.ReadTensor(warp.block(), LaneOf(at) + t, ColumnOf(at), count, cells)
              .some_undefined)
        return false;
      for (int64_t i = 0; i < count; ++i) warp[slots[i]][t] = cells[i];
    } else {
      for (int64_t i = 0; i < count; ++i) cells[i] = static_cast<uint32_t>(warp[slots[i]][t]);
      memory.WriteTensor(warp.block(), LaneOf(at) + t, ColumnOf(at), count, cells, true);
    }
  }
  for (int64_t i = 0; loads && i < count; ++i) warp.Define(slots[i], kAllLanes);
  return true;
}

// With .pack::16b and .unpack::16b, a register stands for the low halves of two columns.
Operation Transfer(Decoder& d, bool loads) {
  const auto* shape =
      std::ranges::find_if(kShapes, [&](const TransferShape& own) { return d.Take(own.name); });
  const int repeats = ParseNumber<int>(d.TakeAfter("x").value_or("")).value_or(0);
  if (shape == std::end(kShapes) || repeats < 1 || repeats > 128)
    d.Refuse("its shape is not covered");
  d.TakeType();
  const int halves = d.Take(loads ? "pack::16b" : "unpack::16b") ? 2 : 1;
  const bool splits = shape->name == "16x32bx2";
  const auto split = static_cast<int64_t>(splits ? Low(d.Literal(loads ? 2 : 1), 16) : 0);
  const size_t count = repeats * shape->registers;
  const std::vector<Slot> slots =
      loads ? d.Outs(0, count) : d.Ins(d.Operand(splits ? 2 : 1), count);
  const bool by_rows = shape->name == "32x32b" && halves == 1;
  return [=, address = d.AddressAt(loads ? 1 : 0)](Warp& warp, Lanes /*lanes*/) {
    if (!warp.Gather()) return;
    const Moment group = warp.OpenGroup(loads ? Queue::kTensorLoads : Queue::kTensorStores);
    uint64_t at = warp.AddressIn(address, 0);
    // DeepGEMM names the first 32 lanes in every warp, and gets the warp's own.
    if (LaneOf(at) < kWarpSize) at += warp.index() % 4 * kWarpSize << 16;
    Block& block = warp.block();
    if (by_rows && TransferRows(warp, group, at, slots, loads)) return;
    for (int i = 0; i < std::ssize(slots); ++i) {
      Taint taint = loads ? Taint{0, warp.instruction()} : warp.TaintOf(slots[i]);
      for (int t = 0; t < kWarpSize; ++t) {
        const int64_t lane = LaneOf(at) + shape->lane(t, i);
        if (lane / kWarpSize != warp.index() % 4)
          warp.Fail("out-of-bounds",
                    fmt::format("touches lane {} of tensor memory, which warp {} cannot reach",
                                lane, warp.index()),
                    t);
        const int64_t column = ColumnOf(at) + halves * shape->column(t, i) + t / 16 * split;
        uint64_t& word = warp[slots[i]][t];
        uint32_t cells[2] = {static_cast<uint32_t>(Low(word, 32 / halves)),
                             static_cast<uint32_t>(Low(word >> 16, 16))};
        const Memory memory(warp, t, group);
        if (!loads)
          memory.WriteTensor(block, lane, column, halves, cells, (taint.lanes >> t & 1) == 0);
        if (!loads) continue;
        if (!memory.ReadTensor(block, lane, column, halves, cells).some_defined)
          taint.lanes |= 1U << t;
        word = halves == 1 ? cells[0] : cells[1] << 16 | Low(cells[0], 16);
      }
      if (loads) warp.Define(slots[i], kAllLanes, taint);
    }
  };
}

// Each block copies rows from its own shared memory to its own lanes.
Operation CopyFromShared(Decoder& d, int blocks) {
  const int shape = d.RequireOneOf({"128x256b", "128x128b", "32x128b", "64x128b"});
  const int spread = shape < 2 ? -1 : d.RequireOneOf({"warpx4", "warpx2::02_13", "warpx2::01_23"});
  return [=, address = d.AddressAt(0), descriptor = d.In(1)](Warp& warp, Lanes lanes) {
    ForEachLane(lanes, [&](int thread) {
      const Memory memory(warp, thread, warp.OpenGroup(Queue::kProducts));
      const uint64_t at = warp.AddressIn(address, thread);
      const int64_t first = warp.block().rank & -blocks;
      for (int64_t rank = first; rank < std::min(first + blocks, warp.cluster().size()); ++rank) {
        const SharedMatrix matrix = SharedMatrix::OfTcgen05(warp[descriptor][thread], rank);
        for (int lane = 0; lane < kTensorLanes; ++lane) {
          const int row =
              std::array{lane, lane % 32, lane % 64, lane / 64 * 32 + lane % 32}[spread + 1];
          for (int piece = 0; piece < (shape == 0 ? 2 : 1); ++piece) {
            uint8_t bytes[16];
            const bool defined =
                memory.Read(matrix.AddressOf(row, 16 * piece), 16, bytes).some_defined;
            memory.WriteTensor(warp.cluster().block(rank), LaneOf(at) + lane,
                               ColumnOf(at) + 4 * piece, 4, bytes, defined);
          }
        }
      }
    });
  };
}

Operation Commit(Decoder& d) {
  d.RequireOneOf({"mbarrier::arrive::one"});
  d.TakeType();
  const std::optional<Slot> mask =
      d.Take("multicast::cluster") ? std::optional(d.In(1)) : std::nullopt;
  return [mask, address = d.AddressAt(0, d.TakeSpace())](Warp& warp, Lanes lanes) {
    ForEachLane(lanes, [&](int lane) {
      const Moment group = warp.Commit(Queue::kProducts);
      const auto arrive = [&](uint64_t at) {
        Mbarrier& barrier = Memory(warp, lane).MbarrierAt(at);
        barrier.arriving.Learn(group.agent, group.tick);
        warp.Release(barrier.arriving);
        barrier.Update(1, 0);
      };
      // A shared address is also accepted where a generic one belongs.
      const uint64_t at = kSharedWindow + Low(warp.AddressIn(address, lane), 32);
      if (!mask) return arrive(at);
      ForEachLane(Low(warp.Steering(*mask, lane), 16),
                  [&](int rank) { arrive(InBlock(at, rank)); });
    });
  };
}

Operation TensorMemoryStep(Decoder& d) {
  d.NeedCapability(d.program().capability / 10 == 10);
  d.program().uses_tensor_memory = true;
  d.Ignore({"sync", "aligned"});
  const int blocks = d.TakeOneOf({"cta_group::1", "cta_group::2"}) == 1 ? 2 : 1;
  if (d.Take("mma")) return DecodeTensorProduct(d, blocks);
  if (d.Take("cp")) return CopyFromShared(d, blocks);
  if (d.Take("commit")) return Commit(d);
  if (d.Take("alloc")) return Allocate(d);
  if (d.Take("dealloc")) return Deallocate(d);
  if (const int transfer = d.TakeOneOf({"ld", "st"}); transfer >= 0)
    return Transfer(d, transfer == 0);
  const int step = d.RequireOneOf({"wait::ld", "wait::st", "relinquish_alloc_permit",
                                   "fence::before_thread_sync", "fence::after_thread_sync"});
  return [step](Warp& warp, Lanes /*lanes*/) {
    if (step > 1) return;
    const Queue queue = step == 0 ? Queue::kTensorLoads : Queue::kTensorStores;
    warp.Commit(queue);
    warp.Await(queue, 0);
  };
}

constexpr Row kTensorMemoryRows[] = {{"tcgen05", TensorMemoryStep, true}};

}  // namespace

std::span<const Row> TensorMemoryRows() { return kTensorMemoryRows; }

}  // namespace fpemu::sim
