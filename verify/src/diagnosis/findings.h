// What can be learnt of a fault that is not in the catalogue. To rule out chance fits, each Find
// function reports a pattern only if it also explains outputs that it was not fitted to.
#pragma once

#include <optional>

#include "diagnosis/diagnose.h"
#include "diagnosis/geometry.h"
#include "diagnosis/grid.h"

namespace fpemu::diagnosis {

// The bad outputs of one batch.
struct Scene {
  judge::Comparison& comparison;
  const Model& model;
  const judge::Bound& bound;
  int64_t batch;
  std::vector<int64_t> rows;
  std::vector<int64_t> columns;

  // A sample (grid.h) of about `cells` outputs from `rows` and `columns`, as square as they allow.
  Grid Square(int64_t cells) const;
  Grid Take(int64_t row_count, int64_t column_count) const;
};

void Investigate(judge::Comparison& comparison, const Model& model, const judge::Bound& bound,
                 Diagnosis& diagnosis);

// got = factor * right + offset
std::optional<Finding> FindGain(const Scene& scene);
// Right values in wrong places.
std::optional<Finding> FindMisplacement(const Scene& scene);
// How often each block of K was counted.
std::optional<Finding> FindBlockWeights(const Scene& scene);
// The range of K in which the kernel read an operand wrongly.
std::optional<Finding> FindBadSlice(const Scene& scene);
// The scales that the kernel used for one row of an operand.
std::optional<Finding> FindUsedScales(const Scene& scene);
// Which position of A met which position of B.
std::optional<Finding> FindPairing(const Scene& scene);

}  // namespace fpemu::diagnosis
