#include "operands.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "fpemu/formats/error.h"
#include "fpemu/gpu/cuda.h"

namespace fpemu::cuda {
namespace {

constexpr int64_t kPieceBytes = 16;

int64_t AddressOf(const void* data) { return std::bit_cast<intptr_t>(data); }

// The same axis with as few digits as possible.
std::vector<Mode> Simplified(const Axis& axis) {
  std::vector<Mode> modes;
  for (int i = 0; i < axis.rank; ++i) {
    const Mode& mode = axis.modes[i];
    if (mode.shape == 1 && (i + 1 < axis.rank || !modes.empty())) continue;
    if (!modes.empty() && mode.stride == modes.back().shape * modes.back().stride) {
      modes.back().shape *= mode.shape;
    } else {
      modes.push_back(mode);
    }
  }
  return modes;
}

bool IsPowerOfTwo(int64_t x) { return std::has_single_bit(static_cast<uint64_t>(x)); }
bool FitsStride(int64_t bytes) { return bytes <= std::numeric_limits<uint32_t>::max(); }

// None unless all rows are aligned to `run_bytes`.
std::optional<BitAxis> RowAxisOf(const Region& region, int64_t run_bytes) {
  const std::vector<Mode> modes = Simplified(region.placement.row);
  // HalfReader reads only the first digit.
  if (std::ssize(modes) > (region.item_bytes == 1 ? BitAxis::kDigits : 1)) return std::nullopt;
  BitAxis result;
  int shift = 0;
  for (size_t i = 0; i < modes.size(); ++i) {
    const int64_t shape = modes[i].shape;
    const int64_t stride = modes[i].stride * region.item_bytes;
    const bool last = i + 1 == modes.size();
    if (stride % run_bytes != 0 || !FitsStride(stride) || !(last || IsPowerOfTwo(shape))) {
      return std::nullopt;
    }
    result.digits[i] = {shift, last ? ~0U : static_cast<uint32_t>(shape - 1),
                        static_cast<uint32_t>(stride)};
    shift += std::countr_zero(static_cast<uint64_t>(shape));
  }
  return result;
}

// None unless the row consists of whole pieces of `run` items, each contiguous and aligned.
std::optional<PieceAxis> PieceAxisOf(const Region& region, int64_t run) {
  const Axis& axis = region.placement.column;
  const std::vector<Mode> modes = Simplified(axis);
  int64_t period = 1;
  for (const Mode& mode : std::span(modes).first(modes.size() - 1)) period *= mode.shape;
  // Rows of 16-bit numbers are read as wholly contiguous.
  if ((region.item_bytes == 1 ? 8 * run : 1) % period != 0 || region.columns % run != 0) {
    return std::nullopt;
  }
  for (int64_t i = 0; i < run; ++i) {
    if (axis.Offset(i) != i) return std::nullopt;
  }
  PieceAxis result;
  for (int bit = 0; bit < 4; ++bit) {
    const int64_t items = axis.Offset(run << bit);
    if (items % run != 0 || !FitsStride(items * region.item_bytes)) return std::nullopt;
    result.strides[bit] = items * region.item_bytes;
  }
  const bool near = FitsStride(axis.Offset(region.columns - 1) * region.item_bytes);
  return near ? std::optional(result) : std::nullopt;
}

// None unless lanes can read the region in aligned loads of `run_bytes`.
std::optional<View> ViewOf(const Region& region, int64_t run_bytes) {
  const int64_t batch_stride = region.placement.batch_stride * region.item_bytes;
  const std::optional<BitAxis> row = RowAxisOf(region, run_bytes);
  const std::optional<PieceAxis> pieces = PieceAxisOf(region, run_bytes / region.item_bytes);
  if (!row || !pieces || (AddressOf(region.data) | batch_stride) % run_bytes != 0) {
    return std::nullopt;
  }
  return View{region.data, batch_stride, region.first_row, *row, *pieces};
}

bool IsBroadcast(const Region& region) { return region.placement.batch_stride == 0; }

Region RowMajorCopy(Region region, bool broadcast, Scratch& scratch) {
  const int64_t pitch =
      CeilDiv(int64_t{region.columns} * region.item_bytes, kPieceBytes) * kPieceBytes;
  if (broadcast) region.batches = 1;
  auto* copy = scratch.Take<uint8_t>(pitch * region.rows * region.batches);
  Repack(region, copy, pitch, scratch.stream());
  region.data = copy;
  region.first_row = 0;
  region.columns = static_cast<int>(pitch / region.item_bytes);
  region.placement = RowMajor(region.rows, region.columns);
  if (broadcast) region.placement.batch_stride = 0;
  return region;
}

Region RegionOf(const Matrix& matrix, Range batches, Range rows, int64_t columns) {
  const int bytes = matrix.tensor.item_bytes();
  Placement placement = matrix.placement;
  const uint8_t* data = matrix.tensor.data + batches.first * placement.batch_stride * bytes;
  if (batches.count == 1) placement.batch_stride = 0;
  const Tensor& tensor = matrix.tensor;
  return {data,
          placement,
          bytes,
          static_cast<int>(batches.count),
          static_cast<int>(rows.first),
          static_cast<int>(rows.count),
          static_cast<int>(columns),
          (AddressOf(tensor.data) | ExtentInBytes(tensor)) % 4 == 0};
}

// The offsets in items of a box of the output.
template <typename T>
Strided<T> StridedOf(const Placement& placement) {
  if (placement.row.rank != 1 || placement.column.rank != 1) {
    Fail("on CUDA, the output and what is indexed like it must be plain strided tensors");
  }
  return {nullptr, placement.batch_stride, placement.row.modes[0].stride,
          placement.column.modes[0].stride};
}

int64_t OriginOf(const Placement& placement, const Window& window) {
  return placement.Offset(window.batches.first, window.rows.first, window.columns.first);
}

// The lowest and the highest offset of these indices.
std::pair<int64_t, int64_t> Extent(const Axis& axis, Range range) {
  if (axis.rank == 1) return {axis.Offset(range.first), axis.Offset(range.end() - 1)};
  std::pair<int64_t, int64_t> extent = {std::numeric_limits<int64_t>::max(), 0};
  for (int64_t i = range.first; i < range.end(); ++i) {
    extent = {std::min(extent.first, axis.Offset(i)), std::max(extent.second, axis.Offset(i))};
  }
  return extent;
}

}  // namespace

int64_t ExtentInBytes(const Tensor& tensor) {
  int64_t items = 1;
  for (int i = 0; i < tensor.rank(); ++i) items += (tensor.shape[i] - 1) * tensor.strides[i];
  return tensor.items() == 0 ? 0 : items * tensor.item_bytes();
}

Range BytesOfBox(const Matrix& matrix, const Window& box) {
  constexpr int64_t kAlignment = 256;
  const Placement& placement = matrix.placement;
  const int bytes = matrix.tensor.item_bytes();
  const auto [top, bottom] = Extent(placement.row, box.rows);
  const auto [left, right] = Extent(placement.column, box.columns);
  const int64_t first =
      (box.batches.first * placement.batch_stride + top + left) * bytes / kAlignment * kAlignment;
  return {first,
          ((box.batches.end() - 1) * placement.batch_stride + bottom + right + 1) * bytes - first};
}

void RequireIndexable(const Problem& problem) {
  constexpr int64_t kLargest = (int64_t{1} << 31) - (1 << 16);  // with room for a last tile
  if (std::max({problem.batch, problem.m, problem.n, problem.k}) > kLargest) {
    Fail("on CUDA, each of L, M, N and K can be at most {}, but they are {}, {}, {} and {}",
         kLargest, problem.batch, problem.m, problem.n, problem.k);
  }
}

RawOperand RawOf(const Operand& operand, Range batches, Range rows, int64_t k) {
  const BlockFormat& format = operand.format;
  RawOperand raw = {RegionOf(operand.codes, batches, rows, k / format.elements_per_item())};
  if (format.scaled()) raw.scales = RegionOf(operand.scales, batches, rows, k / format.block);
  return raw;
}

std::vector<Rows> RowsOf(std::span<const RawOperand> operands, const BlockFormat& format,
                         Scratch& scratch, bool scales_in_words) {
  std::vector<Rows> rows(operands.size());
  const auto place = [&](Region RawOperand::*from, View Rows::*to, int64_t run_bytes,
                         bool in_words) {
    bool usable = true;
    for (size_t i = 0; i < rows.size(); ++i) {
      const std::optional<View> view = ViewOf(operands[i].*from, run_bytes);
      rows[i].*to = view.value_or(View{});
      usable = usable && view && (!in_words || (operands[i].*from).whole_words) &&
               (operands[i].*from).placement == (operands[0].*from).placement;
    }
    const bool broadcast = std::ranges::all_of(
        operands, [&](const RawOperand& operand) { return IsBroadcast(operand.*from); });
    for (size_t i = 0; i < rows.size() && !usable; ++i) {
      rows[i].*to = ViewOf(RowMajorCopy(operands[i].*from, broadcast, scratch), run_bytes).value();
    }
  };
  place(&RawOperand::codes, &Rows::codes, kPieceBytes, false);
  if (format.scaled())
    place(&RawOperand::scales, &Rows::scales, 2 * kPieceBytes / format.block, scales_in_words);
  return rows;
}

std::optional<Dense> AsDense(const Region& region) {
  const std::vector<Mode> rows = Simplified(region.placement.row);
  const std::vector<Mode> columns = Simplified(region.placement.column);
  const Dense dense = {region.At(0, 0, 0), rows[0].stride * region.item_bytes,
                       region.placement.batch_stride * region.item_bytes};
  const bool aligned =
      (AddressOf(dense.data) | dense.row_stride | dense.batch_stride) % kPieceBytes == 0;
  if (rows.size() > 1 || columns.size() > 1 || columns[0].stride != 1 ||
      rows[0].stride < region.columns || !aligned) {
    return std::nullopt;
  }
  return dense;
}

Dense DenseCopy(const Region& region, Scratch& scratch) {
  return AsDense(RowMajorCopy(region, IsBroadcast(region), scratch)).value();
}

Region Transposed(Region region) {
  std::swap(region.placement.row, region.placement.column);
  std::swap(region.rows, region.columns);
  return region;
}

Strided<const float> FloatsOf(const std::optional<Matrix>& matrix, const Window& window) {
  if (!matrix) return {};
  if (AddressOf(matrix->tensor.data) % 4 != 0) Fail("an F32 tensor on the GPU is not aligned");
  Strided<const float> floats = StridedOf<const float>(matrix->placement);
  floats.data =
      reinterpret_cast<const float*>(matrix->tensor.data) + OriginOf(matrix->placement, window);
  return floats;
}

Destination DestinationOf(const Problem& problem, void* out) {
  const int item_bytes = CodeBits(problem.out_format) / 8;
  if (AddressOf(out) % item_bytes != 0) Fail("the output on the GPU is not aligned");
  return {out, problem.out_placement, item_bytes};
}

Output OutputOf(const Problem& problem, const Epilogue& epilogue, const Window& window,
                const Destination& to) {
  Strided<void> codes = StridedOf<void>(to.placement);
  codes.data =
      static_cast<uint8_t*>(to.data) + (OriginOf(to.placement, window) - to.origin) * to.item_bytes;
  return {static_cast<int>(window.batches.count),
          static_cast<int>(window.rows.count),
          static_cast<int>(window.columns.count),
          to.item_bytes,
          codes,
          to.item_bytes == 2 && !problem.alpha && !problem.bias,
          epilogue,
          FloatsOf(problem.branches.front().alpha, window),
          FloatsOf(problem.branches.back().alpha, window),
          FloatsOf(problem.alpha, window),
          FloatsOf(problem.bias, window)};
}

Problem PlaceWindow(Problem problem, const Window& window,
                    const std::function<void(Matrix&, const Window& box)>& place) {
  const auto operand = [&](Operand& of, Range rows) {
    const auto place_rows = [&](Matrix& matrix, int64_t per_column) {
      place(matrix, {window.batches, rows, {0, CeilDiv(problem.k, per_column)}});
    };
    place_rows(of.codes, of.format.elements_per_item());
    if (of.format.scaled()) place_rows(of.scales, of.format.block);
    if (of.float_scales) place_rows(of.float_scales->values, of.float_scales->block);
  };
  operand(problem.a, window.rows);
  for (Branch& branch : problem.branches) {
    operand(branch.b, window.columns);
    if (branch.alpha) place(*branch.alpha, window);
  }
  for (std::optional<Matrix>* matrix : {&problem.acc, &problem.alpha, &problem.bias,
                                        &problem.scale_a, &problem.scale_b, &problem.out}) {
    if (*matrix) place(**matrix, window);
  }
  return problem;
}

Problem Upload(const Problem& problem) {
  Problem result = problem;
  result.out.reset();
  result = PlaceWindow(result, WholeOutput(problem), [](Matrix& matrix, const Window& box) {
    const Range bytes = BytesOfBox(matrix, box);
    const std::shared_ptr<uint8_t> memory = Allocate(CeilDiv(bytes.count, 4) * 4);
    Check(cudaMemcpy(memory.get(), matrix.tensor.data + bytes.first, bytes.count,
                     cudaMemcpyHostToDevice),
          "copying an input to the GPU");
    matrix.tensor.data = memory.get() - bytes.first;
    matrix.tensor.owner = memory;
  });
  // A copy from pageable memory may return before its bytes have arrived.
  Check(cudaStreamSynchronize(nullptr), "copying an input to the GPU");
  return result;
}

Tensor Download(const Problem& problem, const void* out, Stream stream) {
  const NewTensor result(DTypeOf(problem.out_format), problem.out_shape);
  Check(cudaStreamSynchronize(stream), "running a kernel");
  Check(cudaMemcpy(result.data, out, result.tensor.byte_count(), cudaMemcpyDeviceToHost),
        "copying the output from the GPU");
  return result.tensor;
}

}  // namespace fpemu::cuda
