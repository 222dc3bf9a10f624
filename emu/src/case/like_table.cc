// The presets. docs/python.md names the source of each.
#include <algorithm>

#include "case/layer_presets.h"
#include "fpemu/formats/names.h"

namespace fpemu {
namespace {

using enum Holding;

Metadata Both(const std::string& format) { return {{"a_format", format}, {"b_format", format}}; }

constexpr std::string_view kNarrowSplit = "partial_dtype,total_dtype";

// For a library whose kernels take a 16-bit step on some shapes, and not on others.
Metadata Allowing(std::string_view steps, Metadata settings) {
  settings["allowed_steps"] = steps;
  return settings;
}

// Adds what GPU MODE's NVFP4 problems share.
Preset GpuModeNvfp4(Preset preset) {
  preset.settings["batch_axis"] = "last";
  preset.variants = {Both("nvfp4")};
  preset.out_dtype = "f16";
  preset.one_tuple = true;
  preset.typed_fp4 = true;
  return preset;
}

// Adds what PyTorch's two forms share.
Preset ScaledMm(Preset preset) {
  preset.arguments = {{"a"}, {"b", kColumnMajor}, {"sfa"}, {"sfb"}};
  preset.variants = {Both("nvfp4"), Both("mxfp4")};
  preset.out_dtype = "bf16";
  preset.multiples = {1, 16, 32};
  preset.typed_fp4 = true;
  preset.contiguous_scales = true;
  preset.float_scales = true;
  return preset;
}

std::vector<Preset> MakePresets() {
  const Metadata transposed = {{"b_layout", "transposed"}};
  const Metadata blocked = {{"sfa_layout", "blocked_128x4"}, {"sfb_layout", "blocked_128x4"}};
  Metadata blocked_transposed = blocked;
  blocked_transposed.insert(*transposed.begin());
  const std::vector<PresetArgument> gpumode = {{"a"},
                                               {"b"},
                                               {"sfa", kSpare},
                                               {"sfb", kSpare},
                                               {"sfa", kSixDimensional},
                                               {"sfb", kSixDimensional},
                                               {"out"}};
  return {
      {.name = "torch.mm",
       .summary = "B is K x N; split-K may keep its partial sums in 16 bits",
       .aliases = {"torch.matmul", "torch.bmm"},
       .arguments = {{"a"}, {"b"}},
       .settings = Allowing(kNarrowSplit, transposed),
       .variants = {Both("f16")}},
      {.name = "triton.dot",
       .summary = "B is K x N; f32 operands may be narrowed to tf32",
       .arguments = {{"a"}, {"b"}},
       .settings = Allowing("operand_dtype", transposed),
       .variants = {Both("f16")}},
      ScaledMm({.name = "torch._scaled_mm",
                .summary = "B is K x N; block scales in blocked_128x4, or f32 scales",
                .aliases = {"_scaled_mm", "scaled_mm", "torch.scaled_mm"},
                .settings = blocked_transposed}),
      ScaledMm({.name = "torch.nn.functional.scaled_mm",
                .summary = "as torch._scaled_mm, and NVFP4 scales may be lists [block, global]",
                .aliases = {"F.scaled_mm", "functional.scaled_mm"},
                .settings = blocked_transposed,
                .two_levels = true}),
      {.name = "vllm.cutlass_scaled_fp4_mm",
       .summary = "NVFP4; scales in blocked_128x4",
       .aliases = {"vllm", "cutlass_scaled_fp4_mm"},
       .arguments = {{"a"}, {"b"}, {"sfa", kMatrix}, {"sfb", kMatrix}, {"alpha"}},
       .settings = blocked,
       .variants = {Both("nvfp4")},
       .out_dtype = "bf16",
       .multiples = {1, 32, 32},
       .alphas = Alphas::kOne,
       .contiguous_scales = true},
      {.name = "flashinfer.mm_fp4",
       .summary =
           "NVFP4 or MXFP4; scales in blocked_128x4; B and its scales as .T; alpha may be per row",
       .aliases = {"flashinfer", "mm_fp4"},
       .arguments =
           {{"a"}, {"b", kColumnMajor}, {"sfa", kMatrix}, {"sfb", kMatrixFlipped}, {"alpha"}},
       .settings = blocked_transposed,
       .variants = {Both("nvfp4"), Both("mxfp4")},
       .out_dtype = "bf16",
       .multiples = {1, 32, 32},
       .alphas = Alphas::kOneOrPerRow,
       .raw_e8m0 = true},
      {.name = "aiter.gemm_a4w4",
       .summary = "MXFP4; B in aiter_data_16x16, scales in aiter_scale; split-K may add in 16 bits",
       .aliases = {"gemm_a4w4"},
       .arguments = {{"a"}, {"b"}, {"sfa"}, {"sfb"}},
       .settings = Allowing(kNarrowSplit, {{"b_layout", "aiter_data_16x16"},
                                           {"sfa_layout", "aiter_scale"},
                                           {"sfb_layout", "aiter_scale"}}),
       .variants = {Both("mxfp4")},
       .out_dtype = "bf16",
       .multiples = {1, 16, 64},
       .alphas = Alphas::kOne,
       .typed_fp4 = true},
      {.name = "aiter.gemm_a16wfp4_preshuffle",
       .summary = "A in floats, quantized by mx_aiter_even; MXFP4 B and its scales shuffled",
       .aliases = {"gemm_a16wfp4_preshuffle"},
       .arguments = {{"a"}, {"b", kStripes}, {"sfb"}},
       .settings = {{"a_recipe", "mx_aiter_even"},
                    {"b_format", "mxfp4"},
                    {"b_layout", "aiter_data_16x16"},
                    {"sfb_layout", "aiter_scale_triton"}},
       // The kernel never looks past its last stripe of scales, so callers leave padding on.
       .variants = {{}, {{"sfb_layout", "aiter_scale"}}, {{"sfb_layout", "triton_cdna4"}}},
       .out_dtype = "bf16",
       .multiples = {1, 32, 256},
       .raw_e8m0 = true},
      {.name = "triton.dot_scaled",
       .summary = "B is K x N, its scales N x K/32",
       .aliases = {"dot_scaled", "tl.dot_scaled", "triton"},
       .arguments = {{"a"}, {"sfa"}, {"b"}, {"sfb"}},
       .settings = transposed,
       .variants = {Both("mxfp4")},
       .out_dtype = "f32",
       .raw_e8m0 = true},
      GpuModeNvfp4({.name = "gpumode.nvfp4_gemv",
                    .summary = "batch last; B is padded, and its first row counts",
                    .aliases = {"nvfp4_gemv"},
                    .arguments = gpumode,
                    .settings = {{"n", "1"}},
                    .multiples = {128, 128, 64}}),
      GpuModeNvfp4({.name = "gpumode.nvfp4_gemm",
                    .summary = "batch last",
                    .aliases = {"nvfp4_gemm"},
                    .arguments = gpumode,
                    .multiples = {128, 128, 256}}),
      GpuModeNvfp4({.name = "gpumode.nvfp4_dual_gemm",
                    .summary = "batch last; silu(A B1) * (A B2)",
                    .aliases = {"nvfp4_dual_gemm"},
                    .arguments = {{"a"},
                                  {"b1"},
                                  {"b2"},
                                  {"sfa", kSpare},
                                  {"sfb1", kSpare},
                                  {"sfb2", kSpare},
                                  {"sfa", kSixDimensional},
                                  {"sfb1", kSixDimensional},
                                  {"sfb2", kSixDimensional},
                                  {"out"}},
                    .multiples = {128, 128, 256}}),
      GpuModeNvfp4({.name = "gpumode.nvfp4_group_gemm",
                    .summary = "batch last; lists with one entry for each group",
                    .aliases = {"nvfp4_group_gemm", "gpumode.nvfp4_grouped_gemm"},
                    .arguments = {{"a", kAsSet, "0.#.0"},
                                  {"b", kAsSet, "0.#.1"},
                                  {"out", kAsSet, "0.#.2"},
                                  {"sfa", kSpare, "1.#.0"},
                                  {"sfb", kSpare, "1.#.1"},
                                  {"sfa", kSixDimensional, "2.#.0"},
                                  {"sfb", kSixDimensional, "2.#.1"}},
                    .multiples = {1, 128, 256}}),
      {.name = "gpumode.mxfp4_mm",
       .summary = "bf16 A, quantized by mx_aiter_even; B as aiter.gemm_a4w4 takes it",
       .aliases = {"mxfp4_mm"},
       .arguments = {{"a"}, {"b_source"}, {"b", kSpare}, {"b"}, {"sfb"}},
       .settings = {{"a_recipe", "mx_aiter_even"},
                    {"b_format", "mxfp4"},
                    {"b_layout", "aiter_data_16x16"},
                    {"sfb_layout", "aiter_scale"}},
       .variants = {{}},
       .out_dtype = "bf16",
       .multiples = {1, 64, 64},
       .one_tuple = true,
       .typed_fp4 = true},
      {.name = "gpumode.matmul",
       .summary = "f16; B is K x N",
       .aliases = {"matmul_v2"},
       .arguments = {{"a"}, {"b"}, {"out"}},
       .settings = transposed,
       .variants = {Both("f16")},
       .out_dtype = "f16",
       .multiples = {16, 16, 16},
       .one_tuple = true},
  };
}

std::string Plain(std::string_view name) {
  std::string plain = CanonicalName(name);
  std::ranges::replace_if(
      plain, [](char c) { return c == '.' || c == '/' || c == ':'; }, '_');
  return plain;
}

}  // namespace

std::span<const Preset> Presets() {
  static const std::vector<Preset> table = [] {
    std::vector<Preset> all = MakePresets();
    std::ranges::move(cases::LayerPresets(), std::back_inserter(all));
    return all;
  }();
  return table;
}

const Preset& FindPreset(std::string_view name) {
  const auto matches = [wanted = Plain(name)](std::string_view known) {
    return Plain(known) == wanted;
  };
  for (const Preset& preset : Presets()) {
    if (matches(preset.name) || std::ranges::any_of(preset.aliases, matches)) return preset;
  }
  FailUnknownName("preset", name, NamesOf(Presets()));
}

}  // namespace fpemu
