// Runs a production kernel in one GPU API and checks it with the other's engine, on the same device
// memory.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "fpemu/gpu/device.h"

namespace fpemu {

struct Mismatch {
  Position at;
  uint32_t found = 0;  // codes of the output's format
  uint32_t expected = 0;
};

struct CrossCheck {
  KernelInfo kernel;
  int64_t outputs = 0;
  int64_t mismatches = 0;
  std::optional<Mismatch> first;  // in memory
  std::string copy_reason;        // why the data went through the host; empty if it did not
  std::optional<Tensor> out;
};

// The verdict as `fpemu run` prints it. The lines of `details` follow its first line.
std::string ToText(const CrossCheck& check, std::string_view checker, std::string_view details);

// `device` and `checker` are "cuda" and "vulkan", in either order. A checker with no number is the
// GPU that `device` is. Unless `keep_output`, only the comparison's summary returns to the host.
CrossCheck RunAndCheck(const Case& input, std::string_view device, std::string_view checker,
                       const KernelOptions& options = {}, bool keep_output = false);

}  // namespace fpemu
