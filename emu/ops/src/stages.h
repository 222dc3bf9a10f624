// The functions of the table of operations.
#pragma once

#include "fpemu/ops/layer.h"

namespace fpemu::ops::stages {

Lines Read(const Context& context, const Lines& none);
Lines Product(const Context& context, const Lines& none);
Lines Gate(const Context& context, const Lines& halves);
Lines RmsNorm(const Context& context, const Lines& rows);

Lines Dispatch(const Context& context, const Lines& none);
Lines FirstProduct(const Context& context, const Lines& tokens);
// A stage of its own, so that a search can vary it without repeating the product.
Lines StoreProduct(const Context& context, const Lines& sums);
Lines Requantize(const Context& context, const Lines& intermediate);
Lines SecondProduct(const Context& context, const Lines& intermediate);
Lines Combine(const Context& context, const Lines& by_slot);

// Calls body(line) for each of `count` lines of this width, on all threads.
void ForEachLine(int64_t count, int64_t width, const std::function<void(int64_t)>& body);

// A matrix of F32, BF16 or F16 with these values, each rounded to nearest.
Tensor TensorOf(const Lines& lines, const FloatFormat& format);

// A divisor in the form in which the recipe's library keeps its global scale.
float StoredGlobal(const Recipe& recipe, float divisor);

// Quantize, with a divisor for each line or with none.
Quantized QuantizeUnder(const Tensor& x, const Recipe& recipe, const std::vector<float>& divisors);

}  // namespace fpemu::ops::stages
