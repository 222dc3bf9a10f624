// config.json and its relatives.
#pragma once

#include <map>
#include <string>

#include "fpemu/formats/checkpoint.h"

namespace fpemu {

// The name of a file in a model's folder, and its text.
using TextFiles = std::map<std::string, std::string>;

ModelConfig ReadModelConfig(const std::filesystem::path& folder);

// What the configuration of a converted model has to say.
struct QuantizedLayers {
  const Convention* convention = nullptr;  // none: nothing is quantized
  std::vector<std::string> nvfp4;
  std::vector<std::string> mxfp4;
  std::vector<std::string> plain;
  bool nvfp4_activations = false;
  bool mxfp4_activations = false;
};

// The source's config.json with a new `quantization_config`, and any file that repeats it.
TextFiles ConfigFiles(const ModelConfig& source, const QuantizedLayers& layers);

std::string ShardIndex(const std::map<std::string, std::string>& files_of_tensors, int64_t bytes);

}  // namespace fpemu
