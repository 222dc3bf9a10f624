// The floats that a case's operands were quantized from.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "fpemu/emu/engine.h"

namespace fpemu::drift {

// The epilogue with no rounding. The sums of `in` are not read.
double TrueOutput(const Problem& problem, const EpilogueInputs& in, double sum, double sum2);
// The same for sums of the sources, which have the per-tensor scales in them and lack `acc`.
double UnquantizedOutput(const Problem& problem, const Position& at, double sum, double sum2);

class Sources {
 public:
  // Fails if a source does not fit its operand.
  Sources(const Case& input, const Problem& problem);

  // Whether anything was quantized, and every quantized operand has its source.
  bool complete() const { return missing_.empty() && found_; }
  // Whether the case has a tensor such as `a_source`.
  bool given() const { return given_; }
  // What to say if the case gives only some of the sources.
  std::optional<std::string> Warning() const;

  // Some rows of an operand's source, in row-major order. Operand 0 is A, and the branches' B
  // follow. None if the operand is its own source.
  std::optional<std::vector<double>> Rows(size_t operand, int64_t batch,
                                          const std::vector<int64_t>& rows) const;
  // The whole result of the sources, by batch, row and column.
  std::vector<float> Output(const Problem& problem, Engine& engine) const;

 private:
  std::vector<std::optional<Tensor>> tensors_;  // [batch, rows, K]
  std::vector<std::string> missing_;
  bool found_ = false;
  bool given_ = false;  // under a name of its own, and not as the input of a recipe
};

}  // namespace fpemu::drift
