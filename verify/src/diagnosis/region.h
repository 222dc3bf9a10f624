#pragma once

#include <vector>

#include "diagnosis/model.h"

namespace fpemu::diagnosis {

// A region is a window of the output, recast as a problem of its own whose operands hold what the
// faulty kernel would read. Any engine can then emulate the fault.
struct Region {
  Window window;
  Problem problem;
  // Non-zero for each row of A, or of B, that was read without leaving its tensors. The index is
  // batch * count + row, counted within the window.
  std::vector<char> known_rows;
  std::vector<char> known_columns;

  bool Knows(int64_t line, int64_t column) const {
    return known_rows[line] != 0 &&
           known_columns[line / window.rows.count * window.columns.count + column] != 0;
  }
};

// Covers the output with windows whose operands are small enough to copy.
std::vector<Window> RegionWindows(const Model& model);
Region MakeRegion(const Model& model, const Window& window);

}  // namespace fpemu::diagnosis
