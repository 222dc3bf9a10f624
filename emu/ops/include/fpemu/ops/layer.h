// A layer is to an operation what a Problem is to a product: its case with everything worked out.
#pragma once

#include "fpemu/formats/recipe.h"
#include "fpemu/ops/operation.h"

namespace fpemu::ops {

// How a layer's result is stored.
struct Output {
  std::string name = "out";
  Shape shape;                // of the values
  FloatFormat format = kF32;  // of a result without scales
  bool quantized = false;     // it has scales, and so a recipe
  // Divisors: none, one, or one for each row.
  std::vector<float> global_scales;
  // What the kernel wrote, with all its rows in one matrix.
  std::optional<Tensor> codes;
  std::optional<Tensor> scales;
  bool scale_is_given = false;  // the one number in `scales` is an input of the kernel
};

// One of the two GEMMs of a MoE layer.
struct ExpertProducts {
  std::string digit;  // "1" or "2", as in the names of its tensors
  TensorMap stacks;   // "b", "sfb", "alpha" and "bias", each with a part for every expert
  Settings settings;
  int64_t n = 0;
  int64_t k = 0;
  // For the quantizer before it: a divisor for each expert, or fp8_static's one multiplier.
  std::vector<float> global_scales;
  std::optional<float> static_scale;
  Problem sample;  // of the first expert, with one row of zeros
};

struct Experts {
  int64_t count = 0;
  int64_t slots = 0;
  // By token and slot. An id of -1 is another rank's expert.
  std::vector<int64_t> ids;
  std::vector<float> weights;
  ExpertProducts first;
  ExpertProducts second;

  // The product of one expert with `operand`, which holds "a" and perhaps "sfa".
  Problem ProductOf(const ExpertProducts& products, int64_t expert, const TensorMap& operand) const;
};

struct Norm {
  std::optional<Tensor> residual;
  std::vector<float> weight;
  float eps = 0;
};

struct Layer {
  Op op = Op::kGemm;
  std::vector<Stage> stages;
  Settings settings;
  int64_t rows = 0;  // of the result, counted through all its matrices
  int64_t columns = 0;
  int64_t work = 0;  // the products, or elements, that go into one row
  // The case's own 16-bit type, to which a kernel may round the values between its steps.
  std::optional<FloatFormat> half;
  bool splits_columns = false;  // a piece may have only some of the columns, in whole tiles of 128
  bool couples_rows = false;    // a scale depends on several rows, so a piece must have them all

  Tensor x;  // row-major, with all its rows in one matrix
  std::optional<Tensor> x_scales;
  Activation activation;
  GateOrder gate_order;
  std::optional<Problem> product;
  std::optional<Norm> norm;
  std::optional<Experts> experts;
  Output output;
};

// Fails, with what would fit, on tensors that do not. The case has no `like`, and no groups.
Layer ResolveLayer(const Case& input);

// The case's settings, completed with the arithmetic that `emulate` takes by default.
Settings WithDefaults(const Layer& layer);

// A product with the formats, scales and depth of the layer's first one; none if it has none.
std::optional<Problem> SampleProduct(const Layer& layer);

// Throws NeedsHost if the experts' weights are on a device, where only an engine can read them.
void RequireOnHost(const Layer& layer);

// Covers the rows with pieces of bounded size.
std::vector<Piece> Pieces(const Layer& layer);

// The values of a layer's result, before their last cast or their quantizer.
Lines RunStages(const Context& context);

// The same, with the values after each stage.
std::vector<Lines> TraceStages(const Context& context);

// Some rows of a matrix of F32, BF16 or F16.
Lines ReadLines(const Tensor& matrix, std::span<const int64_t> rows);

// x + residual, as RMSNorm stores it.
Tensor ResidualOut(const Layer& layer);

// RMSNorm's sum of squares for a row of x + residual, the factor that follows from such a sum, and
// one element of the result.
float SumOfSquares(const Context& context, std::span<const float> row);
float RootOf(const Context& context, float sum_of_squares);
void Normalize(const Context& context, std::span<const float> row, float root,
               std::span<float> result);

// What a MoE layer's quantizer makes of some lines, before the first or the second GEMM.
Quantized QuantizeLines(const Context& context, const ExpertProducts& products, const Lines& lines);

// The divisor under which that quantizer takes a line; 1 if it has none.
float GlobalScaleOf(const Context& context, const ExpertProducts& products, int64_t line);

// The lines of a piece that go to each expert, and the rows of an operand that they are.
std::vector<std::vector<int64_t>> LinesByExpert(const Context& context);
TensorMap OperandOfLines(const TensorMap& operand, std::span<const int64_t> lines);

// The router's weight for a line, if the router's weights multiply at that place, and else 1.
float RouterWeight(const Context& context, RouterIn place, int64_t line);

}  // namespace fpemu::ops
