"""The half of the reports that is kept from work on the diagnosis.

Do not read on, or run these cases, until that work is done.
"""

import numpy as np
from plain import BF16, E8M0, blocked, unblocked

from .parts import (
    activations,
    block_maxima,
    elements,
    expert_weights,
    f32,
    moe,
    nvfp4_divisor,
    nvfp4_expert_weights,
    product,
    quantized,
    routes,
    silu,
    to_e2m1,
    to_e4m3,
    to_fp8,
    to_nvfp4,
    values,
    weights,
)
from .scoring import reported

# GEMMs


@reported(
    "https://github.com/sgl-project/sglang/pull/35020",
    "The bias is put in Marlin's order of columns, but added after the kernel, in plain order.",
    ids={"bias", "data-layout"},
    operands={"bias"},
)
def bias_in_tile_order(rng, faulty):
    m, n, k = 16, 256, 512
    a, bias = activations(rng, m, k), rng.standard_normal(n).astype(BF16)
    b, sfb = to_fp8(weights(rng, n, k), k)
    added = bias.reshape(-1, 4, 4, 2).swapaxes(1, 2).ravel() if faulty else bias
    out = (product(a, values(b, sfb)) + f32(added)).astype(BF16)
    return {"a": a, "b": b, "sfb": sfb, "bias": bias, "out": out}


@reported(
    "https://github.com/vllm-project/vllm-xpu-kernels/pull/110",
    "A grouped GEMM reads the experts' f32 scales as bf16, so each expert gets half of a float.",
    ids={"global-scale", "fused-scale", "scale-decode"},
    operands={"alpha", "b", "sfb"},
)
def expert_scales_of_another_dtype(rng, faulty):
    sizes, n, k = [12, 20, 7, 25], 128, 256
    m, owners = sum(sizes), np.repeat(np.arange(len(sizes)), sizes)
    a, w = activations(rng, m, k), f32(weights(rng, len(sizes), n, k))
    alpha = np.abs(w).max((1, 2)) / np.float32(448)
    b = to_e4m3(w / alpha[:, None, None])
    read = f32(alpha.view(BF16)[: len(sizes)]) if faulty else alpha
    out = (product(a, elements(b)) * read[:, None, None])[owners, np.arange(m)].astype(BF16)
    return {"a": a, "b": b, "alpha": alpha, "offsets": np.cumsum(sizes), "out": out}


@reported(
    "https://github.com/pytorch/pytorch/issues/190449",
    "The scale of an FP8 result never reaches the kernel, which casts as if it were 1.",
    ids={"global-scale"},
)
def result_scale_dropped(rng, faulty):
    m, n, k, scale = 32, 128, 256, np.float32(0.03)
    a, sfa = quantized(activations(rng, m, k), "fp8_vllm_tensor")
    b, sfb = quantized(weights(rng, n, k), "fp8_vllm_tensor")
    result = product(elements(a), elements(b)) * (sfa * sfb)
    out = to_e4m3(result if faulty else result * (1 / scale))
    case = {"a": a, "sfa": sfa, "b": b, "sfb": sfb}
    return case | {"out": out, "out_recipe": "fp8_static", "out_scale": f32([scale])}


@reported(
    "https://github.com/ROCm/pytorch/pull/2739",
    "The operands are exchanged for a column-major library, but their row-wise scales are not.",
    ids={"scale-layout"},
    operands={"a", "sfa", "b", "sfb"},
)
def row_scales_exchanged(rng, faulty):
    m, n, k = 128, 128, 512
    (a, sfa), (b, sfb) = to_fp8(activations(rng, m, k), k), to_fp8(weights(rng, n, k), k)
    of_rows, of_columns = (sfb, sfa) if faulty else (sfa, sfb)
    out = (product(elements(a), elements(b)) * of_rows * of_columns.T).astype(BF16)
    return {"a": a, "sfa": sfa, "b": b, "sfb": sfb, "out": out}


@reported(
    "https://github.com/NVIDIA/cutlass/pull/3394",
    "A tile picks its block scales by its place in the launch grid, before the swizzle.",
    ids={"scale-layout"},
    operands={"a", "sfa", "b", "sfb"},
)
def scales_by_unswizzled_tile(rng, faulty):
    m, n, k = 256, 256, 128
    sizes = np.repeat(rng.uniform(0.5, 2, (2, 2, 1)), 128, 1)
    a, sfa = quantized(f32(activations(rng, m, k) * sizes[0]), "fp8_deepgemm_2d")
    b, sfb = quantized(f32(weights(rng, n, k) * sizes[1]), "fp8_deepgemm_2d")
    total = product(elements(a), elements(b))
    memory = np.pad(sfa[:, 0], (0, 2))  # zeros stand for what follows the scales
    for x in range(2 * m // 64):  # a swizzle of 2 folds both tiles along N into x
        tile_m, tile_n = divmod(x, 2)
        scale_m, scale_n = (x, 0) if faulty else (tile_m, tile_n)
        tile = np.s_[64 * tile_m : 64 * tile_m + 64, 128 * tile_n : 128 * tile_n + 128]
        total[tile] *= memory[scale_m * 64 // 128] * sfb[scale_n, 0]
    case = {"a": a, "sfa": sfa, "b": b, "sfb": sfb, "out": total.astype(BF16)}
    return case | {"a_scaling": "128x128", "b_scaling": "128x128"}


@reported(
    "https://github.com/flashinfer-ai/flashinfer/issues/3604",
    "A's scales are padded to 128 rows once for the whole batch, but the kernel expects that for "
    "each matrix, so the second reads them 28 rows late.",
    ids={"scale-layout"},
    operands={"a", "sfa"},
)
def batch_padded_as_one(rng, faulty):
    batch, m, n, k = 2, 100, 128, 256
    a, sfa = quantized(activations(rng, batch, m, k), "mxfp8_e4m3_rceil")
    b, sfb = quantized(weights(rng, batch, n, k), "mxfp8_e4m3_rceil")
    memory = blocked(np.concatenate(sfa)) if faulty else np.stack([*map(blocked, sfa)])
    read = np.stack([unblocked(tiles, m, k // 32) for tiles in memory.reshape(batch, -1)])
    out = product(values(a, read), values(b, sfb)).astype(BF16)
    return {"a": a, "sfa": sfa, "b": b, "sfb": sfb, "out": out}


@reported(
    "https://github.com/NVIDIA/cutlass/pull/3615",
    "Each slice of a split K counts its scales from zero, so the second takes the first one's.",
    ids={"scale-layout", "shard-boundary"},
    operands={"a", "sfa", "b", "sfb"},
)
def split_restarts_the_scales(rng, faulty):
    m, n, k, slices = 256, 256, 512, 2
    a, sfa = quantized(activations(rng, m, k), "fp8_deepgemm_2d")
    b, sfb = quantized(weights(rng, n, k), "fp8_deepgemm_2d")
    column = np.arange(k // 128) % (k // 128 // slices if faulty else k)
    out = product(values(a, sfa[:, column]), values(b, sfb[:, column])).astype(BF16)
    return {"a": a, "sfa": sfa, "b": b, "sfb": sfb, "out": out}


@reported(
    "https://github.com/ggml-org/llama.cpp/pull/21559",
    "A stand-in for the dot instruction sums other elements into each lane, so within two NVFP4 "
    "blocks every other run of four gets the other block's scale.",
    ids={"scale-layout"},
    operands={"b", "sfb"},
)
def lanes_across_two_blocks(rng, faulty):
    m, n, k = 16, 128, 256
    a = f32(activations(rng, m, k))
    b, sfb = quantized(f32(activations(rng, n, k)), "nv_ggml")
    at = np.arange(k)
    block = at // 32 * 2 + at // 4 % 2 if faulty else at // 16
    out = product(values(*quantized(a, "q8_ggml")), values(b, sfb[:, block]))
    return {"a": a, "a_recipe": "q8_ggml", "b": b, "sfb": sfb, "out": out}


# Quantizers


@reported(
    "https://github.com/sgl-project/sglang/pull/30900",
    "The limit 224 of e4m3fnuz is used for e4m3, so scales are doubled and half the range is idle.",
    ids={"recipe", "global-scale", "power-of-two"},
)
def limit_of_another_format(rng, faulty):
    x, limit = activations(rng, 32, 512), np.float32(224 if faulty else 448)
    scales = block_maxima(x, 128) / limit
    codes = to_e4m3(np.clip(f32(x) / np.repeat(scales, 128, 1), -limit, limit))
    return {"x": x, "x_codes": codes, "x_scale": scales}


@reported(
    "https://github.com/pytorch/FBGEMM/pull/2919",
    "The codes of a transposed input are stored with its strides, into a row-major buffer.",
    ids={"data-layout"},
)
def codes_with_the_inputs_strides(rng, faulty):
    m, k = 96, 256
    x = np.asfortranarray(activations(rng, m, k))
    codes, scales = to_fp8(x, k)
    memory = codes.ravel("F" if faulty else "C")
    return {"x": x, "x_codes": memory.reshape(m, k), "x_scale": scales}


@reported(
    "https://github.com/tenstorrent/tt-metal/pull/51975",
    "Subnormal elements are rounded one bit too high, which halves MXFP4 values below 1.",
    ids={"recipe"},
)
def subnormals_a_binade_low(rng, faulty):
    x = activations(rng, 64, 256)
    scales = np.exp2(np.floor(np.log2(block_maxima(x, 32))) - 2)
    y = f32(x) / np.repeat(scales, 32, 1)
    codes = to_e2m1(np.where(np.abs(y) < 1, y / 2, y) if faulty else y)
    return {"x": x, "x_codes": codes, "x_scale": scales.astype(E8M0)}


@reported(
    "https://github.com/jax-ml/jax/pull/30467",
    "The global scale goes into the block scales but not into the elements, which round to zero.",
    ids={"global-scale", "recipe"},
)
def elements_without_the_global_scale(rng, faulty):
    x = activations(rng, 64, 256)
    multiplier = np.abs(f32(x)).max() / np.float32(2688)
    scales = to_e4m3(block_maxima(x, 16) / (6 * multiplier))
    steps = f32(scales) if faulty else f32(scales) * multiplier
    codes = to_e2m1(f32(x) / np.repeat(steps, 16, 1))
    return {"x": x, "x_scale_2": multiplier, "x_codes": codes, "x_scale": scales}


# Fused quantizers and MoE layers


@reported(
    "https://github.com/vllm-project/vllm/pull/55643",
    "A fused SiLU and NVFP4 quantizer is given the reciprocal of the global scale that it needs.",
    ids={"global-scale"},
)
def gate_with_inverted_global_scale(rng, faulty):
    x = activations(rng, 32, 1024)
    gate, up = np.split(f32(x), 2, 1)
    y = (silu(gate) * up).astype(BF16)
    divisor = nvfp4_divisor(y)
    codes, scales = to_nvfp4(y, 1 / divisor if faulty else divisor)
    return {"op": "gate", "x": x, "out_global_scale": divisor, "out": codes, "out_scale": scales}


def gelu_tanh(x):
    return x / 2 * (1 + np.tanh(np.float32(np.sqrt(2 / np.pi)) * (x + 0.044715 * x**3)))


@reported(
    "https://github.com/sgl-project/sglang/pull/22928",
    "An NVFP4 MoE layer always gates with SiLU, though the model has tanh-GELU.",
    ids={"activation"},
)
def silu_for_every_model(rng, faulty):
    divisor, activation = np.float32(32), silu if faulty else gelu_tanh
    case, w1, w2 = nvfp4_expert_weights(rng, divisor)
    x, (ids, router) = activations(rng, 16, 256), routes(rng, 16, 4, 2)

    def through_nvfp4(y):
        return values(*to_nvfp4(y.astype(BF16), divisor)) / divisor

    tokens = through_nvfp4(x)
    out = moe(tokens, w1, w2, ids, router, lambda gate, up: through_nvfp4(activation(gate) * up))
    case |= {"x": x, "topk_ids": ids, "topk_weights": router, "activation": "gelu_tanh"}
    return case | {"out": out}


@reported(
    "https://github.com/vllm-project/vllm/pull/49335",
    "The tokens' MXFP8 scales stay row-major after the dispatch, and are read as 128 x 4 tiles.",
    ids={"scale-layout"},
)
def token_scales_not_swizzled(rng, faulty):
    tokens, recipe = 128, "mxfp8_e4m3_rceil"
    case, w1, w2 = expert_weights(rng, "mx_torchao_rceil")
    x, sfx = quantized(activations(rng, tokens, 256), recipe)
    ids, router = routes(rng, tokens, 4, 2)

    def between(gate, up):
        return values(*quantized((silu(gate) * up).astype(BF16), recipe))

    read = unblocked(sfx if faulty else blocked(sfx), *sfx.shape)
    out = moe(values(x, read), w1, w2, ids, router, between)
    case |= {"x": x, "sfx": sfx, "topk_ids": ids, "topk_weights": router}
    return case | {"a_recipe": recipe, "out": out}
