// Finding a layer's arithmetic. There are too many to try them all, so the search changes one
// choice at a time, and keeps what brings a sample of rows nearer to the kernel's.
#pragma once

#include "layers/choices.h"
#include "layers/trials.h"

namespace fpemu::layers {

// Some rows from all over, or the rows given, with the columns around `column`.
ops::Piece SamplePiece(const ops::Layer& layer, std::vector<int64_t> rows = {}, int64_t column = 0);

class Search {
 public:
  Search(const ops::Layer& layer, Engine& engine);

  const Settings& best() const { return best_; }

  // Whether the best arithmetic gives so many of the sample's bits that another may give them all.
  bool promising() const { return score_.has_exact_row || 7 * score_.misses < score_.outputs; }

  bool fits_sample() const { return score_.misses == 0; }

  // Choices that are settled one by one can each stand in for another. On a small MoE layer that is
  // near its emulation, this tries them together. Returns whether that found a better arithmetic.
  bool Widen();

  // Adds rows that the best arithmetic misses to the sample, and searches again.
  void Refute(const std::vector<int64_t>& rows, int64_t column);

 private:
  bool TryShortSums();
  void Descend();
  bool Adopt(const Settings& settings);
  bool Improve(const Choice& choice);
  bool ImproveProducts();

  const ops::Layer& layer_;
  Trials trials_;
  std::vector<Choice> choices_;
  Choice products_;
  Settings best_;
  Score score_;
  bool tried_short_sums_ = false;
};

}  // namespace fpemu::layers
