// What `fpemu verify` found. The terminal text and the JSON object show the same data.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "fpemu/emu/arithmetic.h"
#include "fpemu/emu/engine.h"
#include "fpemu/verify/drift_study.h"

namespace fpemu {

// Best first.
enum class Verdict : uint8_t { kBitExact, kRounding, kLossy, kWrong };

std::string_view Name(Verdict verdict);
Verdict ParseVerdict(std::string_view name);

// An arithmetic as it applies to the case.
struct Match {
  Arithmetic arithmetic;  // `widen_to` is set exactly if the operands are widened
  Evidence evidence = Evidence::kDefinition;
};

struct WorstOutput {
  Position at;
  double got = 0;
  double exact = 0;  // before the output's cast
  uint32_t got_bits = 0;
  uint32_t exact_bits = 0;
  int64_t ulps = 0;  // between the two codes; -1 if just one of them is NaN
};

// Outputs that lie between `least` and `most` codes from the exact result.
struct UlpBucket {
  int64_t least = 0;
  int64_t most = 0;
  int64_t count = 0;
  int64_t toward_zero = 0;  // how many of `count` are smaller in magnitude than exact
};

// Against the exact sum, taken through the epilogue in f32. Errors are over finite outputs.
struct Drift {
  double max_error = 0;
  double rms_error = 0;
  double bias = 0;  // the mean of got - exact
  double rms_exact = 0;
  int64_t max_ulps = 0;
  int64_t equal = 0;  // outputs that have the exact result's bits
  std::vector<UlpBucket> histogram;
  std::vector<WorstOutput> worst;
};

// The error that a correct kernel may have; see docs/verify.md.
struct BoundInfo {
  std::string name;
  // The largest change to one output that could pass, over a sample of outputs.
  double hidden_fault = 0;
  // Where no output is wrong on its own: what is wrong with the errors as a whole.
  std::string objection;
};

// The output as a picture of at most 256 x 256 cells, with the batches one below the other.
struct ErrorMap {
  struct Cell {
    int64_t outputs = 0;
    int64_t inexact = 0;  // differ from the exact result
    int64_t out_of_bound = 0;
  };

  int64_t cell_rows = 1;  // outputs to a cell: powers of two
  int64_t cell_columns = 1;
  int64_t rows = 0;  // in cells
  int64_t columns = 0;
  std::vector<Cell> cells;  // row-major
};

// Inputs to run next, where a dump fits several faults.
struct TellingInput {
  std::string profile;  // as in GenerateOptions
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  bool tried = false;  // the faults were emulated on such inputs, and differ there
};

struct Cause {
  std::string id;
  std::optional<std::string> operand;  // a tensor's name
  bool confirmed = false;              // emulating it reproduces outputs not used to find it
  std::string text;
  std::string fix;
  // If the kernel is right and the case is described wrongly: the settings that make it pass.
  Settings settings;
  // The ids of other causes that these inputs cannot tell from this one.
  std::vector<std::string> alternatives;
  std::optional<TellingInput> telling;
  std::string stage;  // of an operation that has several, such as "first product"
};

// What is known of a fault beside its causes.
struct Finding {
  std::string id;
  std::string text;
  // The share of the RMS error that this leaves unexplained, where it explains any.
  std::optional<double> residual;
  std::map<std::string, std::vector<double>> data;
};

// The error that one stage of a longer operation adds, on a sample of rows.
struct StageDrift {
  std::string stage;
  double share = 0;  // its RMS, over that of the stage's values
};

// What a report adds for an operation that is more than one product. There `drift` is measured
// against the values of `arithmetic`, before the last cast or the result's quantizer.
struct LayerInfo {
  Op op = Op::kGemm;
  bool multiplies = false;  // it has a product, so that the report's `arithmetic` means something
  Settings steps;           // the rest of the arithmetic
  std::vector<StageDrift> stages;
};

struct Report {
  Verdict verdict = Verdict::kWrong;
  std::string device;

  int64_t batch = 1;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  std::string a_format;
  std::string b_format;
  FloatFormat out_format = kF32;

  int64_t outputs = 0;
  // Outputs whose exact result is finite and not zero. Only these tell much about a kernel.
  int64_t telling = 0;
  int64_t bit_equal = 0;  // against `arithmetic`
  int64_t out_of_bound = 0;
  Match arithmetic;
  std::vector<Match> also_match;
  BoundInfo bound;
  Drift drift;
  std::optional<DriftStudy> study;
  std::optional<LayerInfo> layer;
  ErrorMap map;
  std::vector<Cause> causes;
  std::vector<Finding> findings;
  std::vector<std::string> warnings;
  std::function<void(Report&)> deferred;  // see VerifyOptions::defer

  void Complete() {
    if (deferred) std::exchange(deferred, nullptr)(*this);
  }
  bool Passes(Verdict required = Verdict::kRounding) const { return verdict <= required; }
};

// "hopper, K in slices of 1408"
std::string Describe(const Arithmetic& arithmetic);

// A few lines for a terminal.
std::string ToText(const Report& report);
std::string ToJson(const Report& report);

}  // namespace fpemu
