// One or two faults together, and how they fare on a grid.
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
};

struct Scored {
  Hypothesis hypothesis;
  int64_t misses = 0;
  double distance = 0;
  double mended = 0;  // the share of the suspect cells that it explains

  bool Fits(const Grid& grid) const { return mended >= 0.9 && misses * 16 <= grid.size(); }
};

// A grid with the outputs on it that some starting point fails to explain.
class Bench {
 public:
  // `marks` says which those are; if it is empty, the grid's own tolerance does.
  Bench(Grid grid, const Model& base, Hypothesis start, std::span<const uint8_t> marks);

  const Grid& grid() const { return grid_; }
  const Hypothesis& start() const { return start_; }
  const Prediction& prediction() const { return prediction_; }
  Fitting fitting() const { return {grid_, model_, prediction_}; }

  // The starting point with each of the faults that it admits. Unless `all`, only those that
  // survive a first look at a few cells.
  std::vector<Scored> Try(const std::vector<FaultRef>& faults, bool all) const;
  // The pairs of these faults that survive such a look. Those that come first are tried first.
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
