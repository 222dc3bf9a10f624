#include "rules/site.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>

namespace fpemu::rules {

Site::Site(const Index& size, const Layout& layout, LayoutUse use)
    : size_(size),
      layout_(&layout),
      use_(use),
      placement_(Place(layout, size[kRow], size[kColumn])),
      digits_(Digits(layout, size[kRow], size[kColumn])) {
  end = size[kBatch] * placement_.batch_stride;
  Tabulate();
}

Site::Site(const Index& size, const Index& strides, LayoutUse use)
    : Site(size, FindLayout(strides[kRow] < strides[kColumn] ? "transposed" : "linear"), use) {
  is_view_ = true;
  for (Digit& digit : digits_) digit.stride = strides[digit.of_row ? kRow : kColumn];
  placement_ = {StridedAxis(size[kRow], strides[kRow]),
                StridedAxis(size[kColumn], strides[kColumn]),
                size[kBatch] > 1 ? strides[kBatch] : digits_[0].size * digits_[0].stride};
  Tabulate();
  end = Address({size[kBatch] - 1, size[kRow] - 1, size[kColumn] - 1}) + 1;
}

bool Site::Admits(const Index& size, const Index& strides) {
  const Dim slow = strides[kRow] < strides[kColumn] ? kColumn : kRow;
  const Dim fast = slow == kRow ? kColumn : kRow;
  return strides[fast] > 0 && strides[slow] >= size[fast] * strides[fast] &&
         (size[kBatch] == 1 || strides[kBatch] >= size[slow] * strides[slow]);
}

void Site::Tabulate() {
  rows_.resize(size_[kRow]);
  columns_.resize(size_[kColumn]);
  for (int64_t row = 0; row < size_[kRow]; ++row) rows_[row] = placement_.row.Offset(row);
  for (int64_t column = 0; column < size_[kColumn]; ++column)
    columns_[column] = placement_.column.Offset(column);
}

void Site::Addresses(const Index& first, std::span<int64_t> addresses, int64_t shift) const {
  const int64_t start = Address({first[kBatch], first[kRow], 0}) + shift;
  const int64_t tabled =
      std::clamp<int64_t>(std::ssize(columns_) - first[kColumn], 0, std::ssize(addresses));
  for (int64_t i = 0; i < tabled; ++i) addresses[i] = start + columns_[first[kColumn] + i];
  for (int64_t i = tabled; i < std::ssize(addresses); ++i)
    addresses[i] = start + placement_.column.Offset(first[kColumn] + i);
}

Index Site::ItemAt(int64_t address) const {
  // Most strides are powers of two, and a shift is far cheaper than a division.
  const auto take = [&address](int64_t stride) {
    const int64_t digit = address < stride && address >= 0 ? 0
                          : (stride & (stride - 1)) == 0
                              ? address >> std::countr_zero<uint64_t>(stride)
                              : address / stride;
    address -= digit * stride;
    return digit;
  };
  Index index = {take(placement_.batch_stride), 0, 0};
  for (const Digit& digit : digits_)
    index[digit.of_row ? kRow : kColumn] += take(digit.stride) * digit.step;
  return index;
}

Site Site::Cropped(int64_t batches, int64_t rows) const {
  Site part = *this;
  part.size_ = {batches, rows, size_[kColumn]};
  return part;
}

Index Site::Item(int64_t number) const {
  const int64_t line = number / size_[kColumn];
  return {line / size_[kRow], line % size_[kRow], number % size_[kColumn]};
}

std::string Site::Name(const Index& index) const {
  return fmt::format("[{}{}{}]", size_[kBatch] > 1 ? fmt::format("{}, ", index[kBatch]) : "",
                     index[kRow], size_[kColumn] > 1 ? fmt::format(", {}", index[kColumn]) : "");
}

std::string Plural(std::string_view noun) {
  if (noun == "entry") return "entries";
  return fmt::format("{}{}", noun, noun.ends_with("ch") ? "es" : "s");
}

}  // namespace fpemu::rules
