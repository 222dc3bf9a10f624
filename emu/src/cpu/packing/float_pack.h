// Decodes an operand of any format and layout into panels of f32: a few rows, one in each lane.
// Each factor (an element times its scale) comes with a tag, an exponent that the kernel needs.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "cpu/kernel.h"

namespace fpemu::cpu {

struct TaggedFloat {
  float value;  // but for `fp32`, NaN unless the factor is finite and f32 holds it exactly
  int32_t tag;
};

// For the algorithms that align products, a tag is the factor's exponent plus kExponentBias, so
// adding two tags gives the product's nominal exponent, biased, in 16 bits. A zero's tag makes its
// product with any finite factor negative, so it never leads a step. A NaN's tag puts the product
// far above any real exponent, where the range check catches it.
inline constexpr int kExponentBias = 2000;
inline constexpr int kZeroTag = -6000;
inline constexpr int kNanTag = 12000;
// For the exact sum, a tag is the exponent of the lowest set bit.

// What the codes of one operand stand for.
class Decoder {
 public:
  enum class Use : uint8_t { kAligning, kExact, kFp32 };

  Decoder(const Reading& reading, Algorithm algorithm);

  const Reading& reading() const { return reading_; }
  Use use() const { return use_; }
  TaggedFloat zero() const { return zero_; }
  // Every factor, at index (scale << code bits) + code. Built on first use, and empty for formats
  // of 32 bits.
  std::span<const TaggedFloat> table() const;
  TaggedFloat Decode(uint32_t code, uint32_t scale) const;

 private:
  struct Table {
    Reading reading;
    Use use;
    std::vector<TaggedFloat> entries;
  };

  std::shared_ptr<const Table> FindTable() const;

  Reading reading_;
  Use use_;
  TaggedFloat zero_;
  mutable std::once_flag tabulated_;
  mutable std::shared_ptr<const Table> table_;
};

// The decoders of a datapath's two operands.
class Decoders {
 public:
  explicit Decoders(const Datapath& datapath)
      : a_(datapath.a, datapath.algorithm), b_(datapath.b, datapath.algorithm) {}

  const Decoder& For(const Operand& operand) const {
    return operand.format == a_.reading().format ? a_ : b_;
  }

 private:
  Decoder a_;
  Decoder b_;
};

// Elements of at most 8 bits that lie in pieces of 16 adjacent bytes, and so decode in vectors.
struct BytePieces {
  const Side& side;
  const Reading& reading;
  bool exact;                          // the tags are those of the exact sum
  std::vector<int64_t> code_offsets;   // of each piece; none if the elements do not lie so
  std::vector<int64_t> scale_offsets;  // of each 16 elements

  // As FloatPacker's, for a whole panel. Rows past the operand's last repeat that one.
  void Select(std::span<const int64_t> elements);
  void Pack(int64_t first_row, float* values, int32_t* tags) const;
};

class FloatPacker {
 public:
  FloatPacker(const Side& side, const Decoder& decoder)
      : side_(side),
        decoder_(decoder),
        pieces_{side, decoder.reading(), decoder.use() == Decoder::Use::kExact} {}

  // Sets the indices along K that Pack will read, in order. A negative index stands for a zero.
  void Select(std::span<const int64_t> elements);
  // Decodes a panel of `lanes` rows. Selected element i of row first_row + r goes to [i * lanes +
  // r]. Rows past the operand's last become zeros, or repeat that one.
  void Pack(int64_t first_row, int lanes, float* values, int32_t* tags) const;

 private:
  struct Source {
    int64_t code_offset;  // in bytes
    int64_t scale_offset;
    int32_t shift;  // to the element's nibble
    int32_t position;
  };

  template <int Bytes, bool Scaled>
  void PackRows(int64_t first_row, int rows, int lanes, float* values, int32_t* tags) const;

  const Side& side_;
  const Decoder& decoder_;
  BytePieces pieces_;
  std::vector<Source> sources_;
  int64_t count_ = 0;
};

}  // namespace fpemu::cpu
