// Tries a kernel on awkward inputs, and shrinks the first failure.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "fpemu/verify/kernel_call.h"
#include "fpemu/verify/verify.h"

namespace fpemu {

struct FuzzOptions {
  using Sizes = std::array<int64_t, 3>;  // M, N and K

  int trials = 50;
  int repeats = 2;  // runs on each input
  uint64_t seed = 0;
  Sizes largest = {320, 320, 1024};
  std::optional<Sizes> multiples;  // in place of the library's
  std::vector<Sizes> shapes;       // if not empty, no others are tried
  bool poison = true;
  Verdict required = Verdict::kRounding;
  Progress progress;
};

struct FuzzFailure {
  std::string text;     // on what it failed, and what the failure depends on
  Case input;           // with the kernel's `out`, if it gave one
  bool judged = false;  // the output failed the check; otherwise the call itself went wrong
};

struct FuzzResult {
  std::map<Verdict, int> verdicts;  // of the trials that passed
  int unstable = 0;                 // passing trials whose bits changed between runs
  int inconclusive = 0;             // trials that got no verdict, and so prove nothing
  std::optional<FuzzFailure> failure;
};

// Throws Inconclusive if no trial gets a verdict.
FuzzResult Fuzz(const CallableKernel& kernel, Engine& engine, const FuzzOptions& options = {});

}  // namespace fpemu
