#include "fpemu/formats/layout.h"
#include "fpemu/formats/names.h"

namespace fpemu {
namespace {

constexpr Multiple Pad(int64_t multiple) { return {multiple, true}; }
constexpr Multiple Need(int64_t multiple) { return {multiple, false}; }

constexpr auto kAny = LayoutUse::kAny;
constexpr auto kScales = LayoutUse::kScales;
constexpr auto kData = LayoutUse::kData;

constexpr std::string_view kBlocked = "r128:* c4:* r1:32 r32:4 c1:4";
constexpr std::string_view kAmdScales = "r32:* c8:* c1:4 r1:16 c4:2 r16:2";
constexpr std::string_view kAmdData = "r16:* c16:* r1:16 c1:16";

// clang-format off
constexpr Layout kLayouts[] = {
    {"linear", "row-major", kAny, "r1:* c1:*", Need(1), Need(1)},
    {"transposed", "column-major", kAny, "c1:* r1:*", Need(1), Need(1), "C R"},
    {"blocked_128x4", "Blackwell scales: cuBLASLt, CUTLASS, torchao's to_blocked",
     kScales, kBlocked, Pad(128), Pad(4), "R*C"},
    {"triton_blackwell", "triton_kernels on Blackwell: blocked_128x4 with columns padded to 8",
     kScales, kBlocked, Pad(128), Pad(8), "1 L*R/128 C/4 2 256"},
    {"flashinfer_8x4", "FlashInfer's layout_8x4, for small M",
     kScales, "r8:* c4:* r1:8 c1:4", Pad(8), Pad(4), "R*C"},
    {"trtllm_scale_32", "TensorRT-LLM's shuffle_matrix_sf_a, epilogue tile a multiple of 128",
     kScales, "r128:* c4:* r1:4 r4:8 r32:4 c1:4", Need(128), Pad(4), "R*C"},
    {"trtllm_scale_16", "TensorRT-LLM's shuffle_matrix_sf_a, other epilogue tiles",
     kScales, "r128:* c4:* r16:2 r1:2 r2:8 r32:4 c1:4", Need(128), Pad(4), "R*C"},
    {"aiter_scale", "aiter's e8m0_shuffle and shuffle_scale",
     kScales, kAmdScales, Pad(256), Pad(8), "R C", std::nullopt},
    {"aiter_scale_triton", "aiter's Triton GEMMs: shuffle_scales, with no padding",
     kScales, kAmdScales, Need(32), Need(8), "R/32 32*C"},
    {"triton_cdna4", "triton_kernels on CDNA4",
     kScales, kAmdScales, Pad(32), Pad(8), "R*C"},
    {"a16w4_scale_down", "aiter's shuffle_scale_a16w4, down projection",
     kScales, kAmdScales, Need(32), Pad(8), "L*R C", 127},
    {"a16w4_scale_gate_up", "aiter's shuffle_scale_a16w4, gate rows above up rows",
     kScales, "r16:H/16 c8:* c1:4 r1:16 c4:2 rH:2", Need(32), Pad(8), "L*R C", 127},
    {"gfx1250_scale_mx", "aiter's shuffle_scale_f4 on gfx1250, MXFP4",
     kScales, "r32:* c4:* r1:32 c1:4", Need(32), Need(4)},
    {"gfx1250_scale_nv", "aiter's shuffle_scale_f4 on gfx1250, NVFP4",
     kScales, "r32:* c8:* r1:32 c1:8", Need(32), Need(8)},
    {"triton_hopper_scale_w4", "triton_kernels on Hopper, 4 warps",
     kScales, "r128:* r16:4 c2:* r64:2 r1:8 c1:2 r8:2", Pad(128), Pad(2), "R/32 32*C"},
    {"triton_hopper_scale_w8", "triton_kernels on Hopper, 8 warps",
     kScales, "r256:* r16:8 c2:* r128:2 r1:8 c1:2 r8:2", Pad(256), Pad(2), "R/32 32*C"},
    {"tma_aligned", "DeepGEMM's f32 scales on Hopper: column-major, with rows padded to 4",
     LayoutUse::kFloatScales, "c1:* r1:*", Pad(4), Need(1), "C R", std::nullopt},
    {"packed_ue8m0", "DeepGEMM's e8m0 scales on Blackwell: four columns to an int32, then tma_aligned",
     LayoutUse::kFloatScales, "c4:* r1:* c1:4", Pad(4), Pad(4), "C/4 4*R"},

    {"aiter_data_16x16", "aiter's shuffle_weight with layout (16, 16)",
     kData, kAmdData, Need(16), Need(32)},
    {"aiter_data_32x32", "aiter's shuffle_weight with layout (32, 32)",
     kData, "r32:* c16:* r1:32 c1:16", Need(32), Need(64)},
    {"a16w4_data_down", "aiter's shuffle_weight_a16w4, down projection",
     kData, kAmdData, Need(16), Need(64)},
    {"a16w4_data_gate_up", "aiter's shuffle_weight_a16w4, gate rows above up rows",
     kData, "r16:H/16 rH:2 c16:* r1:16 c1:16", Need(32), Need(64)},
    {"trtllm_data_32", "TensorRT-LLM's shuffle_matrix_a, epilogue tile a multiple of 128",
     kData, "r32:* r1:4 r4:8 c1:*", Need(32), Need(1)},
    {"trtllm_data_16", "TensorRT-LLM's shuffle_matrix_a, other epilogue tiles",
     kData, "r16:* r1:2 r2:8 c1:*", Need(16), Need(1)},
    {"gate_up_rows", "rows of the two halves in turn: reorder_rows_for_gated_act_gemm",
     kAny, "r1:H rH:2 c1:*", Need(2), Need(1)},
    {"triton_hopper_data", "triton_kernels on Hopper; also reorders the bits of each 4 bytes",
     kData, "r16:* r2:4 c32:* r1:2 c1:4 c8:4 c4:2 r8:2", Pad(256), Pad(64), "R/4 4*C", 0, true},
};
// clang-format on

}  // namespace

std::span<const Layout> Layouts() { return kLayouts; }

const Layout& FindLayout(std::string_view name) { return FindByName(kLayouts, "layout", name); }

}  // namespace fpemu
