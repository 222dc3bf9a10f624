#include "blas.h"

#include <cblas.h>

#include <algorithm>

#include "fpemu/emu/row_reader.h"
#include "fpemu/formats/parallel.h"

namespace fpemu {
namespace {

template <typename T>
std::vector<T> Widened(const Problem& problem, const Operand& operand, int64_t rows) {
  const RowReader reader(operand, {operand.format}, problem.k);
  const int fraction_bits = reader.reading().fraction_bits();
  std::vector<T> values(problem.batch * rows * problem.k);
  ParallelFor(problem.batch * rows, [&](int64_t r, int /*thread*/) {
    std::ranges::transform(
        reader.Read(r / rows, r % rows), values.begin() + r * problem.k,
        [&](const Unpacked& x) { return static_cast<T>(ValueOf(x, fraction_bits)); });
  });
  return values;
}

template <typename T>
std::function<void()> Products(const Problem& problem) {
  const auto m = static_cast<int>(problem.m);
  const auto n = static_cast<int>(problem.n);
  const auto k = static_cast<int>(problem.k);
  std::vector<std::vector<T>> bs;
  for (const Branch& branch : problem.branches) bs.push_back(Widened<T>(problem, branch.b, n));
  return [m, n, k, batch = problem.batch, a = Widened<T>(problem, problem.a, m), bs = std::move(bs),
          out = std::vector<T>(problem.m * n)]() mutable {
    for (int64_t l = 0; l < batch; ++l) {
      for (const std::vector<T>& b : bs) {
        const T* x = a.data() + l * m * k;
        const T* y = b.data() + l * n * k;
        if constexpr (std::is_same_v<T, double>) {
          cblas_dgemm(CblasRowMajor, CblasNoTrans, CblasTrans, m, n, k, 1, x, k, y, k, 0,
                      out.data(), n);
        } else if (n == 1) {
          cblas_sgemv(CblasRowMajor, CblasNoTrans, m, k, 1, x, k, y, 1, 0, out.data(), 1);
        } else {
          cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, m, n, k, 1, x, k, y, k, 0,
                      out.data(), n);
        }
      }
    }
  };
}

}  // namespace

std::function<void()> BlasProducts(const Problem& problem, bool doubles) {
  return doubles ? Products<double>(problem) : Products<float>(problem);
}

}  // namespace fpemu
