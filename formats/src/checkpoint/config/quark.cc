// Quark's configuration: specs for the whole model, and others for the layers that a glob matches.
#include <algorithm>

#include "checkpoint/config/dialects.h"
#include "files/mapped_file.h"

namespace fpemu::checkpoint {
namespace {

constexpr std::pair<std::string_view, FloatFormat> kQuarkTypes[] = {{"fp4", kE2M1},
                                                                    {"fp6_e2m3", kE2M3},
                                                                    {"fp6_e3m2", kE3M2},
                                                                    {"fp8_e4m3", kE4M3},
                                                                    {"fp8_e5m2", kE5M2}};

std::optional<Scheme> ReadQuarkSpec(const files::Json& spec, Declaration& declared) {
  declared.KnowKeys(spec, {"dtype", "qscheme", "group_size", "block_size", "ch_axis", "is_dynamic",
                           "is_scale_quant", "mx_element_dtype", "observer_cls", "round_method",
                           "scale_calculation_mode", "scale_format", "scale_type", "symmetric",
                           "zero_point_type", "enable_buffer_reuse", "max_input_numel"});
  if (spec.is_object() && !(spec.contains("symmetric") && spec.contains("observer_cls")) &&
      declared.flaws.empty()) {
    declared.Flaw("a spec lacks `symmetric` or `observer_cls`, without which Quark cannot load it",
                  /*repairable=*/true);
  }
  const auto* type = std::ranges::find(kQuarkTypes, NameIn(At(spec, {"dtype"})),
                                       [](const auto& row) { return row.first; });
  if (type == std::end(kQuarkTypes) || At(spec, {"symmetric"}) == false) return std::nullopt;
  Scheme scheme{type->second};
  scheme.dynamic = At(spec, {"is_dynamic"}) == true;
  if (NameIn(At(spec, {"scale_format"})) == "e8m0") scheme.scale = ScaleType::kE8M0;
  // Under another rule for its scales, a dynamic quantizer gives other activations.
  const std::string rule = NameIn(At(spec, {"scale_calculation_mode"}));
  if (scheme.dynamic && !rule.empty() && rule != "even") return std::nullopt;
  const std::string extent = NameIn(At(spec, {"qscheme"}));
  const files::Json& axis = At(spec, {"ch_axis"});
  const files::Json& block = At(spec, {"block_size"});
  if (extent == "per_channel" && (scheme.dynamic || axis == 0)) {
    scheme.rows = 1;
  } else if (extent == "per_group" && axis != 0) {
    scheme.rows = 1;
    scheme.columns = SizeIn(At(spec, {"group_size"}));
  } else if (extent == "per_block" && block.is_array() && block.size() == 2) {
    scheme.rows = SizeIn(block[0]);
    scheme.columns = SizeIn(block[1]);
  } else if (extent != "per_tensor") {
    return std::nullopt;
  }
  return scheme;
}

// NVFP4 is a list of two specs, of which the second quantizes the scales of the first.
std::optional<Scheme> ReadQuarkScheme(const files::Json& specs, Declaration& declared) {
  if (!specs.is_array()) return ReadQuarkSpec(specs, declared);
  if (specs.size() == 1) return ReadQuarkSpec(specs[0], declared);
  if (specs.size() != 2 || At(specs[1], {"is_scale_quant"}) != true) return std::nullopt;
  std::optional<Scheme> scheme = ReadQuarkSpec(specs[0], declared);
  const std::optional<Scheme> of_scales = ReadQuarkSpec(specs[1], declared);
  if (!scheme || !of_scales || of_scales->element != kE4M3 || of_scales->rows != 0)
    return std::nullopt;
  scheme->scale = ScaleType::kE4M3;
  scheme->dynamic = of_scales->dynamic;
  return scheme;
}

// Quark's KV cache is the quantized output of k_proj and v_proj.
void ReadQuarkOutputs(const std::string& pattern, const files::Json& layer, Declaration& declared) {
  const files::Json& outputs = At(layer, {"output_tensors"});
  if (outputs.empty()) return;
  if (!pattern.ends_with("k_proj") && !pattern.ends_with("v_proj"))
    return declared.NotUnderstood(kActivations, "the output_tensors of " + files::Quoted(pattern));
  declared.kv_cache = ReadQuarkScheme(outputs, declared);
  if (!declared.kv_cache) declared.NotUnderstood(kKvCache, "the KV cache's output_tensors");
}

void ReadQuarkLayer(Match how, const std::string& pattern, const files::Json& layer,
                    Declaration& declared) {
  declared.KnowKeys(layer, {"weight", "input_tensors", "output_tensors", "target_device"});
  ReadQuarkOutputs(pattern, layer, declared);
  const files::Json& inputs = At(layer, {"input_tensors"});
  if (At(layer, {"weight"}).empty()) {
    if (!inputs.empty()) declared.NotUnderstood(kActivations, "input_tensors with no weight");
    if (how == Match::kGlob) declared.ignored.Add(how, pattern);
    return;
  }
  LayerRule rule{ReadQuarkScheme(At(layer, {"weight"}), declared)};
  if (!rule.weights) declared.NotUnderstood("", "the weight's spec for " + files::Quoted(pattern));
  if (!inputs.empty()) {
    rule.activations = ReadQuarkScheme(inputs, declared);
    rule.activations_known = rule.activations.has_value();
  }
  declared.Target(how, {pattern}, rule);
}

void ReadQuark(const files::Json& config, Declaration& declared) {
  declared.KnowKeys(config, {"quant_method", "quant_mode", "version", "exclude", "export",
                             "global_quant_config", "layer_quant_config", "kv_cache_quant_config",
                             "kv_cache_post_rope", "pack_method", "log_severity_level"});
  const files::Json& stored = At(config, {"export"});
  declared.KnowKeys(stored, {"weight_format", "pack_method", "kv_cache_group", "min_kv_scale",
                             "weight_merge_groups"});
  if (NameIn(At(stored, {"weight_format"})) == "fake_quantized")
    return declared.NotUnderstood("weight_format", "the weight_format fake_quantized");
  for (const std::string& layer : StringsIn(At(config, {"exclude"})))
    declared.ignored.Add(Match::kGlob, layer);
  ReadQuarkLayer(Match::kClass, "Linear", At(config, {"global_quant_config"}), declared);
  for (const auto& layer : At(config, {"layer_quant_config"}).items())
    ReadQuarkLayer(Match::kGlob, layer.key(), layer.value(), declared);
  for (const auto& layer : At(config, {"kv_cache_quant_config"}).items())
    ReadQuarkOutputs(layer.key(), layer.value(), declared);
}

bool QuarkHolds(const Scheme& weights, const std::optional<Scheme>& activations) {
  if (weights != SchemeOf(kNvfp4) && weights != SchemeOf(kMxfp4) && weights != kFp8PerTensor &&
      weights != kFp8PerChannel) {
    return false;
  }
  if (!activations) return true;
  const Scheme& inputs = *activations;
  if (inputs == SchemeOf(kNvfp4)) return weights == inputs;
  if (inputs.scale == ScaleType::kE8M0) return inputs.dynamic && inputs.columns == 32;
  return inputs.element == kE4M3 && inputs.columns == 0 && (inputs.dynamic || inputs.rows == 0);
}

bool QuarkHoldsCache(const Scheme& /*cache*/) { return false; }

files::Json WriteQuarkScheme(const Scheme& scheme, bool of_inputs) {
  const auto* type =
      std::ranges::find(kQuarkTypes, scheme.element, [](const auto& row) { return row.second; });
  files::Json spec = {{"dtype", type->first},
                      {"is_dynamic", scheme.dynamic},
                      {"qscheme", "per_tensor"},
                      {"observer_cls", "PerTensorMinMaxObserver"},
                      {"symmetric", true},
                      {"ch_axis", nullptr},
                      {"group_size", nullptr},
                      {"round_method", "half_even"},
                      {"scale_type", "float32"},
                      {"scale_format", nullptr},
                      {"scale_calculation_mode", nullptr},
                      {"mx_element_dtype", nullptr},
                      {"is_scale_quant", false}};
  if (scheme.columns > 0) {
    spec.update({{"qscheme", "per_group"},
                 {"observer_cls", "PerBlockMXObserver"},
                 {"symmetric", nullptr},
                 {"ch_axis", -1},
                 {"group_size", scheme.columns}});
  } else if (scheme.rows > 0) {
    spec.update({{"qscheme", "per_channel"},
                 {"observer_cls", "PerChannelMinMaxObserver"},
                 {"ch_axis", of_inputs ? 1 : 0}});
  }
  if (scheme.scale == ScaleType::kE8M0) {
    spec.update(
        {{"scale_type", "float"}, {"scale_format", "e8m0"}, {"scale_calculation_mode", "even"}});
  }
  if (scheme.scale != ScaleType::kE4M3) return spec;
  spec.update({{"is_dynamic", of_inputs}, {"scale_format", "float32"}});
  files::Json of_scales = WriteQuarkScheme(kFp8PerTensor, of_inputs);
  of_scales["is_scale_quant"] = true;
  return files::Json::array({spec, of_scales});
}

files::Json WriteQuark(const ModelPlan& plan, TextFiles& /*files*/) {
  files::Json config = {{"exclude", plan.plain},
                        {"export",
                         {{"weight_format", "real_quantized"},
                          {"pack_method", "reorder"},
                          {"kv_cache_group", files::Json::array()},
                          {"min_kv_scale", 0.0},
                          {"weight_merge_groups", nullptr}}},
                        {"algo_config", nullptr},
                        {"quant_mode", "eager_mode"},
                        {"softmax_quant_spec", nullptr},
                        {"kv_cache_quant_config", files::Json::object()},
                        {"layer_quant_config", files::Json::object()},
                        {"layer_type_quant_config", files::Json::object()}};
  for (const std::vector<const PlannedLayer*>& group : GroupsOf(plan)) {
    const PlannedLayer& first = *group[0];
    const files::Json specs = {
        {"weight", WriteQuarkScheme(first.weights, false)},
        {"input_tensors",
         first.activations ? WriteQuarkScheme(*first.activations, true) : files::Json()},
        {"output_tensors", nullptr},
        {"bias", nullptr},
        {"target_device", nullptr}};
    if (config.emplace("global_quant_config", specs).second) continue;
    for (const PlannedLayer* layer : group) config["layer_quant_config"][layer->name] = specs;
  }
  return config;
}

}  // namespace

const Dialect kQuarkDialect = {ReadQuark, QuarkHolds, QuarkHoldsCache, WriteQuark};

}  // namespace fpemu::checkpoint
