#pragma once

#include <vector>

#include "diagnosis/model.h"

namespace fpemu {

// A window of a model as a problem of its own, which any engine can run.
struct Region {
  Window window;
  Problem problem;
  // By batch of the window, then by row or column: no read left its tensor.
  std::vector<char> known_rows;
  std::vector<char> known_columns;
};

// Covers the output with windows whose operands are small enough to copy.
std::vector<Window> RegionWindows(const Model& model);
Region MakeRegion(const Model& model, const Window& window);

}  // namespace fpemu
