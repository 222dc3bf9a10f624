#include "cpu/packing/float_pack.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "cpu/certify.h"

namespace fpemu::cpu {

Decoder::Decoder(const Reading& reading, Algorithm algorithm)
    : reading_(reading),
      use_(algorithm == Algorithm::kExact  ? Use::kExact
           : algorithm == Algorithm::kFp32 ? Use::kFp32
                                           : Use::kAligning),
      zero_{0, use_ == Use::kExact ? kNoQuantum : kZeroTag} {}

std::shared_ptr<const Decoder::Table> Decoder::FindTable() const {
  // Judging runs many small problems, and tabulating all 16-bit codes takes longer than such a
  // problem. So each thread keeps its latest tables.
  constexpr size_t kMostKept = 12;
  thread_local std::vector<std::shared_ptr<const Table>> recent;
  for (const std::shared_ptr<const Table>& table : recent) {
    if (table->reading == reading_ && table->use == use_) return table;
  }
  const auto table = std::make_shared<Table>(Table{reading_, use_});
  const uint32_t codes = 1U << CodeBits(reading_.format.element);
  const uint32_t scales = reading_.format.scaled() ? 256 : 1;
  table->entries.reserve(size_t{scales} * codes);
  for (uint32_t scale = 0; scale < scales; ++scale) {
    for (uint32_t code = 0; code < codes; ++code) table->entries.push_back(Decode(code, scale));
  }
  if (recent.size() == kMostKept) recent.erase(recent.begin());
  recent.push_back(table);
  return table;
}

std::span<const TaggedFloat> Decoder::table() const {
  if (reading_.format.item_bytes() == 4) return {};
  std::call_once(tabulated_, [this] { table_ = FindTable(); });
  return table_->entries;
}

TaggedFloat Decoder::Decode(uint32_t code, uint32_t scale) const {
  const Unpacked factor = ReadFactor(reading_, code, scale);
  const int fraction_bits = reading_.fraction_bits();
  const double value = ValueOf(factor, fraction_bits);
  const auto narrow = static_cast<float>(value);
  if (use_ == Use::kFp32) return {narrow, 0};
  if (factor.kind != Kind::kFinite || narrow != value)
    return {std::numeric_limits<float>::quiet_NaN(), kNanTag};
  if (factor.significand == 0) return {narrow, zero_.tag};
  const int lowest_bit =
      std::countr_zero(static_cast<uint32_t>(factor.significand)) - fraction_bits;
  return {narrow, factor.exponent + (use_ == Use::kExact ? lowest_bit : kExponentBias)};
}

void FloatPacker::Select(std::span<const int64_t> elements) {
  const Operand& operand = *side_.operand;
  const BlockFormat& format = operand.format;
  const int per_item = format.elements_per_item();
  count_ = std::ssize(elements);
  sources_.clear();
  if (decoder_.use() != Decoder::Use::kFp32) pieces_.Select(elements);
  if (!pieces_.code_offsets.empty()) return;
  for (int32_t position = 0; position < count_; ++position) {
    const int64_t k = elements[position];
    if (k < 0) continue;
    sources_.push_back(
        {operand.codes.placement.column.Offset(k / per_item) * format.item_bytes(),
         format.scaled() ? operand.scales.placement.column.Offset(k / format.block) : 0,
         static_cast<int32_t>(k % per_item * 4), position});
  }
}

template <int Bytes, bool Scaled>
void FloatPacker::PackRows(int64_t first_row, int rows, int lanes, float* values,
                           int32_t* tags) const {
  const Operand& operand = *side_.operand;
  const TaggedFloat* table = decoder_.table().data();
  const int code_bits = CodeBits(operand.format.element);
  const uint32_t code_mask = ~0U >> (32 - code_bits);
  const uint8_t* codes[kRowMultiple];
  const uint8_t* scales[kRowMultiple];
  for (int r = 0; r < rows; ++r) {
    const int64_t row = side_.rows.first + first_row + r;
    codes[r] =
        operand.codes.tensor.data + operand.codes.placement.Offset(side_.batch, row, 0) * Bytes;
    if (Scaled)
      scales[r] = operand.scales.tensor.data + operand.scales.placement.Offset(side_.batch, row, 0);
  }
  for (const Source source : sources_) {
    for (int r = 0; r < rows; ++r) {
      uint32_t index = LoadItem(codes[r] + source.code_offset, Bytes);
      if (Scaled)
        index = (index >> source.shift & code_mask) | scales[r][source.scale_offset] << code_bits;
      const TaggedFloat number = Bytes == 4 ? decoder_.Decode(index, 0) : table[index];
      values[source.position * lanes + r] = number.value;
      tags[source.position * lanes + r] = number.tag;
    }
  }
}

void FloatPacker::Pack(int64_t first_row, int lanes, float* values, int32_t* tags) const {
  if (!pieces_.code_offsets.empty()) return pieces_.Pack(first_row, values, tags);
  const auto rows = static_cast<int>(std::clamp<int64_t>(side_.rows.count - first_row, 0, lanes));
  if (rows < lanes || std::ssize(sources_) < count_) {
    std::fill_n(values, count_ * lanes, decoder_.zero().value);
    std::fill_n(tags, count_ * lanes, decoder_.zero().tag);
  }
  const BlockFormat& format = side_.operand->format;
  if (format.scaled()) return PackRows<1, true>(first_row, rows, lanes, values, tags);
  if (format.item_bytes() == 1) return PackRows<1, false>(first_row, rows, lanes, values, tags);
  if (format.item_bytes() == 2) return PackRows<2, false>(first_row, rows, lanes, values, tags);
  PackRows<4, false>(first_row, rows, lanes, values, tags);
}

}  // namespace fpemu::cpu
