#include "layers/diagnosis/faults.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "fpemu/emu/groups.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/layout.h"
#include "fpemu/formats/recipe.h"

namespace fpemu::layers {
namespace {

class FaultList {
 public:
  FaultList(const Case& input, const ops::Layer& layer) : input_(input), layer_(layer) {}

  std::vector<Fault> Run() {
    if (std::ranges::count(layer_.stages, "gate", &ops::Stage::name) > 0) AddGateOrders();
    if (layer_.op == Op::kGate || layer_.op == Op::kMoe || Has(key::kActivation) || Has("b1"))
      AddActivations();
    if (layer_.norm) AddNormFaults();
    if (layer_.experts) AddRouterFaults();
    if (layer_.experts && !layer_.x_scales) AddRecipes();
    if (layer_.experts) AddMissingActivationScales();
    for (const std::string name : {"alpha", "alpha1", "alpha2", "out_global_scale",
                                   "x_global_scale", "h_global_scale", "x_scale", "h_scale"}) {
      if (Has(name)) AddFactorFaults(name);
    }
    for (const std::string name : {"bias", "bias1", "bias2"}) {
      if (Has(name))
        Without(name,
                {"bias", name, false, fmt::format("\"{}\" is never added.", name), "Add it."});
    }
    if (Has("sfw1") || Has("sfb")) AddScaleLayouts();
    for (const std::string name : {"w1", "w2", "a", "b"}) {
      if (Has(name)) AddOperandFaults(name);
    }
    AddLosses();
    return faults_;
  }

 private:
  bool Has(const std::string& name) const { return input_.tensors.contains(name); }
  bool Has(AnyKey key) const { return input_.settings.Has(key); }

  // The kernel would be right under these settings.
  Fault& Redescribed(Cause cause, const Metadata& settings) {
    cause.settings = Settings(settings);
    return faults_.emplace_back(
        Fault{cause, [own = cause.settings](Case& input) { input.settings.Update(own); }});
  }

  void Without(const std::string& name, const Cause& cause) {
    faults_.push_back({cause, [name](Case& input) { input.tensors.erase(name); }});
  }

  void Changed(const std::string& name, const Cause& cause,
               const std::function<void(std::vector<double>&)>& change) {
    faults_.push_back({cause, [name, change](Case& input) {
                         Tensor& tensor = input.tensors.at(name);
                         std::vector<double> values = Values(tensor);
                         change(values);
                         tensor = CopyTensor(DType::kF32, tensor.shape,
                                             std::vector<float>(values.begin(), values.end()));
                       }});
  }

  void Altered(const Cause& cause, const std::function<void(ops::Layer&)>& alter) {
    faults_.push_back({cause, [](Case&) {}, false, false, alter});
  }

  // The bytes of a tensor, as another dtype of its first bytes.
  void AddOtherDTypes(const std::string& name, const std::string& id) {
    const Tensor own = Contiguous(input_.tensors.at(name));
    for (const DType dtype : {DType::kBf16, DType::kF16, DType::kF32}) {
      if (dtype == own.dtype || Info(own.dtype).is_integer ||
          Info(dtype).item_bytes > own.item_bytes())
        continue;
      Tensor read = own;
      read.dtype = dtype;
      faults_.push_back({{id, name, false,
                          fmt::format("\"{}\" is {}, but the kernel reads its bytes as {}.", name,
                                      Info(own.dtype).name, Info(dtype).name),
                          "Convert the tensor, or dispatch on its own dtype."},
                         [name, read](Case& input) { input.tensors[name] = read; },
                         false});
    }
  }

  void AddOperandFaults(const std::string& name) {
    const Tensor& codes = input_.tensors.at(name);
    const auto bytes = [&](const Cause& cause,
                           const std::function<void(std::span<uint8_t> row)>& change) {
      faults_.push_back({cause,
                         [name, change](Case& input) {
                           Tensor& tensor = input.tensors.at(name);
                           const NewTensor copy(tensor.dtype, tensor.shape);
                           std::ranges::copy(Contiguous(tensor).bytes(), copy.data);
                           const int64_t length = tensor.shape.back() * tensor.item_bytes();
                           for (int64_t first = 0; first < tensor.byte_count(); first += length)
                             change({copy.data + first, static_cast<size_t>(length)});
                           tensor = copy.tensor;
                         },
                         false});
    };
    const Problem& product = !layer_.experts ? layer_.product.value()
                             : name == "w1"  ? layer_.experts->first.sample
                                             : layer_.experts->second.sample;
    const BlockFormat& format = (name == "a" ? product.a : product.branches[0].b).format;
    constexpr int64_t kMostBytes = int64_t{1} << 23;  // that are worth copying for each fault
    if (format.element == kE2M1 && name != "a" && codes.byte_count() <= kMostBytes) {
      bytes({"nibble-order", name, false,
             fmt::format("The kernel takes the high nibble of each byte of \"{}\" first.", name),
             "Element 2i is the low nibble of byte i, and element 2i + 1 the high one."},
            [](std::span<uint8_t> row) {
              for (uint8_t& byte : row) byte = byte << 4 | byte >> 4;
            });
    }
    std::set<int64_t> tails;
    for (const int64_t tile : {32, 64, 128, 256, 512}) tails.insert((product.k - 1) % tile + 1);
    for (const int64_t tail : tails) {
      if (name == "a" || tail >= product.k || codes.byte_count() > kMostBytes ||
          input_.settings.Has(key::kBLayout))
        continue;
      bytes(
          {"k-range", name, false,
           fmt::format("The product with \"{}\" skips the last {} of K = {}.", name, tail,
                       product.k),
           "Round the number of K tiles up, mask the tail, and drain the pipeline's last stages."},
          [=, k = product.k](std::span<uint8_t> row) {
            std::ranges::fill(row.last(row.size() * tail / k), 0);
          });
    }
    const std::string scales = "sf" + name;
    if (!Has(scales) || input_.tensors.at(scales).item_bytes() == 1 ||
        Info(input_.tensors.at(scales).dtype).is_integer)
      return;
    const auto decoded = [&](std::string_view what, std::string_view fix, double (*value)(double)) {
      Changed(scales,
              {"scale-decode", scales, false,
               fmt::format("The scales \"{}\" are {}.", scales, what), std::string(fix)},
              [value](std::vector<double>& x) { std::ranges::transform(x, x.begin(), value); });
      faults_.back().common = false;
    };
    const char* use_powers =
        "This kernel takes e8m0 scales. Requantize with scales that are powers of two.";
    decoded("not applied", "Multiply each block by its scale.", [](double) { return 1.0; });
    decoded("applied as divisors", "Multiply each block by its scale.",
            [](double x) { return 1 / x; });
    decoded("rounded up to powers of two", use_powers,
            [](double x) { return std::exp2(std::ceil(std::log2(x))); });
    decoded("cut down to their exponents", use_powers,
            [](double x) { return std::exp2(std::floor(std::log2(x))); });
  }

  // The quantizer's scales never reach the product that follows it.
  void AddMissingActivationScales() {
    const Recipe* recipe = input_.settings.Get(key::kARecipe);
    if (recipe == nullptr) return;
    for (const auto& [stage, what] :
         {std::pair("dispatch", "tokens"), {"requantize", "intermediate"}}) {
      Altered({.id = recipe->floats.given ? "global-scale" : "scale-decode",
               .text = fmt::format("The scales of the quantized {} are not applied.", what),
               .fix = "Pass the activation's scales to the product that follows the quantizer.",
               .stage = stage},
              [stage = stage](ops::Layer& layer) {
                AfterStage(layer, stage, [](const ops::Context&, ops::Lines& lines) {
                  Tensor& scales = lines.operand.at("sfa");
                  const NewTensor ones(scales.dtype, scales.shape);
                  const uint32_t one = Encode(Info(scales.dtype).format.value_or(kE8M0), 1);
                  for (int64_t i = 0; i < scales.items(); ++i)
                    StoreItem(ones.data + i * scales.item_bytes(), scales.item_bytes(), one);
                  scales = ones.tensor;
                });
              });
    }
  }

  void AddGateOrders() {
    const GateOrder own = layer_.gate_order;
    for (const int64_t run : {0, 1, 8, 16, 32, 64, 128}) {
      for (const bool up_first : {false, true}) {
        if (GateOrder{up_first, run} == own) continue;
        const std::string text =
            run == own.run ? "The kernel exchanges gate and up."
            : run == 0
                ? fmt::format("The kernel takes gate and up to be two halves, {} first.",
                              up_first ? "up" : "gate")
                : fmt::format("The kernel takes gate and up to alternate in runs of {}, {} first.",
                              run, up_first ? "up" : "gate");
        Redescribed(
            {.id = "gate-up", .text = text, .fix = "Reorder the rows as this kernel wants them."},
            Settings().Set(key::kGateOrder, {up_first, run}).values())
            .common = run == own.run || (run <= 1 && up_first == own.up_first);
      }
    }
  }

  void AddActivations() {
    for (const char* name :
         {"silu", "silu_clamped", "swiglu_oai", "gelu", "gelu_tanh", "relu", "relu2"}) {
      if (ActivationOf(Settings().Set("activation", name)) == layer_.activation) continue;
      Redescribed({.id = "activation",
                   .text = fmt::format("The kernel's activation is {}.", name),
                   .fix = "Pass the model's activation through to this back end."},
                  {{"activation", name}})
          .common = std::string_view(name) != "silu_clamped";
    }
  }

  void AddNormFaults() {
    if (layer_.norm.value().residual) {
      faults_.push_back({{"residual", "residual", false,
                          "The residual is not added before the norm.", "Normalize x + residual."},
                         [](Case& input) {
                           input.tensors.erase("residual");
                           input.tensors.erase("residual_out");
                         }});
    }
    Changed("weight",
            {"norm-weight", "weight", false, "The weight is not applied.", "Multiply by it."},
            [offset = input_.settings.Get(key::kWeightOffset).value_or(0)](std::vector<double>& x) {
              std::ranges::fill(x, 1 - offset);
            });
    AddOtherDTypes("weight", "norm-weight");
    const Cause offset = {"norm-weight", "weight", false,
                          Has(key::kWeightOffset)
                              ? "The kernel adds nothing to the weight."
                              : "The kernel adds 1 to the weight, as Gemma does.",
                          "Use the model's own form of RMSNorm."};
    if (Has(key::kWeightOffset)) {
      faults_.push_back({offset, [](Case& input) { input.settings.Erase(key::kWeightOffset); }});
    } else {
      Redescribed(offset, {{"weight_offset", "1"}});
    }
    for (const double eps : {1e-5, 1e-6, 0.0}) {
      if (static_cast<float>(eps) == layer_.norm->eps) continue;
      Changed(
          "eps",
          {"eps", "eps", false, fmt::format("The kernel's eps is {:g}.", eps), "Pass eps through."},
          [eps](std::vector<double>& x) { x[0] = eps; });
    }
  }

  void AddRouterFaults() {
    const int64_t slots = layer_.experts.value().slots;
    const auto weights = [&](const char* text,
                             const std::function<void(std::span<double>)>& change) {
      Changed("topk_weights",
              {"router-weights", "topk_weights", false, text,
               "Multiply each expert's result by its weight, once."},
              [slots, change](std::vector<double>& x) {
                for (size_t first = 0; first < x.size(); first += slots)
                  change(std::span(x).subspan(first, slots));
              });
    };
    weights("The router's weights are not applied.",
            [](std::span<double> x) { std::ranges::fill(x, 1); });
    if (input_.settings.Get(key::kRouterIn).value_or(RouterIn::kOutput) == RouterIn::kOutput) {
      weights("The router's weights are applied twice.", [](std::span<double> x) {
        for (double& weight : x) weight *= weight;
      });
    }
    for (const char* place : {"input", "product"}) {
      Redescribed(
          {"router-weights", "topk_weights", false,
           fmt::format("The router's weights are applied twice: to the {}, and again to the "
                       "experts' results.",
                       place == std::string_view("input") ? "tokens" : "first GEMM's result"),
           "Apply them in one place only."},
          {{"router_in", place}});
      faults_.back().cause.settings = {};
      faults_.back().common = false;
      faults_.back().alter = [](ops::Layer& layer) {
        ScaleSlots(layer, layer.experts.value().weights);
      };
    }
    AddOtherDTypes("topk_weights", "router-weights");
    weights("The router's weights are scaled to a sum of 1.", [](std::span<double> x) {
      const double sum = std::accumulate(x.begin(), x.end(), 0.0);
      for (double& weight : x) weight /= sum;
    });
    faults_.back().common = false;
    if (slots > 1) {
      weights("Each token's last expert is left out.", [](std::span<double> x) { x.back() = 0; });
      weights("Every expert gets the weight of the token's first.",
              [](std::span<double> x) { std::ranges::fill(x, x.front()); });
    }
    for (const char* place : {"input", "product"}) {
      Redescribed(
          {"router-weights", "topk_weights", false,
           fmt::format("The router's weights multiply the {}, before the activation.",
                       place == std::string_view("input") ? "tokens" : "first GEMM's result"),
           "Apply them after the activation, unless the model is built that way."},
          {{"router_in", place}});
    }
    if (Has(key::kRouterIn)) {
      Redescribed({"router-weights", "topk_weights", false,
                   "The router's weights multiply the experts' results.",
                   "Apply them where the model has them."},
                  {{"router_in", "output"}})
          .common = false;
    }
    for (const std::string digit : {"1", "2"}) {
      if (layer_.experts->count == 1) break;
      if (Has("sfw" + digit)) FromFirstExpert({"sfw" + digit});
      FromFirstExpert({"w" + digit, "sfw" + digit});
    }
  }

  void AddRecipes() {
    const Recipe* own = input_.settings.Get(key::kARecipe);
    if (own == nullptr) return;
    for (const Recipe* other : AllRecipes()) {
      if (other == own || !other->of.empty() || other->format != own->format ||
          other->floats.rows > 1 || other->nv.tile_rows > 1 || other->nv.hadamard ||
          other->floats.given != own->floats.given) {
        continue;
      }
      Redescribed({.id = "recipe",
                   .text = fmt::format("The kernel quantizes its activations by {}, not by {}.",
                                       other->name, own->name),
                   .fix = "Use the recipe that the model was calibrated for."},
                  {{"a_recipe", std::string(other->name)}})
          .common = false;
    }
  }

  // As when the stride between experts is left out.
  void FromFirstExpert(const std::vector<std::string>& names) {
    const int64_t count = layer_.experts.value().count;
    faults_.push_back({{"expert-index", names[0], false,
                        fmt::format("Every expert takes the first expert's \"{}\".", names[0]),
                        "Offset it by the expert's index."},
                       [names, count](Case& input) {
                         for (const std::string& name : names) {
                           if (!input.tensors.contains(name)) continue;
                           Tensor& stack = input.tensors.at(name);
                           if (stack.items() == 1) continue;
                           stack = PartOfStack(stack, 0, count).value();
                           stack.shape.insert(stack.shape.begin(), count);
                           stack.strides.insert(stack.strides.begin(), 0);
                         }
                       }});
  }

  void AddFactorFaults(const std::string& name) {
    const auto cause = [&](std::string_view what) {
      return Cause{"global-scale", name, false, fmt::format("\"{}\" is {}.", name, what),
                   "Apply each factor once, in the form that the library keeps it in."};
    };
    Changed(name, cause("not applied"), [](std::vector<double>& x) { std::ranges::fill(x, 1); });
    Changed(name, cause("applied as its inverse"), [](std::vector<double>& x) {
      for (double& value : x) value = 1 / value;
    });
    Changed(name, cause("applied twice"), [](std::vector<double>& x) {
      for (double& value : x) value *= value;
    });
    faults_.back().common = false;
    if (!layer_.experts || input_.tensors.at(name).items() == 1) return;
    FromFirstExpert({name});
    for (const bool largest : {true, false}) {
      Changed(name,
              {"fused-scale", name, false,
               fmt::format("Every expert takes the {} value of \"{}\".",
                           largest ? "largest" : "smallest", name),
               "Give each expert its own, or requantize the experts under a shared one."},
              [largest](std::vector<double>& x) {
                std::ranges::fill(x, largest ? std::ranges::max(x) : std::ranges::min(x));
              });
      faults_.back().common = false;
    }
    if (!name.starts_with("alpha")) return;
    // The activation's global scale, left out of an alpha that should hold its inverse.
    const std::vector<float>& globals =
        (name == "alpha1" ? layer_.experts->first : layer_.experts->second).global_scales;
    if (std::ssize(globals) != input_.tensors.at(name).items()) return;
    Changed(name, cause("applied without the activation's global scale"),
            [globals](std::vector<double>& x) {
              std::ranges::transform(x, globals, x.begin(), std::multiplies());
            });
  }

  void AddScaleLayouts() {
    const std::string_view own = input_.settings.LayoutOf(key::kSfbLayout).name;
    for (const char* name : {"linear", "blocked_128x4", "triton_cdna4"}) {
      if (name == own) continue;
      Redescribed({"scale-layout", layer_.experts ? "sfw1" : "sfb", false,
                   fmt::format("The kernel reads the weights' scales as {}, but they are in {}.",
                               name, own),
                   "Convert the scales when the weights are loaded."},
                  {{"sfb_layout", name}});
    }
  }

  void AddLosses() {
    if (!layer_.output.quantized && layer_.output.format != kF32 && !Has(key::kOutRounding)) {
      Redescribed(
          {"output-rounding", "out", false, "The last cast truncates.", "Round to nearest."},
          {{"out_rounding", "zero"}})
          .loses_precision = true;
    }
    if (layer_.op != Op::kGemm || Has(key::kRoundAt)) return;
    const auto add = [&](std::string_view what, const Metadata& steps) {
      Redescribed({.id = "intermediate-rounding",
                   .text = fmt::format("{} rounded to {}.", what, layer_.half.value().name),
                   .fix = "Fuse the steps, and keep their values in f32 until the last."},
                  steps)
          .loses_precision = true;
    };
    const std::string half(layer_.half.value().name);
    if (layer_.stages.size() > 1) {
      add("The product is", {{"round_at", "product"}});
      add("The gated result is", {{"round_at", "result"}});
      add("The product and the gated result are", {{"round_at", "product,result"}});
      add("The product and each step of the gate are", {{"round_at", "product,activation,result"}});
      return;
    }
    add("Before it is quantized, the result is", {{"round_at", "product"}});
    if (layer_.product.value().dual()) {
      add("Both products and the result are", {{"round_at", "product"}, {"product_dtype", half}});
      add("Both products and each step of the gate are",
          {{"product_dtype", half}, {"activation_dtype", half}});
    } else if (layer_.product->activates) {
      add("The activation's input and result are", {{"round_at", "product"}, {"gate_dtype", half}});
    }
  }

  const Case& input_;
  const ops::Layer& layer_;
  std::vector<Fault> faults_;
};

}  // namespace

void AfterStage(ops::Layer& layer, std::string_view stage,
                const std::function<void(const ops::Context&, ops::Lines&)>& change) {
  const auto found = std::ranges::find(layer.stages, stage, &ops::Stage::name);
  if (found == layer.stages.end()) Fail("this part of the layer has no stage {}", stage);
  found->run = [run = found->run, change](const ops::Context& context, const ops::Lines& input) {
    ops::Lines lines = run(context, input);
    change(context, lines);
    return lines;
  };
}

void ScaleSlots(ops::Layer& layer, const std::vector<float>& factors) {
  AfterStage(layer, "second product", [factors](const ops::Context& context, ops::Lines& lines) {
    const int64_t slots = context.layer.experts.value().slots;
    for (int64_t line = 0; line < lines.count; ++line) {
      for (float& value : lines[line])
        value *= factors[context.piece.rows[line / slots] * slots + line % slots];
    }
  });
}

std::vector<Fault> FaultsOf(const Case& input, const ops::Layer& layer) {
  return FaultList(input, layer).Run();
}

}  // namespace fpemu::layers
