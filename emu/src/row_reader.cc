#include "fpemu/emu/row_reader.h"

#include <algorithm>

#include "gather.h"

namespace fpemu {

RowReader::RowReader(const Operand& operand, const Reading& reading, int64_t k)
    : operand_(operand), reading_(reading), k_(k) {
  if (operand.format.item_bytes() > 1) return;
  const int codes = 1 << CodeBits(operand.format.element);
  const int scales = operand.format.scaled() ? 256 : 1;
  table_.reserve(scales * codes);
  for (int scale = 0; scale < scales; ++scale) {
    for (int code = 0; code < codes; ++code) table_.push_back(ReadFactor(reading, code, scale));
  }
}

void RowReader::Read(int64_t batch, int64_t row, Range elements, Unpacked* factors) const {
  constexpr int64_t kPiece = 512;  // a whole number of blocks
  const BlockFormat format = operand_.format;
  const int bytes = format.item_bytes();
  const int code_bits = CodeBits(format.element);
  const int pair = format.elements_per_item() - 1;  // 1 for FP4: the shift from element to item
  const int block_shift = format.scaled() ? BitWidth(format.block) - 1 : 0;
  uint8_t items[kPiece * 4];
  uint8_t scales[kPiece] = {};
  for (int64_t first = elements.first; first < elements.end();) {
    const int64_t base = first / kPiece * kPiece;
    const int64_t begin = first - base;
    const int64_t end = std::min(elements.end() - base, kPiece);
    const auto fetch = [&](const Matrix& matrix, int shift, uint8_t* to) {
      const int64_t low = begin >> shift;
      GatherRow(matrix, batch, row, {(base >> shift) + low, ((end - 1) >> shift) + 1 - low},
                to + low * matrix.tensor.item_bytes());
    };
    fetch(operand_.codes, pair, items);
    if (format.scaled()) fetch(operand_.scales, block_shift, scales);
    for (int64_t i = begin; i < end; ++i) {
      if (table_.empty()) {
        *factors++ = Unpack(format.element, LoadItem(items + i * bytes, bytes));
      } else {
        const int code = items[i >> pair] >> (4 * (i & pair)) & ((1 << code_bits) - 1);
        *factors++ = table_[scales[i >> block_shift] << code_bits | code];
      }
    }
    first = base + end;
  }
}

std::vector<Unpacked> RowReader::Read(int64_t batch, int64_t row) const {
  std::vector<Unpacked> factors(k_);
  Read(batch, row, {0, k_}, factors.data());
  return factors;
}

std::vector<float> RowReader::FloatScalesOf(int64_t batch, int64_t row) const {
  if (!operand_.float_scales) return {};
  const FloatScales& own = *operand_.float_scales;
  std::vector<float> scales(k_);
  for (int64_t k = 0; k < k_; k += own.block)
    std::fill_n(scales.begin() + k, std::min(own.block, k_ - k), own.At(batch, row, k));
  return scales;
}

}  // namespace fpemu
