// Where the parts of one quantized weight go in the output, and in which shapes.
#pragma once

#include "checkpoint_writer.h"

namespace fpemu {

class WeightWriter {
 public:
  // How many values each global scale has: 0 if there is none.
  struct Globals {
    GlobalForm form = GlobalForm::kNone;
    int64_t weight = 0;
    int64_t input = 0;
  };

  // With no convention in `options`, the names are fpemu's own.
  WeightWriter(const ConversionOptions& options, const std::string& name, const Shape& shape,
               const BlockFormat& format, Globals globals);

  std::vector<TensorHeading> headings() const;
  // Layouts need the whole weight in one part.
  bool takes_parts() const { return data_layout_ == nullptr && scale_layout_ == nullptr; }
  void Record(Metadata& metadata, const Recipe& recipe) const;

  void Append(TensorWriter& file, const Quantized& part) const;
  void WriteGlobals(TensorWriter& file, const std::optional<GlobalScale>& weight,
                    const std::optional<GlobalScale>& input) const;

 private:
  BlockFormat format_;
  Shape shape_;
  const Layout* data_layout_;
  const Layout* scale_layout_;
  TensorHeading codes_;
  std::optional<TensorHeading> scales_;
  std::optional<TensorHeading> global_;
  std::optional<TensorHeading> input_;
};

}  // namespace fpemu
