// Where the bad outputs lie.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "fpemu/emu/engine.h"

namespace fpemu::diagnosis {

class Geometry {
 public:
  // The bad outputs are those with the mark kOutOfBound.
  Geometry(const Problem& problem, std::span<const uint8_t> marks);

  int64_t count() const { return count_; }
  // The batches, rows and columns that hold a bad output, in ascending order.
  const std::vector<int64_t>& batches() const { return batches_; }
  const std::vector<int64_t>& rows() const { return rows_; }
  const std::vector<int64_t>& columns() const { return columns_; }
  // The first batch with a bad output, and the first such row and column in that batch.
  const Position& first() const { return first_; }
  // Whether an output lies in a tile of bad outputs or, if there are none, shares both its row and
  // its column with one.
  bool Surrounds(const Position& at) const;
  bool is_tiled() const { return tile_ != 0; }
  // Whether the bad outputs mostly fill whole tiles, or one rectangle.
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
  std::vector<char> has_line_;  // by batch and row
  std::vector<char> has_column_;
  Position first_;
  int64_t tile_ = 0;             // side of the largest tiles that bad outputs fill, or 0
  std::vector<Position> tiles_;  // the first output of each such tile
};

}  // namespace fpemu::diagnosis
