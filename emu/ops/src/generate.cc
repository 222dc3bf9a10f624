#include <algorithm>
#include <cmath>
#include <numeric>

#include "fpemu/emu/like.h"
#include "fpemu/emu/random.h"
#include "fpemu/emu/selection.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/float_environment.h"
#include "fpemu/ops/coded.h"
#include "fpemu/ops/emulate.h"
#include "stages.h"

namespace fpemu::ops {
namespace {

Tensor Numbers(const std::vector<float>& values, const Shape& shape) {
  return CopyTensor(DType::kF32, shape, values);
}

class LayerGenerator {
 public:
  explicit LayerGenerator(const GenerateOptions& options)
      : options_(options), result_{{}, options.settings} {
    const std::optional<BlockFormat> format = options.settings.Get(key::kAFormat);
    if (format && (format->scaled() || format->item_bytes() == 1))
      Fail("a_format is the format of \"x\" here, so it must be f32, f16 or bf16.");
    format_ = format ? format->element : kBf16;
    if (options.batch != 1 || options.dual) Fail("a batch and a dual form belong to a GEMM.");
  }

  Case Run(Op op) {
    const int64_t m = options_.m;
    const int64_t n = options_.n;
    result_.tensors["x"] = Floats(m, op == Op::kGate ? 2 * n : n, options_.profile, format_);
    if (op == Op::kRmsNorm) {
      if (options_.residual) result_.tensors["residual"] = Floats(m, n, options_.profile, format_);
      result_.tensors["weight"] =
          Reinterpret(Floats(1, n, "gaussian", format_, 0.25F, 1), DTypeOf(format_), {n});
      result_.tensors["eps"] = Numbers({1e-6F}, {});
    }
    if (op == Op::kQuantize && !result_.settings.Has(key::kARecipe))
      result_.settings.Set(key::kARecipe, &FindRecipe("nv_vllm"));
    if (op == Op::kQuantize) AddScaleOfQuantizer();
    if (op == Op::kMoe) AddExperts();
    return result_;
  }

 private:
  // Each call gives other values.
  Tensor Floats(int64_t rows, int64_t columns, const std::string& profile,
                const FloatFormat& format, float factor = 1, float offset = 0) {
    const GenerateOptions plain = {.m = rows,
                                   .k = columns,
                                   .profile = profile == "leaderboard" ? "gaussian" : profile,
                                   .seed = Random(options_.seed, ++stream_).Next(),
                                   .settings = Settings().Set(key::kAFormat, Unscaled(format))};
    Tensor values = fpemu::Generate(plain).tensors.at("a");
    if (factor == 1 && offset == 0) return values;
    Lines lines = ReadLines(values, Selection::Of({{}, {0, rows}, {}}).rows);
    for (float& value : lines.values) value = value * factor + offset;
    return stages::TensorOf(lines, format);
  }

  void AddScaleOfQuantizer() {
    const Recipe& recipe = *result_.settings.Get(key::kARecipe);
    const float amax = std::max(FiniteAmax(result_.tensors.at("x")), 0x1p-20F);
    if (recipe.floats.given) result_.tensors["x_scale"] = Numbers({amax / 448}, {});
    if (recipe.nv.form == GlobalForm::kNone) return;
    result_.tensors[std::string("x") + GlobalSuffix(recipe.nv.form)] =
        Numbers({stages::StoredGlobal(recipe, recipe.nv.range / amax)}, {});
  }

  // Distinct experts for each token, with weights that add up to 1.
  void AddRouting() {
    const int64_t slots = options_.topk;
    if (slots < 1 || slots > options_.experts)
      Fail("topk is {}, but it must be from 1 to the {} experts.", slots, options_.experts);
    std::vector<int32_t> ids;
    std::vector<float> weights;
    Random random(options_.seed, 0);
    std::vector<int32_t> all(options_.experts);
    std::iota(all.begin(), all.end(), 0);
    for (int64_t token = 0; token < options_.m; ++token) {
      for (int64_t slot = 0; slot < slots; ++slot) {
        std::swap(all[slot], all[slot + random.Below(static_cast<int>(options_.experts - slot))]);
        ids.push_back(all[slot]);
        weights.push_back(0.25F + static_cast<float>(random.Uniform()));
      }
      const std::span<float> own = std::span(weights).last(slots);
      const float total = std::accumulate(own.begin(), own.end(), 0.0F);
      for (float& weight : own) weight /= total;
    }
    result_.tensors["topk_ids"] = CopyTensor(DType::kI32, {options_.m, slots}, ids);
    result_.tensors["topk_weights"] = Numbers(weights, {options_.m, slots});
  }

  // Null for weights in floats.
  const Recipe* RecipeOfWeights() const {
    const BlockFormat format = result_.settings.Get(key::kBFormat).value();
    if (format.item_bytes() > 1) return nullptr;
    if (format == Unscaled(kE4M3)) {
      constexpr std::array kByScaling = {"fp8_vllm_tensor", "fp8_vllm_row", "fp8_deepgemm",
                                         "fp8_deepgemm_2d"};
      return &FindAnyRecipe(
          kByScaling[static_cast<size_t>(result_.settings.Get(key::kBScaling).value())]);
    }
    if (format == kNvfp4) return &FindRecipe("nv_vllm");
    const auto found = std::ranges::find(Recipes(), format, &Recipe::format);
    if (found == Recipes().end()) Fail("no recipe makes experts of {}.", format.name);
    return &*found;
  }

  static Tensor Stacked(const std::vector<Tensor>& parts, const Layout& layout) {
    std::vector<uint8_t> bytes;
    Tensor laid;
    for (const Tensor& part : parts) {
      laid = layout.name == "linear" ? Contiguous(part) : ToLayout(part, layout);
      bytes.insert(bytes.end(), laid.bytes().begin(), laid.bytes().end());
    }
    // A tiled layout of scales keeps a row for each padded row, as its libraries have it.
    Shape shape = laid.shape;
    if (shape.size() == 1 && layout.use == LayoutUse::kScales) {
      const int64_t rows = Padded(layout.rows, parts.front().shape[0]);
      shape = {rows, laid.items() / rows};
    }
    shape.insert(shape.begin(), std::ssize(parts));
    return CopyTensor(laid.dtype, shape, bytes);
  }

  // The weights keep a GEMM's results near the size of its inputs, whose global scale is `global`.
  void AddWeights(const std::string& digit, int64_t n, int64_t k, float global) {
    const Recipe* recipe = RecipeOfWeights();
    const std::string profile = options_.profile == "outliers" ? "outliers" : "gaussian";
    const FloatFormat format =
        recipe != nullptr ? kBf16 : result_.settings.Get(key::kBFormat).value().element;
    std::vector<Tensor> codes;
    std::vector<Tensor> scales;
    std::vector<float> alphas;
    for (int64_t expert = 0; expert < options_.experts; ++expert) {
      const float spread = (profile == "outliers" ? 0.1F : 1) / std::sqrt(static_cast<float>(k));
      codes.push_back(Floats(n, k, profile, format, spread));
      alphas.push_back(1 / global);
      if (recipe == nullptr) continue;
      const Quantized quantized = Quantize(codes.back(), *recipe);
      codes.back() = quantized.codes;
      scales.push_back(quantized.scales);
      if (quantized.global) alphas.back() = 1 / (global * quantized.global->stored);
    }
    const Settings& settings = result_.settings;
    result_.tensors["w" + digit] = Stacked(codes, settings.LayoutOf(key::kBLayout));
    if (recipe != nullptr)
      result_.tensors["sfw" + digit] = Stacked(scales, settings.LayoutOf(key::kSfbLayout));
    if (std::ranges::count(alphas, 1) < options_.experts)
      result_.tensors["alpha" + digit] = Numbers(alphas, {options_.experts});
  }

  void AddExperts() {
    Settings& settings = result_.settings;
    if (!settings.Has(key::kARecipe) && !settings.Has(key::kBFormat) &&
        !settings.Has(key::kBScaling)) {
      settings.Set(key::kARecipe, &FindRecipe("nv_vllm"));
    }
    const Recipe* recipe = settings.Get(key::kARecipe);
    if (!settings.Has(key::kBFormat)) {
      settings.Set(key::kBFormat, recipe == nullptr         ? Unscaled(kE4M3)
                                  : recipe->floats.integers ? kMxfp4
                                                            : recipe->format);
    }
    if (settings.Get(key::kBFormat) == Unscaled(kE4M3) && !settings.Has(key::kBScaling)) {
      const bool by_blocks = recipe == nullptr || recipe->floats.columns != kWhole;
      settings.Set(key::kBScaling, by_blocks                  ? Scaling::kTile
                                   : recipe->floats.rows == 1 ? Scaling::kRow
                                                              : Scaling::kTensor);
    }
    AddRouting();

    // The largest product of a gate and an up is about the square of the largest token value.
    const float amax = std::clamp(FiniteAmax(result_.tensors.at("x")), 0x1p-20F, 0x1p40F);
    std::array<float, 2> globals = {1, 1};
    if (recipe != nullptr && (recipe->floats.given || recipe->nv.form != GlobalForm::kNone)) {
      const float range = recipe->floats.given ? 448 : kNvfp4Range;
      globals = {range / amax, range / (amax * amax)};
      result_.tensors["x_global_scale"] = Numbers({globals[0]}, {});
      result_.tensors["h_global_scale"] = Numbers({globals[1]}, {});
    }
    AddWeights("1", 2 * options_.k, options_.n, globals[0]);
    AddWeights("2", options_.n, options_.k, globals[1]);
  }

  const GenerateOptions& options_;
  Case result_;
  FloatFormat format_;
  uint64_t stream_ = 0;
};

// As a calibration would choose it, from the first rows of the result.
void AddScaleOfResult(Case& input) {
  const Recipe* recipe = input.settings.Get(key::kOutRecipe);
  if (recipe == nullptr || (!recipe->floats.given && recipe->nv.form == GlobalForm::kNone)) return;
  if (recipe->floats.given) input.tensors["out_scale"] = Numbers({1}, {});
  const Layer layer = ResolveLayer(input);
  const Piece piece = {Selection::Of({{}, {0, std::min<int64_t>(layer.rows, 16)}, {}}).rows,
                       {0, layer.columns}};
  const Lines values = RunStages({layer, WithDefaults(layer), piece, *MakeCpuEngine()});
  const float amax = std::clamp(FiniteAmax(stages::TensorOf(values, kF32)), 0x1p-40F, 0x1p100F);
  input.tensors[recipe->floats.given ? "out_scale" : "out_global_scale"] =
      Numbers({recipe->floats.given ? amax / 448 : kNvfp4Range / amax}, {});
}

}  // namespace

Case Generate(const GenerateOptions& given) {
  const FloatEnvironment environment;
  const Settings spelled = SpelledOut(given.settings);
  const Op op = spelled.Get(key::kOp).value_or(Op::kGemm);
  GenerateOptions options = given;
  if (op != Op::kGemm) options.settings = spelled;
  if (options.residual && op != Op::kRmsNorm) Fail("a residual belongs to the operation rmsnorm.");
  if (std::min({options.m, options.n, options.k, options.experts}) < 1)
    Fail("every size must be at least 1");
  if (op == Op::kGemm && spelled.Has(key::kGateOrder)) options.n *= 2;

  Case input = op == Op::kGemm ? fpemu::Generate(options) : LayerGenerator(options).Run(op);
  if (IsPlainProduct(input)) {
    MakePlan(Resolve(input), ArithmeticOf(input));
    return input;
  }
  AddScaleOfResult(input);
  const Layer layer = ResolveLayer(input);
  const Recipe* recipe = ResultRecipe(layer, input.settings);
  if (recipe != nullptr && recipe->format.scaled() && layer.columns % recipe->format.block != 0) {
    Fail("{} needs rows of a multiple of {} values, not {}.", recipe->name, recipe->format.block,
         layer.columns);
  }
  return input;
}

}  // namespace fpemu::ops
