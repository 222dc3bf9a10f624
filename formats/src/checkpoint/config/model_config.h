// config.json and its relatives.
#pragma once

#include "checkpoint/config/dialects.h"

namespace fpemu::checkpoint {

struct ConfigFiles {
  bool has_config_json = false;
  // One for each place that describes the quantization. The first one counts.
  std::vector<Declaration> declarations;
  bool nested = false;  // only an inner model's configuration, such as text_config, describes it
};

ModelConfig ReadModelConfig(const std::filesystem::path& folder);

// Null if nothing describes the model's quantization.
const Declaration* MainDeclaration(const ModelConfig& config);

// Whether a file at the top of a model's folder describes its quantization.
bool DescribesQuantization(const std::filesystem::path& name);

// The source's config.json with the plan's quantization in place of its own, and any file that
// repeats that.
TextFiles WriteModelConfig(const ModelConfig& source, const ModelPlan& plan);

}  // namespace fpemu::checkpoint
