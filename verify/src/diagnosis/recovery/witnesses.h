// Witnesses are a few bad outputs that are held to a candidate fault one at a time. One output has
// about eight bits to say, so nearly every wrong candidate costs a single dot product, and tens of
// thousands can be tried.
#pragma once

#include <Eigen/Core>
#include <map>
#include <utility>

#include "diagnosis/grid.h"
#include "diagnosis/recovery/lookup.h"

namespace fpemu::diagnosis {

// What a candidate adds to one output's sums, by cell of K and by branch. NaN where it reads what
// the dump does not hold.
using Changes = Eigen::Array<double, Eigen::Dynamic, 2>;

class Witnesses {
 public:
  struct Witness {
    Position at;
    std::array<std::shared_ptr<const ModelRow>, 3> rows;  // by operand
    EpilogueInputs inputs;
    judge::PerBranch sums = {};
    double got = 0;
    double tolerance = 0;
    double bits = 0;  // that reproducing it is worth
  };

  // Of `bad`, those that are finite. The most telling come first.
  Witnesses(const Model& model, const judge::Bound& bound, std::span<const Position> bad);

  const Model& model() const { return model_; }
  const std::vector<Witness>& all() const { return all_; }
  // Whether outputs are linear in their sums, which makes them far cheaper to test.
  bool linear() const { return !epilogue_.dual && !epilogue_.activates; }
  bool Accepts(const Witness& witness, double change, double change2) const {
    const double value =
        linear() ? witness.inputs.alpha * (witness.sums[0] + change) + witness.inputs.bias
                 : ValueWith(epilogue_, witness.inputs, witness.sums[0] + change,
                             witness.sums[1] + change2);
    return std::abs(value - witness.got) <= witness.tolerance;
  }

  // The first of `stretches` (of cells) within which a candidate reproduces the witnesses.
  // `changes` gives one witness's, or returns false if the witness reads outside the dump.
  // What the stretches have cost is added to `work`.
  std::optional<rules::Stretch> Sift(
      std::span<const rules::Stretch> stretches,
      const std::function<bool(size_t witness, Changes& changes)>& changes, int64_t& work) const;

 private:
  const Model& model_;
  Epilogue epilogue_;
  std::vector<Witness> all_;
};

// The changes that rules for one lookup make. Not for use by several threads.
class Misreader {
 public:
  // The decoded rows that have been read, by operand and line.
  using Rows = std::map<std::pair<size_t, int64_t>, std::vector<float>>;

  // `cell` is the number of positions along K that each row of Changes sums.
  Misreader(const Witnesses& witnesses, const Lookup& lookup, int64_t cell,
            std::shared_ptr<Rows> rows = std::make_shared<Rows>());

  bool operator()(const rules::Rule& rule, size_t witness, Changes& changes);
  // What the rule finds for each term of an operand's row; null if that is mostly outside the dump.
  const Eigen::ArrayXd* Find(const rules::Rule& rule, size_t operand, int64_t batch, int64_t row);
  // The distances within `reach` at which the first witness's row of data would give its output,
  // the nearest first. Rows that lie in one piece slide over the memory at a fraction of the cost
  // of a rule. None for other rows.
  std::optional<std::vector<int64_t>> Slide(int64_t reach);
  // What the calls since the last one of these have cost, in about a nanosecond each.
  int64_t TakeWork() { return std::exchange(work_, 0); }

 private:
  // A sum is that of weight x what A's lookup finds x what B's finds, over the terms.
  struct Terms {
    std::array<Eigen::ArrayXd, 2> weights;  // by branch
    std::array<Eigen::ArrayXd, 2> right;    // by cell
  };

  const Terms& TermsOf(size_t witness);
  void Fetch(size_t operand, Eigen::ArrayXd& found);

  const Witnesses& witnesses_;
  const Model& model_;
  const Lookup& lookup_;
  int64_t cell_;
  int64_t term_;  // the positions along K in one term
  const std::vector<double>& values_;
  std::vector<std::optional<Terms>> terms_;
  std::shared_ptr<Rows> rows_;
  std::vector<int64_t> addresses_;
  std::vector<uint32_t> items_;
  std::array<Eigen::ArrayXd, 3> found_;
  Eigen::ArrayXd products_;
  int64_t work_ = 0;
};

// Adds up each `run` of the values.
Eigen::ArrayXd SumsOfRuns(const Eigen::ArrayXd& values, int64_t run);

}  // namespace fpemu::diagnosis
