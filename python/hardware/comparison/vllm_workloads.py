"""Calls of vLLM's kernels and of its triton_kernels, through their own launchers."""

from typing import Any

import torch

from .tensors import FP8, Tensors
from .vllm_modules import triton_kernels, vllm

_QUANTIZATION = "model_executor.layers.quantization"
_INVARIANT = "model_executor.determinism.batch_invariant"


def prefill_attention(t: Tensors) -> tuple[Any, ...]:
    """Two causal sequences, of 70 and 90 tokens."""
    q, k, v, out = (t.f16(160, 2, 64) for _ in range(4))
    attend = vllm("v1.attention.ops.triton_prefill_attention").context_attention_fwd
    attend(q, k, v, out, t.listed(0, 70), t.listed(70, 90), 90)
    return q, k, v, out


def paged_attention(t: Tensors) -> tuple[Any, ...]:
    """The last 40 of 100 tokens, with the pages in reverse. It reads whole tiles of pages."""
    q, k, v, out = t.bf16(40, 4, 64), t.bf16(8, 16, 2, 64), t.bf16(8, 16, 2, 64), t.bf16(40, 4, 64)
    pages = t.listed(*range(7, -1, -1))[None]
    attend = vllm("v1.attention.ops.triton_unified_attention").unified_attention
    lengths = t.listed(0, 40), 40, t.listed(100), 100
    for cap in (30, 0):
        attend(q, k, v, out, *lengths, 0.125, True, (-1, -1), pages, cap, None, None, None)
    return q, k, v, out


def decode_attention(t: Tensors) -> None:
    q, k, v = t.f16(2, 2, 64), t.f16(16, 16, 2, 64), t.f16(16, 16, 2, 64)
    attend = vllm("v1.attention.ops.triton_decode_attention")._decode_att_m_fwd
    pages, one = t.whole(0, 16, 2, 10), t.scales(1)
    attend(q, k, v, t.floats(2, 2, 2, 65), pages, t.listed(150, 33), 2, 0.125, 16, 0.0, one, one)


def merged_attention(t: Tensors) -> None:
    parts = t.bf16(30, 4, 64), t.floats(4, 30), t.bf16(30, 4, 64), t.floats(4, 30)
    merge = vllm("v1.attention.ops.triton_merge_attn_states").merge_attn_states
    merge(t.bf16(30, 4, 64), *parts, t.floats(4, 30))


def rotary_embedding(t: Tensors) -> None:
    rotate = vllm("model_executor.layers.rotary_embedding.mrope").triton_mrope
    angles = t.bf16(3, 20, 32), t.bf16(3, 20, 32)
    rotate(t.bf16(20, 256), t.bf16(20, 128), *angles, [8, 12, 12], 64, 64, False, True)


def persistent_matmul(t: Tensors) -> None:
    vllm(_INVARIANT).matmul_persistent(t.bf16(150, 200), t.bf16(200, 136), t.bf16(136))


def persistent_matmul_in_f32(t: Tensors) -> None:
    vllm(_INVARIANT).matmul_persistent(t.floats(70, 96), t.floats(96, 72))


def batched_matmul(t: Tensors) -> None:
    vllm(_INVARIANT).bmm_batch_invariant(t.f16(2, 70, 96), t.f16(2, 96, 80))


def invariant_reductions(t: Tensors) -> None:
    own = vllm(_INVARIANT)
    own.log_softmax(t.floats(12, 1500))
    own.mean_dim(t.floats(6, 300, 5), 1)
    own.rms_norm_batch_invariant(t.bf16(12, 1500), t.bf16(1500))


def gated_norms(t: Tensors) -> None:
    norm = vllm("model_executor.layers.mamba.ops.layernorm_gated")._layer_norm_fwd
    norm(t.floats(20, 600), t.floats(600), t.floats(600), 1e-5, t.floats(20, 600))
    norm(t.bf16(20, 512), t.bf16(512), None, 1e-5, t.bf16(20, 512), None, 128, False, True)


def awq(t: Tensors) -> None:
    own = vllm(f"{_QUANTIZATION}.awq_triton")
    weights = t.whole(-(2**31), 2**31, 128, 16), t.f16(2, 128) / 16, t.whole(0, 2**31, 2, 16)
    own.awq_dequantize_triton(*weights)
    own.awq_gemm_triton(t.f16(40, 128), *weights, 2)


def scaled_matmul_in_fp8(t: Tensors) -> None:
    matmul = vllm(f"{_QUANTIZATION}.compressed_tensors.triton_scaled_mm").triton_scaled_mm
    a, b = t.floats(70, 512, dtype=FP8), t.floats(96, 512, dtype=FP8)
    matmul(a, b.T, t.scales(70, 1), t.scales(96, 1), torch.bfloat16, t.bf16(96))


def scaled_matmul_in_int8(t: Tensors) -> None:
    matmul = vllm(f"{_QUANTIZATION}.compressed_tensors.triton_scaled_mm").triton_scaled_mm
    a, scales = vllm(f"{_QUANTIZATION}.utils.int8_utils").per_token_quant_int8(t.f16(70, 512))
    b = t.whole(-128, 128, 96, 512, dtype=torch.int8)
    matmul(a, b.T, scales, t.scales(96, 1), torch.float16)


def block_fp8(t: Tensors) -> None:
    own = vllm(f"{_QUANTIZATION}.utils.fp8_utils")
    own.get_w8a8_block_fp8_configs = lambda *_: None
    own.get_fp8_min_max = lambda: (-448.0, 448.0)
    a, sfa = own.silu_mul_per_token_group_quant_fp8_colmajor(t.bf16(128, 512), use_ue8m0=False)
    own.w8a8_triton_block_scaled_mm(
        a, t.floats(256, 256, dtype=FP8), sfa, t.scales(2, 2), [128] * 2
    )


def nvfp4_emulation(t: Tensors) -> None:
    own = vllm(f"{_QUANTIZATION}.utils.nvfp4_emulation_utils")
    own._triton_nvfp4_quant_dequant(t.bf16(20, 512), t.scales(20) * 500, 16)
    codes, scales = t.whole(0, 256, 20, 256, dtype=torch.uint8), t.scales(20, 32).to(FP8)
    own._triton_dequantize_nvfp4(codes, scales, t.scales(1), torch.bfloat16)


def _matmul_ogs(persistent: bool, x: Any, w: Any, *rest: Any, **options: Any) -> None:
    flags = triton_kernels("matmul_ogs_details.opt_flags")
    flags.reset_opt_flags_constraints()
    flags.update_opt_flags_constraints({"is_persistent": persistent, "split_k": 1})
    triton_kernels("matmul_ogs").matmul_ogs(x, w, *rest, **options)


def matmul_ogs_with_tma(t: Tensors) -> None:
    _matmul_ogs(True, t.bf16(136, 192), t.bf16(144, 192).T, t.floats(144))


def matmul_ogs_with_mxfp4(t: Tensors) -> None:
    tensor, mxfp = triton_kernels("tensor"), triton_kernels("numerics_details.mxfp")
    codes, scales = mxfp.downcast_to_mxfp(t.bf16(128, 256), torch.uint8, axis=-1)
    precision = triton_kernels("matmul_ogs").PrecisionConfig(
        weight_scale=tensor.wrap_torch_tensor(scales.T)
    )
    w = tensor.wrap_torch_tensor(codes.T, tensor.FP4)
    _matmul_ogs(False, t.bf16(100, 256), w, None, precision_config=precision)


def mx_casts(t: Tensors) -> None:
    mxfp = triton_kernels("numerics_details.mxfp")
    for dtype, mode in zip((torch.uint8, FP8), mxfp.DequantScaleRoundingMode, strict=True):
        codes, scales = mxfp.downcast_to_mxfp(t.floats(40, 256), dtype, -1, mode)
        mxfp.upcast_from_mxfp(codes, scales, torch.bfloat16, -1)


def moe_routing_and_experts(t: Tensors) -> None:
    routes, gather, _ = triton_kernels("routing").routing(t.floats(50, 32), 2)
    _matmul_ogs(False, t.bf16(50, 64), t.bf16(32, 64, 32), t.floats(32, 32), routes, gather)


def swiglu(t: Tensors) -> None:
    own = triton_kernels("swiglu")
    own.swiglu(t.bf16(40, 512), 1.702, own.PrecisionConfig(limit=7.0))


WORKLOADS = [
    *(prefill_attention, paged_attention, decode_attention, merged_attention, rotary_embedding),
    *(persistent_matmul, persistent_matmul_in_f32, batched_matmul, invariant_reductions),
    *(gated_norms, awq, scaled_matmul_in_fp8, scaled_matmul_in_int8, block_fp8, nvfp4_emulation),
    *(matmul_ogs_with_tma, matmul_ogs_with_mxfp4, mx_casts, moe_routing_and_experts, swiglu),
]
