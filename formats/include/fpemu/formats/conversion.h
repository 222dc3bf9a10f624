// Jobs that read one file or checkpoint and write another. They work a piece at a time, never
// change the input, and leave either the whole output or none.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "fpemu/formats/checkpoint.h"

namespace fpemu {

struct Outcome {
  std::string done;
  // Only from ConvertCheckpoint: what the output does not keep. Empty if it was lossless.
  std::optional<std::vector<std::string>> losses;
  std::vector<std::string> warnings;
};

struct ConversionOptions {
  // An output that follows a convention is a folder, unless it is GGUF or is named like a file.
  const Convention* convention = nullptr;
  const Recipe* recipe = nullptr;
  bool requantize = false;           // implied by `recipe`
  std::vector<std::string> exclude;  // shell patterns for weights that stay in floats
  QuantizeOptions scale;
  const Layout* scale_layout = nullptr;  // only with no convention
  const Layout* data_layout = nullptr;
};

// With no convention, each matrix X of a file becomes X, X_scale and perhaps a global scale. A
// model's folder gets the convention of the recipe's library. Under a convention, only linear
// layers are quantized, and those that are fused when served share their global scale.
Outcome QuantizeCheckpoint(const Checkpoint& source, const std::filesystem::path& output,
                           ConversionOptions options, const Progress& progress = {});

// Keeps every value where the convention can hold it, and otherwise fails unless asked to
// requantize.
Outcome ConvertCheckpoint(const Checkpoint& source, const std::filesystem::path& output,
                          const ConversionOptions& options, const Progress& progress = {});

// Plain tensors are copied. An output that ends in a slash, or is an empty folder, becomes a model.
Outcome DequantizeCheckpoint(const Checkpoint& source, const std::filesystem::path& output,
                             DType dtype, const Progress& progress = {});

struct RelayoutOptions {
  const Layout* from = nullptr;  // none: what the file records, else linear
  const Layout* to = nullptr;    // none: linear
  std::optional<Shape> shape;    // [R, C] or [L, R, C], without padding
};

Outcome RelayoutCheckpoint(const Checkpoint& source, const std::filesystem::path& output,
                           const RelayoutOptions& options, const Progress& progress = {});

}  // namespace fpemu
