// What all the searches for a fault share: the case, where its bad outputs lie, and the test that a
// candidate must pass. Candidates are sifted on a grid, a small sample of outputs (grid.h), and the
// survivors are emulated on the whole output. Anchors are the bad outputs that a grid is built
// around.
#pragma once

#include "diagnosis/explanation.h"
#include "diagnosis/findings/findings.h"

namespace fpemu::diagnosis {

using Fit = void (*)(const Fitting&, Faults&);

std::vector<FaultRef> Fitted(const Bench& bench, std::initializer_list<Fit> families);

template <typename T>
void Append(std::vector<T>& to, const std::vector<T>& more) {
  to.insert(to.end(), more.begin(), more.end());
}

class Inquiry {
 public:
  // Some output must be bad.
  Inquiry(const Case& input, const Siblings& siblings, judge::Comparison& comparison,
          double widest_rate, Engine& engine, const Progress& progress);

  const Model& base() const { return base_; }
  const judge::Bound& bound() const { return bound_; }
  const Geometry& geometry() const { return geometry_; }
  const Scene& scene() const { return scene_; }
  const std::vector<FaultRef>& catalogue() const { return catalogue_; }
  const std::vector<FaultRef>& Unwritten();
  // Fitted a grid, but not the whole output.
  const std::vector<Explanation>& refuted() const { return refuted_; }
  // The likeliest explanation that held, but only in a test too weak to confirm it.
  const std::optional<Explanation>& doubtful() const { return doubtful_; }
  bool CanEmulate() const { return emulations_left_ > 0; }
  void Announce(std::string_view stage, double share = 0) const;

  Bench NewBench(const std::vector<Position>& anchors, const Hypothesis& start,
                 std::span<const uint8_t> marks, int64_t cells);
  // The faults of the catalogue, and those that are cheap to fit to the bench, the likeliest first.
  std::vector<FaultRef> SimpleFaults(const Bench& bench) const;
  Confirmation Emulate(const Hypothesis& hypothesis, bool confined = false);
  // The likeliest hypothesis that fits the bench and holds on the whole output, or in the region of
  // the bad outputs. Others that hold become its rivals.
  std::optional<Explanation> Settle(const Bench& bench, std::vector<Scored> scored);
  // The same for one that has been emulated.
  std::optional<Explanation> Accept(Explanation candidate);

 private:
  bool IsDoubtful(const Explanation& candidate) const;
  bool LeavesMuchOfASmallError(const Explanation& candidate) const;

  judge::Comparison& comparison_;
  Engine& engine_;
  const Progress& progress_;
  Model base_;
  judge::Bound bound_;
  Geometry geometry_;
  std::vector<Position> used_;
  Scene scene_;
  std::vector<FaultRef> catalogue_;
  std::optional<std::vector<FaultRef>> unwritten_;
  std::vector<Explanation> refuted_;
  std::optional<Explanation> doubtful_;
  int64_t emulations_left_;
};

// Where a hypothesis would spoil good outputs, the kernel has its fault only in a region. This says
// which; none if the hypothesis may hold everywhere.
std::optional<Confinement> Confine(const Scene& scene, const Geometry& geometry,
                                   const Model& faulty);

// Two faults together. `partial` gets the single fault that explains most, if it explains much.
std::optional<Explanation> FindPair(Inquiry& inquiry, const Bench& bench,
                                    std::optional<Hypothesis>& partial);

}  // namespace fpemu::diagnosis
