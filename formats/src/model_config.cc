#include "model_config.h"

#include "fpemu/formats/names.h"
#include "json.h"

namespace fpemu {
namespace {

namespace fs = std::filesystem;

Json ReadIfThere(const fs::path& folder, const char* name) {
  // A link to nothing is an unfinished download, and must not pass for a model with no such file.
  if (folder.empty() || !fs::exists(fs::symlink_status(folder / name))) return Json::object();
  return ReadJsonFile(folder / name);
}

// Null where a key is missing.
const Json& At(const Json& json, std::initializer_list<const char*> keys) {
  static const Json kNull;
  const Json* value = &json;
  for (const char* key : keys) value = value->contains(key) ? &value->at(key) : &kNull;
  return *value;
}

std::string NameIn(const Json& json) {
  return json.is_string() ? CanonicalName(json.get<std::string>()) : "";
}

Json Fp8Cache() {
  return {{"dynamic", false},
          {"num_bits", 8},
          {"type", "float"},
          {"strategy", "tensor"},
          {"symmetric", true}};
}

Json CompressedTensorsGroup(bool nvfp4, bool activations, const std::vector<std::string>& targets) {
  const Json weights = {{"num_bits", 4},
                        {"type", "float"},
                        {"symmetric", true},
                        {"strategy", nvfp4 ? "tensor_group" : "group"},
                        {"group_size", nvfp4 ? 16 : 32},
                        {"scale_dtype", nvfp4 ? "torch.float8_e4m3fn" : "torch.uint8"},
                        {"dynamic", false}};
  Json inputs = weights;
  inputs["dynamic"] = nvfp4 ? Json("local") : Json(true);
  return {{"format", nvfp4 ? "nvfp4-pack-quantized" : "mxfp4-pack-quantized"},
          {"targets", targets},
          {"weights", weights},
          {"input_activations", activations ? inputs : Json()},
          {"output_activations", nullptr}};
}

Json CompressedTensors(const QuantizedLayers& layers, bool fp8_cache) {
  const bool mixed = !layers.nvfp4.empty() && !layers.mxfp4.empty();
  Json groups = Json::object();
  for (const bool nvfp4 : {true, false}) {
    const std::vector<std::string>& names = nvfp4 ? layers.nvfp4 : layers.mxfp4;
    if (names.empty()) continue;
    const std::string key = "group_" + std::to_string(groups.size());
    groups[key] =
        CompressedTensorsGroup(nvfp4, nvfp4 ? layers.nvfp4_activations : layers.mxfp4_activations,
                               mixed ? names : std::vector<std::string>{"Linear"});
  }
  return {{"format", mixed ? Json("mixed-precision") : groups["group_0"]["format"]},
          {"quantization_status", "compressed"},
          {"config_groups", groups},
          {"ignore", layers.plain},
          {"kv_cache_scheme", fp8_cache ? Fp8Cache() : Json()}};
}

Json ModelOpt(const QuantizedLayers& layers, bool fp8_cache, TextFiles& files) {
  const char* algorithm = layers.nvfp4_activations ? "NVFP4" : "W4A16_NVFP4";
  const Json producer = {{"name", "modelopt"}, {"version", "0.0.0+fpemu"}};
  files["hf_quant_config.json"] =
      FormatJsonFile({{"producer", producer},
                      {"quantization",
                       {{"quant_algo", algorithm},
                        {"kv_cache_quant_algo", fp8_cache ? Json("FP8") : Json()},
                        {"group_size", 16},
                        {"exclude_modules", layers.plain}}}});
  const Json fp4 = {{"dynamic", false}, {"num_bits", 4}, {"type", "float"}, {"group_size", 16}};
  Json group = {{"weights", fp4}, {"targets", Json::array({"Linear"})}};
  if (layers.nvfp4_activations) group["input_activations"] = fp4;
  Json config = {{"quant_algo", algorithm},
                 {"producer", producer},
                 {"config_groups", {{"group_0", group}}},
                 {"ignore", layers.plain}};
  if (fp8_cache) config["kv_cache_scheme"] = Fp8Cache();
  return config;
}

Json Quark(const QuantizedLayers& layers) {
  const Json weight = {{"dtype", "fp4"},
                       {"qscheme", "per_group"},
                       {"group_size", 32},
                       {"ch_axis", -1},
                       {"scale_format", "e8m0"},
                       {"scale_calculation_mode", "even"},
                       {"round_method", "half_even"},
                       {"is_dynamic", false}};
  Json inputs = weight;
  inputs["is_dynamic"] = true;
  return {{"exclude", layers.plain},
          {"export",
           {{"weight_format", "real_quantized"},
            {"pack_method", "reorder"},
            {"kv_cache_group", Json::array()}}},
          {"global_quant_config",
           {{"weight", weight},
            {"input_tensors", layers.mxfp4_activations ? inputs : Json()},
            {"output_tensors", nullptr},
            {"bias", nullptr}}},
          {"layer_quant_config", Json::object()},
          {"layer_type_quant_config", Json::object()}};
}

}  // namespace

ModelConfig ReadModelConfig(const fs::path& folder) {
  const Json json = ReadIfThere(folder, "config.json");
  const Json modelopt = ReadIfThere(folder, "hf_quant_config.json");
  const Json& quantization = At(json, {"quantization_config"});
  ModelConfig config{folder, NameIn(At(json, {"model_type"})),
                     NameIn(At(quantization, {"quant_method"}))};
  if (config.quant_method.empty() && !modelopt.empty()) config.quant_method = "modelopt";
  config.quantizes_activations =
      At(quantization, {"global_quant_config", "input_tensors"}).is_object();
  for (const Json& group : At(quantization, {"config_groups"})) {
    config.quantizes_activations |= At(group, {"input_activations"}).is_object();
  }
  config.fp8_kv_cache = At(quantization, {"kv_cache_scheme", "num_bits"}) == 8 ||
                        NameIn(At(modelopt, {"quantization", "kv_cache_quant_algo"})) == "fp8";
  return config;
}

TextFiles ConfigFiles(const ModelConfig& source, const QuantizedLayers& layers) {
  TextFiles files;
  Json json = ReadIfThere(source.folder, "config.json");
  json.erase("quantization_config");
  if (layers.convention != nullptr) {
    const std::string_view name = layers.convention->name;
    Json config = name == "modelopt"  ? ModelOpt(layers, source.fp8_kv_cache, files)
                  : name == "quark"   ? Quark(layers)
                  : name == "gpt-oss" ? Json{{"modules_to_not_convert", layers.plain}}
                                      : CompressedTensors(layers, source.fp8_kv_cache);
    config["quant_method"] = layers.convention->quant_method;
    json["quantization_config"] = config;
  }
  files["config.json"] = FormatJsonFile(json);
  return files;
}

std::string ShardIndex(const std::map<std::string, std::string>& files_of_tensors, int64_t bytes) {
  return FormatJson({{"metadata", {{"total_size", bytes}}}, {"weight_map", files_of_tensors}});
}

}  // namespace fpemu
