// A hypothesis is one fault or two together. A Bench scores hypotheses on a sample of outputs (a
// grid, see grid.h).
#pragma once

#include <memory>
#include <vector>

#include "diagnosis/fault.h"
#include "diagnosis/grid.h"

namespace fpemu::diagnosis {

using FaultRef = std::shared_ptr<const Fault>;

struct Hypothesis {
  std::vector<FaultRef> faults;

  bool Admits(const Fault& fault) const;
  Hypothesis With(const FaultRef& fault) const;
  Model Apply(Model model) const;
  bool OnlyLosesPrecision() const;
  std::vector<std::string> Ids() const;
  double Bits() const;
};

struct Scored {
  Hypothesis hypothesis;
  int64_t misses = 0;
  double distance = 0;
  double mended = 0;  // the share of the bench's suspect cells that the hypothesis explains

  bool Fits(const Grid& grid) const { return mended >= 0.9 && misses * 16 <= grid.size(); }
};

// A grid, a starting hypothesis (which may have no faults), and the suspects: the cells that the
// starting hypothesis fails to explain.
class Bench {
 public:
  // The suspects are the cells marked kOutOfBound in `marks`, which covers the whole output. If
  // `marks` is empty, they are the cells outside the grid's own tolerance.
  Bench(Grid grid, const Model& base, Hypothesis start, std::span<const uint8_t> marks);

  const Grid& grid() const { return grid_; }
  const Hypothesis& start() const { return start_; }
  const Prediction& prediction() const { return prediction_; }
  Fitting fitting() const { return {grid_, model_, prediction_}; }
  std::vector<Position> Suspects() const;

  // Those of `faults` that come nearest on a few cells, as many as are worth scoring on all.
  std::vector<FaultRef> Nearest(std::vector<FaultRef> faults) const;
  // Scores the starting hypothesis plus one fault, for each fault that it admits. Unless `all` is
  // set, a fault that fails a quick test on four cells is dropped.
  std::vector<Scored> Try(const std::vector<FaultRef>& faults, bool all) const;
  // Scores the pairs of `faults` that pass a quick test on a few cells. The number of pairs tried
  // is limited, so the likeliest faults should come first.
  std::vector<Scored> TryPairs(const std::vector<FaultRef>& faults) const;

 private:
  Scored Score(const Hypothesis& hypothesis, const Model& model, const Fault& added) const;
  Model ModelOf(const FaultRef& fault) const;

  Grid grid_;
  const Model& base_;
  Hypothesis start_;
  Model model_;
  Prediction prediction_;
  std::vector<char> suspects_;
};

std::vector<FaultRef> Share(const Faults& faults);

}  // namespace fpemu::diagnosis
