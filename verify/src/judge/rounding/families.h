// The honest arithmetics that a case allows, each in several orders of the same sums.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "judge/rounding/specimen.h"

namespace fpemu::judge {

// By cell, how far the sums of one order are from the exact ones.
using SumErrors = std::vector<PerBranch>;

struct Family {
  enum class Kind : uint8_t {
    // f32 additions that round to nearest. Any kernel may have errors this small.
    kNearest,
    // f32 additions that truncate, and the 13-bit sums of FP8 on Ada and Hopper. A kernel may have
    // their errors only as far as it also shows their lean toward zero.
    kTruncating,
    kShortSums,
    // The case declares a 16-bit step whose errors depend on the order.
    kDeclared,
  };

  Kind kind = Kind::kNearest;
  std::string name;  // as in "that of ..."
  // The errors of the first `count` orders, of which the first is the order of the indices. Null
  // for the family that needs no measuring.
  std::function<std::vector<SumErrors>(const Specimen&, int count)> run;
  int orders = 4;
  bool is_unit = false;           // a matrix unit's own arithmetic
  bool is_declared_unit = false;  // and the case names that unit
  double half_ulp = 0;            // of the declared step
  int64_t roundings = 1;          // how often a 16-bit total is rounded

  bool keeps_f32() const { return kind == Kind::kNearest || kind == Kind::kTruncating; }
};

// The tightest come first. `nearest` is an arithmetic that reproduces much of the output. If
// `declared` folds alpha into the operands, the problem is not prepared, and any share counts.
std::vector<Family> HonestFamilies(const Specimen& specimen, const Settings& settings,
                                   const Arithmetic& declared,
                                   const std::optional<Arithmetic>& nearest);

}  // namespace fpemu::judge
