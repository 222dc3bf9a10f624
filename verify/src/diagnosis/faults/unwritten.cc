// unwritten: a region of the output still holds what the buffer was filled with.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "diagnosis/fault.h"
#include "diagnosis/findings/geometry.h"
#include "judge/comparison.h"
#include "text.h"

namespace fpemu::diagnosis {
namespace {

// Equal codes side by side along a row or down a column, some of them out of bound.
struct Stretch {
  int64_t first;
  int64_t count;
  int64_t step;
};

std::map<uint32_t, std::vector<Stretch>> RunsByCode(const judge::Comparison& comparison) {
  constexpr int64_t kShortest = 4;

  const Problem& problem = comparison.problem();
  const std::span<const uint8_t> marks = comparison.marks();
  std::map<uint32_t, std::vector<Stretch>> runs;
  // The run that reaches the present output along its row, and down each column.
  struct Open {
    uint32_t code = 0;
    int64_t count = 0;
    bool bad = false;
  };
  const auto close = [&](Open& run, int64_t next, int64_t step, int64_t size) {
    if (run.bad && size > 1 && run.count >= std::min(kShortest, size))
      runs[run.code].push_back({next - run.count * step, run.count, step});
    run = {};
  };
  const auto extend = [&](Open& run, uint32_t code, int64_t i, int64_t step, int64_t size) {
    if (code != run.code) close(run, i, step, size);
    run = {code, run.count + 1, run.bad || (marks[i] & judge::kOutOfBound) != 0};
  };
  std::vector<Open> down(problem.n);
  for (int64_t line = 0; line < problem.batch * problem.m; ++line) {
    const judge::OutputLine out(problem, {line / problem.m, line % problem.m, 0});
    const int64_t end = (line + 1) * problem.n;
    Open across;
    for (int64_t c = 0, i = line * problem.n; c < problem.n; ++c, ++i) {
      extend(across, out[c], i, 1, problem.n);
      extend(down[c], out[c], i, problem.n, problem.m);
    }
    close(across, end, 1, problem.n);
    for (int64_t c = 0; (line + 1) % problem.m == 0 && c < problem.n; ++c)
      close(down[c], end + c, problem.n, problem.m);
  }
  return runs;
}

// Whether each stretch of the mask, across and down, spans whole tiles of 8 or ends at the edge. A
// kernel leaves out tiles and ragged tails; single lines of zeros or NaN come from its inputs.
bool IsWholeTiles(const Problem& problem, const std::vector<uint8_t>& mask) {
  constexpr int64_t kTile = 8;
  const auto holds = [&](int64_t start, int64_t step, int64_t size) {
    for (int64_t end = 0, first = 0; end < size; ++end) {
      if (mask[start + end * step] != 0) continue;
      if (end > first && (first % kTile != 0 || end % kTile != 0)) return false;
      first = end + 1;
    }
    return true;
  };
  for (int64_t line = 0; line < problem.batch * problem.m; ++line) {
    if (!holds(line * problem.n, 1, problem.n)) return false;
  }
  for (int64_t i = 0; i < problem.batch * problem.n; ++i) {
    if (!holds(i / problem.n * problem.m * problem.n + i % problem.n, problem.n, problem.m))
      return false;
  }
  return true;
}

}  // namespace

void AddUnwritten(const judge::Comparison& comparison, Faults& faults) {
  const Problem& problem = comparison.problem();
  const FloatFormat& format = problem.out_format;
  const auto covered = [&](const auto& entry) {
    // Overflow gives runs of the largest values, and has other causes.
    if (std::abs(Decode(format, entry.first)) >= MaxFinite(format)) return int64_t{0};
    int64_t count = 0;
    for (const Stretch& run : entry.second) count += run.count;
    return count;
  };
  const std::map<uint32_t, std::vector<Stretch>> by_code = RunsByCode(comparison);
  const auto most = std::ranges::max_element(by_code, {}, covered);
  if (most == by_code.end() || covered(*most) == 0) return;
  const auto mask = std::make_shared<std::vector<uint8_t>>(problem.outputs());
  for (const Stretch& run : most->second) {
    for (int64_t i = 0; i < run.count; ++i) (*mask)[run.first + i * run.step] = judge::kOutOfBound;
  }
  const Geometry geometry(problem, *mask);
  Fault fault = {
      {{.id = "unwritten",
        .operand = "out",
        .text = fmt::format("{} outputs all hold {:g} (0x{:X}), as if never written: {}.",
                            Grouped(geometry.count()), Decode(format, most->first), most->first,
                            geometry.Describe()),
        .fix = "Check the grid's size and the store mask at the edges. Filling the output with NaN "
               "first makes this plain."}},
      kWriting,
      [mask, m = problem.m, n = problem.n](Model& model) {
        model.unwritten = [=](const Position& at) {
          return (*mask)[(at.batch * m + at.row) * n + at.column] != 0;
        };
      }};
  fault.provable = IsWholeTiles(problem, *mask);
  faults.push_back(fault);
}

}  // namespace fpemu::diagnosis
