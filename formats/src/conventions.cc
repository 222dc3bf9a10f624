#include "fpemu/formats/checkpoint.h"
#include "fpemu/formats/names.h"

namespace fpemu {
namespace {

constexpr Convention kConventions[] = {
    {"modelopt", "NVIDIA ModelOpt", ".weight", ".weight_scale", ".weight_scale_2", ".input_scale",
     GlobalForm::kMultiplier, "nv_modelopt", "", "modelopt"},
    {"compressed-tensors", "llm-compressor and vLLM", ".weight_packed", ".weight_scale",
     ".weight_global_scale", ".input_global_scale", GlobalForm::kDivisor, "nv_ct", "mx_ct",
     "compressed-tensors"},
    {"quark", "AMD Quark", ".weight", ".weight_scale", "", "", GlobalForm::kNone, "",
     "mx_aiter_even", "quark"},
    {"gpt-oss", "OpenAI's gpt-oss", "_blocks", "_scales", "", "", GlobalForm::kNone, "",
     "mx_triton_up", "mxfp4"},
    {"gguf", "llama.cpp", ".weight", "", ".scale", ".input_scale", GlobalForm::kMultiplier,
     "nv_ggml", "mx_ggml", ""},
};

// A layer, and the one that it is joined to.
constexpr std::pair<std::string_view, std::string_view> kFused[] = {
    {"k_proj", "q_proj"},
    {"v_proj", "q_proj"},
    {"kv_a_proj_with_mqa", "q_a_proj"},
    {"up_proj", "gate_proj"},
    {"w3", "w1"},
    {"wk", "wq"},
    {"wv", "wq"}};

}  // namespace

std::span<const Convention> Conventions() { return kConventions; }

const Convention& FindConvention(std::string_view name) {
  for (const Convention& convention : kConventions) {
    if (CanonicalName(convention.name) == CanonicalName(name)) return convention;
  }
  FailUnknownName("convention", name, NamesOf(kConventions));
}

bool IsTransposedInFloats(const Checkpoint& source, const Weight& weight) {
  return source.config.model_type == "gpt_oss" && weight.shape.size() == 3 &&
         weight.name.ends_with("_proj");
}

std::string LayerName(const std::string& weight_name) {
  return weight_name.substr(0, weight_name.size() - (weight_name.ends_with(".weight") ? 7 : 0));
}

std::string FusedName(const std::string& weight_name) {
  std::string layer = LayerName(weight_name);
  const size_t start = layer.rfind('.') + 1;
  for (const auto& [member, leader] : kFused) {
    if (layer.substr(start) == member) return layer.substr(0, start).append(leader);
  }
  return layer;
}

}  // namespace fpemu
