// Which production kernel runs a problem, and how. Tests and benchmarks can name a schedule.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "fpemu/gpu/cuda.h"
#include "launch.h"

namespace fpemu::cuda {

struct Schedule {
  enum class Family : uint8_t { kGemv, kMma, kWgmma };

  Family family = Family::kMma;
  WarpTile tile;
  int ways = 1;  // warps that share one output
};

// Fails unless some kernel can run the problem.
Operands OperandsOf(const Problem& problem, const Recipe* a_recipe);

Schedule ChooseSchedule(const Problem& problem, Operands operands, const Card& card,
                        const KernelOptions& options);

// Every schedule that can run the problem on this card.
std::vector<Schedule> AllSchedules(const Problem& problem, Operands operands, const Card& card);
// "mma 16x32 by 4"
std::string NameOf(const Schedule& schedule);

// The schedule must be among AllSchedules.
KernelInfo LaunchScheduled(const Problem& problem, void* out, Stream stream,
                           const Schedule& schedule, const Recipe* a_recipe);

}  // namespace fpemu::cuda
