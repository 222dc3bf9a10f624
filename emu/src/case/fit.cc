#include "case/fit.h"

#include <algorithm>
#include <optional>

#include "fpemu/formats/layout.h"

namespace fpemu::cases {
namespace {

enum class Side : uint8_t { kA, kB, kOutput };

// One tensor of the case, and what the settings say about it.
struct Slot {
  std::string name;
  Side side = Side::kOutput;
  Tensor tensor;  // batch first
  const Layout* layout = nullptr;
  BlockFormat format;
  bool holds_scales = false;

  int item_bytes() const { return holds_scales ? 1 : format.item_bytes(); }
  int elements_per_column() const {
    return holds_scales ? format.block : format.elements_per_item();
  }
  bool six_dimensional() const { return holds_scales && PlaceSixDimensionalView(tensor); }
  bool transposed() const { return layout->name == "transposed"; }
  // Its shape says how many rows and columns it has.
  bool plain() const { return !six_dimensional() && (layout->name == "linear" || transposed()); }
};

// A plain tensor as a batch of matrices. Wider integers are read as the items they are made of.
struct Extent {
  int64_t batch = 1;
  int64_t rows = 1;
  int64_t columns = 0;
};

std::optional<Extent> ExtentOf(const Slot& slot) {
  Shape shape = slot.tensor.shape;
  if (!slot.plain() || shape.empty() || shape.size() > 3) return std::nullopt;
  if (slot.side != Side::kOutput) shape.back() *= slot.tensor.item_bytes() / slot.item_bytes();
  if (shape.size() == 1) return Extent{1, 1, shape[0]};
  if (shape.size() == 2) shape.insert(shape.begin(), 1);
  return slot.transposed() ? Extent{shape[0], shape[2], shape[1]}
                           : Extent{shape[0], shape[1], shape[2]};
}

// In the order in which they are checked.
std::vector<Slot> SlotsOf(const Case& input, const Formats& formats) {
  std::vector<Slot> slots;
  const auto add = [&](const std::string& name, Side side) {
    const auto found = input.tensors.find(name);
    if (found == input.tensors.end()) return;
    const Layout& layout =
        side == Side::kOutput ? FindLayout("linear") : input.settings.LayoutOf(LayoutKey(name));
    Slot slot = {name,
                 side,
                 found->second,
                 &layout,
                 side == Side::kA ? formats.a : formats.b,
                 name.starts_with("sf")};
    slot.tensor = BatchFirst(input, slot.tensor);
    slots.push_back(slot);
  };
  add("a", Side::kA);
  for (const std::string& name : BranchNames(input)) add(name, Side::kB);
  add("sfa", Side::kA);
  for (const std::string& name : BranchNames(input)) add("sf" + name, Side::kB);
  add("out", Side::kOutput);
  add("acc", Side::kOutput);
  return slots;
}

// Whether a tensor in a tiled layout has the bytes of that many matrices, or of one.
bool HasBytesFor(const Slot& slot, int64_t batch, int64_t rows, int64_t k) {
  const int64_t columns = k / slot.elements_per_column();
  if (rows <= 0 || columns <= 0 || !Fits(*slot.layout, rows, columns)) return false;
  const int64_t one = Place(*slot.layout, rows, columns).batch_stride * slot.item_bytes();
  return slot.tensor.byte_count() == one || slot.tensor.byte_count() == one * batch;
}

int64_t Elements(const Slot& data) {
  return data.tensor.byte_count() / data.item_bytes() * data.elements_per_column();
}

// For data in a tiled layout: the expected rows if they fit, else what its size implies.
int64_t RowsOf(const Slot& data, const Sizes& sizes, int64_t expected) {
  const int64_t rows = Elements(data) / sizes.k;
  for (const int64_t candidate : {expected, rows / sizes.batch}) {
    if (HasBytesFor(data, sizes.batch, candidate, sizes.k)) return candidate;
  }
  return expected > 0 ? expected : rows;
}

// The first tensor to state a size settles it. Fit then holds the others to it.
Sizes Guess(const Case& input, const std::vector<Slot>& slots) {
  Sizes sizes = {.k = input.settings.Get(key::kK).value_or(0)};
  Extent out = {1, 0, 0};
  const auto settle = [](int64_t& size, int64_t value) { size = size == 0 ? value : size; };
  for (const Slot& slot : slots) {
    const std::optional<Extent> extent = ExtentOf(slot);
    if (sizes.batch == 1 && slot.six_dimensional()) sizes.batch = slot.tensor.shape[5];
    if (!extent) continue;
    sizes.batched |= slot.tensor.rank() == 3;
    if (sizes.batch == 1) sizes.batch = extent->batch;
    if (slot.side != Side::kOutput) {
      settle(sizes.k, extent->columns * slot.elements_per_column());
      settle(slot.side == Side::kA ? sizes.m : sizes.b_rows, extent->rows);
    } else if (slot.tensor.rank() > 1 && out.rows == 0) {
      out = *extent;
    }
  }
  const Slot& a = slots[0];
  const Slot& b = slots[1];
  const int64_t a_rows = sizes.m != 0 ? sizes.m : out.rows;
  const int64_t b_rows = sizes.b_rows != 0 ? sizes.b_rows : out.columns;
  if (a_rows != 0) settle(sizes.k, Elements(a) / sizes.batch / a_rows);
  if (b_rows != 0) settle(sizes.k, Elements(b) / sizes.batch / b_rows);
  // Most shuffles keep the shape of the matrix.
  const auto row_length = [](const Slot& data) {
    return data.tensor.rank() < 2
               ? 0
               : Elements(data) / (data.tensor.items() / data.tensor.shape.back());
  };
  settle(sizes.k, row_length(a));
  if (sizes.k == 0) {
    throw Misfit(
        fmt::format("M and K do not follow from \"a\", which is {}. Give it the shape [M, {}], "
                    "or add \"out\".",
                    Describe(input.tensors.at("a")), a.elements_per_column() == 2 ? "K/2" : "K"),
        0);
  }
  for (const Slot* data : {&a, &b}) {
    const bool stacked = !data->plain() && data->tensor.rank() == 3 && row_length(*data) == sizes.k;
    if (stacked && sizes.batch == 1 && out.rows == 0) sizes.batch = data->tensor.shape[0];
  }
  settle(sizes.m, RowsOf(a, sizes, a_rows));
  settle(sizes.b_rows, RowsOf(b, sizes, b_rows));
  sizes.n = input.settings.Get(key::kN).value_or(sizes.b_rows);
  sizes.batched |= sizes.batch > 1;
  return sizes;
}

// The number of rows with which the tensor fits; 0 if there is none. B's scales may or may not
// cover its padding.
int64_t FittingRows(const Slot& slot, const Sizes& sizes) {
  const int64_t columns = sizes.k / slot.elements_per_column();
  const std::optional<Extent> extent = ExtentOf(slot);
  const Shape& shape = slot.tensor.shape;
  const int64_t all = slot.side == Side::kA ? sizes.m : sizes.b_rows;
  for (const int64_t rows : {all, slot.side == Side::kB && slot.holds_scales ? sizes.n : all}) {
    if (slot.six_dimensional()) {
      if (shape[2] == (rows + 127) / 128 && shape[4] == (columns + 3) / 4 &&
          (shape[5] == 1 || shape[5] == sizes.batch)) {
        return rows;
      }
    } else if (!slot.plain()) {
      if (HasBytesFor(slot, sizes.batch, rows, sizes.k)) return rows;
    } else if (extent && extent->rows == rows && extent->columns == columns &&
               (extent->batch == 1 || extent->batch == sizes.batch)) {
      return rows;
    }
  }
  return 0;
}

// The sizes with K as this tensor stores it. The setting `k` lets each tensor have padding.
Sizes AsStored(const Case& input, const Slot& slot, Sizes sizes) {
  if (!input.settings.Has(key::kK) || slot.side == Side::kOutput) return sizes;
  if (const std::optional<Extent> extent = ExtentOf(slot)) {
    sizes.k = std::max(sizes.k, extent->columns * slot.elements_per_column());
    return sizes;
  }
  for (const int64_t multiple : {1, 32, 64, 128, 256, 512}) {
    Sizes padded = sizes;
    padded.k = CeilDiv(sizes.k, multiple) * multiple;
    if (FittingRows(slot, padded) != 0) return padded;
  }
  return sizes;
}

// `out` or `acc` as [L or 1, M, N or more]; none if it does not fit. A dimension of 1 may be left
// out of a matrix-vector product.
std::optional<Tensor> AsOutput(const Slot& slot, const Sizes& sizes) {
  Tensor view = slot.tensor;
  const auto insert = [&](int dimension) {
    view.shape.insert(view.shape.begin() + dimension, 1);
    view.strides.insert(view.strides.begin() + dimension, 0);
  };
  if (view.rank() == 1) insert(sizes.n == 1 ? 1 : 0);
  if (view.rank() == 2)
    insert(sizes.batch > 1 && view.shape == Shape{sizes.batch, sizes.m} && sizes.n == 1 ? 2 : 0);
  const bool fits = view.rank() == 3 &&
                    (view.shape[0] == sizes.batch || (view.shape[0] == 1 && slot.name == "acc")) &&
                    view.shape[1] == sizes.m &&
                    (view.shape[2] == sizes.n || view.shape[2] == sizes.b_rows);
  return fits ? std::optional(view) : std::nullopt;
}

std::string ShapeText(const Case& input, const Sizes& sizes, int64_t rows, int64_t columns) {
  if (!sizes.batched) return ToString({rows, columns});
  return input.settings.Get(key::kBatchAxis) == BatchAxis::kLast
             ? ToString({rows, columns, sizes.batch})
             : ToString({sizes.batch, rows, columns});
}

// What would fit, as the end of a sentence.
std::string Needs(const Case& input, const Slot& slot, const Sizes& sizes) {
  if (slot.side == Side::kOutput) {
    return fmt::format("the product of A and B has the shape {}",
                       ShapeText(input, sizes, sizes.m, sizes.n));
  }
  const int64_t rows = slot.side == Side::kA ? sizes.m : sizes.b_rows;
  const int64_t columns = sizes.k / slot.elements_per_column();
  std::string need;
  if (slot.six_dimensional()) {
    need = ToString({32, 4, (rows + 127) / 128, 4, (columns + 3) / 4, sizes.batch});
  } else if (slot.plain()) {
    const int64_t shown = slot.tensor.dtype == DType::kF4 ? 2 : 1;
    need = slot.transposed() ? ShapeText(input, sizes, columns, rows * shown)
                             : ShapeText(input, sizes, rows, columns * shown);
  } else if (rows > 0 && Fits(*slot.layout, rows, columns)) {
    need = fmt::format("{} bytes", Place(*slot.layout, rows, columns).batch_stride *
                                       slot.item_bytes() * sizes.batch);
  } else {
    need = fmt::format("whole tiles of {} rows by {} columns", slot.layout->rows.of,
                       slot.layout->columns.of);
  }
  const std::string packing = slot.holds_scales
                                  ? fmt::format(" (one scale per {} values)", slot.format.block)
                              : slot.elements_per_column() == 2 && slot.tensor.dtype != DType::kF4
                                  ? " (two values to a byte)"
                                  : "";
  return fmt::format(
      "{} with {} rows and K = {} needs {}{} in {}", slot.format.name, rows, sizes.k, need, packing,
      slot.six_dimensional() ? "the 6-D view" : fmt::format("the {} layout", slot.layout->name));
}

Matrix Strided(const Tensor& view) {
  return {view,
          {StridedAxis(view.shape[1], view.strides[1]), StridedAxis(view.shape[2], view.strides[2]),
           view.shape[0] == 1 ? 0 : view.strides[0]}};
}

}  // namespace

std::vector<std::string> BranchNames(const Case& input) {
  if (input.tensors.contains("b1") || input.tensors.contains("b2")) return {"b1", "b2"};
  return {"b"};
}

Tensor BatchFirst(const Case& input, const Tensor& tensor) {
  const bool last = input.settings.Get(key::kBatchAxis) == BatchAxis::kLast && tensor.rank() == 3;
  return last ? Permute(tensor, {2, 0, 1}) : tensor;
}

Sizes Fit(const Case& input, const Formats& formats) {
  const std::vector<Slot> slots = SlotsOf(input, formats);
  int accepted = 0;
  const auto misfit = [&](const Slot& slot, const std::string& reason) {
    return Misfit(fmt::format("\"{}\" is {}, but {}.", slot.name,
                              Describe(input.tensors.at(slot.name)), reason),
                  accepted, slot.side == Side::kOutput ? "" : slot.name);
  };
  for (const Slot& slot : slots) {
    if (slot.tensor.items() == 0)
      throw misfit(slot, "a product needs at least one row and one column");
    if (slot.plain() && !slot.holds_scales && !ExtentOf(slot)) {
      throw misfit(slot, "it must be a matrix or a batch of matrices, with 2 or 3 dimensions");
    }
  }
  const Sizes sizes = Guess(input, slots);
  for (const Slot& slot : slots) {
    if (slot.side == Side::kOutput) {
      if (!AsOutput(slot, sizes)) throw misfit(slot, Needs(input, slot, sizes));
    } else if (slot.format.scaled() && sizes.k % slot.format.block != 0) {
      throw misfit(slot, fmt::format("{} needs a K that is a multiple of {}, not {}",
                                     slot.format.name, slot.format.block, sizes.k));
    } else if (FittingRows(slot, AsStored(input, slot, sizes)) == 0) {
      throw misfit(slot, Needs(input, slot, sizes));
    } else if (slot.side == Side::kB && sizes.n > sizes.b_rows) {
      throw misfit(slot, fmt::format("the setting n = {} asks for more than its {} rows", sizes.n,
                                     sizes.b_rows));
    }
    ++accepted;
  }
  return sizes;
}

Matrix LocateTensor(const Case& input, const Formats& formats, const Sizes& sizes,
                    const std::string& name) {
  const std::vector<Slot> slots = SlotsOf(input, formats);
  const Slot& slot = *std::ranges::find(slots, name, &Slot::name);
  if (slot.side == Side::kOutput) return Strided(AsOutput(slot, sizes).value());
  Tensor tensor = slot.tensor;
  if (slot.six_dimensional()) {
    Placement placement = PlaceSixDimensionalView(tensor).value();
    if (tensor.shape[5] == 1) placement.batch_stride = 0;
    return {tensor, placement};
  }
  const DType dtype = DTypeOf(slot.holds_scales ? slot.format.scale : slot.format.element);
  const Sizes stored = AsStored(input, slot, sizes);
  const int64_t rows = FittingRows(slot, stored);
  const int64_t columns = stored.k / slot.elements_per_column();
  if (slot.plain()) {
    Shape shape = tensor.shape;
    shape.back() *= tensor.item_bytes() / slot.item_bytes();
    if (shape != tensor.shape) tensor = Reinterpret(tensor, dtype, shape);
    const bool swapped = slot.transposed() && tensor.rank() > 1;
    tensor.shape.insert(tensor.shape.begin(), 3 - shape.size(), 1);
    tensor.strides.insert(tensor.strides.begin(), 3 - shape.size(), 0);
    return Strided(swapped ? Permute(tensor, {0, 2, 1}) : tensor);
  }
  tensor = Reinterpret(tensor, dtype, {tensor.byte_count() / slot.item_bytes()});
  Placement placement = Place(*slot.layout, rows, columns);
  const int64_t matrices = tensor.items() / placement.batch_stride;
  if (slot.layout->moves_bits) {
    tensor.RequireOnHost();
    return Strided(FromLayout(tensor, *slot.layout, {matrices, rows, columns}));
  }
  if (matrices == 1) placement.batch_stride = 0;
  return {tensor, placement};
}

}  // namespace fpemu::cases
