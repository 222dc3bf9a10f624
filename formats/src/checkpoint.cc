// Finds the weights among the tensors of a file, by their names, dtypes and shapes.
#include "fpemu/formats/checkpoint.h"

#include <algorithm>

#include "containers.h"
#include "fpemu/formats/files.h"
#include "fpemu/formats/float_environment.h"
#include "fpemu/formats/names.h"
#include "model_config.h"
#include "recorded.h"

namespace fpemu {
namespace {

namespace fs = std::filesystem;

// The ending of the codes' name, and what takes its place in the name of the scales.
struct Pairing {
  std::string_view codes;
  std::string_view scales;
  std::string_view convention;
};

constexpr Pairing kPairings[] = {{".weight_packed", ".weight_scale", "compressed-tensors"},
                                 {"_blocks", "_scales", "gpt-oss"},
                                 {".blocks", ".scales", "gpt-oss"},
                                 {"", "_scale", ""}};

// The format in which codes and scales of these dtypes and shapes go together.
std::optional<BlockFormat> FormatOf(DType codes, const Shape& code_shape,
                                    const StoredTensor& scales, const Recipe* recipe) {
  if (code_shape.empty()) return std::nullopt;
  for (const BlockFormat& format : kBlockFormats) {
    // Only a recipe can tell the two kinds of FP6 apart.
    if (recipe != nullptr ? format != recipe->format : CodeBits(format.element) == 6) continue;
    if (!format.scaled()) continue;
    const bool as_bytes = codes == DType::kU8 && (recipe != nullptr || format.element == kE2M1);
    if (codes != DTypeOf(format.element) && !as_bytes) continue;
    if (scales.tensor.dtype != DType::kU8 && scales.tensor.dtype != DTypeOf(format.scale)) continue;
    Shape shape = code_shape;
    shape.back() *= format.elements_per_item();
    if (shape.back() % format.block == 0 && ScalesShape(format, shape) == scales.shape)
      return format;
  }
  return std::nullopt;
}

class Recognizer {
 public:
  explicit Recognizer(Checkpoint& checkpoint)
      : checkpoint_(checkpoint), file_(*checkpoint.container) {}

  void Run() {
    std::vector<Weight>& weights = checkpoint_.weights;
    std::set<std::string> claimed;
    for (const auto& [name, tensor] : file_.tensors) {
      try {
        std::optional<Weight> weight = file_.ggml_types.contains(name) ? Stream(name) : Pair(name);
        if (!weight) continue;
        claimed.insert(weight->stored_names.begin(), weight->stored_names.end());
        weights.push_back(std::move(*weight));
      } catch (const Error& error) {
        checkpoint_.problems.push_back(fmt::format("{}: {}", name, error.what()));
      }
    }
    for (const auto& [name, tensor] : file_.tensors) {
      if (claimed.contains(name)) continue;
      Weight& weight =
          weights.emplace_back(Weight{name, tensor.shape, std::string(Info(tensor.dtype).name)});
      weight.data = {name, tensor, nullptr, tensor.shape};
      weight.stored_names = {name};
    }
    std::ranges::sort(weights, {}, &Weight::name);
  }

 private:
  bool Has(const std::string& name) const { return file_.tensors.contains(name); }

  const Recipe* RecipeOf(const std::string& name) const {
    const auto recorded = file_.metadata.find(kRecipeKey + name);
    return recorded == file_.metadata.end() ? nullptr : &FindRecipe(recorded->second);
  }

  // Takes the tensor as a part of the weight, if there is one of that name.
  std::optional<GlobalScale> Global(Weight& weight, const std::string& name,
                                    GlobalForm form) const {
    if (!Has(name)) return std::nullopt;
    const Tensor& tensor = file_.tensors.at(name);
    const bool stacked = weight.shape.size() > 2 && tensor.items() == weight.shape[0];
    if (tensor.item_bytes() == 1 || Info(tensor.dtype).is_integer || tensor.items() == 0 ||
        (tensor.items() != 1 && !stacked)) {
      Fail("{} is {}, but a global scale is one float, or one for each expert", name,
           Describe(tensor));
    }
    const std::vector<double> values = Values(tensor);
    GlobalScale scale{static_cast<float>(values[0]), form};
    if (values.size() > 1) scale.per_matrix.assign(values.begin(), values.end());
    weight.stored_names.push_back(name);
    return scale;
  }

  void TakeGlobals(Weight& weight) const {
    const Convention& convention = *weight.convention;
    const std::string layer = LayerName(weight.name);
    weight.global = Global(weight, layer + std::string(convention.global), convention.form);
    weight.input_global =
        Global(weight, layer + std::string(convention.input_global), convention.form);
  }

  Weight Stream(const std::string& name) const {
    const GgmlType& type = *file_.ggml_types.at(name);
    const Tensor& tensor = file_.tensors.at(name);
    Weight weight{name, tensor.shape, std::string(type.format ? type.format->name : type.name),
                  type.format};
    weight.shape.back() = weight.shape.back() / type.bytes * type.elements;
    weight.convention = &FindConvention("gguf");
    weight.data = {name, tensor, nullptr, tensor.shape};
    weight.decoder = Decoder::kGgml;
    weight.stored_names = {name};
    if (type.format == kNvfp4) TakeGlobals(weight);
    return weight;
  }

  std::optional<Weight> Pair(const std::string& name) const {
    const Tensor& tensor = file_.tensors.at(name);
    if (tensor.dtype != DType::kU8 && (tensor.item_bytes() != 1 || !Info(tensor.dtype).format))
      return {};
    const Pairing& pairing =
        *std::ranges::find_if(kPairings, [&](const Pairing& p) { return name.ends_with(p.codes); });
    const std::string stem = name.substr(0, name.size() - pairing.codes.size());
    const std::string scales = stem + std::string(pairing.scales);
    const bool in_blocks = pairing.convention == "gpt-oss";
    if (!Has(scales)) {
      if (in_blocks ? tensor.rank() > 2 : !pairing.convention.empty() || Has(name + "_scale_2")) {
        Fail("its block scales, {}, are missing", scales);
      }
      return std::nullopt;
    }
    // Scales in floats belong to FP8 and integer schemes.
    if (file_.tensors.at(scales).item_bytes() != 1) return std::nullopt;

    Weight weight{.name = name,
                  .data = FindStored(file_, name),
                  .scales = FindStored(file_, scales),
                  .stored_names = {name, scales}};
    Shape shape = weight.data.shape;
    if (in_blocks && shape.size() > 1 && shape.back() == 16) {
      shape.pop_back();
      shape.back() *= 16;
    }
    const Recipe* recipe = RecipeOf(name);
    weight.format = FormatOf(tensor.dtype, shape, *weight.scales, recipe);
    if (!weight.format) {
      Fail(
          "{} does not go with {}, which is {}. NVFP4 has one e4m3 scale for 8 bytes of a row and "
          "MXFP4 one e8m0 scale for 16. If the scales are padded or swizzled, undo that with "
          "`fpemu relayout`.",
          Describe(tensor), scales, Describe(weight.scales->tensor));
    }
    shape.back() *= weight.format->elements_per_item();
    weight.shape = shape;
    weight.type = weight.format->name;
    if (!pairing.convention.empty()) {
      weight.name = in_blocks && shape.size() > 2 ? stem : stem + ".weight";
      weight.convention = &FindConvention(pairing.convention);
    } else if (name.ends_with(".weight") && recipe == nullptr) {
      weight.convention = UnmarkedConvention(weight);
    }
    if (weight.format == kNvfp4) TakeNvfp4Parts(weight, recipe);
    if (recipe != nullptr && recipe->name.ends_with("_ggml")) weight.decoder = Decoder::kGgml;
    return weight;
  }

  // ModelOpt and Quark use the same names, and so does `fpemu quantize`.
  const Convention* UnmarkedConvention(const Weight& weight) const {
    if (checkpoint_.config.quant_method == "modelopt" || Has(weight.name + "_scale_2") ||
        Has(LayerName(weight.name) + ".input_scale")) {
      return &FindConvention("modelopt");
    }
    return weight.format == kMxfp4 ? &FindConvention("quark") : nullptr;
  }

  void TakeNvfp4Parts(Weight& weight, const Recipe* recipe) const {
    if (weight.convention != nullptr && weight.convention->form != GlobalForm::kNone) {
      TakeGlobals(weight);
      if (!weight.global) {
        Fail("its global scale, {}{}, is missing", LayerName(weight.name),
             weight.convention->global);
      }
    }
    for (const GlobalForm form :
         {GlobalForm::kMultiplier, GlobalForm::kDivisor, GlobalForm::kAmax}) {
      if (!weight.global) weight.global = Global(weight, weight.name + GlobalSuffix(form), form);
    }
    if (recipe != nullptr && !weight.global && recipe->nv.form != GlobalForm::kNone) {
      Fail("its global scale, {}{}, is missing", weight.name, GlobalSuffix(recipe->nv.form));
    }
    if (recipe != nullptr && weight.global) weight.global->range = recipe->nv.range;
    if (recipe != nullptr ? recipe->name == "nv_modelopt"
                          : weight.convention == &FindConvention("modelopt")) {
      weight.decoder = Decoder::kModelOpt;
    }
  }

  Checkpoint& checkpoint_;
  const Container& file_;
};

}  // namespace

Checkpoint OpenCheckpoint(const std::string& argument) {
  const FloatEnvironment environment;
  const TensorSource source = ParseTensorSource(argument);
  if (!source.name.empty()) {
    return RecognizeWeights({ReadTensorSources({argument}), "one tensor", {source.path}},
                            source.path, {});
  }
  Container container = ReadContainer(source.path);
  return RecognizeWeights(std::move(container), source.path,
                          ReadModelConfig(ModelFolder(source.path)));
}

Checkpoint RecognizeWeights(Container container, const fs::path& path, ModelConfig config) {
  Checkpoint checkpoint{path, container.kind, container.files, container.metadata,
                        std::move(config)};
  checkpoint.container = std::make_shared<const Container>(std::move(container));
  Recognizer(checkpoint).Run();
  return checkpoint;
}

}  // namespace fpemu
