#include "checkpoint/conventions.h"

#include "fpemu/formats/error.h"
#include "fpemu/formats/names.h"

namespace fpemu {
namespace {

constexpr Convention kConventions[] = {
    {"modelopt", "NVIDIA ModelOpt", ".weight", ".weight_scale", ".weight_scale_2", ".input_scale",
     GlobalForm::kMultiplier, "nv_modelopt", "", "modelopt"},
    {"compressed-tensors", "llm-compressor and vLLM", ".weight_packed", ".weight_scale",
     ".weight_global_scale", ".input_global_scale", GlobalForm::kDivisor, "nv_ct", "mx_ct",
     "compressed-tensors"},
    {"quark", "AMD Quark", ".weight", ".weight_scale", ".weight_scale_2", ".input_scale_2",
     GlobalForm::kMultiplier, "nv_modelopt", "mx_aiter_even", "quark"},
    {"gpt-oss", "OpenAI's gpt-oss", "_blocks", "_scales", "", "", GlobalForm::kNone, "",
     "mx_triton_up", "mxfp4"},
    {"gguf", "llama.cpp", ".weight", "", ".scale", ".input_scale", GlobalForm::kMultiplier,
     "nv_ggml", "mx_ggml", ""},
};

constexpr Convention kReadOnlyConventions[] = {
    {"fp8", "The FP8 of transformers and vLLM", ".weight", ".weight_scale_inv", "", "",
     GlobalForm::kNone, "", "", "fp8"},
    {"deepseek", "DeepSeek-V4", ".weight", ".scale", "", "", GlobalForm::kNone, "", "", "fp8"},
    {"comfyui", "ComfyUI", ".weight", ".weight_scale", ".weight_scale_2", ".input_scale",
     GlobalForm::kMultiplier},
    {"mlx", "Apple's MLX", ".weight", ".scales", "", "", GlobalForm::kNone, "", "", "mlx"},
    {"torchao", "PyTorch's torchao", "._weight_qdata", "._weight_scale",
     "._weight_per_tensor_scale", "._weight_act_per_tensor_scale", GlobalForm::kMultiplier, "", "",
     "torchao"},
};

}  // namespace

std::span<const Convention> Conventions() { return kConventions; }

std::span<const Convention> ReadOnlyConventions() { return kReadOnlyConventions; }

const Convention* checkpoint::ConventionNamed(std::string_view name) {
  for (const auto& table : {Conventions(), ReadOnlyConventions()}) {
    for (const Convention& convention : table) {
      if (convention.name == name) return &convention;
    }
  }
  return nullptr;
}

const Convention& FindConvention(std::string_view name) {
  for (const Convention& convention : kConventions) {
    if (CanonicalName(convention.name) == CanonicalName(name)) return convention;
  }
  if (checkpoint::ConventionNamed(CanonicalName(name)) != nullptr) {
    Fail("fpemu reads the convention {}, but writes only {}", name,
         ListNames(NamesOf(kConventions), "and"));
  }
  FailUnknownName("convention", name, NamesOf(kConventions));
}

}  // namespace fpemu
