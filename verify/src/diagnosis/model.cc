#include "diagnosis/model.h"

#include <algorithm>

#include "fpemu/emu/arithmetic.h"
#include "fpemu/formats/layout.h"

namespace fpemu::diagnosis {
namespace {

// The memory that would hold a matrix in some layout. Nothing is copied: each offset is mapped to
// an item of the case's own tensor.
class Buffer {
 public:
  Buffer(const Stored& stored, const Layout& layout)
      : stored_(stored),
        digits_(Digits(layout, stored.rows, stored.columns)),
        bytes_(stored.matrix.tensor.item_bytes()) {
    const Placement placement = Place(layout, stored.rows, stored.columns);
    const Placement& actual = stored.matrix.placement;
    size_ = placement.batch_stride;
    own_ = &layout == stored.layout;
    direct_ = own_ && placement.row == actual.row && placement.column == actual.column &&
              (stored.batches == 1 || actual.batch_stride == size_);
  }

  int64_t end() const { return size_ * stored_.batches; }

  uint32_t operator[](int64_t offset) const {
    if (direct_) return LoadItem(stored_.matrix.tensor.data + offset * bytes_, bytes_);
    int64_t index[2] = {};
    int64_t rest = offset % size_;
    for (const Digit& digit : digits_) {
      index[digit.of_row ? 0 : 1] += rest / digit.stride * digit.step;
      rest %= digit.stride;
    }
    const bool padding = index[0] >= stored_.rows || index[1] >= stored_.columns;
    return padding && !own_ ? 0 : stored_.matrix.At(offset / size_, index[0], index[1]);
  }

 private:
  Stored stored_;
  std::vector<Digit> digits_;
  int bytes_;
  int64_t size_;
  bool own_;
  bool direct_;
};

Stored StoredOf(const Case& input, const Problem& problem, const std::string& name,
                const Matrix& matrix, int64_t rows, int64_t columns) {
  const Layout* layout = &input.settings.LayoutOf(LayoutKey(name));
  if (name.starts_with("sf") && PlaceSixDimensionalView(matrix.tensor))
    layout = &FindLayout("blocked_128x4");
  // Resolve has undone a layout that moves bits.
  if (layout->moves_bits) layout = &FindLayout("linear");
  if (input.settings.Has(key::kARecipe) && name.ends_with('a')) layout = nullptr;
  // B may have more rows than count.
  int64_t held = 1;
  for (int i = 0; i < matrix.placement.row.rank; ++i) held *= matrix.placement.row.modes[i].shape;
  if (layout != nullptr && held != Padded(layout->rows, rows)) rows = held;
  return {name, matrix, layout, matrix.placement.batch_stride == 0 ? 1 : problem.batch,
          rows, columns};
}

}  // namespace

RowSource Stored::Read(const Layout& written, const Placement& read, int64_t wrap) const {
  const int64_t batch_stride = batches == 1 ? 0 : read.batch_stride;
  return [buffer = std::make_shared<Buffer>(*this, written), read, batch_stride, wrap](
             int64_t batch, int64_t row, std::span<uint32_t> items) {
    const Mode fastest = read.column.modes[0];
    const int64_t run = read.column.rank > 1 ? fastest.shape : std::ssize(items);
    const int64_t start = batch * batch_stride + read.row.Offset(row);
    const int64_t mask = wrap - 1;
    const int64_t end = buffer->end();
    bool inside = true;
    for (int64_t first = 0; first < std::ssize(items); first += run) {
      int64_t offset = start + read.column.Offset(first);
      for (int64_t c = first; c < std::min(first + run, std::ssize(items));
           ++c, offset += fastest.stride) {
        inside &= (offset & mask) < end;
        items[c] = (offset & mask) < end ? (*buffer)[offset & mask] : 0;
      }
    }
    return inside;
  };
}

RowSource Stored::ReadRightly() const {
  Stored held = *this;
  if (layout == nullptr) held.layout = &FindLayout("linear");
  return held.Read(*held.layout, Place(*held.layout, rows, columns));
}

Model::Model(const Case& input)
    : problem(Resolve(input)),
      settings(input.settings),
      arithmetic(ArithmeticOf(input)),
      depth(problem.k) {
  problem.scale_a = problem.scale_b = std::nullopt;  // faults change alpha as a whole
  for (size_t i = 0; i <= problem.branches.size(); ++i) {
    const Operand& given = i == 0 ? problem.a : problem.branches[i - 1].b;
    const std::string name = i == 0 ? "a" : !problem.dual() ? "b" : i == 1 ? "b1" : "b2";
    const int64_t rows = i == 0 ? problem.m : problem.n;
    OperandModel operand = {.format = given.format, .untouched = given};
    operand.stored_codes = StoredOf(input, problem, name, given.codes, rows,
                                    problem.k / given.format.elements_per_item());
    operand.codes = operand.stored_codes.ReadRightly();
    if (given.format.scaled()) {
      operand.stored_scales =
          StoredOf(input, problem, "sf" + name, given.scales, rows, problem.k / given.format.block);
      operand.scales = operand.stored_scales.ReadRightly();
    }
    if (const std::optional<FloatScales>& scales = given.float_scales) {
      operand.float_block = scales->block;
      operand.float_scale = [own = *scales, last = problem.k - 1](int64_t batch, int64_t row,
                                                                  int64_t k) {
        return own.At(batch, row, std::min(k, last));
      };
    }
    operands.push_back(std::make_shared<OperandModel>(operand));
  }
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

std::vector<uint32_t> Model::Codes(size_t index, int64_t batch, int64_t row, bool& known) const {
  const OperandModel& operand = *operands[index];
  const int per_item = operand.format.elements_per_item();
  std::vector<uint32_t> codes(depth);
  const int64_t items = (masks_data ? problem.k : depth) / per_item;
  known &= operand.codes(batch, row, std::span(codes).first(items));
  for (int64_t i = items - 1; per_item == 2 && i >= 0; --i) {
    codes[2 * i + 1] = codes[i] >> 4;
    codes[2 * i] = codes[i] & 15;
  }
  const auto period = std::ssize(operand.order);
  std::vector<uint32_t> group(period);
  for (int64_t first = 0; period > 0 && first + period <= depth; first += period) {
    std::copy_n(codes.begin() + first, period, group.begin());
    for (int64_t i = 0; i < period; ++i)
      codes[first + i] = operand.order[i] < 0 ? 0 : group[operand.order[i]];
  }
  return codes;
}

std::vector<uint32_t> Model::ScaleCodes(size_t index, int64_t batch, int64_t row,
                                        bool& known) const {
  const OperandModel& operand = *operands[index];
  int64_t blocks = depth / operand.format.block;
  for (int64_t k = 0; operand.block_of && k < depth; k += operand.block_run)
    blocks = std::max(blocks, operand.block_of(k) + 1);
  std::vector<uint32_t> scales(blocks);
  known &= operand.scales(batch, row, scales);
  return scales;
}

ModelRow Model::Row(size_t index, int64_t batch, int64_t r) const {
  const OperandModel& operand = *operands[index];
  const BlockFormat format = operand.format;
  ModelRow row;
  row.codes = Codes(index, batch, r, row.known);
  row.scales.assign(depth, 1);
  if (format.scaled()) {
    const std::vector<uint32_t> codes = ScaleCodes(index, batch, r, row.known);
    const int run = operand.block_of ? operand.block_run : format.block;
    for (int64_t k = 0, block = 0; k < depth; k += run, ++block) {
      const uint32_t code = codes[operand.block_of ? operand.block_of(k) : block];
      std::fill_n(
          row.scales.begin() + k, run,
          operand.scale_values.empty() ? Decode(format.scale, code) : operand.scale_values[code]);
    }
  }
  for (int64_t k = 0; operand.float_scale && k < depth; k += operand.float_block) {
    std::fill_n(row.scales.begin() + k, std::min(operand.float_block, depth - k),
                operand.float_scale(batch, r, k));
  }
  for (int64_t k = 0; index == 0 && k < std::min<int64_t>(depth, std::ssize(weights) * kGranule);
       ++k) {
    row.scales[k] = weights[k / kGranule] == 0 ? 0 : row.scales[k] * weights[k / kGranule];
  }
  std::vector<double> table = operand.element_values;
  const uint32_t codes = format.item_bytes() == 1 ? 1U << CodeBits(format.element) : 0;
  for (auto code = static_cast<uint32_t>(table.size()); code < codes; ++code)
    table.push_back(Decode(format.element, code));
  row.values.resize(depth);
  for (int64_t k = 0; k < depth; ++k) {
    row.values[k] =
        (codes > 0 ? table[row.codes[k] & (codes - 1)] : Decode(format.element, row.codes[k])) *
        row.scales[k];
  }
  return row;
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
