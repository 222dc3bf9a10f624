#include "fpemu/emu/row_reader.h"

#include <algorithm>
#include <utility>

#include "gather.h"

namespace fpemu {
namespace {

// A table costs more than a small product does, so each thread keeps those that it has made.
std::shared_ptr<const std::vector<Unpacked>> TableOf(const Reading& reading) {
  thread_local std::vector<std::pair<Reading, std::shared_ptr<const std::vector<Unpacked>>>> made;
  for (const auto& [own, table] : made) {
    if (own == reading) return table;
  }
  const int codes = 1 << CodeBits(reading.format.element);
  const int scales = reading.format.scaled() ? 256 : 1;
  const auto table = std::make_shared<std::vector<Unpacked>>();
  table->reserve(scales * codes);
  for (int scale = 0; scale < scales; ++scale) {
    for (int code = 0; code < codes; ++code) table->push_back(ReadFactor(reading, code, scale));
  }
  return made.emplace_back(reading, table).second;
}

}  // namespace

RowReader::RowReader(const Operand& operand, const Reading& reading, int64_t k)
    : operand_(operand),
      reading_(reading),
      k_(k),
      table_(operand.format.item_bytes() == 1 ? TableOf(reading) : nullptr) {}

void RowReader::Read(int64_t batch, int64_t row, Range elements, Unpacked* factors) const {
  constexpr int64_t kPiece = 512;  // a whole number of blocks
  const BlockFormat format = operand_.format;
  const int bytes = format.item_bytes();
  const int code_bits = CodeBits(format.element);
  const int pair = format.elements_per_item() - 1;  // 1 for FP4: the shift from element to item
  const int block_shift = BitWidth(format.scaled() ? format.block : kPiece) - 1;
  const int code_mask = table_ ? (1 << code_bits) - 1 : 0;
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
    for (int64_t i = begin; !table_ && i < end; ++i)
      *factors++ = Unpack(format.element, LoadItem(items + i * bytes, bytes));
    for (int64_t i = begin; table_ && i < end;) {
      const int64_t block = i >> block_shift;
      const int64_t block_end = std::min(end, (block + 1) << block_shift);
      const Unpacked* by_code = table_->data() + (scales[block] << code_bits);
      for (; pair == 1 && i % 2 == 0 && i + 1 < block_end; i += 2) {
        const uint8_t item = items[i / 2];
        *factors++ = by_code[item & 15];
        *factors++ = by_code[item >> 4];
      }
      for (; pair == 0 && i < block_end; ++i) *factors++ = by_code[items[i] & code_mask];
      // A range may begin or end inside a byte.
      if (i == block_end) continue;
      *factors++ = by_code[items[i / 2] >> (i % 2 * 4) & 15];
      ++i;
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
