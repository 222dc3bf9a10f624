#include "fpemu/emu/engine.h"

#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <memory>

#include "fpemu/formats/parallel.h"

namespace fpemu {
namespace {

// Equal pieces of at most `most`, as near as whole layout tiles allow.
int64_t PieceSize(int64_t size, int64_t most) {
  constexpr int64_t kTile = 128;
  if (size <= most) return size;
  const int64_t pieces = (size + most - 1) / most;
  return ((size + pieces - 1) / pieces + kTile - 1) / kTile * kTile;
}

template <typename T>
void StoreLine(std::span<const uint32_t> codes, int64_t step, uint8_t* to) {
  for (size_t i = 0; i < codes.size(); ++i) reinterpret_cast<T*>(to)[i * step] = codes[i];
}

// Ordinary pages take longer to fault in and to free than many threads take to fill them.
void PreferHugePages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr size_t kHugePage = size_t{1} << 21;
  if (std::align(kHugePage, kHugePage, data, bytes) != nullptr) madvise(data, bytes, MADV_HUGEPAGE);
#endif
}

// Whether the window's outputs lie in the result just as an engine writes them.
bool LiesAsCodes(const Problem& problem, const Window& window) {
  const Placement& placement = problem.out_placement;
  return problem.out_format == kF32 && window.batches.count == 1 &&
         placement.column.modes[0].stride == 1 &&
         placement.row.modes[0].stride == window.columns.count;
}

}  // namespace

Window WholeOutput(const Problem& problem) {
  return {{0, problem.batch}, {0, problem.m}, {0, problem.n}};
}

std::vector<Window> Windows(const Problem& problem) {
  // Small enough to bound memory and to move a progress bar, large enough to keep threads busy.
  constexpr int64_t kMostOutputs = int64_t{1} << 22;
  const int64_t most_products = int64_t{ThreadCount()} << 33;
  const int64_t most = std::clamp<int64_t>(most_products / problem.k, 1 << 16, kMostOutputs);
  const auto side = static_cast<int64_t>(std::sqrt(most));
  const int64_t rows = PieceSize(problem.m, std::max(side, most / problem.n));
  const int64_t columns = PieceSize(problem.n, std::max<int64_t>(1, most / rows));
  const int64_t batches = std::max<int64_t>(1, most / (problem.m * problem.n));
  return Tile(problem, batches, rows, columns);
}

std::vector<Window> Tile(const Problem& problem, int64_t batches, int64_t rows, int64_t columns) {
  std::vector<Window> windows;
  for (int64_t l = 0; l < problem.batch; l += batches) {
    for (int64_t r = 0; r < problem.m; r += rows) {
      for (int64_t c = 0; c < problem.n; c += columns) {
        windows.push_back({{l, std::min(batches, problem.batch - l)},
                           {r, std::min(rows, problem.m - r)},
                           {c, std::min(columns, problem.n - c)}});
      }
    }
  }
  return windows;
}

Tensor Emulate(const Problem& problem, const Arithmetic& arithmetic, Engine& engine,
               const Progress& progress) {
  const NewTensor out(DTypeOf(problem.out_format), problem.out_shape);
  const int bytes = out.tensor.item_bytes();
  const auto store = bytes == 2 ? StoreLine<uint16_t> : StoreLine<uint32_t>;
  const int64_t step = problem.out_placement.column.modes[0].stride;
  const std::vector<Window> windows = Windows(problem);
  const int64_t most = std::ranges::max(windows, {}, &Window::size).size();
  // Left untouched, so that its pages are first met by many threads.
  const auto codes = std::make_unique_for_overwrite<uint32_t[]>(most);
  PreferHugePages(codes.get(), most * sizeof(uint32_t));
  PreferHugePages(out.data, out.tensor.byte_count());
  int64_t done = 0;
  for (const Window& window : windows) {
    if (progress) progress("emulating", static_cast<double>(done) / problem.outputs());
    done += window.size();
    if (LiesAsCodes(problem, window)) {
      const Position at = window.LineStart(0);
      auto* first = reinterpret_cast<uint32_t*>(out.data) +
                    problem.out_placement.Offset(at.batch, at.row, at.column);
      engine.Run(problem, arithmetic, window, std::span(first, window.size()));
      continue;
    }
    engine.Run(problem, arithmetic, window, std::span(codes.get(), window.size()));
    const int64_t width = window.columns.count;
    const int64_t together = std::max<int64_t>(1, (int64_t{1} << 16) / width);
    ParallelFor((window.lines() + together - 1) / together, [&](int64_t i, int /*thread*/) {
      for (int64_t line = i * together; line < std::min((i + 1) * together, window.lines());
           ++line) {
        const Position at = window.LineStart(line);
        store({codes.get() + line * width, static_cast<size_t>(width)}, step,
              out.data + problem.out_placement.Offset(at.batch, at.row, at.column) * bytes);
      }
    });
  }
  return out.tensor;
}

}  // namespace fpemu
