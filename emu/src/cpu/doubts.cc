#include "cpu/doubts.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "fpemu/emu/reference.h"

namespace fpemu::cpu {

Doubts::Doubts(const Problem& problem, const Operand& b, const Plan& plan, const Task& task,
               float* totals)
    : problem_(problem), b_(b), plan_(plan), task_(task), totals_(totals) {
  const int64_t stride = task.stride();
  for (int64_t r = 0; r < task.down.count; ++r) {
    const float* row = totals + r * stride;
    int nans = 0;
    for (int64_t c = 0; c < task.across.count; ++c) nans += std::isnan(row[c]) ? 1 : 0;
    if (nans == 0) continue;
    count_ += nans;
    marks_.resize(task.size());
    for (int64_t c = 0; c < task.across.count; ++c)
      marks_[r * stride + c] = std::isnan(row[c]) ? 1 : 0;
  }
  for (const bool down : {true, false}) {
    if (count_ > 0) SettleNanLines(down);
  }
}

RowReader Doubts::ReaderOf(bool down) const {
  if (down == task_.swapped) return {b_, plan_.datapath.b, problem_.k};
  return {problem_.a, plan_.datapath.a, problem_.k};
}

void Doubts::SettleNanLines(bool down) {
  const RowReader reader = ReaderOf(down);
  const Range lines = down ? task_.down : task_.across;
  const int64_t length = (down ? task_.across : task_.down).count;
  const int64_t step = down ? 1 : task_.stride();
  std::vector<Unpacked> factors;
  for (int64_t line = 0; line < lines.count; ++line) {
    const int64_t first = down ? line * task_.stride() : line;
    int64_t nans = 0;
    while (nans < length && std::isnan(totals_[first + nans * step])) ++nans;
    if (nans < length) continue;
    factors.resize(problem_.k);
    reader.Read(task_.batch, lines.first + line, {0, problem_.k}, factors.data());
    if (std::ranges::count(factors, Kind::kNan, &Unpacked::kind) == 0) continue;
    for (int64_t i = 0; i < length; ++i) count_ -= std::exchange(marks_[first + i * step], 0);
  }
}

void Doubts::Settle(const float* sums, const uint8_t* still) {
  for (size_t i = 0; i < marks_.size(); ++i) {
    if (marks_[i] == 0 || still[i] != 0) continue;
    totals_[i] = sums[i];
    marks_[i] = 0;
    --count_;
  }
}

void Doubts::SettleByReference() {
  if (count_ == 0) return;
  const int64_t stride = task_.stride();
  const RowReader rows = ReaderOf(true);
  const RowReader columns = ReaderOf(false);
  // Decoding is slow, so a few rows are held at a time and share each decoded column.
  const size_t group = std::clamp<int64_t>((int64_t{1} << 17) / problem_.k, 1, 16);
  for (int64_t next = 0; next < task_.down.count;) {
    std::vector<std::pair<int64_t, std::vector<Unpacked>>> held;
    for (; next < task_.down.count && held.size() < group; ++next) {
      if (std::count(&marks_[next * stride], &marks_[next * stride] + stride, 1) > 0)
        held.emplace_back(next, rows.Read(task_.batch, task_.down.first + next));
    }
    for (int64_t c = 0; c < task_.across.count; ++c) {
      std::vector<Unpacked> column;
      for (const auto& [r, row] : held) {
        if (marks_[r * stride + c] == 0) continue;
        if (column.empty()) column = columns.Read(task_.batch, task_.across.first + c);
        totals_[r * stride + c] =
            ReferenceSum(plan_.datapath, plan_.path, task_.swapped ? column : row,
                         task_.swapped ? row : column, AccAt(problem_, task_.At(r, c)));
      }
    }
  }
}

}  // namespace fpemu::cpu
