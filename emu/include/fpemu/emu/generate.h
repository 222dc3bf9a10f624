// Inputs for a kernel: realistic, a leaderboard's, or adversarial.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "fpemu/emu/problem.h"

namespace fpemu {

struct Profile {
  std::string_view name;
  std::string_view summary;
};

// gaussian, outliers, positive, leaderboard, adversarial and specials.
std::span<const Profile> Profiles();

struct GenerateOptions {
  int64_t batch = 1;
  int64_t m = 1;
  int64_t n = 1;
  int64_t k = 64;
  std::string profile = "gaussian";
  uint64_t seed = 0;
  bool dual = false;
  // Formats (by default NVFP4; one given serves for both), layouts, `a_recipe` and `batch_axis`
  // shape the tensors. All settings go into the case.
  Settings settings;
  // For fpemu::ops::Generate.
  int64_t experts = 8;
  int64_t topk = 2;
  bool residual = false;
};

// A case without `out`. The same options give the same bytes on every machine.
Case Generate(const GenerateOptions& options);

}  // namespace fpemu
