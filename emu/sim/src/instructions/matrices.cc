// mma.sync and wgmma, whose accumulators lie in registers. Lane t of a warp has the group g = t / 4
// and the place q = t mod 4.
#include <charconv>
#include <cstring>

#include "instructions/lanewise.h"
#include "instructions/tiles.h"

namespace fpemu::sim {
namespace {

constexpr int kWarpRows = 16;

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
  if (type.format == nullptr) d.Refuse("products of integers and of f64 are not covered");
  return *type.format;
}

// Register i holds the word 4(i / halves) + q of row g + 8(i mod halves).
void GatherRegisters(Warp& warp, std::span<const Slot> slots, size_t halves, Tile& tile) {
  std::fill_n(tile.undefined.begin(), kWarpRows, false);
  for (size_t i = 0; i < slots.size(); ++i) {
    const uint64_t* words = warp[slots[i]];
    for (int lane = 0; lane < kWarpSize; ++lane)
      std::memcpy(&tile.codes[lane / 4 + 8 * (i % halves)][4 * (4 * (i / halves) + lane % 4)],
                  &words[lane], 4);
    ForEachLane(warp.TaintOf(slots[i]).lanes,
                [&](int lane) { tile.undefined[lane / 4 + 8 * (i % halves)] = true; });
  }
}

// Element i of a thread lies in row g + 8(i / 2 mod 2) and column 8(i / 4) + 2q + i mod 2. A
// register holds one f32, or two f16.
struct Accumulator {
  // With no `ins`, the sums start from zero.
  void Add(Warp& warp, const Tile& a, const Tile& b, std::span<const Slot> ins) const {
    const int per_slot = form.accumulator == kF32 ? 1 : 2;
    const auto first_of = [&](int i) { return 8 * (i / 2 % 2) * form.n + 8 * (i / 4) + i % 2; };
    uint32_t sums[kWarpRows * kMostTileRows];
    if (ins.empty()) std::fill_n(sums, kWarpRows * form.n, 0);
    for (int i = 0; i < per_slot * std::ssize(ins); ++i) {
      const uint64_t* words = warp[ins[i / per_slot]];
      for (int lane = 0; lane < kWarpSize; ++lane)
        sums[first_of(i) + lane / 4 * form.n + lane % 4 * 2] =
            Low(words[lane] >> i % per_slot * 16, 32 / per_slot);
    }
    warp.cluster().MmaOf(form).Run(a.View(), b.View(), std::span(sums, kWarpRows * form.n),
                                   warp.cluster().workspace());
    const bool clean = std::count(&a.undefined[0], &a.undefined[kWarpRows], true) +
                           std::count(b.undefined.begin(), b.undefined.begin() + form.n, true) ==
                       0;
    for (int slot = 0; slot < std::ssize(outs); ++slot) {
      Taint taint = {0, warp.instruction()};
      uint64_t* words = warp[outs[slot]];
      for (int lane = 0; lane < kWarpSize; ++lane) {
        const int index = first_of(slot * per_slot) + lane / 4 * form.n + lane % 4 * 2;
        words[lane] = per_slot == 1 ? sums[index] : sums[index + 1] << 16 | sums[index];
        if (!clean && (a.undefined[index / form.n] || b.undefined[index % form.n]))
          taint.lanes |= 1U << lane;
      }
      warp.Define(outs[slot], kAllLanes, ins.empty() ? taint : warp.TaintOf(ins[slot]) | taint);
    }
  }

  MmaForm form;
  std::vector<Slot> outs;
};

Accumulator AccumulatorOf(const Decoder& d, const MmaForm& form) {
  if (!IsModelled(form))
    d.Refuse(fmt::format("sm_{} has no {}, or fpemu has no model of it", form.capability,
                         Describe(form)));
  return {form, d.Outs(0, form.accumulator == kF32 ? form.n / 2 : form.n / 4)};
}

// A word of scales, and the selectors {byte, thread} of those that count.
struct RegisterScales {
  // A's row r has its scales in lane 4(r mod 8) + r / 8 + 2 * thread, and B's column n in 4n +
  // thread.
  void Gather(Warp& warp, int rows, Tile& tile) const {
    const uint32_t byte = warp.Steering(selectors[0], 0) % 4;
    const uint32_t thread = warp.Steering(selectors[1], 0);
    for (int row = 0; row < rows; ++row) {
      const uint32_t lane = 4 * (row % 8) + (rows == kWarpRows ? row / 8 + 2 * thread : thread) % 4;
      const uint32_t bytes = static_cast<uint32_t>(warp[word][lane]) >> 8 * byte;
      std::memcpy(tile.scales[row].data(), &bytes, 4);
      tile.undefined[row] |= (warp.TaintOf(word).lanes >> lane & 1) != 0;
    }
  }

  Slot word;
  std::vector<Slot> selectors;
};

Operation WarpProduct(Decoder& d) {
  d.Ignore({"sync", "aligned", "row", "col"});
  if (d.TakeAfter("sp")) d.Refuse("sparse products are not covered");
  MmaForm form = {d.program().capability, Opcode::kMmaSync};
  const std::string kind = d.TakeAfter("kind::").value_or("");
  TakeShape(d, kWarpRows, form);
  if (form.n != 8) d.Refuse("its shape is not covered");
  form.accumulator = TakeFormat(d);
  const FloatFormat& a = TakeFormat(d);
  const FloatFormat& b = TakeFormat(d);
  if (TakeFormat(d) != form.accumulator) d.Refuse("C and D of different types are not covered");
  const FloatFormat* scale = d.Take("block_scale") ? &TakeFormat(d) : nullptr;
  const int block = d.TakeOneOf({"scale_vec::1X", "scale_vec::2X", "scale_vec::4X"}) == 2 ? 16 : 32;
  form.a = FormatOf(a, scale, block);
  form.b = FormatOf(b, scale, block);
  const Accumulator accumulator = AccumulatorOf(d, form);
  const bool dense = kind.starts_with("mxf4");
  const size_t words = (dense ? form.k / 2 : form.k * form.a.item_bytes()) / 16;
  if (words < 1 || words > 2) d.Refuse("its shape is not covered");
  std::vector<RegisterScales> scales;
  for (size_t i = 4; scale != nullptr && i < 8; i += 2)
    scales.push_back({d.In(i), d.Ins(d.Operand(i + 1), 2)});
  return [=, of_a = d.Ins(d.Operand(1), 2 * words), of_b = d.Ins(d.Operand(2), words),
          of_c = d.Ins(d.Operand(3), accumulator.outs.size())](Warp& warp, Lanes /*lanes*/) {
    if (!warp.Gather()) return;
    Tile tiles[2];
    for (const int side : {0, 1}) {
      const int rows = side == 0 ? kWarpRows : form.n;
      GatherRegisters(warp, side == 0 ? of_a : of_b, rows / 8, tiles[side]);
      if (!scales.empty()) scales[side].Gather(warp, rows, tiles[side]);
      for (int row = 0; !dense && (side == 0 ? form.a : form.b).element == kE2M1 && row < rows;
           ++row)
        tiles[side].Condense(row);
    }
    accumulator.Add(warp, tiles[0], tiles[1], of_c);
  };
}

// Each warp of the four computes its own 16 rows.
Operation WarpgroupProduct(Decoder& d) {
  if (d.Has("sp")) d.Refuse("sparse products are not covered");
  MmaForm form = {d.program().capability, Opcode::kWgmma};
  TakeShape(d, 4 * kWarpRows, form);
  form.accumulator = TakeFormat(d);
  form.a = FormatOf(TakeFormat(d), nullptr, 0);
  form.b = FormatOf(TakeFormat(d), nullptr, 0);
  const Accumulator accumulator = AccumulatorOf(d, form);
  const std::vector<Slot> of_a = d.Ins(d.Operand(1));
  if (of_a.size() != 1 && of_a.size() != 4) d.Refuse("A is not a descriptor or four registers");
  if (d.Literal(4) != 1 || d.Literal(5) != 1) d.Refuse("negated operands are not covered");
  const std::array transposed = {d.operands() == 8 && d.Literal(6) != 0,
                                 d.operands() > 6 && d.Literal(d.operands() - 1) != 0};
  return
      [=, descriptors = std::array{of_a[0], d.In(2)}, adds = d.In(3)](Warp& warp, Lanes /*lanes*/) {
        if (!warp.Gather()) return;
        const Memory memory(warp, 0, warp.OpenGroup(Queue::kProducts));
        Tile tiles[2];
        if (of_a.size() > 1) GatherRegisters(warp, of_a, 2, tiles[0]);
        for (int side = of_a.size() > 1 ? 1 : 0; side < 2; ++side) {
          warp.RequireDefined(warp.TaintOf(descriptors[side]), 1, "a matrix descriptor");
          const SharedMatrix matrix =
              SharedMatrix::OfWgmma(warp[descriptors[side]][0], warp.block().rank);
          const int rows = side == 0 ? kWarpRows : form.n;
          const int skipped = side == 0 ? static_cast<int>(warp.index() % 4) * kWarpRows : 0;
          transposed[side]
              ? matrix.ReadColumns(memory, rows, form.a.item_bytes(), tiles[side], 0, skipped)
              : matrix.ReadRows(memory, rows, false, tiles[side], 0, skipped);
        }
        accumulator.Add(warp, tiles[0], tiles[1],
                        (warp.Steering(adds, 0) & 1) != 0 ? std::span(accumulator.outs)
                                                          : std::span<const Slot>());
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

constexpr Row kMatrixRows[] = {{"mma", WarpProduct, true}, {"wgmma", WarpgroupStep, true}};

}  // namespace

std::span<const Row> MatrixRows() { return kMatrixRows; }

}  // namespace fpemu::sim
