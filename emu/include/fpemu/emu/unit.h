// The matrix units, as rows of a table.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "fpemu/emu/datapath.h"

namespace fpemu {

// What backs the claim that hardware computes this way, weakest first.
enum class Evidence : uint8_t { kPublishedModel, kPublicData, kMeasured, kDefinition };

// As reports spell it.
std::string_view Name(Evidence evidence);
std::string_view Explain(Evidence evidence);

// The pairs of formats that one instruction takes.
enum class Inputs : uint8_t {
  kAny,
  kF16,
  kBf16,
  kTf32,
  kFp8,      // any mix of e4m3 and e5m2
  kFp8Fnuz,  // any mix of their fnuz forms
  kMxfp4,
  kMxfp4Block16,
  kNvfp4,
  kMxf8f6f4,  // any mix of the MX formats with blocks of 32
};

std::string_view Name(Inputs inputs);

struct Instruction {
  Inputs inputs = Inputs::kAny;
  Algorithm algorithm = Algorithm::kExact;
  int step = kUsualStep;
  int grid_bits = 0;
  int min_exponent = 0;
  int result_bits = 23;
  Evidence evidence = Evidence::kDefinition;
  // With an f16 accumulator; none where the instruction has no such form.
  std::optional<int> f16_min_exponent;
};

struct Unit {
  std::string_view name;
  std::string_view summary;
  std::vector<std::string_view> aliases;
  std::vector<Instruction> instructions;  // the first that takes the operands runs them
  // Another unit that the same cards have for the same operands. Which of the two runs is the
  // kernel's choice, so a case that names this unit admits that one too.
  std::string_view sibling = {};

  bool Admits(const Unit& other) const { return &other == this || other.name == sibling; }
};

// In the order in which ties are settled; `exact` is first.
std::span<const Unit> Units();
// By name or alias.
const Unit& FindUnit(std::string_view name);
// The unit of an NVIDIA card, from its compute capability (90 for 9.0). Null where nothing is known
// of the card's arithmetic: a later member of a family need not add as the earlier ones do.
const Unit* UnitOfCapability(int capability);

struct UnitChoice {
  Datapath datapath;
  Evidence evidence = Evidence::kDefinition;
  std::optional<FloatFormat> widened_to;  // none: the unit takes the operands as they are
};

// How the unit multiplies these formats; none if it cannot. Without `widen_to`, operands that need
// widening take the format of a 16-bit operand, or else bf16, or else f16.
std::optional<UnitChoice> Choose(const Unit& unit, const BlockFormat& a, const BlockFormat& b,
                                 const FloatFormat& accumulator = kF32,
                                 const std::optional<FloatFormat>& widen_to = std::nullopt);

}  // namespace fpemu
