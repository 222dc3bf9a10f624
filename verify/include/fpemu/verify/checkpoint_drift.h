// What `fpemu drift` measures: the error of each tensor under some recipes, or between two
// checkpoints. Tensors are read a few million elements at a time.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "fpemu/formats/checkpoint.h"

namespace fpemu {

// Between original values x and their approximations q.
struct ValueError {
  int64_t elements = 0;   // where both are finite; the sums cover only these
  int64_t nonfinite = 0;  // where either is NaN or infinite
  int64_t changed = 0;    // q is not x
  int64_t clipped = 0;    // x is beyond the largest value that its block's scale allows
  int64_t flushed = 0;    // q is zero and x is not
  double signal = 0;      // the sum of x^2
  double noise = 0;       // the sum of (q - x)^2
  double max_error = 0;

  ValueError& operator+=(const ValueError& other);
  // Signal to noise, in decibels. Infinite if there is no noise.
  double snr() const;
  double rms_error() const;
  double Share(int64_t count) const;
};

struct TensorDrift {
  std::string name;
  Shape shape;
  std::string type;
  // One for each series; none where the recipe's blocks do not fit the shape.
  std::vector<std::optional<ValueError>> errors;
};

// A recipe, or the second checkpoint.
struct DriftSeries {
  std::string name;
  std::string format;  // empty for a checkpoint
  ValueError total;
  // The tensors that it covers, as indices: any with NaN or infinity first, then by rising SNR.
  std::vector<size_t> worst_first;
};

struct SkippedTensor {
  std::string name;
  std::string reason;
};

struct CheckpointDrift {
  std::string path;
  std::optional<std::string> other_path;
  Metadata metadata;  // of the first
  std::vector<DriftSeries> series;
  std::vector<TensorDrift> tensors;
  std::vector<SkippedTensor> skipped;
  std::vector<std::string> warnings;
};

// By name; `all` stands for every recipe, and no name for the usual FP4 ones.
std::vector<const Recipe*> ChooseRecipes(const std::vector<std::string>& names);

// Both fail if there is nothing to measure.
CheckpointDrift MeasureRecipes(const Checkpoint& checkpoint,
                               const std::vector<const Recipe*>& recipes,
                               const Progress& progress = {});
CheckpointDrift CompareCheckpoints(const Checkpoint& original, const Checkpoint& other,
                                   const Progress& progress = {});

// Opens the checkpoints. Runs CompareCheckpoints if there is an `other_path`, else MeasureRecipes.
CheckpointDrift MeasureDrift(const std::string& path, const std::optional<std::string>& other_path,
                             const std::vector<std::string>& recipes,
                             const Progress& progress = {});

std::string ToText(const CheckpointDrift& drift);
std::string ToJson(const CheckpointDrift& drift);
// As in html.h.
std::string ToHtml(const CheckpointDrift& drift, std::string_view command = {});
std::string ToHtmlFragment(const CheckpointDrift& drift, std::string_view command = {});

}  // namespace fpemu
