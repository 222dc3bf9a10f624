#pragma once

#include <vector>

#include "diagnosis/model.h"

namespace fpemu::diagnosis {

// A window of a model as a problem of its own, which any engine can run.
struct Region {
  Window window;
  Problem problem;
  // By batch of the window, then by row or column: no read left its tensor.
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
