#include "case/float_scales.h"

#include <algorithm>

#include "case/fit.h"
#include "fpemu/formats/advice.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/layout.h"
#include "fpemu/formats/recipe.h"

namespace fpemu::cases {
namespace {

constexpr int64_t kUsualBlock = 128;

// How many rows and columns of an operand share a scale, and how many scales that makes.
struct Tiling {
  int64_t rows;
  int64_t columns;
  Shape shape;  // [batch or 1, tiles down, tiles across]
};

std::vector<std::string> ScaledOperands(const Case& input) {
  std::vector<std::string> names = BranchNames(input);
  names.insert(names.begin(), "a");
  std::erase_if(names, [&](const std::string& name) { return !HasFloatScales(input, name); });
  return names;
}

bool IsPlain(const Layout& layout) { return layout.use == LayoutUse::kAny; }

// The tilings that a tensor may have, the usual ones first.
std::vector<std::pair<int64_t, int64_t>> Tiles(std::optional<Scaling> declared) {
  std::vector<std::pair<int64_t, int64_t>> tiles = {
      {kWhole, kWhole}, {1, kWhole}, {1, kUsualBlock}, {kUsualBlock, kUsualBlock}};
  if (declared) return {tiles[static_cast<size_t>(*declared)]};
  for (const int64_t block : {64, 32, 256}) tiles.insert(tiles.end(), {{1, block}, {block, block}});
  return tiles;
}

// One operand's scales.
class ScaleTensor {
 public:
  ScaleTensor(const Case& input, const std::string& operand, const Sizes& sizes)
      : name_("sf" + operand),
        given_(input.tensors.at(name_)),
        layout_(input.settings.LayoutOf(LayoutKey(name_))),
        view_(BatchFirst(input, given_)),
        rows_(operand == "a" ? sizes.m : sizes.b_rows),
        sizes_(sizes) {
    if (layout_.name == "transposed" && view_.rank() > 1) view_ = Transposed(view_);
    const Key<Scaling> scaling = operand == "a" ? key::kAScaling : key::kBScaling;
    for (const auto& [rows, columns] : Tiles(input.settings.Get(scaling))) {
      for (const int64_t batch : {int64_t{1}, sizes.batch}) {
        tiling_ = {rows, columns, {batch, CeilDiv(rows_, rows), CeilDiv(sizes.k, columns)}};
        if (Fits()) return;
      }
    }
    FailToFit(input.settings.Has(scaling) ? scaling.name : "");
  }

  bool changes_along_k() const { return tiling_.shape[2] > 1; }
  int64_t block() const { return tiling_.columns; }
  int64_t rows() const { return tiling_.rows; }

  // F32, with a row for each row of the operand.
  Matrix Read() const {
    const Shape& shape = tiling_.shape;
    Tensor tensor = view_;
    if (!IsPlain(layout_) || packed()) {
      tensor = Reinterpret(view_, bytes() ? DType::kU8 : view_.dtype,
                           {view_.byte_count() / (bytes() ? 1 : view_.item_bytes())});
      tensor = IsPlain(layout_)
                   ? Narrow(Reinterpret(tensor, DType::kU8,
                                        {shape[0], shape[1], 4 * CeilDiv(shape[2], 4)}),
                            2, 0, shape[2])
                   : FromLayout(tensor, layout_, shape);
    }
    if (bytes()) tensor.dtype = DType::kE8M0;
    const std::vector<double> values = Values(tensor);
    const NewTensor spread(DType::kF32, {shape[0], rows_, shape[2]});
    for (int64_t line = 0; line < shape[0] * rows_; ++line) {
      const int64_t tile = line / rows_ * shape[1] + line % rows_ / tiling_.rows;
      std::copy_n(&values[tile * shape[2]], shape[2], spread.as<float>() + line * shape[2]);
    }
    Placement placement = RowMajor(rows_, shape[2]);
    if (shape[0] == 1) placement.batch_stride = 0;
    if (shape[1] == 1) placement.row = StridedAxis(rows_, 0);
    if (shape[2] == 1) placement.column = StridedAxis(CeilDiv(sizes_.k, 32), 0);
    return {spread.tensor, placement};
  }

 private:
  // DeepGEMM keeps four e8m0 scales in each int32.
  bool packed() const { return given_.dtype == DType::kI32; }
  bool bytes() const { return packed() || given_.item_bytes() == 1; }

  bool Fits() const {
    const auto [batch, down, across] =
        std::array{tiling_.shape[0], tiling_.shape[1], tiling_.shape[2]};
    if (!IsPlain(layout_)) {
      return tiling_.columns != kWhole && fpemu::Fits(layout_, down, across) &&
             ItemCount(StoredShape(layout_, tiling_.shape)) ==
                 (bytes() ? view_.byte_count() : view_.items());
    }
    if (packed() && tiling_.columns == kWhole) return false;
    const int64_t stored = packed() ? CeilDiv(across, 4) : across;
    if (view_.shape == Shape{batch, down, stored}) return true;
    if (view_.items() == 1) return batch * down * stored == 1;
    if (batch == 1 && view_.shape == Shape{down, stored}) return true;
    // Numbers for whole tensors or rows may come as a vector, upright or flat.
    const auto lengths = [](Shape shape) {
      std::erase(shape, 1);
      return shape;
    };
    const bool is_block_row = view_.rank() == 2 && view_.shape[0] == 1 && down > 1 &&
                              down == CeilDiv(sizes_.k, kUsualBlock);
    return tiling_.columns == kWhole && !is_block_row &&
           lengths(view_.shape) == lengths({batch, down});
  }

  [[noreturn]] void FailToFit(std::string_view declared) const {
    const int64_t across = CeilDiv(sizes_.k, kUsualBlock);
    const int64_t down = CeilDiv(rows_, kUsualBlock);
    const bool flipped = view_.rank() > 1 && view_.shape.end()[-2] == across &&
                         (view_.shape.back() == rows_ || view_.shape.back() == down);
    std::string remedy;
    if (!declared.empty()) remedy = fmt::format(" Check {}.", advice::Option(declared));
    if (flipped) {
      remedy = fmt::format(
          " It would fit with {}.",
          advice::Option(LayoutKey(name_), layout_.name == "transposed" ? "linear" : "transposed"));
    }
    Fail(
        "\"{}\" is {}, but float scales for {} rows and K = {} are one number, {} for each row, {} "
        "for each 1 x 128, or {} for each 128 x 128{}.{}",
        name_, Describe(given_), rows_, sizes_.k, ToString({rows_, 1}), ToString({rows_, across}),
        ToString({down, across}),
        layout_.name == "linear" ? "" : fmt::format(", before the layout {}", layout_.name),
        remedy);
  }

  std::string name_;
  Tensor given_;
  const Layout& layout_;
  Tensor view_;
  int64_t rows_;
  Sizes sizes_;
  Tiling tiling_ = {};
};

// A scale for each row of A or of B, as a matrix that is indexed as the output is.
Matrix OverOutputs(Matrix scales, bool of_a, const Problem& problem) {
  const int64_t stride = scales.placement.row.modes[0].stride;
  scales.placement.row = StridedAxis(problem.m, of_a ? stride : 0);
  scales.placement.column = StridedAxis(problem.n, of_a ? 0 : stride);
  return scales;
}

// What is broadcast in both factors stays so.
std::optional<Matrix> Times(const std::optional<Matrix>& x, const std::optional<Matrix>& y,
                            const Problem& problem) {
  if (!x || !y) return x ? x : y;
  const Placement& p = x->placement;
  const Placement& q = y->placement;
  const int64_t batches = p.batch_stride + q.batch_stride == 0 ? 1 : problem.batch;
  const int64_t rows = p.row.modes[0].stride + q.row.modes[0].stride == 0 ? 1 : problem.m;
  const int64_t columns = p.column.modes[0].stride + q.column.modes[0].stride == 0 ? 1 : problem.n;
  const NewTensor product(DType::kF32, {batches, rows, columns});
  auto* to = product.as<float>();
  for (int64_t line = 0; line < batches * rows; ++line) {
    const auto [batch, row] = std::div(line, rows);
    for (int64_t c = 0; c < columns; ++c) {
      *to++ =
          std::bit_cast<float>(x->At(batch, row, c)) * std::bit_cast<float>(y->At(batch, row, c));
    }
  }
  return Matrix{product.tensor,
                {StridedAxis(problem.m, rows == 1 ? 0 : columns),
                 StridedAxis(problem.n, columns == 1 ? 0 : 1), batches == 1 ? 0 : rows * columns}};
}

}  // namespace

bool HasFloatScales(const Case& input, const std::string& operand) {
  const auto data = input.tensors.find(operand);
  const auto scales = input.tensors.find("sf" + operand);
  if (data == input.tensors.end() || scales == input.tensors.end()) return false;
  const std::optional<BlockFormat> declared = input.settings.Get(FormatKey(operand));
  const DType codes = data->second.dtype;
  const bool plain = codes != DType::kF4 && codes != DType::kU8 && data->second.item_bytes() == 1;
  if (declared ? declared->scaled() : !plain) return false;

  const DTypeInfo& type = Info(scales->second.dtype);
  const Layout& layout = input.settings.LayoutOf(LayoutKey("sf" + operand));
  if ((!type.is_integer && type.item_bytes > 1) || layout.use == LayoutUse::kFloatScales)
    return true;
  // e8m0 bytes are MX scales if there are enough of them for that.
  const bool e8m0 =
      type.dtype == DType::kE8M0 || type.dtype == DType::kU8 || type.dtype == DType::kI32;
  return e8m0 && IsPlain(layout) && 32 * scales->second.byte_count() < data->second.items();
}

Case WithoutFloatScales(Case input) {
  for (const std::string& operand : ScaledOperands(input)) {
    input.tensors.erase("sf" + operand);
    input.settings.Erase(LayoutKey("sf" + operand));
  }
  return input;
}

void CheckFloatScales(const Case& input, const Sizes& sizes) {
  for (const std::string& operand : ScaledOperands(input)) ScaleTensor(input, operand, sizes);
  for (const std::string& operand : {std::string("a"), BranchNames(input).front()}) {
    const Key<Scaling> scaling = operand == "a" ? key::kAScaling : key::kBScaling;
    if (input.settings.Has(scaling) && !HasFloatScales(input, operand))
      Fail("{} describes float scales, but \"sf{}\" holds none.", scaling.name, operand);
  }
}

void AddFloatScales(const Case& input, const Sizes& sizes, Problem& problem) {
  std::map<std::string, ScaleTensor> scales;
  int64_t block = 0;
  for (const std::string& operand : ScaledOperands(input)) {
    const ScaleTensor& own = scales.try_emplace(operand, input, operand, sizes).first->second;
    if (own.changes_along_k()) block = own.block();
  }
  const auto take = [&](const std::string& name, Operand& operand) -> std::optional<Matrix> {
    if (!scales.contains(name)) return std::nullopt;
    const ScaleTensor& own = scales.at(name);
    if (block == 0) return OverOutputs(own.Read(), name == "a", problem);
    operand.float_scales = {own.Read(), own.changes_along_k() ? own.block() : block, own.rows()};
    return std::nullopt;
  };

  const std::optional<Matrix> of_a = take("a", problem.a);
  const std::vector<std::string> names = BranchNames(input);
  for (size_t i = 0; i < names.size(); ++i) {
    const std::optional<Matrix> of_b = take(names[i], problem.branches[i].b);
    if (problem.acc && (of_a || of_b)) {
      Fail(
          "scales for whole tensors or rows multiply the finished sum, so they would multiply "
          "\"acc\" too. If the kernel adds it afterwards, give it as \"bias\".");
    }
    std::optional<Matrix>& alpha = problem.dual() ? problem.branches[i].alpha : problem.alpha;
    if (of_a && of_b && !alpha && !problem.dual()) {
      problem.scale_a = of_a;
      problem.scale_b = of_b;
    }
    alpha = Times(Times(of_a, of_b, problem), alpha, problem);
  }
}

}  // namespace fpemu::cases
