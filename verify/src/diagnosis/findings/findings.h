// What can be learnt of a fault that is not in the catalogue. To rule out chance fits, each Find
// function reports a pattern only if it also explains outputs that it was not fitted to.
#pragma once

#include <optional>

#include "diagnosis/diagnose.h"
#include "diagnosis/findings/geometry.h"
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
  std::vector<Position>* used;  // the outputs on which faults were chosen, which confirm nothing

  void Use(const Grid& grid) const;
  // A sample (grid.h) of about `cells` outputs from `rows` and `columns`, as square as they allow.
  Grid Square(int64_t cells) const;
  Grid Take(int64_t row_count, int64_t column_count) const;
};

// A rectangle of outputs that the fault affected alike, as fits need it.
Scene SceneOf(judge::Comparison& comparison, const Model& model, const judge::Bound& bound,
              const Geometry& geometry, std::vector<Position>& used);

// Adds findings after those that the diagnosis has, and a suspect if one is plain.
void Investigate(const Scene& scene, const Geometry& geometry, Diagnosis& diagnosis);

std::optional<Cause> SuspectOffsetOverflow(const Geometry& geometry, const Model& model);

// got = factor * right + offset
std::optional<Finding> FindGain(const Scene& scene);
// How often each block of K was counted.
std::optional<Finding> FindBlockWeights(const Scene& scene);
// The range of K in which the kernel read an operand wrongly.
std::optional<Finding> FindBadSlice(const Scene& scene);
// The scales that the kernel used for one row of an operand.
std::optional<Finding> FindUsedScales(const Scene& scene);

}  // namespace fpemu::diagnosis
