#include "instructions/products/product_grid.h"

#include <algorithm>
#include <cstring>

namespace fpemu::sim {
namespace {

constexpr int kCellColumns = 8;

struct NumberedProduct : WarpProduct {
  uint32_t form_number = 0;
  std::array<std::vector<Slot>, 2> registers;  // all of each side
  std::array<uint32_t, 2> numbers = {};        // of those lists
  bool in_place = false;
};

// A GEMM's warp multiplies each of a few fragments of A by each of a few of B, again and again
// along K. So the accumulators are the cells of a grid, whose rows and columns, or lines, collect
// the fragments step by step. A product that does not fit in settles the grid, and starts a new
// one.
class ProductGrid : public Deferred {
 public:
  explicit ProductGrid(Warp& warp)
      : warp_(warp), cell_of_(warp.cluster().program().slots, kNoCell) {}

  void Add(const NumberedProduct& product) {
    std::array<Key, 2> keys;
    bool settles = !cells_.empty() && cells_[0].product->form_number != product.form_number;
    for (const int side : {0, 1}) {
      keys[side].number = product.numbers[side];
      for (const Slot slot : product.registers[side]) {
        keys[side].writes += warp_.WritesTo(slot);
        settles |= cell_of_[slot] != kNoCell;
      }
    }
    if (settles) Settle();
    Cell* cell = Continued(product, keys);
    if (cell == nullptr) cell = &NewCell(product, keys);
    const Step& a = StepOf(product, 0, *cell, keys[0]);
    const Step& b = StepOf(product, 1, *cell, keys[1]);
    ++cell->steps;
    product.out.Define(warp_, a.is_defined && b.is_defined ? nullptr : a.undefined.data(),
                       b.undefined.data(), product.in.slots);
  }

  void Settle() override {
    if (cells_.empty()) return;
    const bool is_full =
        cells_.size() == lines_[0].size() * lines_[1].size() &&
        std::ranges::count(cells_, cells_[0].steps, &Cell::steps) == std::ssize(cells_);
    if (is_full) Compute(cells_, lines_[0].size(), lines_[1].size());
    for (const Cell& cell : cells_) {
      if (!is_full) Compute({&cell, 1}, 1, 1);
      for (const Slot slot : cell.product->out.slots) cell_of_[slot] = kNoCell;
    }
    cells_.clear();
    for (std::vector<Line>& lines : lines_) lines.clear();
  }

 private:
  static constexpr int kNoCell = -1;
  static constexpr std::array<int, 2> kMostLines = {8, 32};

  // Counts of writes only grow. So the same registers with the same sum hold the same values.
  struct Key {
    uint32_t number = 0;
    uint64_t writes = 0;

    bool operator==(const Key&) const = default;
  };

  struct Step {
    Key key;
    bool is_defined = true;
    std::array<bool, kWarpRows> undefined = {};
  };

  struct Line {
    int count = 0;
    std::array<Step, Panel::kMostSteps> steps;
  };

  struct Cell {
    const NumberedProduct* product = nullptr;  // its first
    std::array<int, 2> lines = {};
    int steps = 0;
    std::array<uint32_t, kWarpRows* kCellColumns> start = {};
  };

  Cell* Continued(const NumberedProduct& product, const std::array<Key, 2>& keys) {
    const int index = cell_of_[product.out.slots[0]];
    if (index == kNoCell || !product.in_place) return nullptr;
    Cell& cell = cells_[index];
    if (cell.steps == Panel::kMostSteps || cell.product->out.slots != product.out.slots)
      return nullptr;
    for (const int side : {0, 1}) {
      const Line& line = lines_[side][cell.lines[side]];
      if (line.count > cell.steps && line.steps[cell.steps].key != keys[side]) return nullptr;
    }
    return &cell;
  }

  Cell& NewCell(const NumberedProduct& product, const std::array<Key, 2>& keys) {
    const auto is_deferred = [&](Slot slot) { return cell_of_[slot] != kNoCell; };
    std::array<int, 2> place = {};
    for (const int side : {0, 1}) {
      const std::vector<Line>& lines = lines_[side];
      while (place[side] < std::ssize(lines) && lines[place[side]].steps[0].key != keys[side])
        ++place[side];
    }
    if (place[0] == kMostLines[0] || place[1] == kMostLines[1] ||
        std::ranges::any_of(product.in.slots, is_deferred) ||
        std::ranges::any_of(product.out.slots, is_deferred) ||
        std::ranges::count(cells_, place, &Cell::lines) > 0) {
      Settle();
      place = {};
    }
    for (const int side : {0, 1}) {
      if (place[side] == std::ssize(lines_[side])) lines_[side].emplace_back();
    }
    for (const Slot slot : product.out.slots) cell_of_[slot] = static_cast<int>(cells_.size());
    cells_.push_back({&product, place});
    product.in.Read(warp_, cells_.back().start.data(), kCellColumns);
    return cells_.back();
  }

  // The first cell that comes to a step of a line gathers its fragment.
  const Step& StepOf(const NumberedProduct& product, int side, const Cell& cell, const Key& key) {
    Line& line = lines_[side][cell.lines[side]];
    Step& step = line.steps[cell.steps];
    if (line.count > cell.steps) return step;
    const Fragment& fragment = product.sides[side];
    fragment.Gather(warp_, tile_);
    panels_[side].Put(tile_, side == 0 ? product.form.a : product.form.b, product.form.k,
                      fragment.rows, fragment.rows * cell.lines[side], line.count++);
    step.key = key;
    step.is_defined = tile_.IsDefined(fragment.rows);
    std::copy_n(tile_.undefined.begin(), kWarpRows, step.undefined.begin());
    return step;
  }

  // The cells fill a rectangle of that many lines. The first of them is its corner.
  void Compute(std::span<const Cell> cells, size_t down, size_t across) {
    const Cell& corner = cells[0];
    MmaForm form = corner.product->form;
    form.m *= static_cast<int>(down);
    form.n *= static_cast<int>(across);
    std::vector<uint32_t>& sums = warp_.cluster().sums();
    sums.resize(form.m * form.n);
    const auto sums_of = [&](const Cell& cell) {
      return &sums[(cell.lines[0] - corner.lines[0]) * kWarpRows * form.n +
                   (cell.lines[1] - corner.lines[1]) * kCellColumns];
    };
    for (const Cell& cell : cells) {
      for (int row = 0; row < kWarpRows; ++row)
        std::memcpy(sums_of(cell) + row * form.n, &cell.start[row * kCellColumns],
                    4 * kCellColumns);
    }
    warp_.cluster().MmaOf(form).Run(panels_[0].View(corner.lines[0] * kWarpRows),
                                    panels_[1].View(corner.lines[1] * kCellColumns), sums,
                                    warp_.cluster().workspace(), corner.steps);
    for (const Cell& cell : cells) cell.product->out.Write(warp_, sums_of(cell), form.n);
  }

  Warp& warp_;
  std::vector<int> cell_of_;  // by slot
  std::vector<Cell> cells_;
  std::array<std::vector<Line>, 2> lines_;
  std::array<Panel, 2> panels_ = {Panel(kMostLines[0] * kWarpRows),
                                  Panel(kMostLines[1] * kCellColumns)};
  Tile tile_ = {};
};

}  // namespace

Operation Defer(Decoder& d, const WarpProduct& product) {
  d.DeferResults();
  NumberedProduct own = {product};
  const std::string form = Describe(product.form);
  own.form_number = d.names().NumberOf({form.begin(), form.end()});
  own.in_place = product.in.slots == product.out.slots;
  for (const int side : {0, 1}) {
    const Fragment& fragment = product.sides[side];
    own.registers[side] = fragment.codes;
    std::ranges::copy(fragment.scales, std::back_inserter(own.registers[side]));
    own.numbers[side] = d.names().NumberOf(own.registers[side]);
  }
  return [own](Warp& warp, Lanes /*lanes*/) {
    if (!warp.Gather()) return;
    if (!warp.deferred) warp.deferred = std::make_unique<ProductGrid>(warp);
    static_cast<ProductGrid&>(*warp.deferred).Add(own);
  };
}

}  // namespace fpemu::sim
