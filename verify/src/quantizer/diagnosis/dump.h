// A quantizer's bytes beside those of the recipe that comes closest, in the layouts that suit best.
#pragma once

#include <cmath>
#include <memory>

#include "fpemu/emu/engine.h"
#include "quantizer/diagnosis/diagnose.h"
#include "rules/trace.h"

namespace fpemu::quantizer {

struct Span {
  double low = 0;
  double high = 0;

  bool Has(double value) const { return low <= value && value <= high; }
};

// A recipe's scales, by their number. With slack, each may be any in its span.
struct RightScales {
  std::vector<double> values;
  std::vector<Span> spans;

  // Libraries leave a scale undefined where fpemu's is not finite.
  bool Allows(int64_t number, double value) const {
    return spans[number].Has(value) || !std::isfinite(values[number]);
  }
};

class Dump {
 public:
  // None if no candidate fits the tensors.
  static std::optional<Dump> Of(const Subject& subject);

  const Subject& subject() const { return *subject_; }
  const Recipe& recipe() const { return *recipe_; }
  const FloatFormat& element() const { return recipe_->format.element; }
  const FloatFormat& scale_format() const;
  // The recipes that give every scale, and those of them that give every code too.
  const std::vector<const Recipe*>& with_these_scales() const { return with_scales_; }
  const std::vector<const Recipe*>& with_these_bytes() const { return with_bytes_; }

  // Rows are counted through all batches.
  int64_t rows() const { return std::ssize(x_) / columns_; }
  int64_t columns() const { return columns_; }
  float X(int64_t row, int64_t column) const { return x_[row * columns_ + column]; }

  // A block is the elements under one scale. Blocks are the items of `scale_site`.
  const rules::Site& scale_site() const { return *scale_site_; }
  int64_t blocks() const { return scale_site_->items(); }
  Range RowsOf(int64_t block) const;
  Range ColumnsOf(int64_t block) const;
  int64_t BlockOf(int64_t row, int64_t column) const;
  const RightScales& right_scales() const { return right_; }
  double ScaleAt(int64_t address) const { return scales_[address]; }
  double StoredScale(int64_t block) const {
    return scales_[scale_site_->Address(scale_site_->Item(block))];
  }
  // What the global scale multiplies a row's values by.
  double Global(int64_t row) const { return globals_[row / (rows() / std::ssize(globals_))]; }
  double Largest(int64_t block) const { return largest_[block]; }

  // The items of `code_site` are bytes.
  const rules::Site& code_site() const { return *code_site_; }
  int per_byte() const { return per_byte_; }
  // The value of element `place` of a byte.
  double CodeAt(int64_t address, int place) const {
    const uint8_t byte = codes_.data[address];
    return values_[per_byte() == 1 ? byte : byte >> 4 * place & 15];
  }
  // The scaled values that round to that code.
  const Span& SpanAt(int64_t address, int place) const {
    const uint8_t byte = codes_.data[address];
    return spans_[per_byte_ == 1 ? byte : byte >> 4 * place & 15];
  }
  uint8_t ByteAt(int64_t address) const { return codes_.data[address]; }
  int64_t AddressOf(int64_t row, int64_t column) const;
  double Code(int64_t row, int64_t column) const {
    return CodeAt(AddressOf(row, column), static_cast<int>(column % per_byte()));
  }
  bool HasRightByte(int64_t row, int64_t column) const;
  // The scaled values that round to the nearest code of this value, ties and slack included.
  Span RoundedFrom(double code) const;
  double Nearest(double y, Rounding rounding = Rounding::kNearestEven) const;

  // The layouts in which the bytes agree clearly better than in any other.
  const Layout* plain_data_layout = nullptr;
  const Layout* plain_scale_layout = nullptr;

 private:
  struct Trial;

  explicit Dump(const Subject& subject);
  std::optional<Trial> Try(const Recipe& recipe) const;
  void Adopt(Trial trial);

  const Subject* subject_;
  const Recipe* recipe_ = nullptr;
  std::vector<const Recipe*> with_scales_;
  std::vector<const Recipe*> with_bytes_;
  std::vector<float> x_;
  int64_t columns_;
  int64_t tile_rows_ = 1;
  int64_t tile_columns_ = 0;
  std::shared_ptr<const rules::Site> scale_site_;
  std::shared_ptr<const rules::Site> code_site_;
  std::vector<double> scales_;  // by address
  std::vector<double> globals_;
  std::vector<double> largest_;
  RightScales right_;
  Tensor codes_;
  Tensor right_codes_;
  int per_byte_ = 1;
  std::vector<double> values_;  // by code
  std::vector<Span> spans_;
  std::vector<double> sizes_;  // the codes' finite magnitudes, in order
};

// The number that lies in most of the spans, and in how many.
std::pair<double, int64_t> MostCommon(const std::vector<Span>& spans);

// For a fault of just the smallest or just the largest blocks: "In the 3 blocks whose ...".
std::optional<std::string> SizeOfBadBlocks(const Dump& dump, const std::vector<char>& bad);

}  // namespace fpemu::quantizer
