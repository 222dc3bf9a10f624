// A case as a faulty kernel reads it: the same bytes, found or decoded in another way.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "fpemu/emu/engine.h"
#include "fpemu/formats/layout.h"

namespace fpemu::diagnosis {

// Faults along K are located to within a granule of this many elements.
inline constexpr int kGranule = 8;

// Fills `items` from the start of a row, and reads on past the row's end if `items` is longer.
// Returns false if a read falls outside the tensor: a dump cannot say what the kernel found there,
// and the item becomes 0.
using RowSource = std::function<bool(int64_t batch, int64_t row, std::span<uint32_t> items)>;

// Data or scales, as the case has them.
struct Stored {
  std::string name;
  Matrix matrix;
  const Layout* layout = nullptr;  // in the kernel's memory; null if the kernel makes them itself
  int64_t batches = 1;
  int64_t rows = 0;
  int64_t columns = 0;

  // Models a kernel that reads at the offsets of `read` from a buffer stored in the layout
  // `written`. If `written` is the case's own layout, the buffer has the case's padding; otherwise
  // the padding is zero. A non-zero `wrap` is a power of two at which the offsets wrap around.
  RowSource Read(const Layout& written, const Placement& read, int64_t wrap = 0) const;
  RowSource ReadRightly() const;
};

struct OperandModel {
  BlockFormat format;
  Stored stored_codes;
  Stored stored_scales;
  RowSource codes;
  RowSource scales;
  // If set, gives the float scale of position k, which changes every `float_block` positions.
  std::function<float(int64_t batch, int64_t row, int64_t k)> float_scale;
  int64_t float_block = 0;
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
  std::optional<Operand> untouched;  // the case's own, until a fault edits it
};

// One row, by position along K.
struct ModelRow {
  std::vector<uint32_t> codes;
  std::vector<double> scales;  // with the model's weights, in A
  std::vector<double> values;
  bool known = true;
};

struct Model {
  explicit Model(const Case& input);

  Problem problem;  // its operands are superseded by those below
  Settings settings;
  Arithmetic arithmetic;
  std::vector<std::shared_ptr<const OperandModel>> operands;  // A, then the branches
  int64_t depth = 0;                                          // how far along K the kernel goes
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
  std::vector<uint32_t> Codes(size_t index, int64_t batch, int64_t row, bool& known) const;
  std::vector<uint32_t> ScaleCodes(size_t index, int64_t batch, int64_t row, bool& known) const;
  ModelRow Row(size_t index, int64_t batch, int64_t r) const;
  EpilogueInputs InputsAt(const Position& at) const;
  Epilogue epilogue() const;
};

}  // namespace fpemu::diagnosis
