// The configuration of compressed-tensors: groups of layers, each with its schemes.
#include <algorithm>
#include <set>

#include "checkpoint/architecture.h"
#include "checkpoint/config/dialects.h"
#include "files/mapped_file.h"

namespace fpemu::checkpoint {
namespace {

std::optional<Scheme> ReadCtScheme(const files::Json& args, std::string_view format,
                                   Declaration& declared) {
  declared.KnowKeys(
      args, {"num_bits", "type", "symmetric", "strategy", "group_size", "block_structure",
             "dynamic", "actorder", "scale_dtype", "zp_dtype", "observer", "observer_kwargs"});
  const int64_t bits = args.contains("num_bits") ? SizeIn(args["num_bits"]) : 8;
  if (NameIn(At(args, {"type"})) != "float" || (bits != 4 && bits != 8) ||
      At(args, {"symmetric"}) == false) {
    return std::nullopt;
  }
  Scheme scheme{bits == 4 ? kE2M1 : kE4M3};
  scheme.dynamic = At(args, {"dynamic"}) == true;
  const int64_t group = SizeIn(At(args, {"group_size"}));
  std::string strategy = NameIn(At(args, {"strategy"}));
  if (strategy.empty())
    strategy = group > 0 ? "group" : At(args, {"group_size"}) == -1 ? "channel" : "tensor";
  const files::Json& block = At(args, {"block_structure"});
  if (strategy == "channel" || strategy == "token") {
    scheme.rows = 1;
  } else if ((strategy == "group" || strategy == "tensor_group") && group > 0) {
    scheme.rows = 1;
    scheme.columns = group;
    const std::string type = NameIn(At(args, {"scale_dtype"}));
    const bool mx =
        type.ends_with("uint8") || (type.empty() && group == 32 && format.starts_with("mx"));
    scheme.scale = strategy == "tensor_group" ? ScaleType::kE4M3
                   : mx                       ? ScaleType::kE8M0
                                              : ScaleType::kFloat;
  } else if (strategy == "block" && block.is_array() && block.size() == 2) {
    scheme.rows = SizeIn(block[0]);
    scheme.columns = SizeIn(block[1]);
  } else if (strategy != "tensor") {
    return std::nullopt;
  }
  return scheme;
}

// Empty for weights that compressed-tensors has no format for.
std::string CtFormat(const Scheme& weights) {
  if (weights == SchemeOf(kNvfp4)) return "nvfp4-pack-quantized";
  if (weights == SchemeOf(kMxfp4)) return "mxfp4-pack-quantized";
  if (weights == SchemeOf(kMxfp8E4M3)) return "mxfp8-quantized";
  return weights.element == kE4M3 && weights.scale == ScaleType::kFloat ? "float-quantized" : "";
}

void AddCtPattern(LayerPatterns& patterns, const std::string& text, size_t number) {
  if (text.starts_with("re:")) return patterns.Add(Match::kRegex, text.substr(3), number);
  patterns.Add(Match::kName, text, number);
  patterns.Add(Match::kClass, text, number);
}

LayerRule ReadCtGroup(const files::Json& group, const files::Json& config, Declaration& declared) {
  declared.KnowKeys(group,
                    {"targets", "weights", "input_activations", "output_activations", "format"});
  const std::string format = NameIn(At(At(group, {"format"}).empty() ? config : group, {"format"}));
  LayerRule rule{ReadCtScheme(At(group, {"weights"}), format, declared)};
  if (rule.weights && rule.weights->element == kE2M1 && format.ends_with("pack_quantized") &&
      format != NameIn(CtFormat(*rule.weights))) {
    declared.Flaw(fmt::format("the format {} is not that of {}", format, Describe(*rule.weights)));
  }
  if (const files::Json& inputs = At(group, {"input_activations"}); !inputs.empty()) {
    rule.activations = ReadCtScheme(inputs, format, declared);
    rule.activations_known = rule.activations.has_value();
  }
  if (!At(group, {"output_activations"}).empty())
    declared.NotUnderstood(kActivations, "output_activations");
  return rule;
}

void ReadCt(const files::Json& config, Declaration& declared) {
  declared.KnowKeys(config,
                    {"quant_method", "format", "quantization_status", "config_groups", "ignore",
                     "kv_cache_scheme", "global_compression_ratio", "version", "run_compressed",
                     "dequantize", "use_optimized_inference", "producer"});
  if (const files::Json& cache = At(config, {"kv_cache_scheme"}); !cache.empty()) {
    declared.kv_cache = ReadCtScheme(cache, "", declared);
    if (!declared.kv_cache) declared.NotUnderstood(kKvCache, "the kv_cache_scheme");
  }
  // Under any other status, the weights are still floats.
  const std::string status = NameIn(At(config, {"quantization_status"}));
  if (!status.empty() && status != "compressed" && !At(config, {"config_groups"}).empty())
    return declared.NotUnderstood("quantization_status", "the status " + files::Quoted(status));
  // The library tries the targets in their sorted order.
  std::map<std::string, size_t> targets;
  for (const files::Json& group : At(config, {"config_groups"})) {
    if (!group.is_object()) Fail("a group is given only by the name of a preset");
    if (At(group, {"weights"}).empty()) {
      declared.NotUnderstood(kActivations, "a group that quantizes no weights");
      continue;
    }
    for (const std::string& target : StringsIn(At(group, {"targets"})))
      targets[target] = declared.rules.size();
    declared.rules.push_back(ReadCtGroup(group, config, declared));
  }
  for (const auto& [target, rule] : targets) AddCtPattern(declared.targets, target, rule);
  for (const std::string& layer : StringsIn(At(config, {"ignore"})))
    AddCtPattern(declared.ignored, layer, 0);
}

bool CtHolds(const Scheme& weights, const std::optional<Scheme>& activations) {
  if (CtFormat(weights).empty()) return false;
  if (!activations) return true;
  const Scheme& inputs = *activations;
  if (inputs == SchemeOf(kNvfp4)) return weights == inputs;
  return inputs == kFp8PerTensor || inputs == SchemeOf(kMxfp4, true) ||
         inputs == SchemeOf(kMxfp8E4M3, true) ||
         (inputs.element == kE4M3 && inputs.scale == ScaleType::kFloat && inputs.dynamic);
}

bool CtHoldsCache(const Scheme& cache) { return cache == kFp8PerTensor; }

files::Json WriteCtScheme(const Scheme& scheme, bool of_inputs) {
  files::Json args = {{"num_bits", CodeBits(scheme.element)},
                      {"type", "float"},
                      {"symmetric", true},
                      {"dynamic", scheme.dynamic}};
  if (scheme.columns == 0) {
    args["strategy"] = scheme.rows == 0 ? "tensor" : of_inputs ? "token" : "channel";
  } else if (scheme.rows > 1) {
    args["strategy"] = "block";
    args["block_structure"] = {scheme.rows, scheme.columns};
  } else {
    args["strategy"] = scheme.scale == ScaleType::kE4M3 ? "tensor_group" : "group";
    args["group_size"] = scheme.columns;
  }
  if (scheme.scale == ScaleType::kE8M0) args["scale_dtype"] = "torch.uint8";
  if (scheme.scale == ScaleType::kE4M3) {
    args["scale_dtype"] = "torch.float8_e4m3fn";
    if (of_inputs) args["dynamic"] = "local";
  }
  return args;
}

// The library matches the names of the loaded model, whose prefixes may differ from the file's. So
// each layer also gets a pattern for the shortest ending that none of the `others` has: `fc2`,
// else `mlp.fc2`, and so on.
std::set<std::string> EndingPatterns(const std::vector<std::string>& layers,
                                     const std::vector<std::string>& others) {
  std::set<std::string_view> taken;
  for (const std::string_view other : others) {
    for (std::string_view module = other; !module.empty(); module = ParentOf(module))
      taken.insert(other.substr(module.size() - LastPart(module).size()));
  }
  std::set<std::string> patterns;
  for (const std::string_view layer : layers) {
    for (std::string_view module = layer; !module.empty(); module = ParentOf(module)) {
      const std::string_view ending = layer.substr(module.size() - LastPart(module).size());
      if (taken.contains(ending) || WithoutNumbers(ending).starts_with('*')) continue;
      // `model.layers` may become `language_model.layers`.
      std::string pattern = ending.starts_with("model.") ? "re:.*" : "re:(.*\\.)?";
      for (const char letter : ending) {
        if (std::string_view(".^$*+?()[]{}|\\").find(letter) != std::string_view::npos)
          pattern += '\\';
        pattern += letter;
      }
      patterns.insert(pattern + "$");
      break;
    }
  }
  return patterns;
}

// The names by which the library finds `layers`, and no other layer of the plan.
std::vector<std::string> CtNames(std::vector<std::string> layers, const ModelPlan& plan) {
  if (!plan.renamed) return layers;
  const std::set<std::string> own(layers.begin(), layers.end());
  std::vector<std::string> others = plan.plain;
  for (const PlannedLayer& layer : plan.quantized) others.push_back(layer.name);
  std::erase_if(others, [&](const std::string& name) { return own.contains(name); });
  for (const std::string& pattern : EndingPatterns(layers, others)) layers.push_back(pattern);
  return layers;
}

std::vector<std::string> CtTargets(const std::vector<const PlannedLayer*>& group,
                                   const ModelPlan& plan) {
  if (group.size() == plan.quantized.size()) return {"Linear"};
  std::vector<std::string> layers;
  layers.reserve(group.size());
  for (const PlannedLayer* layer : group) layers.push_back(layer->name);
  // transformers finds the experts' group by a regular expression with that word in it.
  const auto experts = std::ranges::count_if(layers, IsRoutedExpert);
  const bool has_all_experts =
      experts > 0 &&
      experts == std::ranges::count_if(plan.quantized, IsRoutedExpert, &PlannedLayer::name);
  if (has_all_experts) std::erase_if(layers, IsRoutedExpert);
  layers = CtNames(std::move(layers), plan);
  if (has_all_experts) layers.emplace_back(R"(re:.*\.experts\.\d+\..*)");
  return layers;
}

files::Json WriteCt(const ModelPlan& plan, TextFiles& /*files*/) {
  files::Json groups = files::Json::object();
  std::set<std::string> formats;
  for (const std::vector<const PlannedLayer*>& group : GroupsOf(plan)) {
    const PlannedLayer& first = *group[0];
    formats.insert(CtFormat(first.weights));
    const std::string key = "group_" + std::to_string(groups.size());
    groups[key] = {{"format", CtFormat(first.weights)},
                   {"targets", CtTargets(group, plan)},
                   {"weights", WriteCtScheme(first.weights, false)},
                   {"input_activations",
                    first.activations ? WriteCtScheme(*first.activations, true) : files::Json()},
                   {"output_activations", nullptr}};
  }
  files::Json config = {
      {"format", formats.size() == 1 ? *formats.begin() : "mixed-precision"},
      {"quantization_status", "compressed"},
      {"config_groups", groups},
      {"ignore", CtNames(plan.plain, plan)},
      {"kv_cache_scheme", plan.kv_cache ? WriteCtScheme(*plan.kv_cache, true) : files::Json()}};
  if (plan.unpacks) config["dequantize"] = true;
  return config;
}

}  // namespace

const Dialect kCompressedTensorsDialect = {ReadCt, CtHolds, CtHoldsCache, WriteCt};

}  // namespace fpemu::checkpoint
