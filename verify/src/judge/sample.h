// A few outputs on which arithmetics are sifted by the scalar reference.
#pragma once

#include <vector>

#include "fpemu/emu/row_reader.h"

namespace fpemu::judge {

class Sample {
 public:
  // The problem must outlive the sample.
  explicit Sample(const Problem& problem) : problem_(problem) {}

  // How many outputs can be held in a few megabytes for each way of reading them, up to `most`.
  static int64_t Affordable(const Problem& problem, int64_t most);

  // Unless it is there already.
  void Add(const Position& at);
  const std::vector<Position>& positions() const { return positions_; }

  // Reads the rows of all positions as this datapath needs them.
  void Prepare(const Datapath& datapath);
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

  const Problem& problem_;
  std::vector<Position> positions_;
  std::vector<Rows> rows_;
};

}  // namespace fpemu::judge
