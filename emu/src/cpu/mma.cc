#include "fpemu/emu/mma.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "cpu/kernel.h"
#include "fpemu/emu/dot.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/float_environment.h"

namespace fpemu {
namespace {

// The unit that an opcode runs on, by the main unit of the card.
struct OpcodeRow {
  std::string_view card;
  Opcode opcode;
  std::string_view unit;
};

constexpr OpcodeRow kOpcodes[] = {
    {"volta", Opcode::kMmaSync, "volta"},
    {"turing", Opcode::kMmaSync, "turing"},
    {"ampere", Opcode::kMmaSync, "ampere"},
    {"ada", Opcode::kMmaSync, "ada"},
    {"hopper", Opcode::kMmaSync, "hopper_mma"},
    {"hopper", Opcode::kWgmma, "hopper"},
    {"blackwell", Opcode::kMmaSync, "blackwell_mma"},
    {"blackwell", Opcode::kTcgen05, "blackwell"},
    {"b300", Opcode::kMmaSync, "blackwell_mma"},
    {"b300", Opcode::kTcgen05, "blackwell"},
    {"sm120", Opcode::kMmaSync, "sm120"},
};

// The instruction's usual K: as many elements as fill a row of 32 bytes. Beside a wider format, an
// FP4 element takes a whole byte.
int UsualDepth(const MmaForm& form) { return 32 / form.a.item_bytes(); }

// Null if the instruction does not come in this depth.
const Unit* UnitAtDepth(const MmaForm& form) {
  const Unit* unit = UnitOf(form.capability, form.opcode);
  if (unit == nullptr) return nullptr;
  if (form.capability < 80) return form.k == (form.capability == 70 ? 4 : 8) ? unit : nullptr;
  if (form.a.element == kE2M1 && form.b.element == kE2M1) {
    const bool has_fp4 =
        std::ranges::count(unit->instructions, Algorithm::kG, &Instruction::algorithm) > 0;
    if (form.k == kLongStep && form.capability == 103 && has_fp4) return &FindUnit("b300");
    if (form.k == UsualDepth(form) && has_fp4) return &FindUnit("blackwell_mxf8f6f4");
    return form.k == kUsualStep ? unit : nullptr;
  }
  const bool half_depth =
      form.opcode == Opcode::kMmaSync && form.a.item_bytes() > 1 && form.k == UsualDepth(form) / 2;
  return half_depth || form.k == UsualDepth(form) ? unit : nullptr;
}

std::optional<UnitChoice> ChoiceFor(const MmaForm& form) {
  const Unit* unit = UnitAtDepth(form);
  if (unit == nullptr || form.m < 1 || form.n < 1) return std::nullopt;
  if (form.accumulator != kF32 && form.accumulator != kF16) return std::nullopt;
  const std::optional<UnitChoice> choice = Choose(*unit, form.a, form.b, form.accumulator);
  return choice && !choice->widened_to ? choice : std::nullopt;
}

UnitChoice RequireChoice(const MmaForm& form) {
  if (const std::optional<UnitChoice> choice = ChoiceFor(form)) return *choice;
  Fail("sm_{} has no instruction {} for {} x {} outputs, or fpemu has no model of it",
       form.capability, Describe(form), form.m, form.n);
}

void PointAt(Matrix& matrix, const FloatFormat& format, const uint8_t* data, int64_t stride,
             int rows, int columns) {
  matrix.tensor.dtype = DTypeOf(format);
  matrix.tensor.data = data;
  matrix.placement = {StridedAxis(rows, stride / matrix.tensor.item_bytes()),
                      StridedAxis(columns, 1), 0};
}

void PointAt(Operand& operand, const BlockFormat& format, const TileView& tile, int rows, int k) {
  operand.format = format;
  PointAt(operand.codes, format.element, tile.codes, tile.stride, rows,
          k / format.elements_per_item());
  if (format.scaled())
    PointAt(operand.scales, format.scale, tile.scales, tile.scale_stride, rows, k / format.block);
}

using Factors = std::array<Unpacked, kLongStep>;

Factors FactorsOf(const Operand& operand, const Reading& reading, int row, int first, int k) {
  const BlockFormat& format = operand.format;
  const int per_item = format.elements_per_item();
  Factors factors;
  for (int i = first; i < first + k; ++i) {
    const uint32_t item = operand.codes.At(0, row, i / per_item);
    factors[i - first] =
        ReadFactor(reading, per_item == 2 ? item >> (i % 2 * 4) & 15 : item,
                   format.scaled() ? operand.scales.At(0, row, i / format.block) : 0);
  }
  return factors;
}

}  // namespace

struct Mma::FastPath {
  std::unique_ptr<cpu::Kernel> kernel;  // null where no SIMD kernel covers the datapath
};

struct Mma::Workspace::Buffers {
  Operand a;
  Operand b;
  cpu::Block block;
  cpu::Scratch sums;
  cpu::Scratch for_kernel;
};

Mma::Workspace::Workspace() : buffers_(std::make_unique<Buffers>()) {}
Mma::Workspace::~Workspace() = default;

std::string Describe(const MmaForm& form) {
  constexpr std::string_view kNames[] = {"mma.sync", "wgmma", "tcgen05.mma"};
  return fmt::format("{} k{} {} x {} -> {}", kNames[static_cast<int>(form.opcode)], form.k,
                     form.a.name, form.b.name, form.accumulator.name);
}

const Unit* UnitOf(int capability, Opcode opcode) {
  const Unit* card = UnitOfCapability(capability);
  for (const OpcodeRow& row : kOpcodes) {
    if (card != nullptr && row.card == card->name && row.opcode == opcode)
      return &FindUnit(row.unit);
  }
  return nullptr;
}

bool IsModelled(const MmaForm& form) { return ChoiceFor(form).has_value(); }

Mma::Mma(const MmaForm& form)
    : form_(form),
      unit_(UnitAtDepth(form)),
      choice_(RequireChoice(form)),
      fast_(std::make_shared<FastPath>(FastPath{cpu::MakeKernel(choice_.datapath, {})})) {}

void Mma::Run(TileView a, TileView b, std::span<uint32_t> accumulator, Workspace& workspace,
              int repeats) const {
  const int m = form_.m;
  const int n = form_.n;
  const int k = form_.k;
  if (std::ssize(accumulator) != int64_t{m} * n)
    Fail("the accumulator has {} codes, not {} x {}", accumulator.size(), m, n);
  const FloatEnvironment environment;
  Workspace::Buffers& own = *workspace.buffers_;
  PointAt(own.a, form_.a, a, m, k * repeats);
  PointAt(own.b, form_.b, b, n, k * repeats);

  cpu::Block& block = own.block;
  block.a = {&own.a, 0, {0, m}};
  block.b = {&own.b, 0, {0, n}};
  block.from_zero = false;
  block.stride = cpu::RoundUp(n, cpu::kColumnMultiple);
  const int64_t size = cpu::RoundUp(m, cpu::kRowMultiple) * block.stride;
  block.sums = own.sums.Get<float>(0, size);
  std::fill_n(block.sums, size, 0.0F);
  const bool in_f32 = form_.accumulator == kF32;
  for (int row = 0; row < m; ++row) {
    float* sums = block.sums + row * block.stride;
    if (in_f32) std::memcpy(sums, &accumulator[row * n], n * sizeof(float));
    for (int column = 0; !in_f32 && column < n; ++column)
      sums[column] = static_cast<float>(Decode(form_.accumulator, accumulator[row * n + column]));
  }
  // Instructions can share a call only if each one ends where a step of the unit does.
  const bool joins = k % datapath().step == 0 && datapath().algorithm != Algorithm::kExact;
  const int length = joins ? k * repeats : k;
  for (int first = 0; fast_->kernel && first < k * repeats; first += length) {
    block.slices.assign(1, {first, length});
    fast_->kernel->Accumulate(block, own.for_kernel);
  }

  for (int row = 0; row < m; ++row) {
    const float* sums = block.sums + row * block.stride;
    int nans = 0;
    for (int column = 0; column < n; ++column) nans += std::isnan(sums[column]) ? 1 : 0;
    if (fast_->kernel && in_f32 && nans == 0) {
      std::memcpy(&accumulator[row * n], sums, n * sizeof(float));
      continue;
    }
    for (int column = 0; column < n; ++column) {
      uint32_t& code = accumulator[row * n + column];
      const float sum = sums[column];
      const bool proven = fast_->kernel && !std::isnan(sum);
      if (proven) code = Cast(form_.accumulator, sum);
      for (int first = 0; !proven && first < k * repeats; first += k)
        code = RunSteps(datapath(), FactorsOf(own.a, datapath().a, row, first, k),
                        FactorsOf(own.b, datapath().b, column, first, k), 0, k, code);
    }
  }
}

}  // namespace fpemu
