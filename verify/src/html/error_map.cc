// The output as a picture. A cell takes the colour of its worst output and is never scaled below
// two pixels, so no bad output can be averaged away.
#include <algorithm>
#include <array>

#include "html/charts.h"
#include "text.h"

namespace fpemu::html {
namespace {

struct Shade {
  const char* color;
  const char* meaning;
};

constexpr std::array<Shade, 5> kShades = {{{"#f8fafc", "the exact result's bits"},
                                           {"#dbeafe", "some differ, within the bound"},
                                           {"#a5c8fb", "most differ, within the bound"},
                                           {"#f97316", "some break the bound"},
                                           {"#dc2626", "most break the bound"}}};

size_t ShadeOf(const ErrorMap::Cell& cell) {
  if (cell.out_of_bound > 0) return 2 * cell.out_of_bound > cell.outputs ? 4 : 3;
  if (cell.inexact > 0) return 2 * cell.inexact > cell.outputs ? 2 : 1;
  return 0;
}

// With cells joined along the shorter side until they are square, or few enough to be wide.
ErrorMap Squared(const ErrorMap& map) {
  constexpr int64_t kFew = 64;
  int64_t down = 1;
  int64_t across = 1;
  while (map.cell_rows * down < map.cell_columns && map.rows > kFew * down) down *= 2;
  while (map.cell_columns * across < map.cell_rows && map.columns > kFew * across) across *= 2;
  ErrorMap joined = {map.cell_rows * down, map.cell_columns * across, (map.rows + down - 1) / down,
                     (map.columns + across - 1) / across};
  joined.cells.resize(joined.rows * joined.columns);
  for (int64_t i = 0; i < std::ssize(map.cells); ++i) {
    ErrorMap::Cell& cell =
        joined.cells[i / map.columns / down * joined.columns + i % map.columns / across];
    cell.outputs += map.cells[i].outputs;
    cell.inexact += map.cells[i].inexact;
    cell.out_of_bound += map.cells[i].out_of_bound;
  }
  return joined;
}

// One direction of the picture.
struct Side {
  Side(int64_t size, int64_t cells, int64_t per_cell, int64_t pixels_per_cell)
      : per_cell(per_cell),
        pitch(pixels_per_cell),
        pixels(cells * pitch),
        tile(size > 256  ? 128
             : size > 64 ? 32
                         : 8) {
    while (Pixel(tile) < 12) tile *= 2;
  }

  int64_t Pixel(int64_t index) const { return index * pitch / per_cell; }

  int64_t per_cell;
  int64_t pitch;
  int64_t pixels;
  int64_t tile;  // outputs between two lines
};

// Each run of cells is a stroke, placed relative to the last, which takes a few bytes.
Markup Cells(const ErrorMap& map, size_t shade) {
  std::string path;
  for (int64_t r = 0; r < map.rows; ++r) {
    const ErrorMap::Cell* row = &map.cells[r * map.columns];
    int64_t pen = -1;
    for (int64_t c = 0; c < map.columns; ++c) {
      if (ShadeOf(row[c]) != shade) continue;
      const int64_t first = c;
      while (c + 1 < map.columns && ShadeOf(row[c + 1]) == shade) ++c;
      path += pen < 0 ? fmt::format("M{} {}.5", first, r) : fmt::format("m{} 0", first - pen);
      pen = c + 1;
      path += fmt::format("h{}", pen - first);
    }
  }
  return path.empty() ? Markup()
                      : Format(R"(<path stroke="{}" d="{}"/>)", kShades[shade].color, path);
}

// Around bad cells that have at most a few bad neighbours.
Markup Rings(const ErrorMap& map, const Side& x, const Side& y) {
  constexpr int64_t kReach = 3;
  constexpr int kMostRings = 64;
  const auto bad = [&](int64_t r, int64_t c) {
    return r >= 0 && r < map.rows && c >= 0 && c < map.columns &&
           map.cells[r * map.columns + c].out_of_bound > 0;
  };
  Markup rings;
  int count = 0;
  for (int64_t i = 0; i < std::ssize(map.cells); ++i) {
    const int64_t r = i / map.columns;
    const int64_t c = i % map.columns;
    if (!bad(r, c)) continue;
    int near = 0;
    for (int64_t dr = -kReach; dr <= kReach; ++dr) {
      for (int64_t dc = -kReach; dc <= kReach; ++dc) near += bad(r + dr, c + dc) ? 1 : 0;
    }
    if (near > 3) continue;
    if (++count > kMostRings) return {};  // so many show by themselves
    rings += Format(R"(<ellipse cx="{}" cy="{}" rx="{}" ry="{}"/>)", c * x.pitch + x.pitch / 2,
                    r * y.pitch + y.pitch / 2, x.pitch / 2 + 8, y.pitch / 2 + 8);
  }
  return Format(R"(<g fill="none" stroke="{}" stroke-width="1.5">{}</g>)", kShades.back().color,
                rings);
}

Markup Grid(const Report& report, const Side& x, const Side& y) {
  Markup labels;
  std::string tiles;
  std::string batches;
  int64_t labelled = x.tile;
  while (x.Pixel(labelled) < 48) labelled *= 2;
  for (int64_t column = 0; column < report.n; column += x.tile) {
    const int64_t at = x.Pixel(column);
    if (column > 0) tiles += fmt::format("M{}.5 0v{}", at, y.pixels);
    if (column % labelled != 0) continue;
    labels += Format(R"(<text x="{}" y="-7" text-anchor="middle">{}</text>)", at, column);
  }
  // Tiles start afresh in each batch. Where batches are too thin for lines, only some get one.
  int64_t batch_step = 1;
  while (y.Pixel(batch_step * report.m) < 12) batch_step *= 2;
  for (int64_t batch = 0, free = 0; batch < report.batch; batch += batch_step) {
    for (int64_t row = 0; row < report.m; row += y.tile) {
      const int64_t at = y.Pixel(batch * report.m + row);
      if (at > 0) (row == 0 ? batches : tiles) += fmt::format("M0 {}.5h{}", at, x.pixels);
      if (at < free) continue;
      labels += Format(R"(<text x="-7" y="{}" dy="4" text-anchor="end">{}{}</text>)", at,
                       report.batch > 1 ? fmt::format("{}: ", batch) : "", row);
      free = at + 24;
    }
  }
  return Format(R"(<g fill="none" stroke="#0f172a"><path stroke-opacity=".18" d="{}"/>)"
                R"(<path stroke-opacity=".45" d="{}M-.5 -.5H{}.5V{}.5H-.5z"/></g>{})",
                tiles, batches, x.pixels, y.pixels, labels);
}

}  // namespace

Markup ErrorMapSection(const Report& report) {
  const ErrorMap map = Squared(report.map);
  if (map.cells.empty()) return {};
  // Cells keep their proportions, unless that makes a side too thin to see or too long to fit.
  const double scale =
      std::min(940.0 / report.n, 384.0 / static_cast<double>(report.batch * report.m));
  const auto pitch = [&](int64_t cells, int64_t per_cell) {
    return std::clamp<int64_t>(std::max<int64_t>(scale * per_cell, 96 / cells), 2, 48);
  };
  const Side x(report.n, map.columns, map.cell_columns, pitch(map.columns, map.cell_columns));
  const Side y(report.m, map.rows, map.cell_rows, pitch(map.rows, map.cell_rows));
  Markup cells;
  Markup legend;
  for (size_t shade = 0; shade < kShades.size(); ++shade) {
    const Markup strokes = Cells(map, shade);
    if (strokes.str().empty()) continue;
    if (shade > 0) cells += strokes;
    legend += LegendEntry(kShades[shade].color, kShades[shade].meaning);
  }
  const Markup picture = Format(
      R"svg(<div class=scroll><svg class="map" width="{}" height="{}" role="img" aria-label="Error map">
<g transform="translate(64 22)"><rect width="{}" height="{}" fill="{}"/>
<g transform="scale({} {})" fill="none" shape-rendering="crispEdges">{}</g>
{}{}</g></svg></div><div class=legend>{}</div>)svg",
      x.pixels + 82, y.pixels + 34, x.pixels, y.pixels, kShades[0].color, x.pitch, y.pitch, cells,
      Grid(report, x, y), Rings(map, x, y), legend);
  const std::string cell =
      map.cell_rows * map.cell_columns == 1
          ? "Each cell is one output."
          : fmt::format("Each cell holds {} × {} outputs and takes the colour of the worst.",
                        Grouped(map.cell_rows), Grouped(map.cell_columns));
  return Section(
      "Error map",
      fmt::format("Rows run down{} and columns across. {} Lines mark tiles of {} × {}.",
                  report.batch > 1 ? ", batch after batch," : "", cell,
                  Grouped(std::min(y.tile, report.m)), Grouped(std::min(x.tile, report.n))),
      picture);
}

}  // namespace fpemu::html
