// No card has confirmed these layouts. They are those under which compilers' kernels are right.
#include "instructions/products/tensor_product.h"

#include <cstring>

#include "instructions/products/tensor_chain.h"

namespace fpemu::sim {
namespace {

enum class Inputs : uint8_t { kF16, kTf32, kNarrow, kScaledNarrow, kMxfp4, kAnyFp4 };

// What the instruction's text says. Its descriptor says the rest, and is known only as it runs.
struct Operands {
  int blocks = 1;
  Inputs inputs = Inputs::kF16;
  int scale_block = 0;
  Address accumulator;
  std::optional<Address> a_in_tensor_memory;
  std::array<Slot, 2> matrices = {};
  Slot descriptor = 0;
  std::array<Address, 2> scales = {};
  std::vector<Slot> disabled_lanes;
  Slot adds = 0;
};

// One thread of a pair's even block issues for both. Each block gives its half of A's rows and its
// half of B's, and receives all N columns of its own rows.
class TensorProduct {
 public:
  TensorProduct(const Operands& operands, Warp& warp, int lane)
      : operands_(operands),
        warp_(warp),
        lane_(lane),
        moment_(warp.OpenGroup(Queue::kProducts)),
        memory_(warp, lane, moment_),
        descriptor_(warp.Steering(operands.descriptor, lane)),
        first_rank_(warp.block().rank & -operands.blocks) {
    const bool scaled = operands.scale_block != 0;
    const int m = scaled ? Field(27, 2) << 7 : Field(24, 5) << 4;
    const bool dense_fp4 = operands.inputs >= Inputs::kMxfp4;
    form_ = {warp.cluster().program().capability,
             Opcode::kTcgen05,
             FormatOfSide(0),
             FormatOfSide(1),
             scaled || Field(4, 2) == 1 ? kF32 : kF16,
             m / operands.blocks,
             Field(17, 6) << 3};
    form_.k = dense_fp4 ? 2 * kRowBytes : kRowBytes / form_.a.item_bytes();
    if (Field(2, 1) != 0 || Field(13, 2) != 0 || Field(31, 1) != 0)
      Fail("sparse, negated and K = 96 forms are not covered");
    if ((form_.m != kTensorLanes && (form_.m != 64 || scaled)) || form_.n < 8 * operands.blocks ||
        form_.n > kMostTileRows || form_.n % (8 * operands.blocks) != 0)
      Fail("the shape {} x {} is not covered", m, form_.n);
    if (first_rank_ + operands.blocks > warp.cluster().size())
      Fail("cta_group::2 needs a cluster of pairs");
    for (const Slot slot : operands.disabled_lanes) {
      if (warp.Steering(slot, lane) != 0) Fail("disabled output lanes are not covered");
    }
    const uint64_t at = warp.AddressIn(operands.accumulator, lane);
    accumulator_ = {&warp.cluster().MmaOf(form_), operands.blocks, LaneOf(at), ColumnOf(at)};
  }

  void Run() {
    const int share = form_.n / operands_.blocks;
    for (int i = 0; i < operands_.blocks; ++i) ReadShared(1, first_rank_ + i, share, i * share);
    for (int i = 0; i < operands_.blocks; ++i) {
      Block& block = warp_.cluster().block(first_rank_ + i);
      operands_.a_in_tensor_memory ? ReadAFromTensorMemory(block, *operands_.a_in_tensor_memory)
                                   : ReadShared(0, block.rank, form_.m, 0);
      for (int side = 0; operands_.scale_block != 0 && side < 2; ++side) ReadScales(block, side);
      AddToTensorMemory(warp_, memory_, moment_, block, accumulator_, tiles_,
                        (warp_.Steering(operands_.adds, lane_) & 1) != 0);
    }
  }

 private:
  int Field(int first, int bits) const { return static_cast<int>(Low(descriptor_ >> first, bits)); }

  BlockFormat FormatOfSide(int side) const {
    constexpr const FloatFormat* kNarrow[] = {&kE4M3,  &kE5M2, nullptr, nullptr,
                                              nullptr, &kE2M1, nullptr, nullptr};
    const int code = Field(7 + 3 * side, 3);
    const Inputs inputs = operands_.inputs;
    const FloatFormat* element = inputs == Inputs::kF16     ? (code == 0 ? &kF16 : &kBf16)
                                 : inputs == Inputs::kTf32  ? &kTf32
                                 : inputs >= Inputs::kMxfp4 ? &kE2M1
                                                            : kNarrow[code];
    if (element == nullptr) Fail("FP6 operands are not covered");
    return FormatOf(*element,
                    operands_.scale_block == 0 ? nullptr
                    : Field(23, 1) == 1        ? &kE8M0
                                               : &kUE4M3,
                    operands_.scale_block);
  }

  void ReadShared(int side, int64_t rank, int rows, int first) {
    const Slot slot = operands_.matrices[side];
    warp_.RequireDefined(warp_.TaintOf(slot), 1U << lane_, "a matrix descriptor");
    const SharedMatrix matrix = SharedMatrix::OfTcgen05(warp_[slot][lane_], rank);
    const BlockFormat& format = side == 0 ? form_.a : form_.b;
    if (Field(15 + side, 1) == 0)
      return matrix.ReadRows(memory_, rows, format.element == kE2M1 && form_.k == kRowBytes,
                             tiles_[side], first);
    if (format.element == kE2M1) Fail("a transposed FP4 operand is not covered");
    matrix.ReadColumns(memory_, rows, format.item_bytes(), tiles_[side], first);
  }

  void ReadAFromTensorMemory(Block& block, const Address& address) {
    if (form_.a.element == kE2M1) Fail("an FP4 operand in tensor memory is not covered");
    const uint64_t at = warp_.AddressIn(address, lane_);
    for (int row = 0; row < form_.m; ++row) {
      tiles_[0].undefined[row] =
          memory_
              .ReadTensor(block, LaneOf(at) + accumulator_.LaneOfRow(row), ColumnOf(at),
                          kRowBytes / 4, tiles_[0].codes[row].data())
              .some_undefined;
    }
  }

  // Row r has its word in lane r mod 32 and column r / 32. The other lanes hold copies.
  void ReadScales(Block& block, int side) {
    const uint64_t at = warp_.AddressIn(operands_.scales[side], lane_);
    const int first_byte = Field(side == 0 ? 29 : 4, 2);
    const int rows = side == 0 ? form_.m : form_.n;
    for (int lane = 0; lane < std::min(rows, 32); ++lane) {
      uint32_t words[kMostTileRows / 32];
      const auto read = [&](int first, int64_t count) {
        return memory_.ReadTensor(block, LaneOf(at) + lane, ColumnOf(at) + first, count,
                                  words + first);
      };
      const bool doubtful = read(0, CeilDiv(rows - lane, 32)).some_undefined;
      for (int row = lane; row < rows; row += 32) {
        if (doubtful) tiles_[side].undefined[row] |= !read(row / 32, 1).some_defined;
        const uint32_t word = words[row / 32] >> 8 * first_byte;
        std::memcpy(tiles_[side].scales[row].data(), &word, 4);
      }
    }
  }

  const Operands& operands_;
  Warp& warp_;
  int lane_;
  Moment moment_;
  Memory memory_;
  uint32_t descriptor_;
  int64_t first_rank_;
  MmaForm form_;
  TensorAccumulator accumulator_;
  std::array<Tile, 2> tiles_;
};

}  // namespace

Operation DecodeTensorProduct(Decoder& d, int blocks) {
  if (d.Has("sp") || d.Has("ws"))
    d.Refuse("its sparse and weight-stationary forms are not covered");
  Operands operands = {
      blocks,
      static_cast<Inputs>(d.RequireOneOf({"kind::f16", "kind::tf32", "kind::f8f6f4",
                                          "kind::mxf8f6f4", "kind::mxf4", "kind::mxf4nvf4"}))};
  d.TakeAfter("collector::");
  operands.accumulator = d.AddressAt(0);
  if (d.Operand(1).kind == Term::Kind::kAddress) operands.a_in_tensor_memory = d.AddressAt(1);
  operands.matrices = {d.In(operands.a_in_tensor_memory ? 2 : 1), d.In(2)};
  operands.descriptor = d.In(3);
  size_t next = 4;
  if (d.Take("block_scale")) {
    const int vector =
        d.TakeOneOf({"scale_vec::4X", "block16", "scale_vec::2X", "scale_vec::1X", "block32"});
    operands.scale_block = vector == 0 || vector == 1 ? 16 : 32;
    operands.scales = {d.AddressAt(4), d.AddressAt(5)};
    next = 6;
  } else if (d.Operand(4).kind == Term::Kind::kList) {
    operands.disabled_lanes = d.Ins(d.Operand(next++));
  }
  operands.adds = d.In(next++);
  if (d.operands() > next && d.Literal(next) != 0)
    d.Refuse("a scale on the accumulator is not covered");
  return [operands](Warp& warp, Lanes lanes) {
    ForEachLane(lanes, [&](int lane) { TensorProduct(operands, warp, lane).Run(); });
  };
}

}  // namespace fpemu::sim
