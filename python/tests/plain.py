"""Kernels and layouts in plain NumPy, which share no code with fpemu."""

import ml_dtypes
import numpy as np

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3, E8M0, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu, ml_dtypes.bfloat16
# The presets that test_layer_presets.py covers.
LAYER_PRESETS = {
    "deep_gemm.fp8_gemm_nt",
    "deep_gemm.m_grouped_fp8_gemm_nt_contiguous",
    "deep_gemm.m_grouped_fp8_gemm_nt_masked",
    "gpumode.fp8_mm",
    "torch._scaled_grouped_mm",
    "flashinfer.group_gemm_nvfp4_nt_groupwise",
    "vllm.fused_experts",
    "vllm.cutlass_moe_fp4",
    "flashinfer.cutlass_fused_moe",
    "flashinfer.trtllm_fp4_block_scale_routed_moe",
    "aiter.fused_moe",
    "gpumode.moe_mxfp4",
}


def unpack(codes):
    return np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], -1)


def values(codes, scales):
    elements = E2M1[unpack(codes)]
    return elements * np.repeat(
        scales.astype(np.float64), elements.shape[-1] // scales.shape[-1], -1
    )


def gemm(a, b, sfa, sfb, alpha=1.0):
    with np.errstate(all="ignore"):
        total = values(a, sfa) @ values(b, sfb).swapaxes(-1, -2)
        return total.astype(np.float32) * np.float32(alpha)


def operand(rows, k, seed, mx=False):
    """Codes, and scales that differ enough for a wrong layout to show."""
    random = np.random.default_rng(seed)
    codes = random.integers(0, 256, (rows, k // 2), np.uint8)
    if mx:
        return codes, random.integers(123, 129, (rows, k // 32), np.uint8).view(E8M0)
    return codes, random.integers(0x20, 0x40, (rows, k // 16), np.uint8).view(E4M3)


def case(m=40, n=96, k=256, seed=0, mx=False):
    (a, sfa), (b, sfb) = operand(m, k, 2 * seed, mx), operand(n, k, 2 * seed + 1, mx)
    return {"a": a, "b": b, "sfa": sfa, "sfb": sfb}


def padded(x, rows, columns):
    return np.pad(x.view(np.uint8), [(0, -x.shape[0] % rows), (0, -x.shape[1] % columns)]).view(
        x.dtype
    )


def blocked(scales):
    """NVIDIA's 128x4 layout, in the padded shape."""
    x = padded(scales, 128, 4)
    return x.reshape(-1, 4, 32, x.shape[1] // 4, 4).transpose(0, 3, 2, 1, 4).reshape(x.shape)


def unblocked(stored, rows, columns):
    tiles = stored.reshape(-(-rows // 128), -1, 32, 4, 4).transpose(0, 3, 2, 1, 4)
    return tiles.reshape(tiles.shape[0] * 128, -1)[:rows, :columns]


def six_dimensional(matrices):
    rows, columns = blocked(matrices[0]).shape
    memory = np.stack([blocked(matrix) for matrix in matrices])
    return memory.reshape(-1, rows // 128, columns // 4, 32, 4, 4).transpose(3, 4, 1, 5, 2, 0)


def aiter_scales(scales):
    x = padded(scales, 256, 8)
    return x.reshape(-1, 2, 16, x.shape[1] // 8, 2, 4).transpose(0, 3, 5, 2, 4, 1).reshape(x.shape)


def aiter_data(codes):
    return (
        codes.reshape(-1, 16, codes.shape[1] // 16, 16).transpose(0, 2, 1, 3).reshape(codes.shape)
    )


def batch_last(matrices):
    return np.stack(matrices).transpose(1, 2, 0)


def same_bits(x, y):
    return x.dtype == y.dtype and x.shape == y.shape and x.tobytes() == y.tobytes()
