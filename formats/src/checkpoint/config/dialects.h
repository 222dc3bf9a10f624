// Each library's configuration has one reader, and one writer if fpemu writes that convention.
#pragma once

#include "checkpoint/config/declaration.h"

namespace fpemu::checkpoint {

struct PlannedLayer {
  std::string name;
  Scheme weights;
  std::optional<Scheme> activations;
};

// What the configuration of a new model has to say.
struct ModelPlan {
  const Convention* convention = nullptr;  // none: nothing is quantized
  std::vector<PlannedLayer> quantized;
  std::vector<std::string> plain;  // layers in floats
  std::optional<Scheme> kv_cache;
  bool renamed = false;  // the loader may put other prefixes on these names
  bool unpacks = false;  // transformers is to unpack the layers as it loads them
};

// The layers of each pair of schemes, with the largest group first.
std::vector<std::vector<const PlannedLayer*>> GroupsOf(const ModelPlan& plan);

// The name of a file in a model's folder, and its text.
using TextFiles = std::map<std::string, std::string>;

struct Dialect {
  // `config` is the `quantization_config`. May fail on one of an unexpected form.
  void (*read)(const files::Json& config, Declaration& declared);
  // Whether `write` can describe such a layer, or such a KV cache.
  bool (*holds)(const Scheme& weights, const std::optional<Scheme>& activations) = nullptr;
  bool (*holds_cache)(const Scheme& cache) = nullptr;
  // Gives the `quantization_config`, and adds any file that repeats it.
  files::Json (*write)(const ModelPlan& plan, TextFiles& files) = nullptr;
};

extern const Dialect kCompressedTensorsDialect;
extern const Dialect kModelOptDialect;
extern const Dialect kQuarkDialect;
extern const Dialect kGptOssDialect;
extern const Dialect kFp8Dialect;
extern const Dialect kMlxDialect;
extern const Dialect kTorchaoDialect;

// Null for a convention with no configuration.
const Dialect* DialectOf(const Convention& convention);

}  // namespace fpemu::checkpoint
