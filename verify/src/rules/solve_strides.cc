// Finds a layout that is in no table. The bits of the indices get their strides one after another,
// the column's first. Each bit doubles the items whose addresses follow, so a wrong stride for an
// early bit, which few items test, is soon refuted.
#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "fpemu/formats/float_format.h"
#include "rules/rule.h"

namespace fpemu::rules {
namespace {

struct IndexBit {
  Dim dim;
  int shift;
  int64_t stride = 0;
  std::vector<Index> items;  // those whose last set bit this is
};

int64_t AddressUnder(std::span<const IndexBit> bits, const Index& index) {
  int64_t address = 0;
  for (const IndexBit& bit : bits) address += (index[bit.dim] >> bit.shift & 1) * bit.stride;
  return address;
}

// Tiles are powers of two, and their counts come from a padded number of rows or columns.
std::vector<int64_t> LikelyStrides(const Site& site) {
  std::set<int64_t> odd_parts = {1};
  const auto odd = [](int64_t x) { return x >> std::countr_zero<uint64_t>(x); };
  for (const Dim dim : {kRow, kColumn}) {
    for (int64_t tile = 1; tile <= 256; tile *= 2)
      odd_parts.insert(odd(CeilDiv(site.size()[dim], tile)));
  }
  odd_parts.insert(odd(site.placement().batch_stride));
  std::vector<int64_t> strides;
  for (const int64_t part : odd_parts) {
    for (int64_t stride = part; stride < site.end; stride *= 2) strides.push_back(stride);
  }
  return strides;
}

// "16 x (row % 32) + 4 x (row / 32 % 4) + ..."
std::string Formula(const Site& site, const std::vector<IndexBit>& bits) {
  std::vector<std::string> terms;
  for (size_t first = 0, end = 1; first < bits.size(); first = end++) {
    const auto goes_on = [&] { return end < bits.size() && bits[end].dim == bits[first].dim; };
    while (goes_on() && bits[end].stride == 2 * bits[end - 1].stride) ++end;
    std::string digit(site.nouns[bits[first].dim]);
    if (bits[first].shift > 0) digit += fmt::format(" / {}", 1 << bits[first].shift);
    if (goes_on()) digit += fmt::format(" % {}", 1 << (end - first));
    terms.push_back(fmt::format("{} x ({})", bits[first].stride, digit));
  }
  return fmt::to_string(fmt::join(terms, " + "));
}

class StrideSolver {
 public:
  StrideSolver(const Site& site, std::span<const Index> items, const Match& match)
      : site_(site), match_(match), strides_(LikelyStrides(site)) {
    constexpr size_t kItemsPerBit = 48;
    for (const Dim dim : {kColumn, kRow, kBatch}) {
      for (int shift = 0; shift < BitWidth(site.size()[dim] - 1); ++shift)
        bits_.push_back({dim, shift});
    }
    for (const Index& item : items) {
      const auto last = std::find_if(bits_.rbegin(), bits_.rend(), [&](const IndexBit& bit) {
        return (item[bit.dim] >> bit.shift & 1) != 0;
      });
      if (last != bits_.rend() && last->items.size() < kItemsPerBit) last->items.push_back(item);
    }
  }

  const std::vector<IndexBit>& bits() const { return bits_; }

  bool Solve(size_t level) {
    constexpr int kMostTries = 1 << 16;  // a few milliseconds
    if (level == bits_.size()) return true;
    IndexBit& bit = bits_[level];
    const auto fits = [&](int64_t stride) {
      bit.stride = stride;
      return ++tries_ < kMostTries && std::ranges::all_of(bit.items, [&](const Index& item) {
        const int64_t address = AddressUnder(std::span(bits_).first(level + 1), item);
        return site_.Holds(address) && match_(item, address);
      }) && Solve(level + 1);
    };
    const bool follows = level > 0 && bits_[level - 1].dim == bit.dim;
    if (follows && fits(2 * bits_[level - 1].stride)) return true;
    return std::ranges::any_of(strides_, [&](int64_t stride) {
      const auto earlier = std::span(bits_).first(level);
      return std::ranges::count(earlier, stride, &IndexBit::stride) == 0 && fits(stride);
    });
  }

 private:
  const Site& site_;
  const Match& match_;
  std::vector<int64_t> strides_;
  std::vector<IndexBit> bits_;
  int tries_ = 0;
};

}  // namespace

std::vector<Index> ItemsForStrides(const Site& site) {
  constexpr int64_t kItemsPerLevel = 32;
  const Index& size = site.size();
  const int64_t rows = CeilDiv(kItemsPerLevel, size[kColumn]);
  std::vector<Index> items;
  const auto add_rows = [&](int64_t batch, int64_t first, int64_t count) {
    for (int64_t row = first; row < std::min(first + count, size[kRow]); ++row) {
      for (int64_t column = 0; column < size[kColumn]; ++column)
        items.push_back({batch, row, column});
    }
  };
  add_rows(0, 0, 1);
  for (int64_t row = 1; row < size[kRow]; row *= 2) add_rows(0, row, std::min(row, rows));
  for (int64_t batch = 1; batch < size[kBatch]; batch *= 2) add_rows(batch, 0, rows);
  return items;
}

std::optional<Rule> SolveStrides(const Site& site, std::span<const Index> items,
                                 const Match& match) {
  constexpr double kBitsPerStride = 3;
  StrideSolver solver(site, items, match);
  if (site.unit.empty() || !solver.Solve(0)) return std::nullopt;
  std::vector<IndexBit> bits = solver.bits();
  for (IndexBit& bit : bits) bit.items.clear();
  return AddressRule(
      site, Rule::Kind::kLayout, kBitsPerStride * static_cast<double>(bits.size()),
      [bits](const Index& index) { return AddressUnder(bits, index); },
      [&site, bits](auto) {
        return fmt::format("the layout is {}, but the kernel takes the address to be {}",
                           site.layout().name, Formula(site, bits));
      });
}

}  // namespace fpemu::rules
