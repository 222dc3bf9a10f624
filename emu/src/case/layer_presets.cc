// docs/operations.md names the source of each preset.
#include "case/layer_presets.h"

#include <algorithm>

#include "fpemu/emu/groups.h"
#include "fpemu/emu/unit.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/layout.h"
#include "fpemu/formats/recipe.h"

namespace fpemu::cases {
namespace {

PresetArgument Leading(std::string_view role, std::string_view keyword) {
  return {.role = role, .keyword = keyword};
}

PresetArgument Keyword(std::string_view role, std::string_view keyword) {
  return {.role = role, .keyword = keyword, .by_position = false};
}

const Tensor& Needed(const Case& input, const std::string& name) {
  if (!input.tensors.contains(name)) FailMissingTensor(input, name);
  return input.tensors.at(name);
}

void DefaultToBf16(Case& input) {
  if (!input.tensors.contains("out")) input.settings.Set(key::kOutDtype, kBf16);
}

// Blackwell's kernels take their scales as e8m0, and hand those to the matrix unit.
void AdaptDeepGemm(Case& input, const Settings& given) {
  DefaultToBf16(input);
  const Unit* unit = given.Get(key::kUnit);
  const bool takes_mx = unit != nullptr && std::ranges::count(unit->instructions, Inputs::kMxf8f6f4,
                                                              &Instruction::inputs) > 0;
  if (takes_mx && Needed(input, "a").dtype == DType::kE4M3)
    input.settings.Set(key::kScaleOrder, ScaleOrder::kUnit);
}

void AdaptFp8Mm(Case& input, const Settings& /*given*/) { DefaultToBf16(input); }

// B is G x K x N. FP8 has a float scale for each row, and the other formats have tiled scales.
void AdaptGroupedMm(Case& input, const Settings& /*given*/) {
  DefaultToBf16(input);
  if (Needed(input, "sfa").dtype == DType::kF32) return;
  const Layout* blocked = &FindLayout("blocked_128x4");
  input.settings.Set(key::kSfaLayout, blocked).Set(key::kSfbLayout, blocked);
}

// Group i's scales begin where they would if each group before it had been padded the most.
void AdaptFlashInferGroups(Case& input, const Settings& /*given*/) {
  DefaultToBf16(input);
  std::vector<int64_t> starts;
  for (const double offset : Values(Needed(input, "offsets")))
    starts.push_back((static_cast<int64_t>(offset) + 127 * std::ssize(starts)) / 128 * 128);
  input.tensors.emplace("sfa_offsets", CopyTensor(DType::kI64, {std::ssize(starts)}, starts));
}

// vLLM quantizes the activations as finely as the weights are, unless it is given their scales.
void AdaptVllmExperts(Case& input, const Settings& /*given*/) {
  if (!input.tensors.contains("sfw1")) return;
  const Tensor& scales = input.tensors.at("sfw1");
  const Shape& w1 = Needed(input, "w1").shape;
  if (w1.size() != 3) return;
  const char* recipe = input.tensors.contains("x_scale")   ? "fp8_static"
                       : scales.items() <= w1[0]           ? "fp8_vllm_tensor"
                       : scales.items() == w1[0] * w1[1]   ? "fp8_vllm_row"
                       : scales.shape.back() * 64 == w1[2] ? "fp8_vllm_64"
                                                           : "fp8_vllm";
  input.settings.Set(key::kARecipe, &FindAnyRecipe(recipe));
}

void AdaptNothing(Case& /*input*/, const Settings& /*given*/) {}

// The kernel takes an id and a bf16 weight in one int32, and three factors for each expert:
// h_global_scale * alpha1 for up, alpha1 for the gate, and alpha2.
void AdaptTrtllm(Case& input, const Settings& /*given*/) {
  TensorMap& tensors = input.tensors;
  const Tensor routing = Needed(input, "topk_ids");
  if (!tensors.contains("topk_weights")) {
    if (routing.dtype != DType::kI32) FailMissingTensor(input, "topk_weights");
    std::vector<int32_t> ids;
    std::vector<uint16_t> weights;
    for (const double packed : Values(routing)) {
      ids.push_back(static_cast<int32_t>(packed) >> 16);
      weights.push_back(static_cast<int32_t>(packed) & 0xFFFF);
    }
    tensors["topk_ids"] = CopyTensor(DType::kI32, routing.shape, ids);
    tensors["topk_weights"] = CopyTensor(DType::kBf16, routing.shape, weights);
  }
  const Tensor& w1 = Needed(input, "w1");
  const bool nvfp4 = 8 * Needed(input, "sfw1").byte_count() == w1.byte_count();
  input.settings.Set(key::kBFormat, nvfp4 ? kNvfp4 : kMxfp4);
  // The library calls every scale float8_e4m3fn, whatever it holds.
  for (const char* name : {"sfx", "sfw1", "sfw2"}) {
    if (tensors.contains(name)) tensors.at(name).dtype = DType::kU8;
  }
  if (tensors.contains("sfx")) {
    input.settings.Set(key::kARecipe, &FindRecipe(nvfp4 ? "nv_vllm" : "mxfp8_e4m3_rceil"));
    DefaultToBf16(input);
  }
  if (!tensors.contains("up_scale")) return;
  const std::vector<double> up = Values(tensors.extract("up_scale").mapped());
  const std::vector<double> gate = Values(Needed(input, "alpha1"));
  if (up.size() != gate.size()) Fail("the factors of gate and up must have the same length.");
  std::vector<float> ratios(up.size());
  std::ranges::transform(up, gate, ratios.begin(), std::divides());
  if (nvfp4 || std::ranges::count(ratios, 1) < std::ssize(ratios))
    tensors["h_global_scale"] = CopyTensor(DType::kF32, {std::ssize(ratios)}, ratios);
}

// aiter shuffles all experts' scales as one matrix, and pads its rows to a multiple of 256.
void AdaptAiterExperts(Case& input, const Settings& /*given*/) {
  for (const std::string digit : {"1", "2"}) {
    const Shape& weights = Needed(input, "w" + digit).shape;
    const Tensor& scales = Needed(input, "sfw" + digit);
    if (weights.size() == 3 && scales.rank() == 2 && scales.shape[0] > weights[0] * weights[1])
      input.tensors["sfw" + digit] = Narrow(scales, 0, 0, weights[0] * weights[1]);
  }
  if (!input.tensors.contains("expert_mask")) return;
  std::vector<int32_t> map;
  int32_t local = 0;
  for (const double held : Values(input.tensors.extract("expert_mask").mapped()))
    map.push_back(held != 0 ? local++ : -1);
  input.tensors["expert_map"] = CopyTensor(DType::kI32, {std::ssize(map)}, map);
}

Preset DeepGemm(std::string_view name, std::string_view summary, std::string_view alias,
                std::string_view groups = {}) {
  Preset preset = {.name = name,
                   .summary = summary,
                   .aliases = {alias},
                   .arguments = {{"a", Holding::kAsSet, "0.0"},
                                 {"sfa", Holding::kAsSet, "0.1"},
                                 {"b", Holding::kAsSet, "1.0"},
                                 {"sfb", Holding::kAsSet, "1.1"},
                                 {"out", Holding::kAsSet, "2"}},
                   .variants = {{{"a_scaling", "1x128"}, {"b_scaling", "128x128"}}},
                   .out_dtype = "bf16",
                   .multiples = {1, 8, 128},
                   .adapt = AdaptDeepGemm};
  if (!groups.empty()) preset.arguments.push_back({groups, Holding::kAsSet, "3"});
  return preset;
}

}  // namespace

std::vector<Preset> LayerPresets() {
  using enum Holding;
  const Metadata aiter = {{"op", "moe"},
                          {"b_format", "mxfp4"},
                          {"a_recipe", "mx_aiter_even"},
                          {"b_layout", "aiter_data_16x16"},
                          {"sfb_layout", "triton_cdna4"}};
  const Metadata cutlass = {{"op", "moe"},
                            {"b_format", "nvfp4"},
                            {"a_recipe", "nv_vllm"},
                            {"sfb_layout", "blocked_128x4"}};
  Metadata cutlass_up_first = cutlass;
  cutlass_up_first["gate_order"] = "up_first";
  return {
      DeepGemm("deep_gemm.fp8_gemm_nt", "(a, sfa), (b, sfb), d; f32 or packed e8m0 scales",
               "deepgemm"),
      DeepGemm("deep_gemm.m_grouped_fp8_gemm_nt_contiguous",
               "the same, and each row's group, or -1", "deepgemm_contiguous", "group_ids"),
      DeepGemm("deep_gemm.m_grouped_fp8_gemm_nt_masked", "the same, and each group's count of rows",
               "deepgemm_masked", "counts"),
      {.name = "gpumode.fp8_mm",
       .summary = "e4m3fnuz in column-major order; f32 scales for 1 x 128 and 128 x 128",
       .aliases = {"fp8_mm"},
       .arguments = {{"a", kByColumns},
                     {"b", kByColumns},
                     {"sfa", kByColumns},
                     {"sfb", kByColumns},
                     {"out"}},
       .variants = {{{"a_format", "e4m3fnuz"}, {"a_scaling", "1x128"}, {"b_scaling", "128x128"}}},
       .out_dtype = "bf16",
       .multiples = {64, 64, 128},
       .one_tuple = true,
       .adapt = AdaptFp8Mm},
      {.name = "torch._scaled_grouped_mm",
       .summary = "B is G x K x N; each group's end; f32 scales by row, or blocked_128x4 by group",
       .aliases = {"scaled_grouped_mm"},
       .arguments = {{"a"},
                     {"b", kColumnMajor},
                     Leading("sfa", "scale_a"),
                     Leading("sfb", "scale_b"),
                     Leading("offsets", "offs")},
       .settings = {{"b_layout", "transposed"}},
       .variants = {{{"a_scaling", "row"}, {"b_scaling", "row"}}},
       .out_dtype = "bf16",
       .multiples = {16, 16, 16},
       .adapt = AdaptGroupedMm},
      {.name = "flashinfer.group_gemm_nvfp4_nt_groupwise",
       .summary = "G + 1 offsets; each group's scales in blocked_128x4, at FlashInfer's starts",
       .aliases = {"group_gemm_nvfp4"},
       .arguments = {{"a"},
                     {"b"},
                     Leading("sfa", "a_scale"),
                     Leading("sfb", "b_scale"),
                     Leading("offsets", "m_indptr"),
                     {"alpha"}},
       .settings = {{"a_format", "nvfp4"},
                    {"b_format", "nvfp4"},
                    {"sfa_layout", "blocked_128x4"},
                    {"sfb_layout", "blocked_128x4"}},
       .variants = {{}},
       .out_dtype = "bf16",
       .multiples = {4, 8, 128},
       .adapt = AdaptFlashInferGroups},
      {.name = "vllm.fused_experts",
       .summary = "MoE in Triton: 16-bit weights, or FP8 by tensor, row or block",
       .aliases = {"fused_experts", "vllm.fused_moe"},
       .arguments = {Leading("x", "hidden_states"),
                     {"w1"},
                     {"w2"},
                     {"topk_weights"},
                     {"topk_ids"},
                     Keyword("sfw1", "w1_scale"),
                     Keyword("sfw2", "w2_scale"),
                     Keyword("x_scale", "a1_scale"),
                     Keyword("h_scale", "a2_scale"),
                     Keyword("bias1", "w1_bias"),
                     Keyword("bias2", "w2_bias")},
       .settings = {{"op", "moe"}},
       .variants = {{{"a_recipe", "fp8_vllm"}}},
       .multiples = {1, 128, 128},
       .adapt = AdaptVllmExperts},
      {.name = "vllm.cutlass_moe_fp4",
       .summary = "MoE in NVFP4; scales in blocked_128x4",
       .aliases = {"cutlass_moe_fp4", "run_cutlass_moe_fp4"},
       .arguments = {Leading("x", "a"),
                     Leading("x_global_scale", "a1_gscale"),
                     Leading("w1", "w1_fp4"),
                     Leading("sfw1", "w1_blockscale"),
                     Leading("alpha1", "w1_alphas"),
                     Leading("h_global_scale", "a2_gscale"),
                     Leading("w2", "w2_fp4"),
                     Leading("sfw2", "w2_blockscale"),
                     Leading("alpha2", "w2_alphas"),
                     {"topk_weights"},
                     {"topk_ids"}},
       .settings = cutlass,
       .variants = {{}},
       .multiples = {1, 128, 64},
       .adapt = AdaptNothing},
      {.name = "flashinfer.cutlass_fused_moe",
       .summary = "MoE in NVFP4; up before gate; the six quant_scales",
       .aliases = {"cutlass_fused_moe"},
       .arguments = {Leading("x", "input"), Leading("topk_ids", "token_selected_experts"),
                     Leading("topk_weights", "token_final_scales"),
                     Leading("w1", "fc1_expert_weights"), Leading("w2", "fc2_expert_weights"),
                     Keyword("x_global_scale", "0.quant_scales"), Keyword("sfw1", "1.quant_scales"),
                     Keyword("alpha1", "2.quant_scales"),
                     Keyword("h_global_scale", "3.quant_scales"), Keyword("sfw2", "4.quant_scales"),
                     Keyword("alpha2", "5.quant_scales"), Keyword("bias1", "fc1_expert_biases"),
                     Keyword("bias2", "fc2_expert_biases"), Keyword("sfx", "input_sf")},
       .settings = cutlass_up_first,
       .variants = {{}},
       .multiples = {1, 128, 64},
       .adapt =
           [](Case& input, const Settings& /*given*/) {
             if (input.tensors.contains("sfx"))
               input.settings.Set(key::kSfaLayout, &FindLayout("blocked_128x4"));
           }},
      {.name = "flashinfer.trtllm_fp4_block_scale_routed_moe",
       .summary = "MoE in NVFP4 or MXFP4; up and gate interleaved, then shuffled; by keyword",
       .aliases = {"trtllm_fp4_moe"},
       .arguments = {Keyword("x", "hidden_states"), Keyword("sfx", "hidden_states_scale"),
                     Keyword("topk_ids", "0.topk_ids"), Keyword("topk_weights", "1.topk_ids"),
                     Keyword("w1", "gemm1_weights"), Keyword("sfw1", "gemm1_weights_scale"),
                     Keyword("w2", "gemm2_weights"), Keyword("sfw2", "gemm2_weights_scale"),
                     Keyword("up_scale", "output1_scale_scalar"),
                     Keyword("alpha1", "output1_scale_gate_scalar"),
                     Keyword("alpha2", "output2_scale_scalar")},
       .settings = {{"op", "moe"},
                    {"gate_order", "up_first_1"},
                    {"b_layout", "trtllm_data_32"},
                    {"sfb_layout", "trtllm_scale_32"}},
       .variants = {{{"b_format", "mxfp4"}}},
       .multiples = {1, 128, 128},
       .adapt = AdaptTrtllm},
      {.name = "aiter.fused_moe",
       .summary = "MoE in MXFP4; weights by shuffle_weight, scales by e8m0_shuffle",
       .aliases = {"aiter_moe"},
       .arguments = {Leading("x", "hidden_states"),
                     {"w1"},
                     {"w2"},
                     Leading("topk_weights", "topk_weight"),
                     {"topk_ids"},
                     {"expert_mask"},
                     Keyword("sfw1", "w1_scale"),
                     Keyword("sfw2", "w2_scale")},
       .settings = aiter,
       .variants = {{}},
       .multiples = {1, 256, 256},
       .typed_fp4 = true,
       .adapt = AdaptAiterExperts},
      {.name = "gpumode.moe_mxfp4",
       .summary = "as aiter.fused_moe, after plain copies of the weights and scales",
       .aliases = {"moe_mxfp4"},
       .arguments = {{"x"},
                     {"w1", kSpare},
                     {"w2", kSpare},
                     {"sfw1", kSpare},
                     {"sfw2", kSpare},
                     {"w1"},
                     {"w2"},
                     {"sfw1"},
                     {"sfw2"},
                     {"topk_weights"},
                     {"topk_ids"}},
       .settings = aiter,
       .variants = {{}},
       .multiples = {1, 256, 256},
       .one_tuple = true,
       .typed_fp4 = true,
       .adapt = AdaptAiterExperts},
  };
}

}  // namespace fpemu::cases
