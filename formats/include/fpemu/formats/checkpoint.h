// A file or a model folder as a list of weights, whichever library's convention it follows.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fpemu/formats/checkpoint/scheme.h"
#include "fpemu/formats/layout.h"
#include "fpemu/formats/progress.h"
#include "fpemu/formats/recipe.h"

namespace fpemu {

// How a library names the parts of the layer P, and what fpemu can write for that library.
struct Convention {
  std::string_view name;
  std::string_view summary;
  std::string_view codes;   // each of these four follows P
  std::string_view scales;  // empty: inside the codes' tensor
  std::string_view global;
  std::string_view input_global;
  GlobalForm form = GlobalForm::kNone;
  std::string_view nvfp4_recipe;  // empty: fpemu writes no NVFP4 for it
  std::string_view mxfp4_recipe;
  std::string_view quant_method;  // in config.json
};

// Those that fpemu writes, and those that fpemu only reads.
std::span<const Convention> Conventions();
std::span<const Convention> ReadOnlyConventions();
// Fails on a convention that is only read.
const Convention& FindConvention(std::string_view name);

struct StoredTensor {
  std::string name;
  Tensor tensor;
  const Layout* layout = nullptr;  // where the file records one
  Shape shape;                     // with that layout undone
};

// How a file orders the codes within their bytes.
enum class Packing : uint8_t {
  kUsual,            // as block_format.h describes
  kHighNibbleFirst,  // ComfyUI's FP4
  kSixBits,          // Quark's FP6: four codes in three bytes, lowest bits first
};

// With these, a layer computes (x * smoothing) (W + up down)^T from its stored weight W.
struct Transforms {
  std::optional<Tensor> smoothing;  // [K], AWQ's pre_quant_scale
  std::optional<Tensor> down;       // [rank, K], of SVDQuant
  std::optional<Tensor> up;         // [N, rank]
};

// A quantized matrix with its scales, or any other tensor.
struct Weight {
  std::string name;                        // `P.weight`, whatever its parts are called
  Shape shape;                             // of the values; [..., N, K] if it is quantized
  std::string type;                        // "nvfp4", "e4m3 per tensor", "BF16", "Q8_0"
  std::optional<BlockFormat> format;       // if it has one scale byte for each block of a row
  const Convention* convention = nullptr;  // none for fpemu's own X and X_scale
  StoredTensor data;
  std::optional<StoredTensor> scales;
  std::optional<GlobalScale> global;
  std::optional<GlobalScale> input_global;  // for NVFP4 activations
  Decoder decoder = Decoder::kStandard;
  std::vector<std::string> stored_names;  // of all its parts

  // A scheme with no `format` is FP8 in tiles. Its scales are [matrices, tile rows, tile columns].
  std::optional<Scheme> scheme;
  std::optional<Scheme> activations;  // none: the layer takes floats
  std::optional<Tensor> input_scale;  // the multiplier of static FP8 activations
  std::shared_ptr<const Transforms> transforms;
  Packing packing = Packing::kUsual;
  bool stored_transposed = false;  // the file has [E, K, N], of which `data` is a view
  int64_t first_row = 0;           // of a part, within its matrix
};

// The scale of the keys or the values of one attention layer.
struct CacheScale {
  std::string tensor;
  std::string attention;  // "model.layers.0.self_attn"
  char of = 'k';          // or 'v'
};

// A key, tensor or file that bears on what the model computes, and that fpemu does not understand.
struct Unknown {
  std::string name;  // for ConversionOptions::drop; empty if the model cannot do without
  std::string text;
  std::vector<std::string> tensors;
};

struct Defect {
  std::string id;  // as docs/checkpoints.md lists them
  std::string text;
  // Whether the tensors still leave no doubt about the model, so that converting repairs it.
  bool repairable = false;
};

namespace checkpoint {
struct ConfigFiles;
}  // namespace checkpoint

// What config.json says.
struct ModelConfig {
  std::filesystem::path folder;  // empty for a lone file
  std::string model_type;
  std::string quant_method;
  std::string text_model_type;          // of the language model inside, or else `model_type`
  std::vector<std::string> part_types;  // of all inner models, such as a vision tower
  std::string architecture;
  bool ties_head = false;
  std::shared_ptr<const checkpoint::ConfigFiles> files;  // null if there are none
};

namespace files {
struct Container;
}  // namespace files

// The one description of a model. Every convention is read into it and written from it.
struct Checkpoint {
  std::filesystem::path path;
  std::string kind;  // "safetensors", "GGUF", "NumPy", "PyTorch" or "one tensor"
  std::vector<std::filesystem::path> files;
  Metadata metadata;
  ModelConfig config;
  std::vector<Weight> weights;        // by name
  std::vector<std::string> problems;  // quantized weights whose parts are missing or do not fit
  std::optional<Scheme> kv_cache;
  std::vector<CacheScale> cache_scales;
  std::vector<Unknown> unknowns;
  std::vector<Defect> mismatches;                 // between the configuration and the tensors
  std::map<std::string, std::string> unreadable;  // entries of the file, each with the reason
  std::shared_ptr<const files::Container> container;

  bool is_model() const { return !config.folder.empty(); }
};

// Takes what ReadTensorSources takes, or a model's folder. It reads headers only.
Checkpoint OpenCheckpoint(const std::string& argument);

// Codes and scales, row-major. They are views of the file unless a layout has to be undone.
Quantized LoadQuantized(const Weight& weight);

// Whether it is quantized, F32, BF16, F16 or GGUF's Q8_0.
bool HasValues(const Weight& weight);
// F32 for a quantized weight, without its transforms. Plain floats come back as they are stored.
Tensor LoadValues(const Weight& weight);
// What the layer multiplies by, with its transforms folded in, rounded to F32, BF16 or F16.
Tensor EffectiveValues(const Weight& weight, DType dtype);

// Visits each weight that has values, with LoadValues of it, one at a time.
void ForEachWeight(const Checkpoint& checkpoint,
                   const std::function<void(const Weight&, const Tensor& values)>& visit,
                   const Progress& progress = {});

// Visits a weight as a run of smaller weights, [rows, K], that have one global scale each, so that
// its values need never be in memory at once. With `rows` 0, a part has a few million elements.
void ForEachPart(const Weight& weight, const std::function<void(const Weight& part)>& visit,
                 int64_t rows = 0);

// Whether transformers keeps this stack of experts as [E, K, N] in floats, as for gpt-oss.
bool IsTransposedInFloats(const Checkpoint& source, const Weight& weight);
// A view of such a stack of floats as [E, N, K]. Any other weight comes back as it is.
Weight WithKLast(const Checkpoint& source, Weight weight);
// Views of the linear layers in a stack of experts: `experts.gate_up_proj` gives
// `experts.0.gate_proj.weight`, `experts.0.up_proj.weight` and so on. Empty unless the model's
// loader takes its experts in that form too.
std::vector<Weight> SplitExperts(const Checkpoint& source, const Weight& stack);

// P, for `P.weight`; otherwise the whole name.
std::string LayerName(const std::string& weight_name);
// The same for all layers that serving code joins into one matrix, such as q, k and v.
std::string FusedName(const std::string& weight_name);

}  // namespace fpemu
