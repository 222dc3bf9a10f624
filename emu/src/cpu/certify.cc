#include "cpu/certify.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace fpemu::cpu {
namespace {

// Covers the rounding errors of the norms themselves.
constexpr double kMargin = 1.001;

// A row's norm in units of its quantum.
double Span(const RowSizes& side, int64_t row) {
  return std::ldexp(std::sqrt(side.norm_squared[row]), -side.quantum[row]) * kMargin;
}

double RelativeError(int64_t roundings) {
  return static_cast<double>(roundings + 2) * 0x1p-53 * kMargin;
}

// Whether both ends of the interval round to the same f32. A sum of zero is +0.
bool RoundsOneWay(double total, double error) {
  const auto low = static_cast<float>(total + 0.0 - error);
  const auto high = static_cast<float>(total + 0.0 + error);
  return low == high && std::signbit(low) == std::signbit(high);
}

}  // namespace

// By the Cauchy-Schwarz inequality no partial sum exceeds the product of the two norms. If that is
// below 2^53 quanta, no addition rounded. Otherwise the total still decides the result if both
// ends of its error interval round to the same f32.
void Certify(const Block& block, const double* totals, const RowSizes& a, const RowSizes& b,
             int64_t roundings) {
  const int64_t columns = block.b.rows.count;
  std::vector<double> spans(columns);
  std::vector<double> norms(columns);
  double widest = 0;
  for (int64_t c = 0; c < columns; ++c) {
    spans[c] = Span(b, c);
    norms[c] = std::sqrt(b.norm_squared[c]);
    widest = std::isnan(spans[c]) || spans[c] > widest ? spans[c] : widest;
  }
  const double relative_error = RelativeError(roundings);
  for (int64_t r = 0; r < block.a.rows.count; ++r) {
    float* sums = block.sums + r * block.stride;
    const double* total = totals + r * block.stride;
    const double span = Span(a, r);
    const double norm = std::sqrt(a.norm_squared[r]);
    if (block.from_zero && span * widest < 0x1p53) {
      for (int64_t c = 0; c < columns; ++c) sums[c] = static_cast<float>(total[c]);
      continue;
    }
    for (int64_t c = 0; c < columns; ++c) {
      const bool exact = sums[c] == 0 && span * spans[c] < 0x1p53;
      const double error = exact ? 0 : (norm * norms[c] + std::abs(sums[c])) * relative_error;
      sums[c] = RoundsOneWay(total[c], error) ? static_cast<float>(total[c] + 0.0)
                                              : std::numeric_limits<float>::quiet_NaN();
    }
  }
}

void CertifyBySizes(const Block& block, const double* totals, const double* sizes,
                    int64_t roundings) {
  for (int64_t r = 0; r < block.a.rows.count; ++r) {
    for (int64_t i = r * block.stride; i < r * block.stride + block.b.rows.count; ++i) {
      block.sums[i] = static_cast<float>(totals[i] + 0.0);
      if (std::isfinite(totals[i]) && !RoundsOneWay(totals[i], sizes[i] * RelativeError(roundings)))
        block.doubts[i] = 1;
    }
  }
}

}  // namespace fpemu::cpu
