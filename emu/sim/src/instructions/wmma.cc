// wmma.load and wmma.store. A fragment is that of mma.sync, for two halves of 8 columns, and
// ptx/lower.cc turns wmma.mma into those two products.
#include "instructions/lanewise.h"
#include "machine/memory.h"

namespace fpemu::sim {
namespace {

enum Role : uint8_t { kA, kB, kSums };

// The row and the column of a lane's element j in register i. A's and B's f16 come twice.
std::pair<int, int> PlaceOf(Role role, int per_register, int lane, int i, int j) {
  const int g = lane / 4;
  const int q = lane % 4;
  const int n = i * per_register + j;
  if (role == kA) return {g + 8 * (i % 2), (4 * (i / 2 % 2) + q) * per_register + j};
  if (role == kB) return {(4 * (i % 2) + q) * per_register + j, g + 8 * (i / 2 % 2)};
  return {g + 8 * (n / 2 % 2), 8 * (n / 4) + 2 * q + n % 2};
}

Operation MoveFragment(Decoder& d) {
  d.Ignore({"sync", "aligned"});
  const bool is_shallow = d.RequireOneOf({"m16n16k16", "m16n16k8"}) == 1;
  const bool loads = d.RequireOneOf({"load", "store"}) == 0;
  const auto role = static_cast<Role>(std::min(d.RequireOneOf({"a", "b", "c", "d"}), 2));
  const bool by_rows = d.RequireOneOf({"row", "col"}) == 0;
  const int size = d.RequireOneOf({"f16", "bf16", "tf32", "f32"}) < 2 ? 2 : 4;
  const Address address = d.AddressAt(loads ? 1 : 0, d.TakeSpace());
  const std::vector<Slot> slots = loads ? d.Outs(0) : d.Ins(d.Operand(1));
  const bool runs_along_k = role == (by_rows ? kA : kB);
  const Slot stride =
      d.operands() > 2 ? d.In(2) : d.names().Constant(is_shallow && runs_along_k ? 8 : 16);
  return [=](Warp& warp, Lanes /*lanes*/) {
    if (!warp.Gather()) return;
    for (int i = 0; i < std::ssize(slots); ++i) {
      Taint taint = {0, warp.instruction()};
      std::array<uint64_t, kWarpSize> words = {};
      for (int lane = 0; lane < kWarpSize; ++lane) {
        const Memory memory(warp, lane);
        for (int j = 0; j < 4 / size; ++j) {
          const auto [row, column] = PlaceOf(role, 4 / size, lane, i, j);
          const int64_t step = warp.Steering(stride, lane);
          const uint64_t at = warp.AddressIn(address, lane) +
                              size * (by_rows ? row * step + column : column * step + row);
          memory.RequireAligned(at, size);
          uint64_t item = loads ? 0 : warp[slots[i]][lane] >> 16 * j;
          if (!loads) memory.Write(at, size, &item, warp.TaintOf(slots[i]));
          if (loads && memory.Read(at, size, &item).some_undefined) taint.lanes |= 1U << lane;
          words[lane] |= item << 16 * j;
        }
      }
      if (loads) warp.Store(slots[i], kAllLanes, words);
      if (loads) warp.Define(slots[i], kAllLanes, taint);
    }
  };
}

constexpr Row kWmmaRows[] = {{"wmma", MoveFragment, true}};

}  // namespace

std::span<const Row> WmmaRows() { return kWmmaRows; }

}  // namespace fpemu::sim
