// A few outputs on which arithmetics are sifted by the scalar reference.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "fpemu/emu/row_reader.h"
#include "judge/comparison.h"

namespace fpemu::judge {

class Sample {
 public:
  // Only a sample that has been fetched from a device may be read after its comparison is gone.
  explicit Sample(const Comparison& comparison)
      : whole_(comparison.problem()), resident_(comparison.resident()) {}
  Sample(const Sample&) = delete;
  Sample& operator=(const Sample&) = delete;

  // How many outputs can be held in a few megabytes for each way of reading them, up to `most`.
  static int64_t Affordable(const Problem& problem, int64_t most);

  // Those that are not there already.
  void Add(std::span<const Position> positions);
  size_t size() const { return positions_.size(); }
  // Copies the outputs' rows from the device, if they are there. Prepare does so too.
  void Fetch();
  // A problem on the host, and where it has output number i of the sample.
  const Problem& problem() const { return fetched_ ? *fetched_ : whole_; }
  Position At(size_t i) const {
    return fetched_ ? Position{static_cast<int64_t>(i)} : positions_[i];
  }

  // Reads the rows of all outputs as these datapaths need them.
  void Prepare(std::span<const Datapath* const> datapaths);
  // For a prepared datapath. Threads may call these at once.
  EpilogueInputs Inputs(const Plan& plan, size_t i) const;
  bool Reproduces(const Plan& plan, size_t i) const;

 private:
  // Of one operand under one reading, by position.
  struct Rows {
    size_t operand;  // 0 for A, then the branches
    RowReader reader;
    std::vector<std::vector<Unpacked>> rows;
  };

  const Rows* Find(size_t operand, const Reading& reading) const;

  const Problem& whole_;
  Resident* resident_;
  std::optional<Problem> fetched_;
  std::vector<Position> positions_;
  std::vector<Rows> rows_;
};

}  // namespace fpemu::judge
