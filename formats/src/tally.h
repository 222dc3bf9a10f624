// What a conversion did to each weight, and how that is told to the user.
#pragma once

#include "checkpoint_writer.h"

namespace fpemu {

struct Tally {
  // Both are F32.
  void AddError(const Tensor& before, const Tensor& after);
  void CountNanScales(const Quantized& part);

  // Without `reports_losses`, they are among the warnings.
  Outcome Report(const Checkpoint& source, const Convention* to, OutputKind kind,
                 bool reports_losses) const;

  size_t copied = 0;
  size_t repacked = 0;
  size_t rescaled = 0;
  std::set<std::string> recipes;
  // Names of weights.
  std::vector<std::string> quantized, requantized, indivisible, undecoded, nonfinite;
  std::vector<std::string> rounded_globals, input_scale_dropped, weights_only;
  // The largest relative changes of global scales.
  double global_change = 0;
  double input_change = 0;
  double squared_error = 0;
  double squared_values = 0;
  int64_t nan_scales = 0;
};

}  // namespace fpemu
