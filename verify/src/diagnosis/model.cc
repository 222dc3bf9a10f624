#include "diagnosis/model.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "fpemu/emu/arithmetic.h"
#include "fpemu/formats/layout.h"

namespace fpemu::diagnosis {
namespace {

// Empty for a format of 32 bits.
const std::vector<double>& TableOf(const FloatFormat& format) {
  static std::mutex mutex;
  static std::map<std::string_view, std::vector<double>> tables;
  const std::scoped_lock lock(mutex);
  std::vector<double>& table = tables[format.name];
  const int bits = format == kUE4M3 ? 8 : CodeBits(format);
  for (auto code = static_cast<uint32_t>(table.size()); bits <= 16 && code < 1U << bits; ++code)
    table.push_back(Decode(format, code));
  return table;
}

int64_t BatchesOf(const Matrix& matrix, const Problem& problem) {
  return matrix.placement.batch_stride == 0 ? 1 : problem.batch;
}

Stored StoredOf(const Case& input, const Problem& problem, const std::string& name,
                const Matrix& matrix, int64_t rows, int64_t columns, const Siblings& siblings) {
  const bool scales = name.starts_with("sf");
  const bool in_memory = !input.settings.Has(key::kARecipe) || !name.ends_with('a');
  const Layout* layout = &input.settings.LayoutOf(LayoutKey(name));
  if (scales && PlaceSixDimensionalView(matrix.tensor)) layout = &FindLayout("blocked_128x4");
  // Resolve has undone a layout that moves bits.
  if (layout->moves_bits || !in_memory) layout = &FindLayout("linear");
  // B may have more rows than count.
  int64_t held = 1;
  for (int i = 0; i < matrix.placement.row.rank; ++i) held *= matrix.placement.row.modes[i].shape;
  if (in_memory && held != Padded(layout->rows, rows)) rows = held;
  const bool bytes = matrix.tensor.item_bytes() == 1;
  const LayoutUse use = !bytes ? LayoutUse::kAny : scales ? LayoutUse::kScales : LayoutUse::kData;
  const rules::Index size = {BatchesOf(matrix, problem), rows, columns};
  const Placement& actual = matrix.placement;
  const rules::Index strides = {actual.batch_stride, actual.row.Offset(1), actual.column.Offset(1)};
  // A view shows the kernel's own memory. A contiguous copy of one shows only the declared layout.
  const bool is_view =
      in_memory && layout->use == LayoutUse::kAny && actual.row.rank == 1 &&
      actual.column.rank == 1 && !input.tensors.at(name).is_contiguous() && rows > 1 &&
      columns > 1 && rules::Site::Admits(size, strides) &&
      strides != rules::Index{size[rules::kBatch] > 1 ? rows * columns : strides[0], columns, 1};
  rules::Site site = is_view ? rules::Site(size, strides, use) : rules::Site(size, *layout, use);
  const bool packed = !scales && columns != problem.k;
  site.nouns[rules::kColumn] = scales ? "block" : packed ? "byte" : "element";
  site.unit = bytes ? "bytes" : "elements";
  Stored stored(name, matrix, std::move(site), true, in_memory ? siblings : Siblings());
  stored.in_memory = in_memory;
  return stored;
}

// Resolve has given each row its own float scales. This has them once for each tile again.
Stored StoredFloats(const Case& input, const Problem& problem, const std::string& name,
                    const FloatScales& scales, int64_t rows) {
  Matrix matrix = scales.values;
  const bool in_memory =
      input.tensors.contains(name) && matrix.placement.column.modes[0].stride != 0;
  const int64_t tile_rows = in_memory ? std::min(scales.rows, rows) : 1;
  matrix.placement.row.modes[0].stride *= tile_rows;
  rules::Site site(
      {BatchesOf(matrix, problem), CeilDiv(rows, tile_rows), CeilDiv(problem.k, scales.block)},
      in_memory ? input.settings.LayoutOf(LayoutKey(name)) : FindLayout("linear"),
      LayoutUse::kFloatScales);
  site.nouns = {"batch", tile_rows > 1 ? "row tile" : "row", "block"};
  site.unit = "scales";
  Stored stored(name, matrix, std::move(site), false);
  stored.tile_rows = tile_rows;
  stored.in_memory = in_memory;
  return stored;
}

void AddFactor(const Problem& problem, const std::string& name, const std::optional<Matrix>& values,
               std::vector<Factor>& factors) {
  if (!values) return;
  const Placement& placement = values->placement;
  const bool of_a = placement.row.modes[0].stride != 0 && problem.m > 1;
  const bool of_b = placement.column.modes[0].stride != 0 && problem.n > 1;
  if (of_a == of_b) return;
  rules::Site site({BatchesOf(*values, problem), of_a ? problem.m : problem.n, 1},
                   FindLayout("linear"), LayoutUse::kAny);
  site.nouns[rules::kRow] = of_a ? "row" : "column";
  site.unit = "";
  const Matrix vector = {values->tensor,
                         {of_a ? placement.row : placement.column, {}, placement.batch_stride}};
  factors.push_back({{name, vector, std::move(site), false}, of_a, name == "bias"});
  factors.back().stored.in_memory = true;
}

ModelRow RowOf(const Model& model, const OperandModel& operand, int64_t batch, int64_t r) {
  const int64_t depth = model.depth;
  ModelRow row;
  row.codes = model.Codes(operand, batch, r, row.known);
  row.elements.resize(depth);
  std::ranges::transform(
      row.codes, row.elements.begin(),
      [&values = operand.ElementValues()](uint32_t code) { return ValueOf(values, code); });
  row.scales.assign(depth, 1);
  if (const int64_t block = operand.scale_block(); block != 0) {
    const std::vector<uint32_t> codes = model.ScaleCodes(operand, batch, r, row.known);
    std::vector<uint32_t> stale(operand.stale_scales ? codes.size() : 0);
    if (operand.stale_scales) row.known &= operand.stale_scales(batch, r, stale);
    const std::vector<double>& values = operand.ScaleValues();
    const int64_t run = operand.block_of ? operand.block_run : block;
    for (int64_t k = 0, i = 0; k < depth; k += run, ++i) {
      const int64_t own = operand.block_of ? operand.block_of(k) : i;
      std::fill_n(row.scales.begin() + k, std::min(run, depth - k),
                  ValueOf(values, codes[own]) * (stale.empty() ? 1 : ValueOf(values, stale[own])));
    }
  }
  if (!operand.elsewhere) return row;
  const ModelRow other = RowOf(model, *operand.elsewhere, batch, r);
  for (int64_t k = 0; k < depth; ++k) {
    if (operand.along_k.Has(k)) continue;
    row.codes[k] = other.codes[k];
    row.elements[k] = other.elements[k];
    row.scales[k] = other.scales[k];
  }
  return row;
}

}  // namespace

const std::vector<double>& OperandModel::ElementValues() const {
  return element_values.empty() ? TableOf(format.element) : element_values;
}

const std::vector<double>& OperandModel::ScaleValues() const {
  return scale_values.empty() ? TableOf(format.scaled() ? format.scale : kF32) : scale_values;
}

OperandModel OperandOf(const Case& input, const Problem& problem, size_t index,
                       const Siblings& siblings) {
  const Operand& given = index == 0 ? problem.a : problem.branches[index - 1].b;
  const std::string name = index == 0 ? "a" : !problem.dual() ? "b" : index == 1 ? "b1" : "b2";
  const int64_t rows = index == 0 ? problem.m : problem.n;
  OperandModel operand = {.format = given.format, .untouched = given};
  operand.stored_codes = StoredOf(input, problem, name, given.codes, rows,
                                  problem.k / given.format.elements_per_item(), siblings);
  operand.codes = operand.stored_codes.ReadRightly();
  if (given.format.scaled()) {
    operand.stored_scales = StoredOf(input, problem, "sf" + name, given.scales, rows,
                                     problem.k / given.format.block, siblings);
  } else if (given.float_scales) {
    operand.float_block = given.float_scales->block;
    operand.stored_scales = StoredFloats(input, problem, "sf" + name, *given.float_scales, rows);
  }
  if (operand.stored_scales.site()) operand.scales = operand.stored_scales.ReadRightly();
  return operand;
}

Model::Model(const Case& given, const Siblings& siblings)
    : input(std::make_shared<const Case>(given)),
      problem(Resolve(given)),
      settings(given.settings),
      arithmetic(ArithmeticOf(given)),
      depth(problem.k) {
  for (size_t i = 0; i <= problem.branches.size(); ++i)
    operands.push_back(std::make_shared<OperandModel>(OperandOf(given, problem, i, siblings)));
  AddFactor(problem, "sfa", problem.scale_a, factors);
  AddFactor(problem, "sfb", problem.scale_b, factors);
  if (!problem.scale_a) {
    const bool by_row = problem.alpha && problem.alpha->placement.row.modes[0].stride != 0;
    AddFactor(problem,
              given.tensors.contains("alpha") ? "alpha"
              : by_row                        ? "sfa"
                                              : "sfb",
              problem.alpha, factors);
  }
  AddFactor(problem, "bias", problem.bias, factors);
  if (problem.dual() || problem.activates) factors.clear();
  problem.scale_a = problem.scale_b = std::nullopt;  // faults change alpha as a whole
}

OperandModel& Model::Edit(size_t operand) {
  const auto copy = std::make_shared<OperandModel>(*operands[operand]);
  copy->untouched.reset();
  operands[operand] = copy;
  return *copy;
}

void Model::Adjust(const std::function<void(const Position&, EpilogueInputs&)>& change) {
  adjust = [before = adjust, change](const Position& at, EpilogueInputs& inputs) {
    if (before) before(at, inputs);
    change(at, inputs);
  };
}

std::vector<uint32_t> Model::Codes(const OperandModel& operand, int64_t batch, int64_t row,
                                   bool& known) const {
  const int per_item = operand.format.elements_per_item();
  std::vector<uint32_t> codes(depth);
  const int64_t items = (masks_data ? problem.k : depth) / per_item;
  std::vector<uint32_t> bytes(per_item == 2 ? items : 0);
  known &= operand.codes(batch, row, per_item == 2 ? bytes : std::span(codes).first(items));
  for (size_t i = 0; i < bytes.size(); ++i) {
    codes[2 * i] = bytes[i] & 15;
    codes[2 * i + 1] = bytes[i] >> 4;
  }
  const auto period = std::ssize(operand.order);
  if (period == 0) return codes;
  const std::vector<uint32_t> stored = codes;
  for (int64_t i = 0; i < period; ++i) {
    const int64_t source = operand.order[i];
    for (int64_t first = 0, end = depth - period; first <= end; first += period)
      codes[first + i] = source < 0 ? 0 : stored[first + source];
  }
  return codes;
}

std::vector<uint32_t> Model::ScaleCodes(const OperandModel& operand, int64_t batch, int64_t row,
                                        bool& known) const {
  int64_t blocks = CeilDiv(depth, operand.scale_block());
  for (int64_t k = 0; operand.block_of && k < depth; k += operand.block_run)
    blocks = std::max(blocks, operand.block_of(k) + 1);
  std::vector<uint32_t> scales(blocks);
  known &= operand.scales(batch, row, scales);
  return scales;
}

ModelRow Model::Row(size_t index, int64_t batch, int64_t r) const {
  ModelRow row = RowOf(*this, *operands[index], batch, r);
  for (int64_t k = 0; index == 0 && k < std::min<int64_t>(depth, std::ssize(weights) * kGranule);
       ++k) {
    row.scales[k] = weights[k / kGranule] == 0 ? 0 : row.scales[k] * weights[k / kGranule];
  }
  row.values.resize(depth);
  std::ranges::transform(row.elements, row.scales, row.values.begin(), std::multiplies());
  return row;
}

bool Model::Values(size_t index, int64_t batch, int64_t r, std::span<double> values) const {
  const OperandModel& operand = *operands[index];
  const std::vector<double>& table = operand.ElementValues();
  if (operand.block_of || operand.stale_scales || operand.elsewhere || table.empty() ||
      (index == 0 && !weights.empty())) {
    const ModelRow row = Row(index, batch, r);
    std::ranges::copy(row.values, values.begin());
    return row.known;
  }
  bool known = true;
  const std::vector<uint32_t> codes = Codes(operand, batch, r, known);
  const std::vector<uint32_t> scales =
      operand.scale_block() == 0 ? std::vector<uint32_t>() : ScaleCodes(operand, batch, r, known);
  const std::vector<double>& scale_values = operand.ScaleValues();
  const int64_t block = scales.empty() ? depth : operand.scale_block();
  const size_t mask = table.size() - 1;
  for (int64_t first = 0, i = 0; first < depth; first += block, ++i) {
    const double scale = scales.empty() ? 1 : ValueOf(scale_values, scales[i]);
    for (int64_t k = first, end = std::min(first + block, depth); k < end; ++k)
      values[k] = scale * table[codes[k] & mask];
  }
  return known;
}

EpilogueInputs Model::InputsAt(const Position& at) const {
  EpilogueInputs inputs = EpilogueInputsAt(problem, at.batch, at.row, at.column);
  if (adjust) adjust(at, inputs);
  return inputs;
}

Epilogue Model::epilogue() const {
  Epilogue epilogue = EpilogueOf(problem, arithmetic);
  epilogue.fused = arithmetic.fused_epilogue;  // a fault may bring an alpha that the case lacks
  return epilogue;
}

}  // namespace fpemu::diagnosis
