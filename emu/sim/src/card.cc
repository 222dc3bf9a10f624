#include "fpemu/sim/card.h"

#include <algorithm>
#include <cctype>

#include "fpemu/emu/unit.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/names.h"

namespace fpemu::sim {
namespace {

struct CardRow {
  std::string_view name;
  int capability;
  int64_t multiprocessors;
  int64_t threads_per_multiprocessor;
  int64_t shared_kib;
};

// The first card of an architecture also stands for those that are not listed.
constexpr CardRow kCards[] = {{"A100", 80, 108, 2048, 163},
                              {"RTX 3090", 86, 82, 1536, 99},
                              {"A10", 86, 72, 1536, 99},
                              {"A40", 86, 84, 1536, 99},
                              {"RTX 4090", 89, 128, 1536, 99},
                              {"L4", 89, 58, 1536, 99},
                              {"L40S", 89, 142, 1536, 99},
                              {"H100", 90, 132, 2048, 227},
                              {"H200", 90, 132, 2048, 227},
                              {"B200", 100, 148, 2048, 227},
                              {"B300", 103, 148, 2048, 227},
                              {"RTX 5090", 120, 170, 1536, 99},
                              {"RTX PRO 6000", 120, 188, 1536, 99},
                              {"GB10", 121, 48, 1536, 99}};

// "RTX-PRO 6000" gives "rtxpro6000".
std::string Squeezed(std::string_view name) {
  std::string squeezed = CanonicalName(name);
  std::erase_if(squeezed, [](unsigned char c) { return std::isalnum(c) == 0; });
  return squeezed;
}

[[noreturn]] void FailNotSimulated(std::string_view name) {
  Fail("{} cannot be simulated. Name an NVIDIA card of sm_80 or later, such as h100 or b200.",
       name);
}

const CardRow& RowOfCard(std::string_view name) {
  const Unit& unit = FindUnit(name);
  const std::string own = Squeezed(name);
  for (const CardRow& row : kCards) {
    if (own == Squeezed(row.name) || own.starts_with(fmt::format("sm{}", row.capability)))
      return row;
  }
  for (const CardRow& row : kCards) {
    if (UnitOfCapability(row.capability) == &unit) return row;
  }
  FailNotSimulated(name);
}

}  // namespace

Card FindCard(std::string_view name) {
  if (Squeezed(name) == "mi355x")
    return {"AMD Instinct MI355X (emulated)", 0, 256, 2048, 160 << 10};
  const CardRow& row = RowOfCard(name);
  return {fmt::format("NVIDIA {} (simulated)", row.name), row.capability, row.multiprocessors,
          row.threads_per_multiprocessor, row.shared_kib << 10};
}

int CapabilityOf(std::string_view card) {
  const int capability = FindCard(card).capability;
  if (capability == 0) FailNotSimulated(card);
  return capability;
}

int64_t SharedLimit(int capability) {
  const auto* row = std::ranges::find(kCards, capability, &CardRow::capability);
  if (row == std::end(kCards)) Fail("sm_{} cannot be simulated", capability);
  return row->shared_kib << 10;
}

}  // namespace fpemu::sim
