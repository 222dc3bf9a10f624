// Puts plain matrices into the form in which a kernel takes them, and its reply into a case.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "fpemu/emu/like.h"
#include "fpemu/verify/kernel_call.h"

namespace fpemu::probe {

class CallMaker {
 public:
  explicit CallMaker(const CallableKernel& kernel);

  const Preset& preset() const { return preset_; }
  // The kernel's settings, completed with the preset's settings and both formats.
  const Settings& settings() const { return settings_; }
  // Of the tensor "a", or of any other operand.
  BlockFormat FormatOf(const std::string& role) const;
  // What M, N and K must be multiples of, to suit the formats, the layouts and the library. With
  // `own_multiples`, the library's requirements are left out.
  std::array<int64_t, 3> Multiples(bool own_multiples = false) const;

  // Whether the kernel is a whole operation, or a product with a gated or quantized result.
  bool is_layer() const { return is_layer_; }
  // Whether its tensors are stacked groups, of which the size L is the number.
  bool is_stacked() const { return !groups_role_.empty(); }

  // Linear tensors [L, R, C] for the sizes M, N, K and L. Those of a layer or of stacked groups are
  // ready for the call.
  TensorMap Generated(const Shape& sizes, const std::string& profile, uint64_t seed) const;
  KernelCall Make(const std::vector<TensorMap>& groups, bool poisoned) const;
  // Fails unless the reply has an output for each group.
  Case CaseOf(const KernelCall& call, const KernelReply& reply) const;

 private:
  Tensor Held(const PresetArgument& argument, Tensor matrices, bool poisoned) const;
  Tensor Unbatched(const Tensor& matrices) const;
  TensorMap GeneratedWhole(const Shape& sizes, const std::string& profile, uint64_t seed) const;
  KernelCall MakeWhole(const TensorMap& tensors, bool poisoned) const;

  Settings given_;
  Settings settings_;
  Preset preset_;
  bool dual_;
  bool takes_residual_;
  bool is_layer_;
  std::string groups_role_;  // "offsets", "group_ids" or "counts"
};

// What the sizes of a layer, or of stacked groups, must be multiples of under these settings.
std::array<int64_t, 3> WholeMultiples(const Settings& settings);

// Runs the kernel on copies of the arguments, so that the call stays as it was for the judging and
// for the next run. A change to any input is a fault.
KernelReply CallOnCopies(const CallableKernel& kernel, const KernelCall& call);

// The same view of other memory, which `fill` writes byte by byte.
Tensor Refilled(const Tensor& tensor, const std::function<uint8_t(int64_t offset)>& fill);

}  // namespace fpemu::probe
