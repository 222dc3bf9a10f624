#include "checkpoint/geometry.h"

#include <algorithm>

namespace fpemu::checkpoint {
namespace {

bool FitsFormat(Weight& weight, StoredTensor& scales, const BlockFormat& format, bool known,
                bool swizzled) {
  const DType codes = weight.data.tensor.dtype;
  const bool as_bytes = codes == DType::kU8 && (known || format.element == kE2M1);
  if (!format.scaled() || (codes != DTypeOf(format.element) && !as_bytes)) return false;
  if (scales.tensor.dtype != DType::kU8 && scales.tensor.dtype != DTypeOf(format.scale))
    return false;
  Shape shape = weight.data.shape;
  if (weight.packing == Packing::kSixBits) {
    if (shape.back() % 3 != 0) return false;
    shape.back() = shape.back() / 3 * 4;
  }
  shape.back() *= format.elements_per_item();
  if (shape.back() % format.block != 0) return false;
  const Shape linear = ScalesShape(format, shape);
  if (swizzled) {
    const Layout& blocked = FindLayout("blocked_128x4");
    if (linear.size() < 2 || ItemCount(StoredShape(blocked, linear)) != scales.tensor.items())
      return false;
    scales.layout = &blocked;
    scales.shape = linear;
  }
  if (scales.shape != linear) return false;
  weight.shape = shape;
  weight.format = format;
  weight.scheme = SchemeOf(format);
  weight.type = format.name;
  return true;
}

int64_t TileCount(int64_t size, int64_t tile) { return tile == 0 ? 1 : (size + tile - 1) / tile; }

}  // namespace

bool FitBlocks(Weight& weight, const std::optional<BlockFormat>& known, bool swizzled) {
  if (weight.data.shape.empty() || !weight.scales) return false;
  StoredTensor& scales = *weight.scales;
  if (known) return FitsFormat(weight, scales, *known, true, swizzled);
  for (const BlockFormat& format : kBlockFormats) {
    if (CodeBits(format.element) != 6 && FitsFormat(weight, scales, format, false, swizzled))
      return true;
  }
  return false;
}

bool FitTiles(Weight& weight, const std::optional<Scheme>& declared) {
  const Shape& shape = weight.data.shape;
  const std::optional<FloatFormat>& element = Info(weight.data.tensor.dtype).format;
  if (!weight.scales || shape.size() < 2 || shape.size() > 3 || ItemCount(shape) == 0 || !element ||
      CodeBits(*element) != 8 || !element->is_signed || weight.data.layout != nullptr) {
    return false;
  }
  Tensor scales = weight.scales->tensor;
  if (scales.dtype == DType::kU8) scales.dtype = DType::kE8M0;
  if (!Info(scales.dtype).format || scales.dtype == DType::kF4) return false;

  Shape grid = scales.shape;
  const bool each_matrix = shape.size() == 3 && !grid.empty() && grid[0] == shape[0];
  if (each_matrix) grid.erase(grid.begin());
  if (grid.size() == 4 && grid[1] == 1 && grid[3] == 1) grid = {grid[0], grid[2]};  // ModelOpt's
  while (grid.size() > 2 && grid[0] == 1) grid.erase(grid.begin());
  if (grid.size() > 2 || ItemCount(grid) == 0) return false;
  grid.resize(2, 1);

  const int64_t rows = shape.end()[-2];
  const int64_t columns = shape.back();
  std::vector<std::pair<int64_t, int64_t>> tiles = {{0, 0}, {1, 0}, {128, 128}};
  if (rows % grid[0] == 0 && columns % grid[1] == 0)
    tiles.emplace_back(rows / grid[0], columns / grid[1]);
  if (declared) tiles.emplace(tiles.begin(), declared->rows, declared->columns);
  const auto tile = std::ranges::find_if(tiles, [&](const auto& size) {
    return grid == Shape{TileCount(rows, size.first), TileCount(columns, size.second)};
  });
  if (tile == tiles.end()) return false;

  const Scheme scheme{*element, tile->first, tile->second,
                      scales.dtype == DType::kE8M0 ? ScaleType::kE8M0 : ScaleType::kFloat};
  weight.shape = shape;
  weight.scheme = scheme;
  weight.type = Describe(scheme);
  weight.scales->shape = {each_matrix ? shape[0] : 1, grid[0], grid[1]};
  weight.scales->tensor = Reinterpret(scales, scales.dtype, weight.scales->shape);
  return true;
}

}  // namespace fpemu::checkpoint
