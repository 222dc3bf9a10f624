#include "fpemu/formats/error.h"
#include "fpemu/formats/names.h"
#include "quantize/formulas.h"

namespace fpemu {
namespace formulas {
namespace {

#define F FPEMU_FORMULA

using enum ExponentRule;
using enum SignRule;
using enum GlobalForm;
using enum MxRules::Tiny;
using enum FourOverSix;
constexpr Rounding kEven = Rounding::kNearestEven;
constexpr Rounding kAway = Rounding::kNearestAway;
constexpr Rounding kToZero = Rounding::kNearestTowardZero;

// clang-format off
constexpr Formula kCtGlobal = F(fin1(T(T(1 / normal(A)) * 2688)));
constexpr Formula kVllmGlobal = F((1 / A) * 2688);
constexpr Formula kTeGlobal = F(one0(cap(2688 / A)));
constexpr Formula kTeTarget = F(a * (g * r6));
constexpr Formula kTeFactor = F(cap(1 / (s * (1 / g))));

constexpr Recipe kRecipes[] = {
    {"mx_torchao_floor", "torchao's to_mx, FLOOR: the rule of the OCP MX specification",
     kMxfp4, {kEven, kKeep}, {F(a), kFloor, 2}},
    {"mx_torchao_even", "torchao's to_mx, EVEN",
     kMxfp4, {kEven, kKeep}, {F(a), kFrom175, 2, 255}},
    {"mx_torchao_ceil", "torchao's to_mx, CEIL",
     kMxfp4, {kEven, kKeep}, {F(a), kCeil, 2, 253}},
    {"mx_torchao_rceil", "torchao's to_mx, RCEIL",
     kMxfp4, {kEven, kKeep}, {F(a * r6), kCeil, 0, 255, kLowest}},
    {"mx_aiter_even", "aiter's dynamic_mxfp4_quant, as in GPU MODE's mxfp4-mm; Quark's scale rule",
     kMxfp4, {kEven, kKeep}, {F(a), kFrom175, 2, 254}},
    {"mx_aiter_away", "older versions of that kernel, which round ties away from zero",
     kMxfp4, {kAway, kKeep}, {F(a), kFrom175, 2, 254}},
    {"mx_aiter_rceil", "aiter's per_1x32_f4_quant since June 2026",
     kMxfp4, {kEven, kKeep}, {F(a / 6), kCeil, 0}},
    {"mx_aiter_nearest", "aiter's per_1x32_f4_quant before June 2026",
     kMxfp4, {kEven, kKeep}, {F(a / 4), kFrom150, 0, 255, kLowest}},
    {"mx_triton_up", "triton_kernels' downcast_to_mxfp, ROUND_UP (its default)",
     kMxfp4, {kEven, kKeep}, {F(a / 6), kCeil, 0, 255, kZeroed}},
    {"mx_triton_down", "triton_kernels' downcast_to_mxfp, ROUND_DOWN",
     kMxfp4, {kEven, kKeep}, {F(a / 4), kFloor, 0, 255, kZeroed}},
    {"mx_triton_up_away", "the older downcast_to_mxfp that vLLM carries, which rounds ties away from zero; ROUND_UP",
     kMxfp4, {kAway, kKeep}, {F(a / 6), kCeil, 0, 255, kZeroed}},
    {"mx_triton_down_away", "that older kernel, ROUND_DOWN",
     kMxfp4, {kAway, kKeep}, {F(a / 6), kFloor, 0, 255, kZeroed}},
    {"mx_ct", "compressed-tensors and llm-compressor",
     kMxfp4, {kEven, kNegativeInInput}, {F(a), kFrom175, 2, 253}},
    {"mx_modelopt", "NVIDIA ModelOpt's MXFP4QTensor",
     kMxfp4, {kToZero, kNotPositive}, {F(a / 6), kLogCeil, 0}},
    {"mx_ggml", "ggml, llama.cpp and gguf-py",
     kMxfp4, {kToZero, kNoNegativeZero}, {F(a), kLogFloor, 2, 253}},
    {"mx_msft_away", "Microsoft's microxcaling, rounding \"nearest\" (its default)",
     kMxfp4, {kAway, kNegative, true}, {F(a), kLogFloor, 2, 253}},
    {"mx_msft_even", "Microsoft's microxcaling, rounding \"even\"",
     kMxfp4, {kEven, kNegative, true}, {F(a), kLogFloor, 2, 253}},

    {"nv_torchao", "torchao's nvfp4_quantize with a per-tensor scale",
     kNvfp4, {kEven, kKeep}, {},
     {kMultiplier, F(A / 2688), F((a / 6) / g), F((1 / g) / s), false, 0x1p-6}},
    {"nv_torchao_single", "torchao's nvfp4_quantize with block scales only",
     kNvfp4, {kEven, kKeep}, {},
     {kNone, F(1), F(a / 6), F(1 / s), false, 0x1p-6}},
    {"nv_modelopt", "NVIDIA ModelOpt's NVFP4QTensor",
     kNvfp4, {kEven, kNegative}, {},
     {kMultiplier, F(A / 2688), F(one0(a / (6 * g))), F(s * g), true, 0x1p-9}},
    {"nv_te", "TransformerEngine",
     kNvfp4, {kEven, kNegative}, {},
     {kAmax, kTeGlobal, kTeTarget, kTeFactor}},
    {"nv_te_2d", "TransformerEngine with one scale for each 16 x 16 tile",
     kNvfp4, {kEven, kNegative}, {},
     {.form = kAmax, .g = kTeGlobal, .t = kTeTarget, .factor = kTeFactor, .tile_rows = 16}},
    {"nv_vllm", "vLLM's ref_nvfp4_quant, the reference for its kernel and FlashInfer's",
     kNvfp4, {kEven, kNegative}, {},
     {kDivisor, kVllmGlobal, F(g * (a * r6)), F(inv0(s * inv0(g)))}},
    {"nv_ct", "compressed-tensors and llm-compressor",
     kNvfp4, {kEven, kNegative}, {},
     {kDivisor, kCtGlobal, F(g * T(a / 6)), F(s / g), true, 0, 0.125}},
    {"nv_triton", "triton_kernels' downcast_to_mxfp with e4m3 scales",
     kNvfp4, {kEven, kKeep}, {},
     {kNone, F(1), F(a / 6), F(inv0(s))}},
    {"nv_aiter", "aiter, which scales elements by the unrounded scale",
     kNvfp4, {kEven, kKeep}, {},
     {kNone, F(1), F(a / 6), F(1 / t)}},
    {"nv_ggml", "ggml and llama.cpp",
     kNvfp4, {kToZero, kNoNegativeZero}, {},
     {.g = F(1), .t = F(a / 6), .factor = F(inf0(s)), .divides = true, .ggml_rounding = true}},

    {"nv_te_46_mae", "TransformerEngine's four over six, by absolute error",
     kNvfp4, {kEven, kNegative}, {},
     {.form = kAmax, .g = kTeGlobal, .t = F((a / 6) * g), .factor = kTeFactor,
      .four_over_six = kAbsolute}},
    {"nv_te_46_mse256", "TransformerEngine's four over six, by squared error, scales up to 256",
     kNvfp4, {kEven, kNegative}, {},
     {.form = kAmax, .g = F(one0(cap(1536 / A))), .t = F((a / 6) * g), .factor = kTeFactor,
      .four_over_six = kSquared, .range = 1536}},
    {"nv_46_mit", "four over six as its authors published it",
     kNvfp4, {kEven, kNegative}, {},
     {.form = kAmax, .g = F(1536 / A), .t = F((a / 6) * g), .factor = F(s == 0 ? 0 : 1 / (s * (1 / g))),
      .four_over_six = kSquaredInPairs, .range = 1536}},
    {"nv_te_rht", "TransformerEngine's column-wise copy: transpose, Hadamard transform, nv_te",
     kNvfp4, {kEven, kNegative}, {},
     {.form = kAmax, .g = kTeGlobal, .t = kTeTarget, .factor = kTeFactor, .hadamard = true}},

    {"mxfp8_e4m3_floor", "torchao's to_mx, FLOOR", kMxfp8E4M3, {}, {F(a), kFloor, 8}},
    {"mxfp8_e4m3_rceil", "torchao's to_mx, RCEIL", kMxfp8E4M3, {},
     {F(a * (1.0F / 448)), kCeil, 0, 255, kLowest}},
    {"mxfp8_e5m2_floor", "torchao's to_mx, FLOOR", kMxfp8E5M2, {}, {F(a), kFloor, 15}},
    {"mxfp8_e5m2_rceil", "torchao's to_mx, RCEIL", kMxfp8E5M2, {},
     {F(a * (1.0F / 57344)), kCeil, 0, 255, kLowest}},
    {"mxfp6_e2m3_floor", "torchao's to_mx, FLOOR", kMxfp6E2M3, {}, {F(a), kFloor, 2}},
    {"mxfp6_e2m3_rceil", "torchao's to_mx, RCEIL", kMxfp6E2M3, {},
     {F(a * (1 / 7.5F)), kCeil, 0, 255, kLowest}},
    {"mxfp6_e3m2_floor", "torchao's to_mx, FLOOR", kMxfp6E3M2, {}, {F(a), kFloor, 4}},
    {"mxfp6_e3m2_rceil", "torchao's to_mx, RCEIL", kMxfp6E3M2, {},
     {F(a * (1.0F / 28)), kCeil, 0, 255, kLowest}},
};
// On a GPU, PyTorch multiplies by the reciprocal of a number instead of dividing by it.
constexpr Formula kGpuMultiplier = F(A * (1.0F / 2688));

constexpr Recipe kGpuForms[] = {
    FormOf("nv_torchao",
      {"nv_torchao_gpu", "torchao's nvfp4_quantize, run on a GPU", kNvfp4, {kEven, kKeep}, {},
       {kMultiplier, kGpuMultiplier, F((a * r6) / g), F((1 / g) / s), false, 0x1p-6}}),
    FormOf("nv_torchao_single",
      {"nv_torchao_single_gpu", "torchao with block scales only, run on a GPU", kNvfp4,
       {kEven, kKeep}, {}, {kNone, F(1), F(a * r6), F(1 / s), false, 0x1p-6}}),
    FormOf("nv_modelopt",
      {"nv_modelopt_gpu", "ModelOpt's NVFP4QTensor, run on a GPU", kNvfp4, {kEven, kNegative}, {},
       {kMultiplier, kGpuMultiplier, F(one0(a / (6 * g))), F(s * g), true, 0x1p-9}}),
    FormOf("nv_ct",
      {"nv_ct_gpu", "compressed-tensors, run on a GPU", kNvfp4, {kEven, kNegative}, {},
       {kDivisor, kCtGlobal, F(g * T(a * r6)), F(s / g), true, 0, 0.125}}),
    FormOf("nv_triton",
      {"nv_triton_gpu", "triton_kernels' reference, run on a GPU", kNvfp4, {kEven, kKeep}, {},
       {kNone, F(1), F(a * r6), F(inv0(s))}}),
    FormOf("nv_aiter",
      {"nv_aiter_gpu", "aiter's reference, run on a GPU", kNvfp4, {kEven, kKeep}, {},
       {kNone, F(1), F(a * r6), F(1 / t)}}),
    FormOf("nv_te",
      {"nv_te_kernel", "TransformerEngine's CUDA kernel", kNvfp4, {kEven, kKeep}, {},
       {kAmax, kTeGlobal, kTeTarget, kTeFactor}}),
    FormOf("nv_te",
      {"nv_flashinfer_exact", "FlashInfer's fp4_quantize without fast math", kNvfp4,
       {kEven, kKeep}, {}, {kDivisor, kVllmGlobal, kTeTarget, kTeFactor}}),
    FormOf("nv_vllm",
      {"nv_vllm_kernel", "vLLM's scaled_fp4_quant", kNvfp4, {kEven, kKeep}, {},
       {kDivisor, kVllmGlobal, F(g * (a * r6)), F(s == 0 ? 0 : rcp(s * rcp(g)))}}),
    FormOf("nv_vllm",
      {"nv_flashinfer_kernel", "FlashInfer's and TensorRT-LLM's fp4_quantize", kNvfp4,
       {kEven, kKeep}, {},
       {kDivisor, kVllmGlobal, F(g * (a * r6)), F(t == 0 ? 0 : rcp(s * rcp(g)))}}),
    FormOf("nv_vllm",
      {"nv_flashinfer_gemm", "FlashInfer's CuTe GEMMs with FP4 output", kNvfp4, {kEven, kKeep}, {},
       {kDivisor, kVllmGlobal, F(g * (a * r6)), F(cap(g * rcp(s)))}}),
    FormOf("nv_vllm",
      {"nv_flashinfer_norm", "FlashInfer's rmsnorm_fp4quant", kNvfp4, {kEven, kKeep}, {},
       {kDivisor, kVllmGlobal, F((g * a) * r6), F(s == 0 ? 0 : rcp(s) * g)}}),
    FormOf("nv_vllm",
      {"nv_cutlass_gemm", "CUTLASS's GEMMs with FP4 output", kNvfp4, {kEven, kKeep}, {},
       {kDivisor, kVllmGlobal, kTeTarget, F(cap(g * rcp(s)))}}),
    FormOf("mx_torchao_rceil",
      {"mx_flashinfer_kernel", "FlashInfer's mxfp4_quantize", kMxfp4, {kEven, kKeep},
       {F(a * r6), kCeil, 0}}),
};
// clang-format on

#undef F

}  // namespace
}  // namespace formulas

bool Recipe::Admits(const Recipe& other) const {
  return other.name == name || (!other.of.empty() && Admits(FindAnyRecipe(other.of)));
}

std::span<const Recipe> Recipes() { return formulas::kRecipes; }

const Recipe& FindRecipe(std::string_view name) {
  const Recipe& recipe = FindAnyRecipe(name);
  if (recipe.has_float_scales() || !recipe.of.empty()) {
    Fail("{} serves to check kernels, and is no recipe for a checkpoint. {}", recipe.name,
         recipe.has_float_scales() ? "Choose an NVFP4 or MX one from `fpemu list recipes`."
                                   : fmt::format("Use {}.", recipe.of));
  }
  return recipe;
}

std::span<const Recipe* const> AllRecipes() {
  static const std::vector<const Recipe*> all = [] {
    std::vector<const Recipe*> recipes;
    for (const std::span<const Recipe> table :
         {Recipes(), std::span<const Recipe>(formulas::kGpuForms), formulas::FloatScaleRecipes()}) {
      for (const Recipe& recipe : table) recipes.push_back(&recipe);
    }
    return recipes;
  }();
  return all;
}

const Recipe& FindAnyRecipe(std::string_view name) {
  const std::string wanted = CanonicalName(name);
  std::vector<std::string> known;
  for (const Recipe* recipe : AllRecipes()) {
    if (recipe->name == wanted) return *recipe;
    known.emplace_back(recipe->name);
  }
  FailUnknownName("recipe", name, known);
}

}  // namespace fpemu
