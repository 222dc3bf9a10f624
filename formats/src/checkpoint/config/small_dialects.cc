// The configurations that have only a few keys: those of gpt-oss, plain FP8, MLX and torchao.
#include <algorithm>

#include "checkpoint/config/dialects.h"
#include "files/mapped_file.h"

namespace fpemu::checkpoint {
namespace {

void IgnoreModules(const files::Json& config, Declaration& declared) {
  for (const char* key : {"modules_to_not_convert", "ignored_layers"}) {
    for (const std::string& module : StringsIn(At(config, {key})))
      declared.ignored.Add(Match::kModule, module);
  }
}

void ReadGptOss(const files::Json& config, Declaration& declared) {
  declared.KnowKeys(config, {"quant_method", "modules_to_not_convert", "dequantize"});
  IgnoreModules(config, declared);
  declared.Target(Match::kGlob, {"*experts.*_proj", "*.mlp?_weight"}, {SchemeOf(kMxfp4)});
}

bool GptOssHolds(const Scheme& weights, const std::optional<Scheme>& activations) {
  return weights == SchemeOf(kMxfp4) && !activations;
}

bool GptOssHoldsCache(const Scheme& /*cache*/) { return false; }

files::Json WriteGptOss(const ModelPlan& plan, TextFiles& /*files*/) {
  return {{"modules_to_not_convert", plan.plain}};
}

void ReadFp8(const files::Json& config, Declaration& declared) {
  declared.KnowKeys(
      config, {"quant_method", "fmt", "activation_scheme", "weight_block_size", "scale_fmt",
               "expert_dtype", "modules_to_not_convert", "modules_to_convert", "ignored_layers",
               "kv_cache_scheme", "activation_scale_ub", "dequantize"});
  IgnoreModules(config, declared);
  if (NameIn(At(config, {"kv_cache_scheme"})) == "static") declared.kv_cache = kFp8PerTensor;
  const std::string inputs = NameIn(At(config, {"activation_scheme"}));
  Scheme activations{kE4M3};
  activations.dynamic = inputs != "static";
  LayerRule rule;
  if (const files::Json& block = At(config, {"weight_block_size"});
      block.is_array() && block.size() == 2) {
    rule.weights = {kE4M3, SizeIn(block[0]), SizeIn(block[1])};
    if (activations.dynamic) activations = {kE4M3, 1, SizeIn(block[1]), ScaleType::kFloat, true};
    if (NameIn(At(config, {"scale_fmt"})) == "ue8m0") activations.scale = ScaleType::kE8M0;
  }
  rule.activations = activations;
  rule.activations_known = inputs == "static" || inputs == "dynamic";
  declared.Target(Match::kClass, {"*"}, rule);
}

LayerRule ReadMlxRule(const files::Json& entry) {
  constexpr std::pair<std::string_view, BlockFormat> kModes[] = {
      {"nvfp4", kNvfp4}, {"mxfp4", kMxfp4}, {"mxfp8", kMxfp8E4M3}};
  for (const auto& [mode, format] : kModes) {
    if (NameIn(At(entry, {"mode"})) == mode) return {SchemeOf(format)};
  }
  return {};
}

// A key whose value is an object, true or false is the name of a layer.
void ReadMlx(const files::Json& config, Declaration& declared) {
  files::Json general = files::Json::object();
  for (auto entry = config.begin(); entry != config.end(); ++entry) {
    if (entry->is_object()) {
      declared.KnowKeys(*entry, {"mode", "bits", "group_size"});
      declared.Target(Match::kName, {entry.key()}, ReadMlxRule(*entry));
    } else if (!entry->is_boolean() || entry.key().find('.') == std::string::npos) {
      general[entry.key()] = *entry;
    } else if (*entry == false) {
      declared.ignored.Add(Match::kName, entry.key());
    }
  }
  declared.KnowKeys(general, {"mode", "bits", "group_size", "lm_head"});
  declared.Target(Match::kClass, {"*"}, ReadMlxRule(config));
}

// Each of torchao's weights describes itself, in the metadata of its file.
void ReadTorchao(const files::Json& config, Declaration& declared) {
  declared.KnowKeys(config,
                    {"quant_method", "quant_type", "quant_type_kwargs", "modules_to_not_convert",
                     "include_input_output_embeddings", "untie_embedding_weights"});
}

}  // namespace

const Dialect kGptOssDialect = {ReadGptOss, GptOssHolds, GptOssHoldsCache, WriteGptOss};
const Dialect kFp8Dialect = {ReadFp8};
const Dialect kMlxDialect = {ReadMlx};
const Dialect kTorchaoDialect = {ReadTorchao};

}  // namespace fpemu::checkpoint
