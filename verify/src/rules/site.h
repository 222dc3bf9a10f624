// A tensor as a kernel's index arithmetic sees it: three indices, and the address that they give.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "fpemu/formats/layout.h"

namespace fpemu::rules {

enum Dim : uint8_t { kBatch, kRow, kColumn };
inline constexpr std::array kDims = {kBatch, kRow, kColumn};
using Index = std::array<int64_t, 3>;

// Addresses count items from the start of the tensor. These two lie in no tensor.
inline constexpr int64_t kNowhere = INT64_MIN / 4;
inline constexpr int64_t kZeroPadding = INT64_MIN / 8;  // padding that a second shuffle has added

// An offset with a meaning, such as the start of another group's matrix.
struct Landmark {
  int64_t offset = 0;
  std::string words;
};

class Site {
 public:
  Site(const Index& size, const Layout& layout, LayoutUse use);
  // For a view with strides of its own, which must not overlap.
  Site(const Index& size, const Index& strides, LayoutUse use);

  // Whether items with these strides lie apart, matrix after matrix.
  static bool Admits(const Index& size, const Index& strides);

  const Index& size() const { return size_; }
  int64_t items() const { return size_[kBatch] * size_[kRow] * size_[kColumn]; }
  const Layout& layout() const { return *layout_; }
  bool is_view() const { return is_view_; }
  LayoutUse use() const { return use_; }
  const Placement& placement() const { return placement_; }
  const std::vector<Digit>& digits() const { return digits_; }

  // Where an item belongs. An index past the end runs on, as it would in a kernel.
  int64_t Address(const Index& index) const {
    return index[kBatch] * placement_.batch_stride + Along(rows_, placement_.row, index[kRow]) +
           Along(columns_, placement_.column, index[kColumn]);
  }
  // The same for a run of items along a row, each moved by `shift`.
  void Addresses(const Index& first, std::span<int64_t> addresses, int64_t shift = 0) const;
  // What belongs at an address. In the padding, the row or the column lies past the end.
  Index ItemAt(int64_t address) const;
  // Items are numbered in row-major order.
  Index Item(int64_t number) const;
  int64_t Number(const Index& index) const {
    return (index[kBatch] * size_[kRow] + index[kRow]) * size_[kColumn] + index[kColumn];
  }
  // The same memory, of which only the first batches and rows are of interest.
  Site Cropped(int64_t batches, int64_t rows) const;
  bool Holds(int64_t address) const { return first <= address && address < end; }
  // "[3, 5]", with the batch and the column only if there are several.
  std::string Name(const Index& index) const;

  // The addresses that the dump holds. Those of a group include the other groups' matrices.
  int64_t first = 0;
  int64_t end = 0;
  std::vector<Landmark> landmarks;
  std::array<std::string_view, 3> nouns = {"batch", "row", "column"};
  // What addresses count. Empty if the items lie in no single buffer, so that only indices matter.
  std::string_view unit = "bytes";

 private:
  static int64_t Along(const std::vector<int64_t>& offsets, const Axis& axis, int64_t index) {
    if (static_cast<uint64_t>(index) < offsets.size()) return offsets[index];
    return index < 0 && axis.rank > 1 ? kNowhere : axis.Offset(index);
  }

  void Tabulate();

  Index size_;
  const Layout* layout_;
  LayoutUse use_;
  bool is_view_ = false;
  Placement placement_;
  std::vector<Digit> digits_;
  std::vector<int64_t> rows_;
  std::vector<int64_t> columns_;
};

// "rows" or "batches".
std::string Plural(std::string_view noun);

}  // namespace fpemu::rules
