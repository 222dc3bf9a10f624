// ModelOpt's configuration: the name of one algorithm for the model, or one for each layer. It is
// the `quantization` of hf_quant_config.json, and again the `quantization_config` of config.json.
#include <algorithm>

#include "checkpoint/config/dialects.h"
#include "files/mapped_file.h"
#include "fpemu/formats/names.h"

namespace fpemu::checkpoint {
namespace {

struct ModelOptAlgorithm {
  std::string_view name;
  Scheme weights;
  std::optional<Scheme> activations;
};

// The writer takes the first row that fits. AWQ and SVDQuant differ only in their tensors.
constexpr ModelOptAlgorithm kModelOptAlgorithms[] = {
    {"NVFP4", SchemeOf(kNvfp4), SchemeOf(kNvfp4)},
    {"NVFP4_AWQ", SchemeOf(kNvfp4), SchemeOf(kNvfp4)},
    {"NVFP4_SVD", SchemeOf(kNvfp4), SchemeOf(kNvfp4)},
    {"W4A16_NVFP4", SchemeOf(kNvfp4), {}},
    {"W4A8_NVFP4_FP8", SchemeOf(kNvfp4Block32), kFp8PerTensor},
    {"MXFP4", SchemeOf(kMxfp4), SchemeOf(kMxfp4, true)},
    {"W4A16_MXFP4", SchemeOf(kMxfp4), {}},
    {"W4A8_MXFP4_FP8", SchemeOf(kMxfp4), kFp8PerTensor},
    {"MXFP8", SchemeOf(kMxfp8E4M3), SchemeOf(kMxfp8E4M3, true)},
    {"FP8", kFp8PerTensor, kFp8PerTensor},
    {"FP8_PER_CHANNEL_PER_TOKEN", kFp8PerChannel, kFp8PerToken},
    {"FP8_PB_WO", {kE4M3, 128, 128}, {}},
};

LayerRule ReadModelOptRule(const files::Json& entry, Declaration& declared) {
  const std::string name = NameIn(At(entry, {"quant_algo"}));
  if (At(entry, {"has_zero_point"}) == true) declared.NotUnderstood("", "has_zero_point");
  for (const ModelOptAlgorithm& algorithm : kModelOptAlgorithms) {
    if (CanonicalName(algorithm.name) != name) continue;
    LayerRule rule{algorithm.weights, algorithm.activations};
    rule.transformed = name.ends_with("_awq") || name.ends_with("_svd");
    const int64_t group = SizeIn(At(entry, {"group_size"}));
    if (group > 0 && algorithm.weights.columns > 0) {
      Scheme weights = algorithm.weights;
      weights.columns = group;
      if (weights.rows > 1) weights.rows = group;
      if (rule.activations == algorithm.weights) rule.activations = weights;
      rule.weights = weights;
    }
    return rule;
  }
  declared.NotUnderstood("quant_algo", "the quant_algo " + At(entry, {"quant_algo"}).dump());
  return {.activations_known = false};
}

void ReadModelOptCache(const files::Json& cache, Declaration& declared) {
  const bool fp8 = NameIn(cache) == "fp8" ||
                   (At(cache, {"num_bits"}) == 8 && NameIn(At(cache, {"type"})) == "float");
  if (fp8) {
    declared.kv_cache = kFp8PerTensor;
  } else if (NameIn(cache) == "nvfp4") {
    declared.kv_cache = SchemeOf(kNvfp4);
  } else if (!cache.empty() && NameIn(cache) != "none") {
    declared.NotUnderstood(kKvCache, "the KV cache's scheme " + cache.dump());
  }
}

void ReadModelOpt(const files::Json& config, Declaration& declared) {
  declared.KnowKeys(
      config, {"quant_method", "quant_library", "producer", "quant_algo", "group_size",
               "config_groups", "quantized_layers", "ignore", "exclude_modules", "kv_cache_scheme",
               "kv_cache_quant_algo", "has_zero_point", "pre_quant_scale", "lora_rank"});
  for (const char* key : {"kv_cache_quant_algo", "kv_cache_scheme"})
    ReadModelOptCache(At(config, {key}), declared);
  for (const char* key : {"exclude_modules", "ignore"}) {
    for (const std::string& layer : StringsIn(At(config, {key})))
      declared.ignored.Add(Match::kModule, layer);
  }
  const files::Json& layers = At(config, {"quantized_layers"});
  if (layers.is_object() && !layers.empty()) {
    for (auto layer = layers.begin(); layer != layers.end(); ++layer) {
      declared.KnowKeys(*layer, {"quant_algo", "group_size", "has_zero_point", "pre_quant_scale"});
      declared.Target(Match::kModule, {layer.key()}, ReadModelOptRule(*layer, declared));
    }
  } else if (!At(config, {"quant_algo"}).is_null()) {
    std::vector<std::string> classes =
        StringsIn(At(config, {"config_groups", "group_0", "targets"}));
    classes.emplace_back(config.contains("config_groups") ? "Linear" : "*");
    declared.Target(Match::kClass, classes, ReadModelOptRule(config, declared));
  } else if (!At(config, {"config_groups"}).empty()) {
    declared.NotUnderstood("config_groups", "config_groups with no quant_algo");
  }
}

const ModelOptAlgorithm* ModelOptAlgorithmFor(const Scheme& weights,
                                              const std::optional<Scheme>& activations) {
  for (const ModelOptAlgorithm& algorithm : kModelOptAlgorithms) {
    if (algorithm.weights == weights && algorithm.activations == activations) return &algorithm;
  }
  return nullptr;
}

bool ModelOptHolds(const Scheme& weights, const std::optional<Scheme>& activations) {
  // ModelOpt's tensors for MX formats and for blocks of FP8 are read, but not written.
  return weights.scale != ScaleType::kE8M0 && weights.rows <= 1 &&
         ModelOptAlgorithmFor(weights, activations) != nullptr;
}

bool ModelOptHoldsCache(const Scheme& cache) {
  return cache == kFp8PerTensor || cache == SchemeOf(kNvfp4);
}

files::Json WriteModelOptScheme(const Scheme& scheme) {
  files::Json args = {
      {"dynamic", scheme.dynamic}, {"num_bits", CodeBits(scheme.element)}, {"type", "float"}};
  if (scheme.columns > 0) {
    args["group_size"] = scheme.columns;
  } else if (scheme.rows > 0) {
    args["strategy"] = scheme.dynamic ? "token" : "channel";
  }
  return args;
}

files::Json WriteModelOpt(const ModelPlan& plan, TextFiles& files) {
  const auto groups = GroupsOf(plan);
  files::Json shared = {{"quant_algo", "MIXED_PRECISION"}};
  files::Json config_groups = files::Json::object();
  for (const std::vector<const PlannedLayer*>& group : groups) {
    const PlannedLayer& first = *group[0];
    files::Json algorithm = {
        {"quant_algo", ModelOptAlgorithmFor(first.weights, first.activations)->name}};
    if (first.weights.columns > 0) algorithm["group_size"] = first.weights.columns;
    files::Json entry = {{"weights", WriteModelOptScheme(first.weights)}};
    if (first.activations) entry["input_activations"] = WriteModelOptScheme(*first.activations);
    if (groups.size() == 1) {
      shared = algorithm;
      entry["targets"] = files::Json::array({"Linear"});
    } else {
      for (const PlannedLayer* layer : group) {
        shared["quantized_layers"][layer->name] = algorithm;
        entry["targets"].push_back(layer->name);
      }
    }
    const std::string key = "group_" + std::to_string(config_groups.size());
    config_groups[key] = entry;
  }
  const files::Json producer = {{"name", "modelopt"}, {"version", "0.0.0+fpemu"}};
  const bool fp8_cache = plan.kv_cache == kFp8PerTensor;
  files::Json own = shared;
  own["kv_cache_quant_algo"] =
      plan.kv_cache ? files::Json(fp8_cache ? "FP8" : "NVFP4") : files::Json();
  own["exclude_modules"] = plan.plain;
  files["hf_quant_config.json"] =
      files::FormatJsonFile({{"producer", producer}, {"quantization", own}});

  shared.update({{"producer", producer}, {"config_groups", config_groups}, {"ignore", plan.plain}});
  if (plan.kv_cache)
    shared["kv_cache_scheme"] =
        fp8_cache ? WriteModelOptScheme(kFp8PerTensor) : files::Json("NVFP4");
  return shared;
}

}  // namespace

const Dialect kModelOptDialect = {ReadModelOpt, ModelOptHolds, ModelOptHoldsCache, WriteModelOpt};

}  // namespace fpemu::checkpoint
