// One product among thousands can be smaller than an honest arithmetic's errors. But the errors
// then follow that product from output to output, as no rounding does.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "judge/rounding/across.h"

namespace fpemu::judge {
namespace {

// For each k, how far that product moves the cell's output, in scales.
void ProductsOf(const Specimen& specimen, const Cell& cell, std::vector<float>& products) {
  products.assign(specimen.problem().k, 0);
  const ScaledRow& a = specimen.RowOfA(cell);
  for (size_t branch = 0; branch < specimen.problem().branches.size(); ++branch) {
    const ScaledRow& b = specimen.RowOfB(cell, branch);
    const auto weight = static_cast<float>(cell.slopes[branch] * a.unit * b.unit);
    for (size_t k = 0; k < products.size(); ++k)
      products[k] += weight * a.values()[k] * b.values()[k];
  }
}

// With too few cells for a pattern: whether the sums are exactly those without the last products.
std::optional<std::string> FindLostTail(const Specimen& specimen, const Observed& observed) {
  constexpr int64_t kLongestTail = 16;
  constexpr double kClearly = 16 * HalfUlp(kF32);  // beyond the last bits of an f32 sum
  if (specimen.problem().out_format != kF32 || MeanSize(observed.Excess()) < kClearly)
    return std::nullopt;
  const int64_t k = specimen.problem().k;
  std::vector<std::vector<float>> products(specimen.size());
  for (size_t i = 0; i < products.size(); ++i)
    ProductsOf(specimen, specimen.cells()[i], products[i]);
  ByCell tail(specimen.size());
  for (int64_t count = 1; count <= std::min(kLongestTail, k); ++count) {
    for (size_t i = 0; i < tail.size(); ++i) tail[i] += products[i][k - count];
    for (const double times : {-1, 1}) {
      if (MeanSize(observed.Less(times, tail).Excess()) > 0) continue;
      return fmt::format("the sums are exactly those with {} of the {} products {}", count, k,
                         times < 0 ? "left out" : "added twice");
    }
  }
  return std::nullopt;
}

// The signs of some errors, less their mean. Signs are not swayed by outliers.
ByCell CentredSigns(ByCell errors) {
  double sum = 0;
  double count = 0;
  for (double& error : errors) {
    if (error == 0) continue;
    error = std::copysign(1, error);
    sum += error;
    ++count;
  }
  for (double& sign : errors) sign -= sign == 0 ? 0 : sum / count;
  return errors;
}

struct Agreement {
  int64_t k = 0;
  double deviations = 0;  // of chance
};

class ProductSigns {
 public:
  explicit ProductSigns(const Specimen& specimen)
      : specimen_(specimen), per_gain_(PerGain(specimen)), gains_(specimen.problem().k) {
    double squares = 0;
    for (const double x : per_gain_) squares += x * x;
    std::vector<float> products;
    for (size_t i = 0; i < per_gain_.size() && squares > 0; ++i) {
      ProductsOf(specimen, specimen.cells()[i], products);
      const auto weight = static_cast<float>(per_gain_[i] / squares);
      for (size_t k = 0; k < products.size(); ++k) gains_[k] += weight * products[k];
    }
  }

  // For each set of errors, the k whose products agree with it best in sign.
  std::vector<Agreement> Best(const std::vector<ByCell>& errors) const {
    std::vector<ByCell> signs;
    signs.reserve(errors.size());
    for (const ByCell& set : errors) signs.push_back(CentredSigns(set));
    std::vector<std::vector<float>> votes(errors.size(), std::vector<float>(gains_.size()));
    std::vector<double> squares(errors.size());
    std::vector<float> products;
    for (size_t i = 0; i < per_gain_.size(); ++i) {
      Unexplained(i, products);
      for (float& product : products)
        product = (product > 0 ? 1.0F : 0.0F) - (product < 0 ? 1.0F : 0.0F);
      for (size_t set = 0; set < errors.size(); ++set) {
        const auto sign = static_cast<float>(signs[set][i]);
        squares[set] += sign * sign;
        for (size_t k = 0; sign != 0 && k < products.size(); ++k)
          votes[set][k] += sign * products[k];
      }
    }
    std::vector<Agreement> best;
    for (size_t set = 0; set < errors.size(); ++set) {
      const auto top =
          std::ranges::max_element(votes[set], {}, [](float x) { return std::abs(x); });
      best.push_back({top - votes[set].begin(), std::abs(*top) / std::sqrt(squares[set] + 1)});
    }
    return best;
  }

  ByCell Column(int64_t k) const {
    ByCell column(per_gain_.size());
    std::vector<float> products;
    for (size_t i = 0; i < column.size(); ++i) {
      Unexplained(i, products);
      column[i] = products[k];
    }
    return column;
  }

 private:
  // A cell's products, each without the part that a gain on the whole sum has too.
  void Unexplained(size_t cell, std::vector<float>& products) const {
    ProductsOf(specimen_, specimen_.cells()[cell], products);
    const auto own = static_cast<float>(per_gain_[cell]);
    for (size_t k = 0; k < products.size(); ++k) products[k] -= own * gains_[k];
  }

  const Specimen& specimen_;
  ByCell per_gain_;
  std::vector<float> gains_;  // by k
};

}  // namespace

std::optional<std::string> FindLostProduct(const Specimen& specimen, const Observed& observed,
                                           const Measured& measured) {
  if (specimen.has_few_sums()) return FindLostTail(specimen, observed);
  // Among 2^16 values of k, chance reaches this in one case of 10^5.
  constexpr double kBeyondChance = 6.5;
  const ByCell per_gain = PerGain(specimen);
  const Observed rest = observed.Less(observed.BestFactor(per_gain), per_gain);
  const ByCell excess = rest.Excess();
  // The last product is one guess and not the best of K, so fewer outputs can show it.
  constexpr int64_t kFewestForAnyK = 12;
  constexpr int64_t kFewestForTheLast = 5;
  const int64_t last = specimen.problem().k - 1;
  if (measured.errors.empty() || rest.Misses() < kFewestForTheLast) return std::nullopt;
  const auto without_gain = [&](const ByCell& errors) {
    return Plus(errors, -Projection(errors, per_gain), per_gain);
  };
  const ProductSigns signs(specimen);
  const std::vector<Agreement> best =
      signs.Best({excess, without_gain(measured.errors[0]), without_gain(measured.errors[1])});
  // An honest sum loses a product too, if the product is smaller than the sum's last bit.
  const double honest = std::max(best[1].deviations, best[2].deviations);
  const bool agrees = best[0].deviations >= std::max(kBeyondChance, 1.8 * honest);
  for (const int64_t k : {best[0].k, last}) {
    if (k != last && rest.Misses() < kFewestForAnyK) continue;
    const ByCell products = signs.Column(k);
    const double change = rest.BestFactor(products);
    // Too few outputs to agree beyond chance still tell if the product leaves nothing else over.
    const bool explains = std::abs(std::abs(change) - 1) < 0.15 &&
                          MeanSize(rest.Less(change, products).Excess()) < 0.15 * MeanSize(excess);
    if (!explains && !(agrees && k == best[0].k && std::abs(change) >= 0.4)) continue;
    return fmt::format("the errors follow the product at k = {}, which counts {:.2g} times", k,
                       std::round(10 * (1 + change)) / 10 + 0.0);
  }
  return std::nullopt;
}

}  // namespace fpemu::judge
