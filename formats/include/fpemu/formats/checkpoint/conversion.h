// Jobs that read one file or checkpoint and write another. They work a piece at a time, never
// change the input, and leave either the whole output or none. The output of a model is one file
// if its name ends in .safetensors or .gguf, and otherwise a folder.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "fpemu/formats/checkpoint.h"

namespace fpemu {

struct Outcome {
  std::string done;
  // Only from ConvertCheckpoint: what the options allowed the output to lose.
  std::optional<std::vector<std::string>> losses;
  std::vector<std::string> warnings;
  std::vector<std::string> notes;
  bool lossless = false;  // of a conversion: the output is the whole model, and the same model
  std::vector<std::string> quantized;  // only in a dry run
  std::vector<std::string> left;       // the large tensors that stay in floats, and why
};

// Everything but the warnings.
std::string OutcomeText(const Outcome& outcome, const std::filesystem::path& output);

struct ConversionOptions {
  const Convention* convention = nullptr;
  const Recipe* recipe = nullptr;
  bool requantize = false;           // implied by `recipe`
  std::vector<std::string> exclude;  // shell patterns for weights that stay in floats
  QuantizeOptions scale;
  const Layout* scale_layout = nullptr;  // only with no convention
  const Layout* data_layout = nullptr;
  std::optional<BlockFormat> format;  // in place of `recipe`: the convention's own for this format
  std::vector<std::string> include;   // shell patterns for further weights to quantize
  // What the output may lose: "activations", "kv-cache" or the name of an Unknown.
  std::vector<std::string> drop;
  // Write what the convention defines, even where its own loader is known to misread that.
  bool other_loader = false;
  bool dry_run = false;  // plan and check, but write nothing

  // Sets `format` for "nvfp4" and "mxfp4", and otherwise `recipe`.
  void ChooseRecipe(std::string_view name);
};

// With no convention, each matrix X of a file becomes X, X_scale and perhaps a global scale. A
// model's folder gets the convention of the recipe's library. In a model, only linear layers are
// quantized, and those that are fused when served share their global scale.
Outcome QuantizeCheckpoint(const Checkpoint& source, const std::filesystem::path& output,
                           ConversionOptions options, const Progress& progress = {});

// Gives the same model in another convention. Fails on any loss that the options do not ask for.
Outcome ConvertCheckpoint(const Checkpoint& source, const std::filesystem::path& output,
                          ConversionOptions options, const Progress& progress = {});

// Gives the model in floats, with its transforms folded into the weights. Plain tensors are copied.
// `drop` is as in ConversionOptions.
Outcome DequantizeCheckpoint(const Checkpoint& source, const std::filesystem::path& output,
                             DType dtype, const Progress& progress = {},
                             const std::vector<std::string>& drop = {});

// F32, BF16 or F16, by a name as users type it.
DType FindValuesDType(std::string_view name);
// Null for `linear`. Fails on a layout that is meant for another use.
const Layout* FindLayoutFor(std::string_view name, LayoutUse use);

struct RelayoutOptions {
  const Layout* from = nullptr;  // none: what the file records, else linear
  const Layout* to = nullptr;    // none: linear
  std::optional<Shape> shape;    // [R, C] or [L, R, C], without padding
};

Outcome RelayoutCheckpoint(const Checkpoint& source, const std::filesystem::path& output,
                           const RelayoutOptions& options, const Progress& progress = {});

}  // namespace fpemu
