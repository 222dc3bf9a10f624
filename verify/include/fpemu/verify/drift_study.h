// Where a kernel's error comes from, measured on a sample of its outputs; see docs/drift.md.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace fpemu {

struct ErrorSize {
  double rms = 0;
  double max = 0;
  double bias = 0;  // the signed mean
};

// The error against the unquantized product. For each output, the four parts add up to the total.
struct ErrorSplit {
  int64_t sampled = 0;  // finite outputs only
  double rms_unquantized = 0;
  ErrorSize quantization;
  ErrorSize accumulation;  // under the report's arithmetic
  ErrorSize output_rounding;
  ErrorSize unexplained;  // between the kernel's output and that arithmetic's
  ErrorSize total;
};

// Units that compute alike on the case's formats.
struct UnitDrift {
  std::vector<std::string> units;
  ErrorSize error;        // against the true result, before the output's cast
  int64_t differing = 0;  // sampled outputs whose bits are not those of the report's arithmetic
  double max_difference = 0;
  std::vector<double> growth;  // the RMS error of the bare sums, at each of the study's depths
};

struct DriftStudy {
  int64_t sampled = 0;
  std::vector<int64_t> depths;   // how much of K has been summed; the last is K
  std::vector<double> rms_sums;  // at each depth
  std::vector<UnitDrift> units;  // the report's arithmetic first
  std::optional<ErrorSplit> split;
};

}  // namespace fpemu
