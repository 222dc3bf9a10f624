// A kernel's output beside the exact result, output by output.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "fpemu/emu/resident.h"
#include "fpemu/verify/report.h"

namespace fpemu::judge {

// The output that the kernel wrote.
uint32_t OutputAt(const Problem& problem, const Position& at);

// The codes that the kernel wrote along a row, from `start` on.
class OutputLine {
 public:
  OutputLine(const Problem& problem, const Position& start);

  uint32_t operator[](int64_t i) const { return LoadItem(first_ + i * step_, bytes_); }

 private:
  int bytes_;
  int64_t step_;
  const uint8_t* first_;
};

// What is known of one output.
enum Mark : uint8_t {
  kInexact = 1,     // it lacks the exact result's bits
  kReproduced = 2,  // the best arithmetic gives its bits
  kOutOfBound = 4,
  kIgnored = 8,  // it depends on something unknown, so it has no say in a judgement
};

// Up to `count` indices from all over, among those that have the mark or, if not `with`, lack it.
std::vector<int64_t> PickMarked(std::span<const uint8_t> all, Mark mark, int64_t count,
                                bool with = true);

// A picture of the marks of so many lines of `n` outputs.
ErrorMap MapOf(std::span<const uint8_t> marks, int64_t lines, int64_t n);

// The exact sums of a window: one array for each branch.
using WindowSums = std::vector<std::vector<float>>;

struct OutputTally;

// If the problem is on a device, so is the comparison. It then has no marks: only the members that
// serve the search for a bit-exact arithmetic work, and RequireOnHost guards the others.
class Comparison {
 public:
  // Goes over the whole output once. Of `declared`, only the epilogue counts here.
  Comparison(const Problem& problem, const Arithmetic& declared, Engine& engine,
             const Progress& progress);

  const Problem& problem() const { return problem_; }
  const Arithmetic& exact() const { return exact_; }
  const Epilogue& epilogue() const { return epilogue_; }
  // The unit of the card that the tensors are on, if that is known.
  const Unit* card() const { return engine_.card(); }
  // Null on the host.
  Resident* resident() const { return resident_; }
  void RequireOnHost() const {
    if (resident_ != nullptr) throw NeedsHost();
  }
  const Drift& drift() const { return drift_; }
  int64_t telling() const { return telling_; }
  int64_t inexact() const { return problem_.outputs() - drift_.equal; }
  int64_t matching_nans() const { return matching_nans_; }
  // How many different exact sums the inexact outputs have, counting up to `most`. Equal rows round
  // alike, so they are no further evidence for an arithmetic.
  int64_t DistinctInexact(int64_t most) const;

  uint8_t& MarksAt(const Position& at) { return marks_[Index(at)]; }
  uint8_t MarksAt(const Position& at) const { return marks_[Index(at)]; }
  // By batch, row and column.
  std::span<const uint8_t> marks() const { return marks_; }
  // See PickMarked.
  std::vector<Position> Pick(Mark mark, int64_t count, bool with = true) const;
  Position PositionOf(int64_t index) const;
  // Makes the map of the marks as they are now, and may outlive the comparison.
  std::function<ErrorMap()> Map() const;

  void ForEachWindow(std::string_view stage,
                     const std::function<void(const Window&, const WindowSums&)>& visit);
  // The sums, alphas and bias of one output of a window.
  EpilogueInputs InputsAt(const Window& window, const WindowSums& sums, const Position& at) const;
  WorstOutput Describe(const EpilogueInputs& inputs, const Position& at) const;

  // The outputs that `arithmetic` does not reproduce, of which it returns the first few. It stops
  // once it has seen `enough`. A run to the end leaves the others marked kReproduced.
  struct Misses {
    static constexpr int64_t kMostListed = 4;

    int64_t count = 0;
    std::vector<Position> first;

    void Add(const Misses& more);
  };
  Misses Emulate(const Arithmetic& arithmetic, int64_t enough);

 private:
  int64_t Index(const Position& at) const {
    return (at.batch * problem_.m + at.row) * problem_.n + at.column;
  }

  // Outputs with the same key have the same inputs, as a rule: it is the size of their exact sum.
  // Products of any kind can cancel to zero, so there the size of the output counts too.
  using SumKey = std::pair<float, uint32_t>;
  SumKey KeyOf(float sum, uint32_t code) const;
  WorstOutput Describe(const Position& at, uint32_t got, float exact) const;

  OutputTally SurveyOnHost();
  Misses MissesOnHost(const Arithmetic& arithmetic, const Window& window,
                      std::vector<uint32_t>& codes);

  OutputTally SurveyOnDevice();
  Misses MissesOnDevice(const Arithmetic& arithmetic, const Window& window);
  int64_t DistinctOnDevice(int64_t most) const;

  Problem problem_;
  Arithmetic exact_;
  Epilogue epilogue_;
  Engine& engine_;
  Resident* resident_;
  std::shared_ptr<const OutputSet> inexact_on_device_;
  Matrix sums_on_device_;
  Progress progress_;
  std::vector<Window> windows_;
  std::vector<WindowSums> kept_;  // of the first windows, as memory allows
  std::vector<uint8_t> marks_;
  Drift drift_;
  int64_t telling_ = 0;
  int64_t matching_nans_ = 0;
};

}  // namespace fpemu::judge
