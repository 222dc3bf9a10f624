// mma.sync and wgmma, whose accumulators lie in registers.
#include <algorithm>
#include <charconv>
#include <cmath>

#include "instructions/products/product_grid.h"

namespace fpemu::sim {
namespace {

// From a modifier such as m16n8k32.
void TakeShape(Decoder& d, int m, MmaForm& form) {
  const std::string rest = d.TakeAfter(fmt::format("m{}n", m)).value_or("");
  const char* end = rest.data() + rest.size();
  const char* next = std::from_chars(rest.data(), end, form.n).ptr;
  if (next == end || std::from_chars(next + 1, end, form.k).ptr != end || form.n < 8 ||
      form.n > kMostTileRows || form.n % 8 != 0)
    d.Refuse("its shape is not covered");
  form.m = kWarpRows;
}

const FloatFormat& TakeFormat(Decoder& d) {
  const Type& type = d.TakeType();
  if (type.format == nullptr) d.Refuse(fmt::format("products of {} are not covered", type.name));
  return *type.format;
}

void RequireModel(const Decoder& d, const MmaForm& form) {
  if (!IsModelled(form))
    d.Refuse(fmt::format("sm_{} has no {}, or fpemu has no model of it", form.capability,
                         Describe(form)));
}

// Sums of products of bytes, in s32. They are exact, so no model of a unit comes in.
class ByteProduct {
 public:
  ByteProduct(Decoder& d, const MmaForm& form)
      : n_(form.n), k_(form.k), saturates_(d.Take("satfinite")) {
    for (const Type*& type : types_) {
      type = &d.TakeType();
      if (type->bits != 8 || type->is_float()) d.Refuse("of integers, only s8 and u8 are covered");
    }
    if (k_ != kRowBytes && k_ != kRowBytes / 2) d.Refuse("its shape is not covered");
  }

  void operator()(Warp& /*warp*/, const Tile& a, const Tile& b, uint32_t* sums) const {
    const auto value = [&](int side, uint8_t code) {
      return types_[side]->is_signed() ? static_cast<int8_t>(code) : int{code};
    };
    for (int i = 0; i < kWarpRows * n_; ++i) {
      int64_t sum = Signed(sums[i], 32);
      for (int k = 0; k < k_; ++k)
        sum += value(0, a.codes[i / n_][k]) * value(1, b.codes[i % n_][k]);
      sums[i] = saturates_ ? std::clamp<int64_t>(sum, INT32_MIN, INT32_MAX) : sum;
    }
  }

 private:
  int n_;
  int k_;
  bool saturates_;
  std::array<const Type*, 2> types_ = {};
};

using AddProducts = std::function<void(Warp& warp, const Tile& a, const Tile& b, uint32_t* sums)>;

// With no `in`, the sums start from zero.
void AddNow(Warp& warp, const AddProducts& add, const Tile (&tiles)[2], int n,
            const RegisterSums* in, const RegisterSums& out) {
  uint32_t sums[kWarpRows * kMostTileRows];
  in != nullptr ? in->Read(warp, sums, n) : void(std::fill_n(sums, kWarpRows * n, 0));
  add(warp, tiles[0], tiles[1], sums);
  out.Write(warp, sums, n);
  const bool clean = tiles[0].IsDefined(kWarpRows) && tiles[1].IsDefined(n);
  out.Define(warp, clean ? nullptr : tiles[0].undefined.data(), tiles[1].undefined.data(),
             in != nullptr ? in->slots : std::span<const Slot>());
}

// `bytes` are those of a row of A or B.
WarpProduct WithRegisters(const Decoder& d, const MmaForm& form, size_t bytes) {
  if (bytes != kRowBytes && bytes != kRowBytes / 2) d.Refuse("its shape is not covered");
  const int per_slot = form.accumulator == kF32 ? 1 : 2;
  return {form,
          {Fragment{kWarpRows, d.Ins(d.Operand(1), bytes / 8)},
           Fragment{form.n, d.Ins(d.Operand(2), bytes / 16)}},
          {d.Ins(d.Operand(3), 4 / per_slot), per_slot},
          {d.Outs(0, 4 / per_slot), per_slot}};
}

Operation WarpProductOfBytes(Decoder& d, const MmaForm& form) {
  const AddProducts add = ByteProduct(d, form);
  d.RequireOneOf({"s32"});
  return [add, own = WithRegisters(d, form, form.k)](Warp& warp, Lanes /*lanes*/) {
    if (!warp.Gather()) return;
    Tile tiles[2];
    for (const int side : {0, 1}) own.sides[side].Gather(warp, tiles[side]);
    AddNow(warp, add, tiles, own.form.n, &own.in, own.out);
  };
}

// A chain of fused multiply-adds, in the order of k. With h = rows / 8, lane 4g + q has in register
// i A's element (g + 8(i mod h), q + 4(i / h)), B's (q + 4i, g) and C's (g + 8(i / 2), 2q + i mod
// 2).
Operation WarpProductOfDoubles(Decoder& d) {
  const int shape = d.RequireOneOf({"m8n8k4", "m16n8k4", "m16n8k8", "m16n8k16"});
  d.Ignore({"f64", "rn"});
  const int halves = shape == 0 ? 1 : 2;
  const int depth = 4 << std::max(shape - 1, 0);
  return [=, outs = d.Outs(0, 2 * halves), a = d.Ins(d.Operand(1), halves * depth / 4),
          b = d.Ins(d.Operand(2), depth / 4),
          c = d.Ins(d.Operand(3), 2 * halves)](Warp& warp, Lanes /*lanes*/) {
    if (!warp.Gather()) return;
    std::array<uint64_t, kWarpSize> sums[4];
    Taint taints[4] = {};
    for (int i = 0; i < 2 * halves; ++i) {
      for (int lane = 0; lane < kWarpSize; ++lane) {
        const auto value = [&](Slot slot, int holder) {
          if (const Taint own = warp.TaintOf(slot); (own.lanes >> holder & 1) != 0)
            taints[i] = {taints[i].lanes | 1U << lane, own.origin};
          return std::bit_cast<double>(warp[slot][holder]);
        };
        double sum = value(c[i], lane);
        for (int k = 0; k < depth; ++k)
          sum = std::fma(value(a[k / 4 * halves + i / 2], lane / 4 * 4 + k % 4),
                         value(b[k / 4], (lane % 4 * 2 + i % 2) * 4 + k % 4), sum);
        sums[i][lane] = std::bit_cast<uint64_t>(sum);
      }
    }
    for (int i = 0; i < 2 * halves; ++i) {
      warp.Store(outs[i], kAllLanes, sums[i]);
      warp.Define(outs[i], kAllLanes, taints[i]);
    }
  };
}

Operation DecodeWarpProduct(Decoder& d) {
  d.Ignore({"sync", "aligned", "row", "col"});
  if (d.TakeAfter("sp")) d.Refuse("sparse products are not covered");
  if (d.Has("f64")) return WarpProductOfDoubles(d);
  MmaForm form = {d.program().capability, Opcode::kMmaSync};
  const bool dense = d.TakeAfter("kind::").value_or("").starts_with("mxf4");
  TakeShape(d, kWarpRows, form);
  if (form.n != 8) d.Refuse("its shape is not covered");
  if (d.Take("s32")) return WarpProductOfBytes(d, form);
  form.accumulator = TakeFormat(d);
  const FloatFormat& a = TakeFormat(d);
  const FloatFormat& b = TakeFormat(d);
  if (TakeFormat(d) != form.accumulator) d.Refuse("C and D of different types are not covered");
  const FloatFormat* scale = d.Take("block_scale") ? &TakeFormat(d) : nullptr;
  const int block = d.TakeOneOf({"scale_vec::1X", "scale_vec::2X", "scale_vec::4X"}) == 2 ? 16 : 32;
  form.a = FormatOf(a, scale, block);
  form.b = FormatOf(b, scale, block);
  RequireModel(d, form);
  WarpProduct product = WithRegisters(d, form, dense ? form.k / 2 : form.k * form.a.item_bytes());
  for (const size_t side : {0, 1}) {
    Fragment& fragment = product.sides[side];
    fragment.condenses = !dense && (side == 0 ? a : b) == kE2M1;
    if (scale == nullptr) continue;
    fragment.scales = d.Ins(d.Operand(5 + 2 * side), 2);
    fragment.scales.insert(fragment.scales.begin(), d.In(4 + 2 * side));
  }
  return Defer(d, product);
}

// Completes the form with the types that the instruction names.
AddProducts TakeWarpgroupArithmetic(Decoder& d, MmaForm& form) {
  if (d.Take("s32")) return ByteProduct(d, form);
  form.accumulator = TakeFormat(d);
  form.a = FormatOf(TakeFormat(d), nullptr, 0);
  form.b = FormatOf(TakeFormat(d), nullptr, 0);
  RequireModel(d, form);
  if (d.Literal(4) != 1 || d.Literal(5) != 1) d.Refuse("negated operands are not covered");
  return [form](Warp& warp, const Tile& a, const Tile& b, uint32_t* sums) {
    warp.cluster().MmaOf(form).Run(a.View(), b.View(), std::span(sums, kWarpRows * form.n),
                                   warp.cluster().workspace());
  };
}

// Each warp of the four computes its own 16 rows.
Operation WarpgroupProduct(Decoder& d) {
  if (d.Has("sp")) d.Refuse("sparse products are not covered");
  MmaForm form = {d.program().capability, Opcode::kWgmma};
  TakeShape(d, 4 * kWarpRows, form);
  const AddProducts add = TakeWarpgroupArithmetic(d, form);
  const int per_slot = form.accumulator == kF32 ? 1 : 2;
  const RegisterSums sums = {d.Outs(0, form.n / 2 / per_slot), per_slot};
  const Fragment of_a = {kWarpRows, d.Ins(d.Operand(1))};
  const bool in_registers = of_a.codes.size() == 4;
  if (!in_registers && of_a.codes.size() != 1) d.Refuse("A is not a descriptor or four registers");
  const std::array transposed = {d.operands() == 8 && d.Literal(6) != 0,
                                 d.operands() > 6 && d.Literal(d.operands() - 1) != 0};
  return [=, n = form.n, item_bytes = kRowBytes / form.k,
          descriptors = std::array{of_a.codes[0], d.In(2)},
          adds = d.In(3)](Warp& warp, Lanes /*lanes*/) {
    if (!warp.Gather()) return;
    const Memory memory(warp, 0, warp.OpenGroup(Queue::kProducts));
    Tile tiles[2];
    if (in_registers) of_a.Gather(warp, tiles[0]);
    for (int side = in_registers ? 1 : 0; side < 2; ++side) {
      warp.RequireDefined(warp.TaintOf(descriptors[side]), 1, "a matrix descriptor");
      const SharedMatrix matrix =
          SharedMatrix::OfWgmma(warp[descriptors[side]][0], warp.block().rank);
      const int rows = side == 0 ? kWarpRows : n;
      const int skipped = side == 0 ? static_cast<int>(warp.index() % 4) * kWarpRows : 0;
      transposed[side] ? matrix.ReadColumns(memory, rows, item_bytes, tiles[side], 0, skipped)
                       : matrix.ReadRows(memory, rows, false, tiles[side], 0, skipped);
    }
    AddNow(warp, add, tiles, n, (warp.Steering(adds, 0) & 1) != 0 ? &sums : nullptr, sums);
  };
}

Operation WarpgroupStep(Decoder& d) {
  d.NeedCapability(d.program().capability == 90);
  d.Ignore({"sync", "aligned"});
  const int step = d.RequireOneOf({"mma_async", "commit_group", "wait_group", "fence"});
  if (step == 0) return WarpgroupProduct(d);
  return [step, pending = step == 2 ? static_cast<uint32_t>(d.Literal(0)) : 0](Warp& warp,
                                                                               Lanes /*lanes*/) {
    if (step == 1) warp.Commit(Queue::kProducts);
    if (step == 2) warp.Await(Queue::kProducts, pending);
  };
}

constexpr Row kMatrixRows[] = {{"mma", DecodeWarpProduct, true}, {"wgmma", WarpgroupStep, true}};

}  // namespace

std::span<const Row> MatrixRows() { return kMatrixRows; }

}  // namespace fpemu::sim
