// Finds out from which byte a kernel takes the scale of each block.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "fpemu/formats/placement.h"
#include "fpemu/verify/kernel_call.h"

namespace fpemu {

struct ProbedLayout {
  std::string role;  // "sfa", "sfb", "sfb1" or "sfb2"
  int64_t rows = 0;
  int64_t columns = 0;
  // For each row and block, the offset of the byte that scaled it; -1 if no single byte did.
  std::vector<int64_t> offsets;
  // The known layouts that have these offsets at this size.
  std::vector<std::string> names;
  // Fastest first, for the row and for the column. Empty if no shapes and strides give the offsets.
  std::vector<Mode> row_modes;
  std::vector<Mode> column_modes;
};

// One result for each tensor of scales. The default M, N and K need no padding in any layout.
std::vector<ProbedLayout> ProbeLayouts(const CallableKernel& kernel,
                                       const std::optional<std::array<int64_t, 3>>& sizes = {});

std::string ToText(const ProbedLayout& layout);

}  // namespace fpemu
