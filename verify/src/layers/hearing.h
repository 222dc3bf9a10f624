// A layer judged as its case describes it: first by its bits, then by its errors.
#pragma once

#include "fpemu/ops/layer.h"
#include "fpemu/verify/report.h"

namespace fpemu::layers {

struct Hearing {
  Report report;               // all but the causes; its verdict is never `lossy`
  Settings arithmetic;         // the case's settings, with the best arithmetic
  std::vector<uint8_t> marks;  // judge::Mark, by row and column
  std::string doubt;           // if it passes: why that proves nothing
  bool lenient = false;        // see Ruling

  bool passes() const { return report.Passes(); }
  // The rows with an output that breaks the bound, in order.
  std::vector<int64_t> BadRows() const;
};

Hearing Hear(const ops::Layer& layer, Engine& engine, const Progress& progress);

}  // namespace fpemu::layers
