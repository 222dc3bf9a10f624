#include "checkpoint/config/model_config.h"

#include <algorithm>

#include "checkpoint/conventions.h"
#include "files/mapped_file.h"

namespace fpemu::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr const char* kConfigJson = "config.json";
constexpr const char* kModelOptJson = "hf_quant_config.json";
// Other quantizers describe their work in these.
constexpr const char* kOtherJsons[] = {"quantize_config.json", "quant_config.json",
                                       "quantization_config.json"};
// The second is an older name, and the third is MLX's.
constexpr const char* kQuantizationKeys[] = {"quantization_config", "compression_config",
                                             "quantization"};

// The beginning of a `quant_method`, its convention, and that convention's dialect.
struct Method {
  std::string_view name;
  std::string_view convention;
  const Dialect* dialect;
};

constexpr Method kMethods[] = {
    {"compressed_tensors", "compressed-tensors", &kCompressedTensorsDialect},
    {"modelopt", "modelopt", &kModelOptDialect},
    {"quark", "quark", &kQuarkDialect},
    {"mxfp4", "gpt-oss", &kGptOssDialect},
    {"fp8", "fp8", &kFp8Dialect},
    {"fbgemm_fp8", "fp8", &kFp8Dialect},
    {"mlx", "mlx", &kMlxDialect},
    {"torchao", "torchao", &kTorchaoDialect}};

// A link to nothing is an unfinished download, and must not pass for a model with no such file.
bool IsThere(const fs::path& folder, const char* name) {
  return !folder.empty() && fs::exists(fs::symlink_status(folder / name));
}

std::string MethodOf(const files::Json& config) {
  std::string method = NameIn(At(config, {"quant_method"}));
  if (!method.empty()) return method;
  if (config.contains("quant_algo")) return "modelopt";
  return config.contains("bits") && config.contains("group_size") ? "mlx" : "";
}

Declaration Declare(const char* file, const std::string& method, const files::Json& config) {
  Declaration declared{file};
  const Method* row =
      std::ranges::find_if(kMethods, [&](const Method& m) { return method.starts_with(m.name); });
  if (row == std::end(kMethods) || !config.is_object()) {
    declared.NotUnderstood("quantization_config", "the quant_method " + files::Quoted(method));
    return declared;
  }
  declared.convention = ConventionNamed(row->convention);
  try {
    row->dialect->read(config, declared);
  } catch (const Error& error) {
    declared = {file, declared.convention};
    declared.NotUnderstood("quantization_config",
                           fmt::format("the quantization_config ({})", error.what()));
  }
  return declared;
}

// Null if the key does not describe the model's weights. A codec's `quantization` is its own
// affair.
const files::Json& QuantizationAt(const files::Json& config, const char* key) {
  static const files::Json kNone;
  const files::Json& value = At(config, {key});
  const bool of_weights = std::string_view(key) != "quantization" || value.contains("bits") ||
                          value.contains("quant_algo");
  return of_weights ? value : kNone;
}

// The descriptions of quantization in a model's configuration, and then in those of its parts.
void FindQuantizations(const files::Json& config, std::vector<const files::Json*>& found) {
  for (const char* key : kQuantizationKeys) {
    const files::Json& own = QuantizationAt(config, key);
    const auto same = [&](const files::Json* other) { return *other == own; };
    if (!own.empty() && std::ranges::none_of(found, same)) found.push_back(&own);
  }
  constexpr size_t kMostDescriptions = 16;
  if (found.size() > kMostDescriptions) Fail("config.json has too many quantization_configs");
  for (auto entry = config.begin(); entry != config.end(); ++entry) {
    if (entry->is_object() && entry.key().ends_with("_config") &&
        std::ranges::count(kQuantizationKeys, entry.key()) == 0) {
      FindQuantizations(*entry, found);
    }
  }
}

void EraseQuantizations(files::Json& config) {
  for (const char* key : kQuantizationKeys) {
    if (!QuantizationAt(config, key).is_null()) config.erase(key);
  }
  config.erase("expert_dtype");  // DeepSeek-V4's, which says that the experts are FP4
  for (auto entry = config.begin(); entry != config.end(); ++entry) {
    if (entry->is_object() && entry.key().ends_with("_config")) EraseQuantizations(*entry);
  }
}

void FindPartTypes(const files::Json& config, std::vector<std::string>& types) {
  for (const files::Json& part : config) {
    if (!part.contains("model_type")) continue;
    types.push_back(NameIn(part["model_type"]));
    FindPartTypes(part, types);
  }
}

void ReadArchitecture(const files::Json& json, ModelConfig& config) {
  FindPartTypes(json, config.part_types);
  config.text_model_type = config.model_type = NameIn(At(json, {"model_type"}));
  for (const char* inner : {"text_config", "decoder"}) {
    const std::string type = NameIn(At(json, {inner, "model_type"}));
    if (!type.empty()) config.text_model_type = type;
  }
  const files::Json& classes = At(json, {"architectures"});
  if (classes.is_array() && !classes.empty() && classes[0].is_string())
    config.architecture = classes[0].get<std::string>();
  config.ties_head = At(json, {"tie_word_embeddings"}) == true ||
                     At(json, {"text_config", "tie_word_embeddings"}) == true;
}

}  // namespace

ModelConfig ReadModelConfig(const fs::path& folder) {
  ModelConfig config{folder};
  ConfigFiles files{IsThere(folder, kConfigJson)};
  const files::Json json =
      files.has_config_json ? files::ReadJsonFile(folder / kConfigJson) : files::Json::object();
  ReadArchitecture(json, config);
  if (IsThere(folder, kModelOptJson)) {
    const files::Json own = files::ReadJsonFile(folder / kModelOptJson);
    const bool wrapped = own.contains("quantization");
    Declaration& declared = files.declarations.emplace_back(
        Declare(kModelOptJson, "modelopt", wrapped ? own["quantization"] : own));
    if (wrapped && own.size() < 100) declared.KnowKeys(own, {"producer", "quantization"});
    config.quant_method = "modelopt";
  }
  std::vector<const files::Json*> found;
  FindQuantizations(json, found);
  for (const files::Json* quantization : found) {
    const files::Json& wrapped = At(*quantization, {"quantization"});
    const files::Json& own = wrapped.is_object() ? wrapped : *quantization;
    files.declarations.push_back(Declare(kConfigJson, MethodOf(own), own));
    if (quantization == found[0]) config.quant_method = MethodOf(own);
  }
  files.nested = !found.empty() && std::ranges::all_of(kQuantizationKeys, [&](const char* key) {
    return QuantizationAt(json, key).empty();
  });
  for (const char* name : kOtherJsons) {
    if (IsThere(folder, name))
      files.declarations.push_back(
          {.file = name, .unknowns = {{name, "the file " + files::Quoted(name)}}});
  }
  if (files.has_config_json || !files.declarations.empty())
    config.files = std::make_shared<const ConfigFiles>(std::move(files));
  return config;
}

const Declaration* MainDeclaration(const ModelConfig& config) {
  return config.files && !config.files->declarations.empty() ? config.files->declarations.data()
                                                             : nullptr;
}

bool DescribesQuantization(const fs::path& name) {
  return name == kConfigJson || name == kModelOptJson ||
         std::ranges::count(kOtherJsons, name.string()) > 0;
}

const Dialect* DialectOf(const Convention& convention) {
  const Method* row = std::ranges::find(kMethods, convention.name, &Method::convention);
  return row == std::end(kMethods) ? nullptr : row->dialect;
}

std::vector<std::vector<const PlannedLayer*>> GroupsOf(const ModelPlan& plan) {
  std::vector<std::vector<const PlannedLayer*>> groups;
  for (const PlannedLayer& layer : plan.quantized) {
    const auto group = std::ranges::find_if(groups, [&](const auto& members) {
      return members[0]->weights == layer.weights && members[0]->activations == layer.activations;
    });
    (group == groups.end() ? groups.emplace_back() : *group).push_back(&layer);
  }
  std::ranges::stable_sort(groups, {}, [](const auto& members) { return -std::ssize(members); });
  return groups;
}

TextFiles WriteModelConfig(const ModelConfig& source, const ModelPlan& plan) {
  TextFiles files;
  const bool had_one = IsThere(source.folder, kConfigJson);
  files::Json json =
      had_one ? files::ReadJsonFile(source.folder / kConfigJson) : files::Json::object();
  EraseQuantizations(json);
  if (const Dialect* dialect = plan.convention != nullptr ? DialectOf(*plan.convention) : nullptr) {
    json["quantization_config"] = dialect->write(plan, files);
    json["quantization_config"]["quant_method"] = plan.convention->quant_method;
  }
  if (had_one || !json.empty()) files[kConfigJson] = files::FormatJsonFile(json);
  return files;
}

}  // namespace fpemu::checkpoint
