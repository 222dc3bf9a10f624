#include "rules/site.h"

#include <fmt/core.h>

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

Index Site::ItemAt(int64_t address) const {
  Index index = {address / placement_.batch_stride, 0, 0};
  int64_t rest = address % placement_.batch_stride;
  for (const Digit& digit : digits_) {
    index[digit.of_row ? kRow : kColumn] += rest / digit.stride * digit.step;
    rest %= digit.stride;
  }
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
