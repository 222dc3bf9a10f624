// Instructions with which a whole warp loads, stores or transposes a small matrix.
#include <algorithm>

#include "instructions/scalar/lanewise.h"
#include "machine/memory.h"

namespace fpemu::sim {
namespace {

using Word = uint64_t;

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

// A fragment of wmma is that of mma.sync, for two halves of 8 columns, and ptx/lower.cc turns
// wmma.mma into those two products.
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

constexpr Row kMatrixMoveRows[] = {{"ldmatrix", MoveMatrices, true},
                                   {"stmatrix", MoveMatrices, true},
                                   {"movmatrix", TransposeMatrix},
                                   {"wmma", MoveFragment, true}};

}  // namespace

std::span<const Row> MatrixMoveRows() { return kMatrixMoveRows; }

}  // namespace fpemu::sim
