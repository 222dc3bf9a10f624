#include "fpemu/formats/layout_manual.h"

#include <fmt/format.h>

#include "fpemu/formats/error.h"
#include "fpemu/formats/names.h"

namespace fpemu {
namespace {

std::vector<Digit> DigitsOf(const LaidOutMatrix& matrix) {
  if (matrix.rows < 1 || matrix.columns < 1)
    Fail("the matrix needs at least one row and one column");
  return Digits(matrix.layout, matrix.rows, matrix.columns);
}

std::string Bracketed(std::string_view text) { return fmt::format("({})", text); }

// How C++ or Python writes the digits of a layout, for sizes that are known only at run time.
class Spelling {
 public:
  explicit Spelling(std::string_view divide) : divide_(divide) {}

  std::string Value(const Digit& digit) const {
    const std::string index = Over(digit.of_row ? "row" : "column", Number(digit.step_text));
    return digit.size_text == "*" ? index : fmt::format("{} % {}", index, Number(digit.size_text));
  }

  std::string Size(const Digit& digit, const Layout& layout) const {
    if (digit.size_text != "*") return Number(digit.size_text);
    const Multiple& multiple = digit.of_row ? layout.rows : layout.columns;
    const std::string size = digit.of_row ? "rows" : "columns";
    if (!multiple.pads)
      return digit.step == 1 ? size : Bracketed(Over(size, std::string(digit.step_text)));
    const std::string tiles =
        Over(fmt::format("({} + {})", size, multiple.of - 1), std::to_string(multiple.of));
    return multiple.of == digit.step ? Bracketed(tiles)
                                     : fmt::format("({} * {})", tiles, multiple.of / digit.step);
  }

  // One statement for each digit after the first.
  std::string Steps(const LaidOutMatrix& matrix, std::string_view indent,
                    std::string_view end) const {
    const std::vector<Digit> digits = DigitsOf(matrix);
    std::string text = fmt::format("offset = {}{}\n", Value(digits[0]), end);
    for (size_t i = 1; i < digits.size(); ++i) {
      text += fmt::format("{}offset = offset * {} + {}{}\n", indent, Size(digits[i], matrix.layout),
                          Value(digits[i]), end);
    }
    return text;
  }

 private:
  std::string Over(const std::string& a, const std::string& b) const {
    return b == "1" ? a : fmt::format("{} {} {}", a, divide_, b);
  }

  std::string Number(std::string_view text) const {
    if (text[0] != 'H') return std::string(text);
    const int divisor = text.size() > 2 ? 2 * std::stoi(std::string(text.substr(2))) : 2;
    return Bracketed(Over("rows", std::to_string(divisor)));
  }

  std::string_view divide_;
};

std::string Requirement(const Multiple& multiple, std::string_view what) {
  if (multiple.of == 1) return fmt::format("any number of {}", what);
  return fmt::format("{} {} a multiple of {}", what, multiple.pads ? "padded to" : "must be",
                     multiple.of);
}

std::string Requirements(const Layout& layout) {
  return Requirement(layout.rows, "rows") + "; " + Requirement(layout.columns, "columns");
}

std::string Comment(const LaidOutMatrix& matrix, std::string_view mark) {
  const Layout& layout = matrix.layout;
  std::string text = fmt::format(
      "{0} The offset in bytes of (row, column) in the layout {1}. Columns count bytes.\n{0} "
      "Sizes: {2}.\n",
      mark, layout.name, Requirements(layout));
  if (layout.moves_bits) {
    text += fmt::format(
        "{} This layout then reorders the bits within each aligned group of 4 bytes.\n", mark);
  }
  return text;
}

std::string EmitCuda(const LaidOutMatrix& matrix) {
  return fmt::format(R"(#ifdef __CUDACC__
#define FPEMU_HOST_DEVICE __host__ __device__
#else
#define FPEMU_HOST_DEVICE
#endif

{}FPEMU_HOST_DEVICE constexpr long long {}_offset(
    long long row, long long column, [[maybe_unused]] long long rows = {},
    [[maybe_unused]] long long columns = {}) {{
  long long {}  return offset;
}}
)",
                     Comment(matrix, "//"), matrix.layout.name, matrix.rows, matrix.columns,
                     Spelling("/").Steps(matrix, "  ", ";"));
}

std::string EmitTriton(const LaidOutMatrix& matrix) {
  return fmt::format(R"(import triton


{}# Pass int64 indices where offsets can reach 2**31.
@triton.jit
def {}_offset(row, column, rows={}, columns={}):
    {}    return offset
)",
                     Comment(matrix, "#"), matrix.layout.name, matrix.rows, matrix.columns,
                     Spelling("//").Steps(matrix, "    ", ""));
}

std::string EmitCute(const LaidOutMatrix& matrix) {
  DigitsOf(matrix);
  const Placement placement = Place(matrix.layout, matrix.rows, matrix.columns);
  if (placement.batch_stride > INT32_MAX) Fail("CuTe's static layouts end at 2^31 bytes");
  const auto tuple = [&](std::string_view type, int64_t Mode::*field) {
    std::vector<std::string> axes;
    for (const Axis& axis : {placement.row, placement.column}) {
      std::vector<std::string> modes(axis.rank);
      for (int i = 0; i < axis.rank; ++i)
        modes[i] = fmt::format("cute::Int<{}>", axis.modes[i].*field);
      axes.push_back(fmt::format("cute::{}<{}>", type, fmt::join(modes, ", ")));
    }
    return fmt::format("cute::{}<{},\n{:{}}{}>", type, axes[0], "", 11 + type.size(), axes[1]);
  };
  return fmt::format(R"(#include <cute/layout.hpp>

{}// For {} x {}: {}_layout{{}}(row, column).
using {}_layout = cute::Layout<
    {},
    {}>;
)",
                     Comment(matrix, "//"), matrix.rows, matrix.columns, matrix.layout.name,
                     matrix.layout.name, tuple("Shape", &Mode::shape),
                     tuple("Stride", &Mode::stride));
}

std::string MovedBits(const Layout& layout, int64_t offset) {
  if (!layout.moves_bits) return "";
  return fmt::format(
      "Its bits then move within the 32-bit word at offset {}: bits 0 to 3 go to {}, and bits 4 to "
      "7 go 16 higher.\n",
      offset / 4 * 4, fmt::join(kMovedBits[offset % 4], ", "));
}

}  // namespace

std::string DescribeLayout(const LaidOutMatrix& matrix) {
  const Layout& layout = matrix.layout;
  const std::vector<Digit> digits = DigitsOf(matrix);
  const int64_t bytes = digits[0].size * digits[0].stride;
  std::vector<std::string> terms;
  for (const Digit& digit : digits) {
    if (digit.size == 1) continue;
    std::string term = digit.of_row ? "r" : "c";
    if (digit.step > 1) term += fmt::format("/{}", digit.step);
    if (digit.size_text != "*") term += fmt::format("%{}", digit.size);
    if (digit.stride > 1)
      term = fmt::format("{}*{}", term.size() > 1 ? Bracketed(term) : term, digit.stride);
    terms.push_back(term);
  }
  if (terms.empty()) terms = {"0"};
  std::vector<std::string> first;
  for (int64_t offset = 0; offset < std::min<int64_t>(bytes, 8); ++offset) {
    const auto [row, column] = Locate(layout, matrix.rows, matrix.columns, offset);
    first.push_back(
        row < matrix.rows && column < matrix.columns ? fmt::format("({},{})", row, column) : "pad");
  }
  const int64_t padding = bytes - matrix.rows * matrix.columns;
  return fmt::format(
      "{}: {}\n  sizes    {}\n  matrix   {} x {} takes {} bytes, held as {}\n  padding  {}\n"
      "  digits   {}\n  offset   {}\n  starts   {}\n",
      layout.name, layout.summary, Requirements(layout), matrix.rows, matrix.columns, bytes,
      ToString(StoredShape(layout, {matrix.rows, matrix.columns})),
      padding == 0 ? "none"
                   : fmt::format("{} bytes, {}", padding,
                                 layout.fill ? fmt::format("set to {}", *layout.fill)
                                             : "left undefined by the library"),
      layout.digits, fmt::join(terms, " + "), fmt::join(first, " "));
}

std::string DescribeElement(const LaidOutMatrix& matrix, MatrixIndex position) {
  const auto [row, column] = position;
  if (row < 0 || row >= matrix.rows || column < 0 || column >= matrix.columns) {
    Fail("({}, {}) is outside a matrix of {} x {}. Rows and columns count from 0.", row, column,
         matrix.rows, matrix.columns);
  }
  const int64_t offset = Place(matrix.layout, matrix.rows, matrix.columns).Offset(0, row, column);
  return fmt::format("({}, {}) is at offset {}\n{}", row, column, offset,
                     MovedBits(matrix.layout, offset));
}

std::string DescribeOffset(const LaidOutMatrix& matrix, int64_t offset) {
  const auto [row, column] = Locate(matrix.layout, matrix.rows, matrix.columns, offset);
  return fmt::format(
      "offset {} holds {}({}, {})\n{}", offset,
      row < matrix.rows && column < matrix.columns ? "" : "padding, in the place of ", row, column,
      MovedBits(matrix.layout, offset));
}

std::string EmitLayout(const LaidOutMatrix& matrix, std::string_view language) {
  struct Emitter {
    std::string_view name;
    std::string (*emit)(const LaidOutMatrix&);
  };
  static constexpr Emitter kEmitters[] = {
      {"cuda", EmitCuda}, {"triton", EmitTriton}, {"cute", EmitCute}};
  return FindByName(kEmitters, "language", language).emit(matrix);
}

}  // namespace fpemu
