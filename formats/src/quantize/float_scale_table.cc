// The recipes for FP8 and 8-bit integers under float scales.
#include "quantize/formulas.h"

namespace fpemu::formulas {
namespace {

#define F FPEMU_FORMULA

constexpr Recipe Fp8(std::string_view name, std::string_view summary, FloatScaleRules rules) {
  return {.name = name, .summary = summary, .format = Unscaled(kE4M3), .floats = rules};
}

// bf16 holds every such integer, so that is the format in which a product sees them.
constexpr Recipe Ggml8(std::string_view name, std::string_view summary, Rounding tie,
                       Formula factor, bool divides) {
  return {.name = name,
          .summary = summary,
          .format = Unscaled(kBf16),
          .element = {tie},
          .floats = {1, 32, F(a / 127), factor, divides, false, true, kF16}};
}

// clang-format off
constexpr Formula kVllmScale = F(max(a, 1e-10F) / 448);
constexpr Formula kVllmRowScale = F(max(a / 448, 1.0F / (448 * 512)));
constexpr Formula kFastScale = F(max(a, 1e-10F) * r448);
constexpr Formula kDeepGemmScale = F(max(a, 1e-4F) / 448);
constexpr Formula kDeepGemmGpuScale = F(max(a, 1e-4F) * r448);
constexpr Formula kDeepGemmPower = F(up2(max(a, 1e-4F) / 448));
constexpr Formula kTeScale = F(1 / fin1(one0(448 / a)));
constexpr Formula kTeMultiplier = F(fin1(one0(448 / a)));
constexpr Formula kTePower = F(1 / down2(fin1(one0(448 / a))));

constexpr Recipe kFloatScaleRecipes[] = {
    Fp8("fp8_vllm", "vLLM's per_token_group_quant_fp8, the CUDA kernel",
        {1, 128, kVllmScale, F(1 / s)}),
    FormOf("fp8_vllm", Fp8("fp8_vllm_divided", "older versions of that kernel",
        {1, 128, kVllmScale, F(s), true})),
    FormOf("fp8_vllm", Fp8("fp8_vllm_triton", "vLLM's Triton kernels",
        {1, 128, kFastScale, F(rcp(s))})),
    FormOf("fp8_vllm", Fp8("fp8_vllm_fused", "vLLM's fused SiLU and RMSNorm kernels",
        {1, 128, kVllmRowScale, F(s), true})),
    FormOf("fp8_vllm", Fp8("fp8_vllm_pow2", "vLLM with use_ue8m0, its default beside DeepGEMM",
        {1, 128, F(uplog2(max(max(a, 1e-10F) / 448, 1e-10F))), F(1 / s)})),
    FormOf("fp8_vllm_pow2", Fp8("fp8_vllm_triton_pow2", "vLLM's Triton kernels with use_ue8m0",
        {1, 128, F(uplog2(max(a, 1e-10F) * r448)), F(1 / s)})),
    Fp8("fp8_vllm_64", "vLLM with groups of 64",
        {1, 64, kVllmScale, F(1 / s)}),
    Fp8("fp8_vllm_row", "vLLM's scaled_fp8_quant, per token",
        {1, kWhole, kVllmRowScale, F(s), true}),
    Fp8("fp8_vllm_tensor", "vLLM's scaled_fp8_quant, per tensor",
        {kWhole, kWhole, F(a / 448), F(1 / s)}),
    Fp8("fp8_deepgemm", "DeepGEMM's per_token_cast_to_fp8",
        {1, 128, kDeepGemmScale, F(1 / s)}),
    FormOf("fp8_deepgemm", Fp8("fp8_deepgemm_gpu", "the same, run on a GPU",
        {1, 128, kDeepGemmGpuScale, F(1 / s)})),
    Fp8("fp8_deepgemm_pow2", "the same with use_ue8m0",
        {1, 128, kDeepGemmPower, F(1 / s)}),
    Fp8("fp8_deepgemm_2d", "DeepGEMM's per_block_cast_to_fp8",
        {128, 128, kDeepGemmScale, F(1 / s)}),
    FormOf("fp8_deepgemm_2d", Fp8("fp8_deepgemm_2d_gpu", "the same, run on a GPU",
        {128, 128, kDeepGemmGpuScale, F(1 / s)})),
    Fp8("fp8_deepgemm_2d_pow2", "the same with use_ue8m0",
        {128, 128, kDeepGemmPower, F(1 / s)}),
    Fp8("fp8_sglang", "SGLang's per_token_group_quant",
        {1, 128, kFastScale, F(448 * rcp(max(a, 1e-10F)))}),
    Fp8("fp8_sglang_pow2", "the same with scale_ue8m0",
        {1, 128, F(up2(max(a, 1e-10F) * r448)), F(1 / s)}),
    Fp8("fp8_te", "TransformerEngine's block scaling, with any f32 as a scale",
        {1, 128, kTeScale, kTeMultiplier}),
    Fp8("fp8_te_pow2", "the same with powers of two, its default",
        {1, 128, kTePower, F(1 / s)}),
    Fp8("fp8_te_2d", "TransformerEngine's tiles of weights, with any f32 as a scale",
        {128, 128, kTeScale, kTeMultiplier}),
    Fp8("fp8_te_2d_pow2", "the same with powers of two, its default",
        {128, 128, kTePower, F(1 / s)}),
    Fp8("fp8_static", "a given scale, whose inverse multiplies, as in vLLM",
        {kWhole, kWhole, F(g), F(1 / s), false, true}),
    FormOf("fp8_static", Fp8("fp8_static_divided", "a given scale that divides",
        {kWhole, kWhole, F(g), F(s), true, true})),
    Ggml8("q8_ggml", "ggml's Q8_0 activations", Rounding::kNearestAway, F(inv0(t)), false),
    FormOf("q8_ggml", Ggml8("q8_ggml_avx", "the same on x86",
        Rounding::kNearestEven, F(a == 0 ? 0 : 127 / a), false)),
    FormOf("q8_ggml", Ggml8("q8_ggml_cuda", "ggml's Q8_1 activations in CUDA",
        Rounding::kNearestAway, F(inf0(t)), true)),
};
// clang-format on

#undef F

}  // namespace

std::span<const Recipe> FloatScaleRecipes() { return kFloatScaleRecipes; }

}  // namespace fpemu::formulas
