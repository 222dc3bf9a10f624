// Whole operations, as rows of a table. Each is a list of stages, and each stage turns the values
// of the one before it into its own. docs/operations.md describes them.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "fpemu/emu/engine.h"

namespace fpemu::ops {

struct Layer;

// Some rows of an operation's result. No row depends on another, so any may be run alone.
struct Piece {
  std::vector<int64_t> rows;
  Range columns;  // all of them, unless the layer `splits_columns`
};

// What a stage hands on. Inside a MoE layer, each row has a line for each of its slots.
struct Lines {
  Lines() = default;
  Lines(int64_t count, int64_t width);  // of zeros

  std::span<float> operator[](int64_t line) {
    return std::span(values).subspan(line * width, width);
  }
  std::span<const float> operator[](int64_t line) const {
    return std::span(values).subspan(line * width, width);
  }

  int64_t count = 0;
  int64_t width = 0;
  std::vector<float> values;
  // In place of the values, where a product follows: its "a", and perhaps its "sfa".
  TensorMap operand;
};

// What a stage works with.
struct Context {
  const Layer& layer;
  const Settings& settings;  // the case's, with the arithmetic to follow
  const Piece& piece;
  Engine& engine;

  // The format that the value at this point is rounded to: the layer's 16-bit type, or f32.
  FloatFormat FormatAt(Point point) const;
};

struct Stage {
  std::string_view name;
  std::function<Lines(const Context&, const Lines&)> run;
  // All of the arithmetic that the stage depends on.
  std::vector<AnyKey> keys = {};
  Points points = {};
  bool multiplies = false;  // it also depends on the settings of a GEMM's arithmetic
};

struct Operation {
  Op op;
  std::string_view summary;
  std::vector<std::string_view> inputs;  // those that it needs
  std::vector<std::string_view> further_inputs;
  std::vector<std::string_view> outputs;
  std::vector<Stage> stages;  // up to the last cast, or the result's quantizer

  // Whether the tensor is among its inputs or outputs.
  bool Takes(std::string_view name) const;
};

std::span<const Operation> Operations();

// By the setting `op`, or else by the tensors. Fails if they leave a doubt.
const Operation& OperationOf(const Case& input);

// Whether the case is one product with a result in floats, which needs nothing of this library.
bool IsPlainProduct(const Case& input);

// The names of the case's tensors that mean nothing to its operation.
std::vector<std::string> IgnoredTensors(const Case& input);

// Of `settings`, the arithmetic that a GEMM takes.
Settings ProductArithmetic(const Settings& settings);

}  // namespace fpemu::ops
