#include "diagnosis/findings/geometry.h"

#include <fmt/format.h>

#include <algorithm>

#include "fpemu/formats/names.h"
#include "judge/comparison.h"
#include "text.h"

namespace fpemu::diagnosis {
namespace {

constexpr double kFull = 0.7;  // a fault leaves some outputs within the bound by chance

std::vector<int64_t> Members(const std::vector<char>& flags) {
  std::vector<int64_t> members;
  for (size_t i = 0; i < flags.size(); ++i) {
    if (flags[i] != 0) members.push_back(static_cast<int64_t>(i));
  }
  return members;
}

// Returns how many outputs of the line are bad.
int64_t AddBadColumns(std::span<const uint8_t> marks, char* columns) {
  int64_t count = 0;
  for (size_t c = 0; c < marks.size(); ++c) {
    const auto bad = static_cast<char>((marks[c] & judge::kOutOfBound) / judge::kOutOfBound);
    columns[c] |= bad;
    count += bad;
  }
  return count;
}

std::string DescribeAxis(const std::vector<int64_t>& indices, int64_t size, const char* one,
                         const char* many) {
  if (std::ssize(indices) == size) return fmt::format("every {}", one);
  if (std::ssize(indices) >= 0.97 * size) return fmt::format("nearly every {}", one);
  if (indices.size() == 1) return fmt::format("{} {}", one, indices[0]);
  std::vector<char> member(size);
  for (const int64_t i : indices) member[i] = 1;
  // Any period, not just powers of two, and seen at least three times.
  for (int64_t period = 2; period <= std::min<int64_t>(size / 3, 1024); ++period) {
    if (!std::equal(member.begin() + period, member.end(), member.begin())) continue;
    member.resize(period);
    return fmt::format("{} {} modulo {}", many, Runs(Members(member)), period);
  }
  return fmt::format("{} {}", many, Runs(indices));
}

}  // namespace

Geometry::Geometry(const Problem& problem, std::span<const uint8_t> marks)
    : batch_(problem.batch), m_(problem.m), n_(problem.n), has_line_(batch_ * m_), has_column_(n_) {
  std::vector<char> batches(batch_);
  std::vector<char> rows(m_);
  char* columns = has_column_.data();
  for (int64_t line = 0; line < batch_ * m_; ++line) {
    const int64_t before = count_;
    count_ += AddBadColumns(marks.subspan(line * n_, n_), columns);
    if (count_ > before) has_line_[line] = batches[line / m_] = rows[line % m_] = 1;
    if (count_ > before && before == 0) first_ = {line / m_, line % m_};
    if (line + 1 == (first_.batch + 1) * m_)
      first_.column = std::find(columns, columns + n_, 1) - columns;
  }
  batches_ = Members(batches);
  rows_ = Members(rows);
  columns_ = Members(has_column_);
  if (count_ > 0 && Density() < kFull) FindTiles(marks);
}

double Geometry::Density() const {
  return static_cast<double>(count_) /
         (std::ssize(batches_) * std::ssize(rows_) * std::ssize(columns_));
}

void Geometry::FindTiles(std::span<const uint8_t> marks) {
  for (int64_t tile = 256; tile >= 8; tile /= 2) {
    const int64_t down = (m_ + tile - 1) / tile;
    const int64_t across = (n_ + tile - 1) / tile;
    std::vector<char> touched(batch_ * down * across);
    for (int64_t line = 0; line < batch_ * m_; ++line) {
      char* stripe = &touched[(line / m_ * down + line % m_ / tile) * across];
      for (int64_t c = 0, shift = BitWidth(tile) - 1; c < n_; ++c)
        stripe[c >> shift] |= static_cast<char>(marks[line * n_ + c] & judge::kOutOfBound);
    }
    int64_t area = 0;
    tiles_.clear();
    for (const int64_t i : Members(touched)) {
      const int64_t row = i / across % down * tile;
      const int64_t column = i % across * tile;
      area += std::min(tile, m_ - row) * std::min(tile, n_ - column);
      tiles_.push_back({i / across / down, row, column});
    }
    if (count_ < kFull * area) continue;
    tile_ = tile;
    return;
  }
}

bool Geometry::Surrounds(const Position& at) const {
  if (tile_ == 0) return has_line_[at.batch * m_ + at.row] != 0 && has_column_[at.column] != 0;
  return std::ranges::binary_search(tiles_,
                                    Position{at.batch, at.row & -tile_, at.column & -tile_});
}

bool Geometry::blocky() const {
  const auto contiguous = [](const std::vector<int64_t>& x) {
    return x.back() - x.front() + 1 == std::ssize(x);
  };
  return tile_ != 0 ||
         (count_ >= 8 && Density() >= kFull && contiguous(rows_) && contiguous(columns_));
}

std::string Geometry::DescribeTiles() const {
  constexpr size_t kMostShown = 4;
  const bool clipped = std::ranges::any_of(
      tiles_, [&](const Position& at) { return at.row + tile_ > m_ || at.column + tile_ > n_; });
  const auto along = [&](int64_t first, int64_t size) {
    const int64_t last = clipped ? std::min(first + tile_, size) - 1 : first;
    return last == first ? std::to_string(first) : fmt::format("{}-{}", first, last);
  };
  std::vector<std::string> shown;
  for (const Position& at : std::span(tiles_).first(std::min(tiles_.size(), kMostShown))) {
    shown.push_back(fmt::format("[{}{}, {}]", batch_ > 1 ? fmt::format("{}, ", at.batch) : "",
                                along(at.row, m_), along(at.column, n_)));
  }
  if (tiles_.size() > kMostShown)
    shown.push_back(fmt::format("{} more", tiles_.size() - kMostShown));
  // The edges of the output hide the size of the kernel's tiles.
  return clipped ? fmt::format("the rectangles {}", ListNames(shown, "and"))
                 : fmt::format("{0} tiles of {1} x {1}, at {2}", tiles_.size(), tile_,
                               ListNames(shown, "and"));
}

std::string Geometry::Describe() const {
  if (tile_ != 0) return DescribeTiles();
  std::vector<std::string> parts;
  if (batch_ > 1) parts.push_back(DescribeAxis(batches_, batch_, "batch", "batches"));
  parts.push_back(DescribeAxis(rows_, m_, "row", "rows"));
  if (n_ > 1) parts.push_back(DescribeAxis(columns_, n_, "column", "columns"));
  const std::string where = fmt::to_string(fmt::join(parts, "; "));
  return Density() < 1 ? fmt::format("{} ({} of the outputs there)", where, Percent(Density()))
                       : where;
}

}  // namespace fpemu::diagnosis
