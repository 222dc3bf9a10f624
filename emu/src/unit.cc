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

std::vector<Instruction> BlackwellNarrow(Evidence evidence, int fp4_step = kUsualStep) {
  return std::vector<Instruction>{
             {Inputs::kFp8, kT, 32, 25, -133, 23, evidence, -21},
             {Inputs::kNvfp4, kG, fp4_step, 35, -139, 23, evidence},
             {Inputs::kMxfp4, kG, fp4_step, 35, -139, 23, evidence},
             {Inputs::kMxfp4Block16, kG, fp4_step, 35, -139, 23, kPublishedModel}} +
         Mxf8f6f4(evidence);
}

std::vector<Unit> MakeUnits() {
  using Rows = std::vector<Instruction>;
  return {
      {"exact",
       "the true sum, rounded once",
       {},
       {{Inputs::kAny, kExact, kUsualStep, 0, 0, 23, kDefinition, 0}}},
      {"fp32", "one f32 fused multiply-add for each product", {}, {{Inputs::kAny, kFp32}}},
      {"volta",
       "NVIDIA Volta, mma",
       {"v100", "titanv", "sm70"},
       {{Inputs::kF16, kT, 4, 23, -131, 23, kPublicData, -19}}},
      {"turing",
       "NVIDIA Turing, mma",
       {"t4", "rtx2080", "rtx2080ti", "sm75"},
       {{Inputs::kF16, kT, 8, 24, -132, 23, kPublishedModel, -20}}},
      {"ampere",
       "NVIDIA Ampere, mma",
       {"a100", "a800", "a30", "a10", "a10g", "a40", "a2", "a6000", "rtxa6000", "rtx3090",
        "rtx3080", "rtx3070", "rtx3060", "sm80", "sm86"},
       AmpereFloats()},
      {"ada",
       "NVIDIA Ada, mma",
       {"l4", "l20", "l40", "l40s", "rtx6000ada", "rtx4090", "rtx4080", "rtx4070", "rtx4060",
        "sm89"},
       AmpereFloats() + Rows{{Inputs::kFp8, kT, 16, 13, -132, 13, kPublicData, -20}}},
      {"hopper",
       "NVIDIA Hopper, wgmma",
       {"h100", "h200", "h800", "h20", "gh200", "sm90"},
       HopperFloats(kMeasured, kMeasured) +
           Rows{{Inputs::kFp8, kT, 32, 13, -133, 13, kMeasured, -21}}},
      {"blackwell",
       "NVIDIA data-centre Blackwell, tcgen05.mma",
       {"b200", "b100", "gb200", "sm100"},
       HopperFloats(kPublishedModel, kPublishedModel) + BlackwellNarrow(kPublishedModel)},
      {"sm120",
       "NVIDIA GeForce and RTX PRO Blackwell, mma",
       {"rtx5090", "rtx5080", "rtx5070ti", "rtx5070", "rtx5060ti", "rtx5060", "rtxpro6000",
        "rtxpro5000", "gb10", "dgxspark", "sm121"},
       HopperFloats(kPublicData, kPublishedModel) + BlackwellNarrow(kPublicData)},
      {"b300",
       "NVIDIA Blackwell Ultra, tcgen05.mma with K = 96 for FP4",
       {"gb300", "sm103"},
       HopperFloats(kPublishedModel, kPublishedModel) + BlackwellNarrow(kPublishedModel, kLongStep),
       "blackwell"},
      {"cdna3",
       "AMD CDNA3, v_mfma",
       {"mi300", "mi300a", "mi300x", "mi308x", "mi325x", "gfx942"},
       {{Inputs::kF16, kR, 8, 24, 0, 23, kPublicData},
        {Inputs::kBf16, kR, 8, 24, 0, 23, kPublicData},
        {Inputs::kTf32, kR, 4, 24, 0, 23, kPublishedModel},
        {Inputs::kFp8Fnuz, kR8, 16, 24, 0, 23, kPublicData}}},
      {"rdna4",
       "AMD RDNA4, v_wmma in a wave of 32",
       {"r9700", "rx9070", "rx9070xt", "gfx1201"},
       {{Inputs::kF16, kX4, 16, 24, 0, 23, kPublicData},
        {Inputs::kBf16, kX4, 16, 24, 0, 23, kPublicData},
        {Inputs::kFp8, kW, 8, 24, 0, 23, kPublicData}},
       "rdna4_wave64"},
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
      {"rdna4_wave64",
       "AMD RDNA4, v_wmma in a wave of 64",
       {},
       {{Inputs::kF16, kW, 4, 24, 0, 23, kPublicData},
        {Inputs::kBf16, kW, 4, 24, 0, 23, kPublicData},
        {Inputs::kFp8, kX8, 16, 24, 0, 23, kPublicData}}},
  };
}

// Cards that people will ask for, and that must not get a neighbour's arithmetic.
struct Unmodelled {
  std::string_view family;
  std::vector<std::string_view> names;
};

std::vector<Unmodelled> UnmodelledCards() {
  return {{"CDNA4", {"cdna4", "mi350x", "mi355x", "gfx950"}},
          {"Rubin", {"rubin", "sm107"}},
          {"Jetson Orin", {"orin", "sm87"}},
          {"Jetson Thor", {"thor", "sm101", "sm110"}}};
}

// "RTX PRO 6000" becomes "rtxpro6000", and the compiler's targets "sm_100a" and "sm_100f" "sm100".
std::string CardName(std::string_view name) {
  std::string card = CanonicalName(name);
  std::erase_if(card, [](char c) { return c == '_' || c == ' '; });
  if (card.starts_with("sm") && (card.ends_with('a') || card.ends_with('f'))) card.pop_back();
  return card;
}

const Unit* UnitOfCard(std::string_view card) {
  for (const Unit& unit : Units()) {
    if (card == unit.name || std::ranges::count(unit.aliases, card) > 0) return &unit;
  }
  return nullptr;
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
  const std::string card = CardName(name);
  if (const Unit* unit = UnitOfCard(card)) return *unit;
  for (const Unmodelled& cards : UnmodelledCards()) {
    if (std::ranges::count(cards.names, card) == 0) continue;
    Fail(
        "nobody has published how {} accumulates, so there is no unit \"{}\". Leave the unit out: "
        "the output is then judged without one.",
        cards.family, name);
  }
  return FindByName(Units(), "unit", name);
}

const Unit* UnitOfCapability(int capability) { return UnitOfCard(fmt::format("sm{}", capability)); }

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
