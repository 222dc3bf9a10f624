// Draws a layout in three steps: the tiles of the matrix, one tile, and that tile in memory.
#include <algorithm>
#include <map>

#include "fpemu/formats/error.h"
#include "fpemu/formats/layout_manual.h"

namespace fpemu {
namespace {

constexpr int kMargin = 16;
constexpr int kLabelWidth = 64;
constexpr int kLineHeight = 16;
constexpr int kBytesInLine = 16;
constexpr int64_t kTilesShown = 8;
// Light and dark of four hues that colour-blind readers can tell apart.
constexpr const char* kFills[4][2] = {
    {"#cfe6f7", "#8fc3ea"}, {"#fde3b8", "#f6bb5c"}, {"#c9ecdc", "#82d1ae"}, {"#efd6e6", "#dca3c6"}};

// The indices of the first tile along one axis, and how the matrix goes on from there.
struct TileAxis {
  TileAxis(const std::vector<Digit>& digits, bool of_row) {
    for (const Digit& digit : digits) {
      if (digit.of_row != of_row) continue;
      int64_t count = digit.size;
      if (digit.counts_tiles()) {
        // Where single rows or columns follow one another, a few stand in for a tile.
        count = digit.step == 1 ? std::min<int64_t>(digit.size, of_row ? 8 : 16) : 1;
        step = digit.step * count;
      } else if (digit.step >= group.step) {
        group = digit;
      }
      for (size_t i = 0, before = indices.size(); i < before * (count - 1); ++i) {
        indices.push_back(indices[i] + digit.step);
      }
    }
    std::ranges::sort(indices);
  }

  // Which of the tile's groups an index is in: these get their own colours.
  int64_t Group(int64_t index) const { return index / group.step % group.size; }

  std::vector<int64_t> indices = {0};
  int64_t step = 1;
  Digit group{.step = 1, .size = 4};
};

class Picture {
 public:
  explicit Picture(const LaidOutMatrix& matrix)
      : matrix_(matrix),
        placement_(Place(matrix.layout, matrix.rows, matrix.columns)),
        rows_(Digits(matrix.layout, matrix.rows, matrix.columns), true),
        columns_(Digits(matrix.layout, matrix.rows, matrix.columns), false) {}

  std::string Draw() {
    Heading(fmt::format("{}, for a matrix of {} x {} bytes", matrix_.layout.name, matrix_.rows,
                        matrix_.columns),
            "title");
    DrawTiles();
    DrawOneTile();
    DrawMemory();
    return fmt::format(
        R"(<svg xmlns="http://www.w3.org/2000/svg" width="{0}" height="{1}" viewBox="0 0 {0} {1}" font-family="sans-serif" font-size="10">
<style>text{{fill:#1a1a1a;text-anchor:middle}} rect{{stroke:#fff}} .title{{font-size:17px;font-weight:bold;text-anchor:start}} .step{{font-size:13px;font-weight:bold;text-anchor:start}} .note{{font-size:12px;text-anchor:start}} .side{{text-anchor:end;fill:#555}} .top{{fill:#555}} .pad{{fill:#777}}</style>
<rect width="{0}" height="{1}" fill="#fff"/>
{2}</svg>
)",
        width_ + kMargin, y_ + kMargin, body_);
  }

 private:
  void Text(int64_t x, int64_t y, std::string_view text, std::string_view style = "") {
    body_ += fmt::format(R"(<text x="{}" y="{}"{}>{}</text>)", x, y,
                         style.empty() ? "" : fmt::format(R"( class="{}")", style), text);
    body_ += '\n';
  }

  void Box(int64_t x, int64_t y, int64_t width, int64_t height, std::string_view fill) {
    body_ += fmt::format(R"(<rect x="{}" y="{}" width="{}" height="{}" fill="{}"/>)", x, y, width,
                         height, fill);
    width_ = std::max(width_, x + width);
  }

  void Heading(std::string_view text, std::string_view style) {
    y_ += style == "note" ? 18 : 32;
    Text(kMargin, y_, text, style);
  }

  void DrawByte(int64_t x, int64_t y, int width, MatrixIndex at, std::string_view text) {
    const bool padding = at.row >= matrix_.rows || at.column >= matrix_.columns;
    const int64_t shade = columns_.group.step > 1 ? columns_.Group(at.column) % 2 : 0;
    Box(x, y, width, kLineHeight, padding ? "#e6e6e6" : kFills[rows_.Group(at.row) % 4][shade]);
    Text(x + width / 2, y + 12, text, padding ? "pad" : "");
  }

  void DrawTiles() {
    const int64_t padded_rows = Padded(matrix_.layout.rows, matrix_.rows);
    const int64_t padded_columns = Padded(matrix_.layout.columns, matrix_.columns);
    Heading(
        fmt::format("1. The matrix, in pieces of {} rows x {} columns", rows_.step, columns_.step),
        "step");
    Heading(
        "Each number is the offset of a piece's first byte." +
            (placement_.batch_stride == matrix_.rows * matrix_.columns
                 ? ""
                 : fmt::format(" Grey is padding, up to {} x {}.", padded_rows, padded_columns)),
        "note");
    constexpr int kWidth = 84;
    const int64_t down = std::min((padded_rows + rows_.step - 1) / rows_.step, kTilesShown);
    const int64_t across =
        std::min((padded_columns + columns_.step - 1) / columns_.step, kTilesShown);
    const int height = down > 4 ? 22 : 44;
    const int64_t left = kMargin + kLabelWidth;
    y_ += 26;
    for (int64_t j = 0; j < across; ++j) {
      Text(left + j * kWidth + kWidth / 2, y_ - 5, fmt::format("column {}", j * columns_.step),
           "top");
    }
    for (int64_t i = 0; i < down; ++i, y_ += height) {
      const int64_t row = i * rows_.step;
      Text(left - 6, y_ + 14, fmt::format("row {}", row), "side");
      for (int64_t j = 0; j < across; ++j) {
        const int64_t column = j * columns_.step;
        const auto filled = [](int64_t pixels, int64_t rest, int64_t step) {
          return rest <= 0 ? 0 : std::max<int64_t>(pixels * std::min(rest, step) / step, 4);
        };
        Box(left + j * kWidth, y_, kWidth, height, "#e6e6e6");
        Box(left + j * kWidth, y_, filled(kWidth, matrix_.columns - column, columns_.step),
            filled(height, matrix_.rows - row, rows_.step), i + j == 0 ? "#f5e56b" : "#bccbe0");
        Text(left + j * kWidth + kWidth / 2, y_ + height / 2 + 4,
             std::to_string(placement_.Offset(0, row, column)));
      }
      if (across * columns_.step < padded_columns)
        Text(left + across * kWidth + 12, y_ + height / 2, "...");
    }
    if (down * rows_.step < padded_rows) Text(left + kWidth / 2, y_ += 12, "...");
  }

  // A tall tile is folded into strips that stand side by side.
  void DrawOneTile() {
    const auto rows = std::ssize(rows_.indices);
    const auto columns = std::ssize(columns_.indices);
    const int64_t strip_rows = rows >= 128 ? rows / 4 : columns <= 8 && rows == 32 ? 16 : rows;
    const bool has_halves = rows_.indices.back() >= rows_.step;
    Heading(has_halves ? "2. The first piece (yellow above) and its partner from the lower half"
                       : "2. The first piece (yellow above), as the matrix has it",
            "step");
    Heading(std::string("Each number is the offset at which that byte is stored.") +
                (strip_rows < rows ? " The rows continue from one strip to the next." : ""),
            "note");
    const int64_t last = placement_.Offset(0, rows_.indices.back(), columns_.indices.back());
    const int width = std::max(30, 7 * static_cast<int>(std::to_string(last).size()) + 2);
    y_ += 26;
    for (int64_t i = 0; i < rows; ++i) {
      const int64_t left = kMargin + kLabelWidth + i / strip_rows * (columns * width + kLabelWidth);
      const int64_t top = y_ + i % strip_rows * kLineHeight;
      Text(left - 6, top + 12, fmt::format("row {}", rows_.indices[i]), "side");
      for (int64_t j = 0; j < columns; ++j) {
        const MatrixIndex at{rows_.indices[i], columns_.indices[j]};
        if (i % strip_rows == 0)
          Text(left + j * width + width / 2, y_ - 5, fmt::format("c{}", at.column), "top");
        DrawByte(left + j * width, top, width, at,
                 std::to_string(placement_.Offset(0, at.row, at.column)));
      }
    }
    y_ += strip_rows * kLineHeight;
  }

  void DrawMemory() {
    std::map<int64_t, MatrixIndex> bytes;
    for (const int64_t row : rows_.indices) {
      for (const int64_t column : columns_.indices)
        bytes[placement_.Offset(0, row, column)] = {row, column};
    }
    Heading(fmt::format("3. The same bytes in memory, {} to a line", kBytesInLine), "step");
    Heading(std::string("Each byte shows its row,column and keeps its colour.") +
                (matrix_.layout.moves_bits ? " The bits of each 4 bytes are then reordered." : ""),
            "note");
    const int width =
        std::max(42, 7 * static_cast<int>(std::to_string(rows_.indices.back()).size()) + 20);
    const int64_t left = kMargin + kLabelWidth;
    y_ += 26;
    for (int j = 0; j < kBytesInLine; ++j)
      Text(left + j * width + width / 2, y_ - 5, fmt::format("+{}", j), "top");
    int64_t line = 0;
    Text(left - 6, y_ + 12, "0", "side");
    for (const auto& [offset, at] : bytes) {
      if (offset / kBytesInLine != line) {
        y_ += kLineHeight + (offset / kBytesInLine > line + 1 ? 5 : 0);
        line = offset / kBytesInLine;
        Text(left - 6, y_ + 12, std::to_string(line * kBytesInLine), "side");
      }
      DrawByte(left + offset % kBytesInLine * width, y_, width, at,
               fmt::format("{},{}", at.row, at.column));
    }
    y_ += kLineHeight;
  }

  const LaidOutMatrix& matrix_;
  Placement placement_;
  TileAxis rows_;
  TileAxis columns_;
  std::string body_;
  int64_t y_ = 0;
  int64_t width_ = 770;
};

}  // namespace

std::string DrawLayout(const LaidOutMatrix& matrix) {
  if (matrix.rows < 1 || matrix.columns < 1)
    Fail("the matrix needs at least one row and one column");
  return Picture(matrix).Draw();
}

}  // namespace fpemu
