// Finding L, M, N and K from the shapes of a case's tensors, and where each tensor's items lie.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "fpemu/emu/problem.h"
#include "fpemu/formats/error.h"

namespace fpemu {

struct Formats {
  BlockFormat a;
  BlockFormat b;
};

struct Sizes {
  int64_t batch = 1;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  int64_t b_rows = 0;    // n, with any padding
  bool batched = false;  // some tensor has a batch dimension, if only of 1
};

// A tensor that does not fit the ones before it.
class Misfit : public Error {
 public:
  Misfit(const std::string& message, int accepted, std::string layout_setting = "")
      : Error(message), accepted(accepted), layout_setting(std::move(layout_setting)) {}

  int accepted;                // how many tensors did fit
  std::string layout_setting;  // the setting for this one's layout, if it has one
};

// {"b"} or {"b1", "b2"}. The scales of each have "sf" in front.
std::vector<std::string> BranchNames(const Case& input);

// The view with its batch dimension first.
Tensor BatchFirst(const Case& input, const Tensor& tensor);

// Checks every shape, and reads no data. Throws a Misfit.
Sizes Fit(const Case& input, const Formats& formats);

// The data, scales, `out` or `acc` of a case that fits.
Matrix Locate(const Case& input, const Formats& formats, const Sizes& sizes,
              const std::string& name);

}  // namespace fpemu
