// Parts of a problem, copied into smaller problems that any engine can run.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "fpemu/emu/engine.h"

namespace fpemu {

// The outputs where some rows and columns cross, in each of some batches.
struct Selection {
  std::vector<int64_t> batches;
  std::vector<int64_t> rows;
  std::vector<int64_t> columns;

  static Selection Of(const Window& window);

  int64_t size() const { return std::ssize(batches) * std::ssize(rows) * std::ssize(columns); }
  // The outputs are numbered by batch, then row, then column.
  Position At(int64_t i) const {
    const int64_t line = i / std::ssize(columns);
    return {batches[line / std::ssize(rows)], rows[line % std::ssize(rows)],
            columns[i % std::ssize(columns)]};
  }
};

// The selected outputs as a problem of their own, with row-major operands.
Problem Extract(const Problem& problem, const Selection& selection);

// The problem with its K made of these pieces, in this order. Each piece is whole blocks.
Problem AlongK(const Problem& problem, std::span<const Range> pieces);

}  // namespace fpemu
