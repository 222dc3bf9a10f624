// A lookup is one piece of a kernel's index arithmetic, such as that which finds B's scales. A rule
// (rules/rule.h) in its place makes a fault.
#pragma once

#include "diagnosis/fault.h"
#include "rules/stretch.h"

namespace fpemu::diagnosis {

struct Lookup {
  enum class Part : uint8_t {
    kData,
    kScales,       // block scales, or float scales that change along K
    kStaleScales,  // a second scale that multiplies the right one
    kRows,         // data and scales together, by whole rows
    kBlocks,       // data and scales together, block by block
    kFactor,       // one of Model::factors
  };

  Part part = Part::kData;
  Target target;
  std::shared_ptr<const rules::Site> site;
  int64_t span = 1;  // the positions along K that one item serves
  double bits = 0;   // the cost of suspecting this lookup, as in rules/rule.h
  size_t factor = 0;

  // For kRows and kBlocks, addresses number the blocks of the operand, row after row.
  bool moves_both() const { return part == Part::kRows || part == Part::kBlocks; }
  // What it reads for one of the target's operands. For kRows and kBlocks, that is the data.
  const Stored& StoredIn(const Model& model, size_t operand) const;
  // What the addresses of a rule mean for that operand.
  const rules::Site& SiteIn(const Model& model, size_t operand) const;
  // Where a rule has the kernel find the items of one row of that operand.
  void Locate(const Model& model, size_t operand, const rules::Rule& rule, int64_t batch,
              int64_t row, int64_t first_column, std::span<int64_t> addresses) const;
};

std::vector<Lookup> Lookups(const Model& model);
// None if the target has no such part in memory, or its operands cannot share a rule.
std::optional<Lookup> LookupOf(const Model& model, Lookup::Part part, const Target& target);

// The kernel follows the rule for the positions `along_k`.
Fault RuleFault(const Model& model, const Lookup& lookup, const rules::Rule& rule,
                const rules::Stretch& along_k = {});

}  // namespace fpemu::diagnosis
