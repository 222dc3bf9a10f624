#include "drift/sources.h"

#include <algorithm>
#include <cmath>

#include "fpemu/emu/host_steps.h"
#include "fpemu/emu/reference.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/layout.h"
#include "fpemu/formats/names.h"

namespace fpemu::drift {
namespace {

Tensor BatchFirstView(const Case& input, Tensor tensor) {
  if (tensor.rank() == 3 && input.settings.Get(key::kBatchAxis) == BatchAxis::kLast)
    return Permute(tensor, {2, 0, 1});
  while (tensor.rank() < 3) {
    tensor.shape.insert(tensor.shape.begin(), 1);
    tensor.strides.insert(tensor.strides.begin(), 0);
  }
  return tensor;
}

Tensor GivenSource(const Case& input, const Problem& problem, const std::string& operand) {
  const std::string name = operand + "_source";
  const Tensor& given = input.tensors.at(name);
  if (given.dtype != DType::kF64 && given.dtype != DType::kF32 && given.dtype != DType::kBf16 &&
      given.dtype != DType::kF16) {
    Fail(
        "\"{}\" is {}, but it must hold the values of \"{}\" before quantization, as F64, F32, "
        "BF16 or F16.",
        name, Describe(given), operand);
  }
  const bool is_a = operand == "a";
  const int64_t rows = is_a ? problem.m : problem.n;
  const bool padded = !is_a && input.settings.Has(key::kN);
  Tensor view = BatchFirstView(input, given);
  const Shape& shape = view.shape;
  if (view.rank() == 3 && (shape[0] == 1 || shape[0] == problem.batch) &&
      (shape[1] == rows || (padded && shape[1] > rows)) && shape[2] == problem.k) {
    return view;
  }
  const Shape needed = problem.batch == 1 ? Shape{rows, problem.k}
                       : input.settings.Get(key::kBatchAxis) == BatchAxis::kLast
                           ? Shape{rows, problem.k, problem.batch}
                           : Shape{problem.batch, rows, problem.k};
  Fail(
      "\"{}\" is {}, but the source of \"{}\" needs the shape {}: {} rows of K values, in any "
      "layout of the operand. {}",
      name, Describe(given), operand, ToString(needed), is_a ? "M" : "N",
      shape[1] == problem.k && shape[2] == rows ? "Transpose it."
                                                : "Save the matrix that was quantized.");
}

// The floats that the kernel quantizes, whose shape the case has been checked for.
Tensor RecipeInput(const Case& input) {
  Tensor a = input.tensors.at("a");
  if (Info(a.dtype).is_integer)
    a.dtype = DTypeOf(input.settings.Get(key::kAFormat).value().element);
  a = BatchFirstView(input, a);
  return input.settings.LayoutOf(key::kALayout).name == "transposed" ? Permute(a, {0, 2, 1}) : a;
}

// NVFP4 and plain FP8 come with per-tensor or per-row scales, which a case puts in alpha.
bool NeedsAlpha(const Operand& operand) {
  const BlockFormat& format = operand.format;
  return format == kNvfp4 ||
         (!format.scaled() && format.item_bytes() == 1 && !operand.float_scales);
}

// A source as an operand of f32 values.
Operand OperandOf(const Tensor& source) {
  const std::vector<double> values = Values(source);
  const Tensor narrow =
      CopyTensor(DType::kF32, source.shape, std::vector<float>(values.begin(), values.end()));
  return Resolve({{{"a", narrow}, {"b", narrow}}, {}}).a;
}

}  // namespace

double TrueOutput(const Problem& problem, const EpilogueInputs& in, double sum, double sum2) {
  if (problem.dual()) {
    const Activation& activation = problem.activation;
    const double gate = std::min<double>(in.alpha1 * sum, activation.limit);
    const double up = std::clamp<double>(in.alpha2 * sum2, -activation.limit, activation.limit);
    sum = TrueActivation(activation, gate) * (up + activation.shift);
  }
  const double value = in.alpha * sum + in.bias;
  if (!problem.activates) return value;
  return TrueActivation(problem.activation, std::min<double>(value, problem.activation.limit));
}

double UnquantizedOutput(const Problem& problem, const Position& at, double sum, double sum2) {
  EpilogueInputs inputs = EpilogueInputsAt(problem, at.batch, at.row, at.column);
  double acc = AccAt(problem, at);
  if (NeedsAlpha(problem.a) || NeedsAlpha(problem.branches[0].b)) {
    // The sources are in the output's units already, but the initial accumulator is not.
    acc *= inputs.alpha;
    inputs.alpha1 = inputs.alpha2 = 1;
    if (!problem.dual()) inputs.alpha = 1;
  }
  return TrueOutput(problem, inputs, acc + sum, sum2);
}

Sources::Sources(const Case& input, const Problem& problem) {
  const std::vector<std::string> operands = problem.dual()
                                                ? std::vector<std::string>{"a", "b1", "b2"}
                                                : std::vector<std::string>{"a", "b"};
  for (const std::string& operand : operands) {
    const BlockFormat& format = operand == "a" ? problem.a.format : problem.branches[0].b.format;
    std::optional<Tensor>& tensor = tensors_.emplace_back();
    if (input.tensors.contains(operand + "_source")) {
      tensor = GivenSource(input, problem, operand);
      given_ = true;
    } else if (operand == "a" && input.settings.Has(key::kARecipe)) {
      tensor = RecipeInput(input);
    } else if (format.item_bytes() == 1) {
      missing_.push_back(fmt::format("\"{}_source\"", operand));
    }
    found_ |= tensor.has_value();
  }
}

std::optional<std::string> Sources::Warning() const {
  if (!given_ || missing_.empty()) return std::nullopt;
  return fmt::format("To compare with the unquantized product, the case also needs {}.",
                     ListNames(missing_, "and"));
}

std::optional<std::vector<double>> Sources::Rows(size_t operand, int64_t batch,
                                                 const std::vector<int64_t>& rows) const {
  const std::optional<Tensor>& source = tensors_[operand];
  if (!source) return std::nullopt;
  const int64_t matrix = source->shape[0] == 1 ? 0 : batch * source->strides[0];
  std::vector<double> values;
  values.reserve(rows.size() * source->shape[2]);
  for (const int64_t row : rows) {
    const std::vector<double> one =
        Values({source->dtype,
                {source->shape[2]},
                {source->strides[2]},
                source->data + (matrix + row * source->strides[1]) * source->item_bytes()});
    values.insert(values.end(), one.begin(), one.end());
  }
  return values;
}

std::vector<float> Sources::Output(const Problem& problem, Engine& engine) const {
  const Operand a = tensors_[0] ? OperandOf(*tensors_[0]) : problem.a;
  std::vector<std::vector<float>> sums;
  for (size_t branch = 0; branch < problem.branches.size(); ++branch) {
    Problem product = SumsOnly(problem, branch);
    product.acc.reset();
    product.a = a;
    if (const std::optional<Tensor>& b = tensors_[branch + 1])
      product.branches[0].b = OperandOf(*b);
    sums.push_back(RunSums(product, {}, engine));
  }
  std::vector<float> output(problem.outputs());
  for (int64_t i = 0; i < problem.outputs(); ++i) {
    const Position at = {i / problem.n / problem.m, i / problem.n % problem.m, i % problem.n};
    output[i] = static_cast<float>(UnquantizedOutput(problem, at, sums.front()[i], sums.back()[i]));
  }
  return output;
}

}  // namespace fpemu::drift
