// What a conversion did to each weight, and how that is told to the user.
#pragma once

#include "checkpoint/write/checkpoint_writer.h"

namespace fpemu::checkpoint {

struct ErrorSums {
  // Both are F32, BF16 or F16.
  void Add(const Tensor& before, const Tensor& after);
  // Relative to the values.
  double rms() const;

  double squared_error = 0;
  double squared_values = 0;
};

struct Tally {
  struct Left {
    const Weight* weight;
    std::string reason;
  };

  // Tells of what was done, what was left and what was lost.
  void Report(const Checkpoint& source, const ConversionOptions& options, Outcome& outcome) const;

  size_t copied = 0;
  size_t repacked = 0;
  size_t rescaled = 0;
  std::set<std::string> recipes;
  std::vector<const Weight*> quantized;
  std::vector<Left> left;
  // Names of weights.
  std::vector<std::string> requantized, indivisible, nonfinite, rounded_globals;
  std::vector<std::string> activations_dropped, activations_changed, single_level, half_fused;
  // The largest relative changes of global scales.
  double global_change = 0;
  double input_change = 0;
  double single_level_growth = 0;  // the largest factor by which that made the error grow
  ErrorSums requantizing;
};

}  // namespace fpemu::checkpoint
