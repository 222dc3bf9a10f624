// A case as a faulty kernel reads it: the same bytes, found or decoded in another way.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "diagnosis/stored.h"
#include "fpemu/emu/engine.h"
#include "rules/stretch.h"

namespace fpemu::diagnosis {

// Faults along K are located to within a granule of this many elements.
inline constexpr int kGranule = 8;
// What it costs to decode one element of a row, in about a nanosecond each.
inline constexpr int64_t kWorkPerElement = 4;

struct OperandModel {
  BlockFormat format;
  Stored stored_codes;
  Stored stored_scales;  // the format's, or float scales that change along K
  RowSource codes;
  RowSource scales;         // the bits of an f32 for a float scale
  RowSource stale_scales;   // if set, these multiply too
  int64_t float_block = 0;  // the positions that a float scale serves; 0 if there are none
  // Reorders each group of order.size() elements: position i gets the group's element order[i], or
  // a zero for -1. For example, {1, 0} swaps the nibbles of each FP4 byte. Empty for index order.
  std::vector<int> order;
  // Where not empty, the values of all codes, in place of the format's.
  std::vector<double> element_values;
  std::vector<double> scale_values;
  // If set, gives the block whose scale position k uses. It is called once for each `block_run`
  // positions.
  std::function<int64_t(int64_t k)> block_of;
  int block_run = kGranule;
  // If set, this operand holds only for the positions `along_k`, and that one for the others.
  std::shared_ptr<const OperandModel> elsewhere;
  rules::Stretch along_k;
  std::optional<Operand> untouched;  // the case's own, until a fault edits it

  int64_t scale_block() const { return format.scaled() ? format.block : float_block; }
  // By code. Empty for f32, whose code is its value.
  const std::vector<double>& ElementValues() const;
  const std::vector<double>& ScaleValues() const;
};

OperandModel OperandOf(const Case& input, const Problem& problem, size_t index,
                       const Siblings& siblings = {});

// A vector with a number for each row of A or of B, which the epilogue reads: a row-wise scale, an
// alpha or a bias.
struct Factor {
  Stored stored;
  bool of_a = false;
  bool is_bias = false;
};

// One row, by position along K.
struct ModelRow {
  std::vector<uint32_t> codes;
  std::vector<double> elements;  // the codes' values
  std::vector<double> scales;    // with the model's weights, in A
  std::vector<double> values;
  bool known = true;
};

struct Model {
  explicit Model(const Case& given, const Siblings& siblings = {});

  std::shared_ptr<const Case> input;
  Problem problem;  // its operands are superseded by those below
  Settings settings;
  Arithmetic arithmetic;
  std::vector<std::shared_ptr<const OperandModel>> operands;  // A, then the branches
  std::vector<Factor> factors;
  int64_t depth = 0;           // how far along K the kernel goes
  bool masks_data = false;     // past K it takes zeros for data, but still reads scales
  std::vector<float> weights;  // how often each granule counts; empty for once
  std::function<void(const Position&, EpilogueInputs&)> adjust;  // changes alphas or the bias
  std::function<bool(const Position&)> unwritten;
  double slack = 0;  // the relative error of fitted figures

  // Models share their operands, so this replaces the operand with a private copy to change.
  OperandModel& Edit(size_t operand);
  void Adjust(const std::function<void(const Position&, EpilogueInputs&)>& change);

  // One row's element codes by position, and its scale codes by block. Both functions clear `known`
  // if a read leaves the tensor.
  std::vector<uint32_t> Codes(const OperandModel& operand, int64_t batch, int64_t row,
                              bool& known) const;
  std::vector<uint32_t> ScaleCodes(const OperandModel& operand, int64_t batch, int64_t row,
                                   bool& known) const;
  ModelRow Row(size_t index, int64_t batch, int64_t r) const;
  // Only the values of such a row, which is several times as fast. Returns whether they are known.
  bool Values(size_t index, int64_t batch, int64_t r, std::span<double> values) const;
  EpilogueInputs InputsAt(const Position& at) const;
  Epilogue epilogue() const;
};

// The value of a code, given ElementValues or ScaleValues.
inline double ValueOf(const std::vector<double>& values, uint32_t code) {
  return values.empty() ? std::bit_cast<float>(code) : values[code & (values.size() - 1)];
}

}  // namespace fpemu::diagnosis
