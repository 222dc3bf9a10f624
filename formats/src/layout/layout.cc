// Reads the rows of the layout table: digits, offsets and shapes.
#include "fpemu/formats/layout.h"

#include <algorithm>
#include <charconv>
#include <tuple>

#include "fpemu/formats/error.h"

namespace fpemu {
namespace {

// Takes what stands before `separator` off the front of `text`.
std::string_view TakeUntil(std::string_view& text, char separator) {
  const std::string_view word = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(word.size() + 1, text.size()));
  return word;
}

struct Sizes {
  int64_t rows;
  int64_t columns;
  int64_t batches = 1;
};

// A product such as "L*R/128", from left to right.
int64_t Evaluate(std::string_view text, const Sizes& sizes) {
  int64_t product = 1;
  for (bool divides = false;;) {
    const size_t end = std::min(text.find_first_of("*/"), text.size());
    int64_t factor = sizes.rows;
    if (text[0] == 'H') factor = sizes.rows / 2;
    if (text[0] == 'C') factor = sizes.columns;
    if (text[0] == 'L') factor = sizes.batches;
    std::from_chars(text.data(), text.data() + end, factor);
    product = divides ? product / factor : ItemCount({product, factor});
    if (end == text.size()) return product;
    divides = text[end] == '/';
    text.remove_prefix(end + 1);
  }
}

Sizes PaddedSizes(const Layout& layout, int64_t rows, int64_t columns) {
  ItemCount({rows, columns});
  if (!Fits(layout, rows, columns)) {
    const bool rows_fit = layout.rows.pads || rows % layout.rows.of == 0;
    Fail(
        "the layout {} needs a multiple of {} {}, but the matrix is {} x {} as stored. Pad it, or "
        "choose another layout.",
        layout.name, rows_fit ? layout.columns.of : layout.rows.of, rows_fit ? "columns" : "rows",
        rows, columns);
  }
  const Sizes sizes{Padded(layout.rows, rows), Padded(layout.columns, columns)};
  ItemCount({sizes.rows, sizes.columns});
  return sizes;
}

Axis AxisOf(std::vector<Digit> digits, bool of_row) {
  std::erase_if(digits, [&](const Digit& digit) { return digit.of_row != of_row; });
  std::ranges::sort(digits, {},
                    [](const Digit& digit) { return std::tie(digit.step, digit.size); });
  Axis axis{.rank = 0};
  for (const Digit& digit : digits) axis.modes.at(axis.rank++) = {digit.size, digit.stride};
  return axis;
}

}  // namespace

int64_t Padded(const Multiple& multiple, int64_t size) {
  return (size + multiple.of - 1) / multiple.of * multiple.of;
}

bool Fits(const Layout& layout, int64_t rows, int64_t columns) {
  return (layout.rows.pads || rows % layout.rows.of == 0) &&
         (layout.columns.pads || columns % layout.columns.of == 0);
}

std::vector<Digit> Digits(const Layout& layout, int64_t rows, int64_t columns) {
  const Sizes sizes = PaddedSizes(layout, rows, columns);
  std::vector<Digit> digits;
  for (std::string_view rest = layout.digits; !rest.empty();) {
    std::string_view size = TakeUntil(rest, ' ');
    const std::string_view name = TakeUntil(size, ':');
    Digit digit{.of_row = name[0] == 'r', .step = Evaluate(name.substr(1), sizes)};
    digit.size = size == "*" ? (digit.of_row ? sizes.rows : sizes.columns) / digit.step
                             : Evaluate(size, sizes);
    digit.step_text = name.substr(1);
    digit.size_text = size;
    digits.push_back(digit);
  }
  int64_t stride = 1;
  for (auto digit = digits.rbegin(); digit != digits.rend(); ++digit) {
    digit->stride = stride;
    stride *= digit->size;
  }
  return digits;
}

Placement Place(const Layout& layout, int64_t rows, int64_t columns) {
  const std::vector<Digit> digits = Digits(layout, rows, columns);
  return {AxisOf(digits, true), AxisOf(digits, false), digits[0].size * digits[0].stride};
}

MatrixIndex Locate(const Layout& layout, int64_t rows, int64_t columns, int64_t offset) {
  const std::vector<Digit> digits = Digits(layout, rows, columns);
  const int64_t size = digits[0].size * digits[0].stride;
  if (offset < 0 || offset >= size) {
    Fail("{} x {} takes {} bytes in {}, so there is no offset {}", rows, columns, size, layout.name,
         offset);
  }
  MatrixIndex position;
  for (const Digit& digit : digits) {
    (digit.of_row ? position.row : position.column) +=
        offset / digit.stride % digit.size * digit.step;
  }
  return position;
}

Shape StoredShape(const Layout& layout, const Shape& shape) {
  if (shape.size() < 2) {
    Fail("the layout {} needs a matrix, [R, C] or [L, R, C], not the shape {}", layout.name,
         ToString(shape));
  }
  Shape stored(shape.begin(), shape.end() - 2);
  Sizes sizes = PaddedSizes(layout, shape.end()[-2], shape.back());
  sizes.batches = ItemCount(stored);
  ItemCount({sizes.batches, sizes.rows, sizes.columns});
  if (layout.stored_shape.find('L') != std::string_view::npos) stored.clear();
  for (std::string_view rest = layout.stored_shape; !rest.empty();) {
    stored.push_back(Evaluate(TakeUntil(rest, ' '), sizes));
  }
  return stored;
}

std::optional<Placement> PlaceSixDimensionalView(const Tensor& view) {
  const Shape& shape = view.shape;
  if (view.rank() != 6 || shape[0] != 32 || shape[1] != 4 || shape[3] != 4) return std::nullopt;
  const auto mode = [&](int i) { return Mode{shape[i], view.strides[i]}; };
  return Placement{{{mode(0), mode(1), mode(2)}, 3}, {{mode(3), mode(4)}, 2}, view.strides[5]};
}

}  // namespace fpemu
