#include "gather.h"

#include <algorithm>
#include <cstring>

namespace fpemu {

void GatherRow(const Matrix& matrix, int64_t batch, int64_t row, Range columns, uint8_t* to) {
  matrix.tensor.RequireOnHost();
  const Axis& axis = matrix.placement.column;
  const Mode fastest = axis.modes[0];
  const int bytes = matrix.tensor.item_bytes();
  const uint8_t* start = matrix.tensor.data + matrix.placement.Offset(batch, row, 0) * bytes;
  for (int64_t column = columns.first; column < columns.end();) {
    // Until the fastest digit wraps, the items are evenly spaced.
    int64_t run = columns.end() - column;
    if (axis.rank > 1) run = std::min(run, fastest.shape - column % fastest.shape);
    const uint8_t* from = start + axis.Offset(column) * bytes;
    if (fastest.stride == 1) {
      std::memcpy(to, from, run * bytes);
    } else {
      for (int64_t i = 0; i < run; ++i) {
        StoreItem(to + i * bytes, bytes, LoadItem(from + i * fastest.stride * bytes, bytes));
      }
    }
    to += run * bytes;
    column += run;
  }
}

}  // namespace fpemu
