// A grouped GEMM as libraries hand it over: B is G x N x K, and the groups' rows share one A.
#pragma once

#include <vector>

#include "fpemu/emu/engine.h"

namespace fpemu::cases {

class Stack {
 public:
  // Reads `offsets`, `group_ids` or `counts`, and fails unless they fit A and B.
  explicit Stack(const Case& input);

  // A plain case for each matrix of B.
  std::vector<Case> Split() const;

  // The groups' outputs in the rows of A, with zeros in the rows that belong to no group.
  TensorMap Join(const std::vector<TensorMap>& outputs) const;

 private:
  void ReadOffsets(const std::vector<int64_t>& offsets);
  void ReadIds(const std::vector<int64_t>& ids);
  void ReadCounts(const std::vector<int64_t>& counts);

  Tensor RowsOf(const std::string& name, int64_t group) const;
  Tensor TiledRowsOf(const std::string& name, const Layout& layout, int64_t group) const;
  Tensor ShareOf(const std::string& name, int64_t group) const;

  Case input_;
  int64_t groups_ = 0;
  int64_t height_ = 0;  // the rows of A, or of each of its matrices if `masked_`
  bool masked_ = false;
  bool batch_last_ = false;
  std::vector<Range> rows_;
};

}  // namespace fpemu::cases
