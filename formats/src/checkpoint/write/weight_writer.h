// Where the parts of one quantized weight go in the output, and in which shapes.
#pragma once

#include "checkpoint/write/checkpoint_writer.h"

namespace fpemu::checkpoint {

class WeightWriter {
 public:
  // How many values each global scale has: 0 if there is none.
  struct Globals {
    GlobalForm form = GlobalForm::kNone;
    int64_t weight = 0;
    int64_t input = 0;
  };

  // With no convention in `options`, the names are fpemu's own. With `transposed`, a stack is
  // stored as ModelOpt does it.
  WeightWriter(const ConversionOptions& options, const std::string& name, const Shape& shape,
               const BlockFormat& format, Globals globals, bool transposed);

  std::vector<files::TensorHeading> headings() const;
  // Layouts need the whole weight in one part.
  bool takes_parts() const { return data_layout_ == nullptr && scale_layout_ == nullptr; }
  // For ForEachPart. A transposed stack needs a whole matrix in each part.
  int64_t rows_of_part() const { return transposed_ ? shape_[1] : 0; }
  void Record(Metadata& metadata, const Recipe& recipe) const;

  void Append(files::TensorWriter& file, const Quantized& part) const;
  void WriteGlobals(files::TensorWriter& file, const std::optional<GlobalScale>& weight,
                    const std::optional<GlobalScale>& input) const;

 private:
  BlockFormat format_;
  Shape shape_;
  bool transposed_;
  const Layout* data_layout_;
  const Layout* scale_layout_;
  files::TensorHeading codes_;
  std::optional<files::TensorHeading> scales_;
  std::optional<files::TensorHeading> global_;
  std::optional<files::TensorHeading> input_;
};

// These plan tensors in the shard of `beside`, a tensor of the source.

// Scales in floats, under the shape and dtype that the convention gives them. `scales` has one
// value, one for each row, or is [1, tile rows, tile columns].
void AddFloatScales(CheckpointWriter& writer, const Convention& to, const std::string& beside,
                    const std::string& name, const Tensor& scales, const Scheme& scheme);
// A matrix of FP8 in tiles, with its scales.
void AddTiles(CheckpointWriter& writer, const Convention& to, const Weight& weight);
// The scales of the source's KV cache.
void AddCacheScales(CheckpointWriter& writer, const Convention& to, const Checkpoint& source);

}  // namespace fpemu::checkpoint
