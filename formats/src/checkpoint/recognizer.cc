// Finds the weights among the tensors of a file, by their names, dtypes and shapes.
#include <algorithm>

#include "checkpoint/architecture.h"
#include "checkpoint/config/model_config.h"
#include "checkpoint/conventions.h"
#include "checkpoint/geometry.h"
#include "checkpoint/marks.h"
#include "checkpoint/recognizer.h"
#include "checkpoint/reconcile.h"
#include "checkpoint/recorded.h"
#include "fpemu/formats/files.h"
#include "fpemu/formats/float_environment.h"

namespace fpemu::checkpoint {
namespace {

namespace fs = std::filesystem;

// The ending of the codes' name, and what takes its place in the name of the scales.
struct Pairing {
  std::string_view codes;
  std::string_view scales;
  std::string_view convention;  // empty: several conventions use these names
  bool transposed = false;      // a stack of experts, [E, K, N]
};

constexpr Pairing kPairings[] = {{".weight_packed", ".weight_scale", "compressed-tensors"},
                                 {"_blocks", "_scales", "gpt-oss"},
                                 {".blocks", ".scales", "gpt-oss"},
                                 {"._weight_qdata", "._weight_scale", "torchao"},
                                 {".weight", ".scales", "mlx"},
                                 {".weight", ".scale", "deepseek"},
                                 {".weight", ".scale_weight", "comfyui"},
                                 {"", "_scale_inv", "fp8"},
                                 {"", "_weight_scale", "modelopt", /*transposed=*/true},
                                 {"", "_scale", ""}};

// The names of static FP8 activations' scale, after the layer's.
constexpr std::string_view kInputScales[] = {".input_scale", ".activation_scale", ".scale_input"};

bool IsFloats(const Tensor& tensor) {
  return tensor.dtype == DType::kF64 || (tensor.item_bytes() > 1 && Info(tensor.dtype).format);
}

void ViewAsBytes(StoredTensor& stored, Shape shape) {
  stored.tensor = Reinterpret(Linear(stored), DType::kU8, shape);
  stored.layout = nullptr;
  stored.shape = std::move(shape);
}

class Recognizer {
 public:
  explicit Recognizer(Checkpoint& checkpoint)
      : checkpoint_(checkpoint),
        file_(*checkpoint.container),
        marks_(file_),
        declared_(MainDeclaration(checkpoint.config)) {}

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
      // ComfyUI's older FP8 has one mark for the whole file, which goes with the first weight.
      if (LastPart(name) == "scaled_fp8" && !claimed.empty()) {
        weights[0].stored_names.push_back(name);
        continue;
      }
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

  // The layer's name and an ending. A stack has `P_input_scale` for `P.input_scale`.
  static std::string PartName(const Weight& weight, std::string_view ending) {
    return LayerName(weight.name) + (weight.stored_transposed ? '_' : '.') +
           std::string(ending.substr(1));
  }

  // Takes the tensor as a part of the weight, if there is one of that name.
  std::optional<GlobalScale> Global(Weight& weight, const std::string& name,
                                    GlobalForm form) const {
    if (!Has(name)) return std::nullopt;
    const Tensor& tensor = file_.tensors.at(name);
    const bool stacked = weight.shape.size() > 2 && tensor.items() == weight.shape[0];
    if (!IsFloats(tensor) || tensor.items() == 0 || (tensor.items() != 1 && !stacked)) {
      Fail("{} is {}, but a global scale is one float, or one for each expert", name,
           Describe(tensor));
    }
    const std::vector<double> values = Values(tensor);
    GlobalScale scale{static_cast<float>(values[0]), form};
    if (values.size() > 1) scale.per_matrix.assign(values.begin(), values.end());
    weight.stored_names.push_back(name);
    return scale;
  }

  Weight Stream(const std::string& name) const {
    const files::GgmlType& type = *file_.ggml_types.at(name);
    const Tensor& tensor = file_.tensors.at(name);
    Weight weight{name, tensor.shape, std::string(type.format ? type.format->name : type.name),
                  type.format};
    if (type.format) weight.scheme = SchemeOf(*type.format);
    weight.shape.back() = weight.shape.back() / type.bytes * type.elements;
    const Convention& gguf = FindConvention("gguf");
    weight.convention = &gguf;
    weight.data = {name, tensor, nullptr, tensor.shape};
    weight.decoder = Decoder::kGgml;
    weight.stored_names = {name};
    if (type.format == kNvfp4) {
      weight.global = Global(weight, PartName(weight, gguf.global), gguf.form);
      weight.input_global = Global(weight, PartName(weight, gguf.input_global), gguf.form);
    }
    return weight;
  }

  // Nothing for a plain tensor, and for codes in a scheme that fpemu does not decode.
  std::optional<Weight> Pair(const std::string& name) {
    const Tensor& tensor = file_.tensors.at(name);
    if (tensor.item_bytes() != 1 && tensor.dtype != DType::kU32) return std::nullopt;
    for (const Pairing& pairing : kPairings) {
      if (!name.ends_with(pairing.codes)) continue;
      const std::string stem = name.substr(0, name.size() - pairing.codes.size());
      const std::string scales = stem + std::string(pairing.scales);
      if (Has(scales)) return Paired(name, stem, scales, pairing);
      const bool surely_codes = pairing.convention == "gpt-oss" ? tensor.rank() > 2
                                : pairing.convention.empty()    ? Has(name + "_scale_2")
                                : pairing.transposed            ? Has(scales + "_2")
                                                                : pairing.codes.size() > 7;
      if (surely_codes && (tensor.dtype == DType::kU8 || tensor.dtype == DType::kF4))
        Fail("its block scales, {}, are missing", scales);
    }
    return std::nullopt;
  }

  std::optional<Weight> Paired(const std::string& name, const std::string& stem,
                               const std::string& scales, const Pairing& pairing) {
    Weight weight{.name = name,
                  .convention = ConventionNamed(pairing.convention),
                  .data = FindStored(file_, name),
                  .scales = FindStored(file_, scales),
                  .stored_names = {name, scales}};
    if (!ViewCodes(weight, pairing)) return std::nullopt;
    const bool stack = pairing.convention == "gpt-oss" && weight.data.shape.size() > 2;
    if (!pairing.codes.empty()) weight.name = stack ? stem : stem + ".weight";
    const Recipe* recipe = RecipeOf(name);
    const bool is_layer = recipe == nullptr && weight.name.ends_with(".weight");

    // Scales in floats belong to FP8 and integer schemes.
    const bool float_scales = file_.tensors.at(scales).item_bytes() != 1;
    const std::optional<FloatFormat>& element = Info(weight.data.tensor.dtype).format;
    const bool fp8 = element && CodeBits(*element) == 8;
    if (float_scales && (!fp8 || (!is_layer && weight.convention == nullptr))) return std::nullopt;

    const std::optional<Mark> mark = is_layer ? marks_.Of(LayerName(weight.name)) : std::nullopt;
    if (mark ? !mark->decodable : Is(weight.convention, "torchao")) return std::nullopt;
    weight.shape = weight.data.shape;
    const LayerRule* rule =
        declared_ == nullptr
            ? nullptr
            : declared_->RuleFor(LayerName(weight.name), ModuleClass(checkpoint_.config, weight));
    if (!Fit(weight, recipe, mark, rule)) {
      Fail("{} does not go with {}, which is {}. {}", Describe(file_.tensors.at(name)), scales,
           Describe(file_.tensors.at(scales)),
           fp8 ? "FP8 has a scale for the tensor, for each row or for each tile."
               : "NVFP4 has one e4m3 scale for 8 bytes of a row and MXFP4 one e8m0 scale for 16. "
                 "If the scales are padded or swizzled, undo that with `fpemu relayout`.");
    }
    if (mark) {
      weight.convention = mark->convention;
      for (const std::string& tensor : mark->tensors) weight.stored_names.push_back(tensor);
      for (const Unknown& unknown : mark->unknowns) AddUnknown(checkpoint_, unknown);
    } else if (weight.convention == nullptr && is_layer) {
      weight.convention = UnmarkedConvention(weight);
    }
    if (weight.format && weight.format->scale == kUE4M3) TakeGlobal(weight, recipe);
    if (weight.convention != nullptr) {
      TakeInputScale(weight, rule);
      TakeTransforms(weight);
    }
    ChooseDecoder(weight, recipe);
    return weight;
  }

  // Gives the codes the shape [..., N, bytes of a row]. False if they are plain integers.
  static bool ViewCodes(Weight& weight, const Pairing& pairing) {
    StoredTensor& data = weight.data;
    Shape shape = data.shape;
    const DType dtype = data.tensor.dtype;
    if (shape.empty() || !weight.scales) return false;
    if (pairing.convention == "mlx") {
      if (dtype != DType::kU32) return false;
      shape.back() *= 4;
      ViewAsBytes(data, shape);
    } else if (dtype == DType::kI8) {
      if (pairing.convention != "deepseek" && pairing.convention != "fp8") return false;
      ViewAsBytes(data, shape);
    } else if (dtype != DType::kU8 && !Info(dtype).format) {
      return false;
    } else if (pairing.convention == "gpt-oss" && shape.size() > 1 && shape.back() == 16) {
      shape.pop_back();
      shape.back() *= 16;
      ViewAsBytes(data, shape);
    } else if (pairing.transposed) {
      if (shape.size() != 3) return false;
      weight.stored_transposed = true;
      for (StoredTensor* part : {&data, &*weight.scales}) {
        if (part->shape.size() != 3) continue;
        const Tensor view = Transposed(Linear(*part));
        *part = {part->name, view, nullptr, view.shape};
      }
    }
    return true;
  }

  bool Fit(Weight& weight, const Recipe* recipe, const std::optional<Mark>& mark,
           const LayerRule* rule) const {
    const std::optional<Scheme> declared = rule != nullptr ? rule->weights : std::nullopt;
    if (recipe != nullptr) return FitBlocks(weight, recipe->format);
    if (mark && mark->format) {
      if (Is(mark->convention, "comfyui") && mark->format == kNvfp4)
        weight.packing = Packing::kHighNibbleFirst;
      return FitBlocks(weight, mark->format, mark->swizzled);
    }
    if (declared && CodeBits(declared->element) == 6 && !weight.stored_transposed) {
      weight.packing = Packing::kSixBits;
      if (FitBlocks(weight, declared->element == kE2M3 ? kMxfp6E2M3 : kMxfp6E3M2)) return true;
      weight.packing = Packing::kUsual;
    }
    if (FitBlocks(weight, {}) || FitTiles(weight, declared)) return true;
    if (Is(weight.convention, "mlx")) return FitBlocks(weight, kMxfp8E4M3);
    return Has(PartName(weight, ".weight_scale_2")) && FitBlocks(weight, kNvfp4Block32);
  }

  // Several libraries name codes `P.weight` and scales `P.weight_scale`, as `fpemu quantize` does.
  const Convention* UnmarkedConvention(const Weight& weight) const {
    const Convention* declared = declared_ != nullptr ? declared_->convention : nullptr;
    const bool fp8 = weight.scheme && CodeBits(weight.scheme->element) == 8;
    if (Is(declared, "modelopt") || Is(declared, "quark") ||
        (fp8 && (Is(declared, "compressed-tensors") || Is(declared, "fp8")))) {
      return declared;
    }
    if (weight.format == kMxfp4 || Has(PartName(weight, ".input_scale_2")))
      return ConventionNamed("quark");
    if (!weight.format) return ConventionNamed("fp8");
    const bool modelopt =
        Has(PartName(weight, ".weight_scale_2")) || Has(PartName(weight, ".input_scale"));
    return modelopt ? ConventionNamed("modelopt") : nullptr;
  }

  void TakeGlobal(Weight& weight, const Recipe* recipe) const {
    const Convention* convention = weight.convention;
    if (convention != nullptr && convention->form != GlobalForm::kNone) {
      const std::string name = PartName(weight, convention->global);
      weight.global = Global(weight, name, convention->form);
      // torchao's NVFP4 may have one level only.
      if (!weight.global && convention->name != "torchao")
        Fail("its global scale, {}, is missing", name);
    }
    for (const GlobalForm form :
         {GlobalForm::kMultiplier, GlobalForm::kDivisor, GlobalForm::kAmax}) {
      if (!weight.global) weight.global = Global(weight, weight.name + GlobalSuffix(form), form);
    }
    if (recipe != nullptr && !weight.global && recipe->nv.form != GlobalForm::kNone) {
      Fail("its global scale, {}{}, is missing", weight.name, GlobalSuffix(recipe->nv.form));
    }
    if (recipe != nullptr && weight.global) weight.global->range = recipe->nv.range;
  }

  void TakeInputScale(Weight& weight, const LayerRule* rule) const {
    const Convention& convention = *weight.convention;
    const bool fp8_inputs =
        rule != nullptr && rule->activations && rule->activations->scale == ScaleType::kFloat;
    if (weight.format == kNvfp4 && !fp8_inputs && !convention.input_global.empty()) {
      weight.input_global =
          Global(weight, PartName(weight, convention.input_global), convention.form);
      return;
    }
    for (const std::string_view ending : kInputScales) {
      const auto found = file_.tensors.find(PartName(weight, ending));
      if (found == file_.tensors.end() || !IsFloats(found->second)) continue;
      if (found->second.items() != 1 && weight.shape.size() != 3) continue;
      weight.input_scale = found->second;
      weight.stored_names.push_back(found->first);
      return;
    }
  }

  void TakeTransforms(Weight& weight) const {
    if (weight.shape.size() != 2) return;
    const auto take = [&](std::string_view ending) -> std::optional<Tensor> {
      const auto found = file_.tensors.find(PartName(weight, ending));
      if (found == file_.tensors.end()) return std::nullopt;
      if (!IsFloats(found->second)) Fail("{} is not in floats", found->first);
      weight.stored_names.push_back(found->first);
      return found->second;
    };
    Transforms found{take(".pre_quant_scale"), take(".svdquant_lora_a"), take(".svdquant_lora_b")};
    if (!found.smoothing && !found.down && !found.up) return;
    if (found.smoothing && found.smoothing->items() != weight.shape[1]) {
      Fail("its pre_quant_scale is {}, but the layer has {} inputs", Describe(*found.smoothing),
           weight.shape[1]);
    }
    const bool pair_fits = found.down && found.up && found.down->rank() == 2 &&
                           found.down->shape[1] == weight.shape[1] &&
                           found.up->shape == Shape{weight.shape[0], found.down->shape[0]};
    if ((found.down || found.up) && !pair_fits)
      Fail("its svdquant_lora_a and svdquant_lora_b are not [rank, K] and [N, rank]");
    weight.transforms = std::make_shared<const Transforms>(std::move(found));
  }

  static void ChooseDecoder(Weight& weight, const Recipe* recipe) {
    const bool two_levels = weight.format && weight.format->scale == kUE4M3;
    if (two_levels &&
        (recipe != nullptr ? recipe->name == "nv_modelopt" : Is(weight.convention, "modelopt"))) {
      weight.decoder = Decoder::kModelOpt;
    }
    if (recipe != nullptr && recipe->name.ends_with("_ggml")) weight.decoder = Decoder::kGgml;
  }

  Checkpoint& checkpoint_;
  const files::Container& file_;
  Marks marks_;
  const Declaration* declared_;
};

}  // namespace

Checkpoint RecognizeWeights(files::Container container, const fs::path& path, ModelConfig config) {
  Checkpoint checkpoint{path, container.kind, container.files, container.metadata,
                        std::move(config)};
  checkpoint.unreadable = container.unreadable;
  checkpoint.container = std::make_shared<const files::Container>(std::move(container));
  files::About(path.string(), [&] { Recognizer(checkpoint).Run(); });
  Reconcile(checkpoint);
  return checkpoint;
}

}  // namespace fpemu::checkpoint

namespace fpemu {

Checkpoint OpenCheckpoint(const std::string& argument) {
  const FloatEnvironment environment;
  const TensorSource source = ParseTensorSource(argument);
  if (!source.name.empty()) {
    return checkpoint::RecognizeWeights(
        {ReadTensorSources({argument}), "one tensor", {source.path}}, source.path, {});
  }
  files::Container container = files::ReadContainer(source.path);
  return checkpoint::RecognizeWeights(std::move(container), source.path,
                                      checkpoint::ReadModelConfig(files::ModelFolder(source.path)));
}

}  // namespace fpemu
