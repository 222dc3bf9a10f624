// A file or a model folder as a list of weights, whichever library's convention it follows.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fpemu/formats/layout.h"
#include "fpemu/formats/progress.h"
#include "fpemu/formats/recipe.h"

namespace fpemu {

// How a library names the parts of the layer P, and what it can hold.
struct Convention {
  std::string_view name;
  std::string_view summary;
  std::string_view codes;   // each of these four follows P
  std::string_view scales;  // empty: inside the codes' tensor
  std::string_view global;
  std::string_view input_global;
  GlobalForm form = GlobalForm::kNone;
  std::string_view nvfp4_recipe;  // empty: it holds no NVFP4
  std::string_view mxfp4_recipe;
  std::string_view quant_method;  // in config.json
};

std::span<const Convention> Conventions();
const Convention& FindConvention(std::string_view name);

struct StoredTensor {
  std::string name;
  Tensor tensor;
  const Layout* layout = nullptr;  // where the file records one
  Shape shape;                     // with that layout undone
};

// A quantized matrix with its scales, or any other tensor.
struct Weight {
  std::string name;                        // `P.weight`, whatever its parts are called
  Shape shape;                             // of the values
  std::string type;                        // "nvfp4", "BF16", "Q8_0"
  std::optional<BlockFormat> format;       // if it is quantized in one of fpemu's formats
  const Convention* convention = nullptr;  // none for fpemu's own X and X_scale
  StoredTensor data;
  std::optional<StoredTensor> scales;
  std::optional<GlobalScale> global;
  std::optional<GlobalScale> input_global;  // for the layer's activations
  Decoder decoder = Decoder::kStandard;
  std::vector<std::string> stored_names;  // of all its parts
};

// What config.json says.
struct ModelConfig {
  std::filesystem::path folder;  // empty for a lone file
  std::string model_type;
  std::string quant_method;
  bool quantizes_activations = false;
  bool fp8_kv_cache = false;
};

struct Container;

struct Checkpoint {
  std::filesystem::path path;
  std::string kind;  // "safetensors", "GGUF", "NumPy", "PyTorch" or "one tensor"
  std::vector<std::filesystem::path> files;
  Metadata metadata;
  ModelConfig config;
  std::vector<Weight> weights;        // by name
  std::vector<std::string> problems;  // quantized weights whose parts are missing or do not fit
  std::shared_ptr<const Container> container;
};

// Takes what ReadTensorSources takes, or a model's folder. It reads headers only.
Checkpoint OpenCheckpoint(const std::string& argument);

// Codes and scales, row-major. They are views of the file unless a layout has to be undone.
Quantized LoadQuantized(const Weight& weight);

// Whether it is quantized, F32, BF16, F16 or GGUF's Q8_0.
bool HasValues(const Weight& weight);
// F32 for a quantized weight. Plain floats come back as they are stored.
Tensor LoadValues(const Weight& weight);

// Visits each weight that has values, with LoadValues of it, one at a time.
void ForEachWeight(const Checkpoint& checkpoint,
                   const std::function<void(const Weight&, const Tensor& values)>& visit,
                   const Progress& progress = {});

// Visits a weight as a run of smaller weights, [rows, K], that have one global scale each, so that
// its values need never be in memory at once. With `rows` 0, a part has a few million elements.
void ForEachPart(const Weight& weight, const std::function<void(const Weight& part)>& visit,
                 int64_t rows = 0);

// Hugging Face keeps the experts of gpt-oss as [E, K, N] in floats, and as [E, N, K] in MXFP4.
bool IsTransposedInFloats(const Checkpoint& source, const Weight& weight);

// P, for `P.weight`; otherwise the whole name.
std::string LayerName(const std::string& weight_name);
// The same for all layers that serving code joins into one matrix, such as q, k and v.
std::string FusedName(const std::string& weight_name);

}  // namespace fpemu
