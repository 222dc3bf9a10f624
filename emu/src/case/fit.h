// Finding L, M, N and K from the shapes of a case's tensors, and where each tensor's items lie.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "fpemu/emu/outline.h"
#include "fpemu/formats/error.h"

namespace fpemu::cases {

// A tensor that does not fit the ones before it.
class Misfit : public Error {
 public:
  Misfit(const std::string& message, int accepted, std::string operand = "")
      : Error(message), accepted(accepted), operand(std::move(operand)) {}

  int accepted;         // how many tensors did fit
  std::string operand;  // the tensor that did not, unless it is `out` or `acc`
};

// {"b"} or {"b1", "b2"}. The scales of each have "sf" in front.
std::vector<std::string> BranchNames(const Case& input);

// The view with its batch dimension first.
Tensor BatchFirst(const Case& input, const Tensor& tensor);

// Checks every shape, and reads no data. Throws a Misfit.
Sizes Fit(const Case& input, const Formats& formats);

// The data, scales, `out` or `acc` of a case that fits.
Matrix LocateTensor(const Case& input, const Formats& formats, const Sizes& sizes,
                    const std::string& name);

}  // namespace fpemu::cases
