// Copying items out of a matrix in any layout.
#pragma once

#include <cstdint>

#include "fpemu/emu/engine.h"
#include "fpemu/emu/problem.h"

namespace fpemu {

// Copies some columns of one row to consecutive items.
void GatherRow(const Matrix& matrix, int64_t batch, int64_t row, Range columns, uint8_t* to);

}  // namespace fpemu
