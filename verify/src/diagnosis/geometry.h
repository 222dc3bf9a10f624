// Where the bad outputs lie.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "fpemu/emu/engine.h"

namespace fpemu::diagnosis {

class Geometry {
 public:
  // Of the outputs that have the mark kOutOfBound.
  Geometry(const Problem& problem, std::span<const uint8_t> marks);

  int64_t count() const { return count_; }
  // Those that hold any, in order.
  const std::vector<int64_t>& batches() const { return batches_; }
  const std::vector<int64_t>& rows() const { return rows_; }
  const std::vector<int64_t>& columns() const { return columns_; }
  // Whether they fill whole tiles, or all of a few runs of rows and columns.
  bool blocky() const;

  // "rows 32-63 and every column", "columns 8-15 modulo 16" or "3 tiles of 32 x 32, at ..."
  std::string Describe() const;

 private:
  double Density() const;
  std::string DescribeTiles() const;
  void FindTiles(std::span<const uint8_t> marks);

  int64_t batch_;
  int64_t m_;
  int64_t n_;
  int64_t count_ = 0;
  std::vector<int64_t> batches_;
  std::vector<int64_t> rows_;
  std::vector<int64_t> columns_;
  int64_t tile_ = 0;             // the largest square tile that they fill, if any
  std::vector<Position> tiles_;  // their first outputs
};

}  // namespace fpemu::diagnosis
