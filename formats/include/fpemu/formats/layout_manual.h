// Explains a layout for a matrix of a given size: in words, as a picture and as code.
#pragma once

#include <string>
#include <string_view>

#include "fpemu/formats/layout.h"

namespace fpemu {

struct LaidOutMatrix {
  const Layout& layout;
  int64_t rows;
  int64_t columns;  // of bytes
};

std::string DescribeLayout(const LaidOutMatrix& matrix);
// Where an element goes, and which element a byte is.
std::string DescribeElement(const LaidOutMatrix& matrix, MatrixIndex position);
std::string DescribeOffset(const LaidOutMatrix& matrix, int64_t offset);

// Index code. `language` is cuda, triton or cute.
std::string EmitLayout(const LaidOutMatrix& matrix, std::string_view language);

std::string DrawLayout(const LaidOutMatrix& matrix);

}  // namespace fpemu
