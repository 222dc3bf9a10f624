#include "fpemu/emu/unit.h"

#include <algorithm>

#include "fpemu/formats/error.h"
#include "fpemu/formats/names.h"

namespace fpemu {
namespace {

using enum Algorithm;
using enum Evidence;

std::vector<Instruction> operator+(std::vector<Instruction> a, const std::vector<Instruction>& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

// The columns are: inputs, algorithm, L, F, E_min, P, evidence, E_min with an f16 accumulator.
std::vector<Instruction> AmpereFloats() {
  return {{Inputs::kF16, kT, 8, 24, -132, 23, kPublicData, -20},
          {Inputs::kBf16, kT, 8, 24, -132, 23, kPublicData},
          {Inputs::kTf32, kT, 4, 24, -132, 23, kPublicData}};
}

std::vector<Instruction> HopperFloats(Evidence half, Evidence tf32) {
  return {{Inputs::kF16, kT, 16, 25, -133, 23, half, -21},
          {Inputs::kBf16, kT, 16, 25, -133, 23, half},
          {Inputs::kTf32, kT, 8, 25, -133, 23, tf32}};
}

std::vector<Instruction> Fp8OnTheF16Unit(Evidence evidence) {
  return {{Inputs::kFp8, kH, 32, 25, -133, 23, evidence, -21}};
}

std::vector<Instruction> Mxf8f6f4(Evidence evidence) {
  return {{Inputs::kMxf8f6f4, kT, 32, 25, -133, 23, evidence}};
}

std::vector<Instruction> BlackwellNarrow(Evidence evidence) {
  return std::vector<Instruction>{{Inputs::kFp8, kT, 32, 25, -133, 23, evidence, -21},
                                  {Inputs::kNvfp4, kG, 64, 35, -139, 23, evidence},
                                  {Inputs::kMxfp4, kG, 64, 35, -139, 23, evidence},
                                  {Inputs::kMxfp4Block16, kG, 64, 35, -139, 23, kPublishedModel}} +
         Mxf8f6f4(evidence);
}

std::vector<Unit> MakeUnits() {
  using Rows = std::vector<Instruction>;
  return {
      {"exact",
       "the true sum, rounded once",
       {},
       {{Inputs::kAny, kExact, kMaxStep, 0, 0, 23, kDefinition, 0}}},
      {"fp32", "one f32 fused multiply-add for each product", {}, {{Inputs::kAny, kFp32}}},
      {"volta",
       "NVIDIA Volta, mma",
       {"v100", "sm70"},
       {{Inputs::kF16, kT, 4, 23, -131, 23, kPublicData, -19}}},
      {"turing",
       "NVIDIA Turing, mma",
       {"t4", "sm75"},
       {{Inputs::kF16, kT, 8, 24, -132, 23, kPublishedModel, -20}}},
      {"ampere",
       "NVIDIA Ampere, mma",
       {"a100", "a10", "a40", "a2", "rtx3090", "sm80", "sm86"},
       AmpereFloats()},
      {"ada",
       "NVIDIA Ada, mma",
       {"l4", "l40", "l40s", "rtx4090", "sm89"},
       AmpereFloats() + Rows{{Inputs::kFp8, kT, 16, 13, -132, 13, kPublicData, -20}}},
      {"hopper",
       "NVIDIA Hopper, wgmma",
       {"h100", "h200", "gh200", "sm90"},
       HopperFloats(kMeasured, kMeasured) +
           Rows{{Inputs::kFp8, kT, 32, 13, -133, 13, kMeasured, -21}}},
      {"blackwell",
       "NVIDIA data-centre Blackwell, tcgen05.mma",
       {"b200", "gb200", "sm100"},
       HopperFloats(kPublishedModel, kPublishedModel) + BlackwellNarrow(kPublishedModel)},
      {"sm120",
       "NVIDIA GeForce and RTX PRO Blackwell, mma",
       {"rtx5090", "rtx5080", "rtx5070ti"},
       HopperFloats(kPublicData, kPublishedModel) + BlackwellNarrow(kPublicData)},
      {"cdna3",
       "AMD CDNA3, v_mfma",
       {"mi300", "mi300x", "mi325x", "gfx942"},
       {{Inputs::kF16, kR, 8, 24, 0, 23, kPublishedModel},
        {Inputs::kBf16, kR, 8, 24, 0, 23, kPublishedModel},
        {Inputs::kTf32, kR, 4, 24, 0, 23, kPublishedModel},
        {Inputs::kFp8Fnuz, kR8, 16, 24, 0, 23, kPublishedModel}}},
      {"hopper_mma",
       "NVIDIA Hopper, mma.sync",
       {},
       HopperFloats(kMeasured, kMeasured) + Fp8OnTheF16Unit(kMeasured)},
      {"hopper_mma_k8",
       "NVIDIA Hopper, mma.sync of depth 8: cuBLAS's kernels for unaligned matrices",
       {},
       {{Inputs::kF16, kT, 8, 25, -133, 23, kMeasured},
        {Inputs::kBf16, kT, 8, 25, -133, 23, kMeasured}}},
      {"blackwell_mma",
       "NVIDIA data-centre Blackwell, mma.sync",
       {},
       HopperFloats(kPublicData, kPublishedModel) + Fp8OnTheF16Unit(kPublicData)},
      {"blackwell_mxf8f6f4",
       "Blackwell's K = 32 block-scaled instruction, also for FP4 by FP4",
       {},
       Mxf8f6f4(kPublishedModel)},
  };
}

bool Takes(Inputs inputs, const BlockFormat& format) {
  switch (inputs) {
    case Inputs::kAny:
      return true;
    case Inputs::kFp8:
      return format == Unscaled(kE4M3) || format == Unscaled(kE5M2);
    case Inputs::kFp8Fnuz:
      return format == Unscaled(kE4M3Fnuz) || format == Unscaled(kE5M2Fnuz);
    case Inputs::kMxf8f6f4:
      return format.block == 32;
    default:
      return format.name == Name(inputs);
  }
}

const Instruction* Find(const Unit& unit, const BlockFormat& a, const BlockFormat& b,
                        const FloatFormat& accumulator) {
  for (const Instruction& row : unit.instructions) {
    const bool accumulates = accumulator == kF32 || row.f16_min_exponent.has_value();
    if (accumulates && Takes(row.inputs, a) && Takes(row.inputs, b)) return &row;
  }
  return nullptr;
}

Reading ReadingFor(const Instruction& row, const BlockFormat& format,
                   const std::optional<FloatFormat>& widened) {
  if (widened) {
    if (format == Unscaled(*widened)) return {format};
    return {format, Reading::Mode::kWidened, *widened};
  }
  if (row.algorithm == kG) return {format, Reading::Mode::kGrouped};
  if (row.algorithm == kH) return {format, Reading::Mode::kWidened, kF16};
  return {format};
}

UnitChoice ChoiceOf(const Instruction& row, const BlockFormat& a, const BlockFormat& b,
                    const FloatFormat& accumulator, const std::optional<FloatFormat>& widened) {
  const bool half = accumulator == kF16;
  return {{row.algorithm, row.step, row.grid_bits,
           half ? row.f16_min_exponent.value_or(0) : row.min_exponent,
           half ? kF16.mantissa_bits : row.result_bits, accumulator, ReadingFor(row, a, widened),
           ReadingFor(row, b, widened)},
          row.evidence,
          widened};
}

}  // namespace

std::string_view Name(Evidence evidence) {
  constexpr std::string_view kNames[] = {"published-model", "public-hardware-data", "measured",
                                         "definition"};
  return kNames[static_cast<int>(evidence)];
}

std::string_view Explain(Evidence evidence) {
  constexpr std::string_view kTexts[] = {
      "a published model only, with no public hardware data", "public hardware data",
      "measured on hardware by this project", "a definition, not a model of hardware"};
  return kTexts[static_cast<int>(evidence)];
}

std::string_view Name(Inputs inputs) {
  constexpr std::string_view kNames[] = {"any",     "f16",   "bf16",          "tf32",  "fp8",
                                         "fp8fnuz", "mxfp4", "mxfp4_block16", "nvfp4", "mxf8f6f4"};
  return kNames[static_cast<int>(inputs)];
}

std::span<const Unit> Units() {
  static const std::vector<Unit> units = MakeUnits();
  return units;
}

const Unit& FindUnit(std::string_view name) {
  std::string card = CanonicalName(name);
  std::erase_if(card, [](char c) { return c == '_' || c == ' '; });
  for (const Unit& unit : Units()) {
    if (card == unit.name || std::ranges::count(unit.aliases, card) > 0) return unit;
  }
  if (card == "cdna4" || card == "mi350x" || card == "mi355x" || card == "gfx950") {
    Fail(
        "nobody has published how CDNA4 accumulates, so there is no unit \"{}\". Leave the unit "
        "out: the output is then judged against the exact sum.",
        name);
  }
  return FindByName(Units(), "unit", name);
}

std::optional<UnitChoice> Choose(const Unit& unit, const BlockFormat& a, const BlockFormat& b,
                                 const FloatFormat& accumulator,
                                 const std::optional<FloatFormat>& widen_to) {
  if (const Instruction* row = Find(unit, a, b, accumulator)) {
    return ChoiceOf(*row, a, b, accumulator, std::nullopt);
  }
  // Only what is narrower than 16 bits can be widened, and a 16-bit operand stays as it is.
  for (const FloatFormat& wide : {kBf16, kF16}) {
    const auto reaches = [&](const BlockFormat& format) {
      return format.item_bytes() == 1 || format.element == wide;
    };
    if (widen_to.value_or(wide) != wide || !reaches(a) || !reaches(b)) continue;
    if (const Instruction* row = Find(unit, Unscaled(wide), Unscaled(wide), accumulator)) {
      return ChoiceOf(*row, a, b, accumulator, wide);
    }
  }
  return std::nullopt;
}

}  // namespace fpemu
