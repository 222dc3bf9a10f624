// How near an arithmetic comes to a kernel's output, on a sample of its rows.
#pragma once

#include <map>
#include <memory>
#include <tuple>

#include "fpemu/ops/coded.h"

namespace fpemu::layers {

struct Score {
  // The bits that it would take to write down the errors: 0 for an exact match, and less for one
  // that is exact on more outputs or nearer on the others.
  double cost = 0;
  int64_t misses = 0;
  int64_t outputs = 0;
  bool has_exact_row = false;

  // By more than chance would make it.
  bool Beats(const Score& other) const { return cost < 0.99 * other.cost; }
};

size_t HashOf(const ops::Lines& lines);

Score ScoreOf(const ops::Coded& emulated, const ops::Coded& got);

// Tries arithmetics. A stage that gets the same values and settings again is not run again.
class Trials {
 public:
  Trials(const ops::Layer& layer, Engine& engine) : layer_(layer), engine_(engine) {}

  void Add(ops::Piece piece) { pieces_.push_back(std::move(piece)); }

  // The cost is infinite if the arithmetic cannot run the layer, or does not fit its output. The
  // score is incomplete once it is no better than `enough`. Given `first`, a MoE layer's first
  // product follows those settings.
  Score Try(const Settings& settings, double enough = HUGE_VAL, const Settings* first = nullptr);

 private:
  struct Kept {
    ops::Lines lines;
    size_t hash = 0;
  };
  // The piece, the stage, the hash of the stage's input, and the settings that the stage reads.
  using Key = std::tuple<size_t, size_t, size_t, Metadata>;

  Score TryPiece(size_t piece, const Settings& settings, const Settings* first);

  const ops::Layer& layer_;
  Engine& engine_;
  std::vector<ops::Piece> pieces_;
  std::map<Key, std::shared_ptr<const Kept>> kept_;
  int64_t kept_values_ = 0;
  std::map<Key, Score> scores_;
  std::map<Metadata, std::optional<ops::Written>> readings_;
};

}  // namespace fpemu::layers
