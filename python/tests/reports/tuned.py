"""The half of the reports that work on the diagnosis may look at."""

import numpy as np
from plain import BF16, E4M3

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
    "https://github.com/ROCm/aiter/pull/2466",
    "B is a view into rows padded by 256 bytes, but the kernel steps from row to row by K.",
    ids={"data-layout"},
    operands={"b"},
)
def padded_weight_stride(rng, faulty):
    m, n, k = 32, 256, 1024
    a, sfa = quantized(activations(rng, m, k), "fp8_vllm")
    b, sfb = quantized(weights(rng, n, k), "fp8_deepgemm_2d")
    memory = np.zeros((n, k + 256), E4M3)
    memory[:, :k] = b
    read = memory.ravel()[: n * k].reshape(n, k) if faulty else b
    out = product(values(a, sfa), values(read, sfb)).astype(BF16)
    return {"a": a, "sfa": sfa, "b": memory[:, :k], "sfb": sfb, "out": out}


@reported(
    "https://github.com/ROCm/aiter/pull/4181",
    "The mask on A's ragged K counts B's packed bytes, so the second half of K = 192 is zeroed.",
    ids={"k-range"},
)
def mask_in_packed_bytes(rng, faulty):
    batch, m, n, k = 4, 8, 128, 192
    a = activations(rng, batch, m, k)
    b, sfb = quantized(weights(rng, batch, n, k), "mx_aiter_even")
    loaded = np.where(np.arange(k) < (b.shape[-1] if faulty else k), f32(a), np.float32(0))
    out = product(values(*quantized(loaded, "mx_aiter_even")), values(b, sfb)).astype(BF16)
    return {"a": a, "a_recipe": "mx_aiter_even", "b": b, "sfb": sfb, "out": out}


@reported(
    "https://github.com/ml-explore/mlx/issues/3762",
    "With fewer than 8 columns, the main loop multiplies by the scale's byte as an integer; only "
    "the loop over the last 256 of K decodes it.",
    ids={"scale-decode"},
    operands={"b", "sfb"},
)
def raw_scale_byte(rng, faulty):
    m, n, k = 4, 7, 1024
    a = activations(rng, m, k)
    b, sfb = quantized(weights(rng, n, k), "mx_torchao_rceil")
    scales = f32(sfb)
    if faulty:
        main_loop = np.s_[:, : (k - 256) // 32]
        scales[main_loop] = sfb.view(np.uint8)[main_loop]
    return {"a": a, "b": b, "sfb": sfb, "out": product(a, values(b, scales)).astype(BF16)}


@reported(
    "https://github.com/sgl-project/sglang/pull/20819",
    "The scales' step for a tile of 64 is 64 // 128 = 0, so all of K gets the first scales.",
    ids={"scale-layout"},
    operands={"a", "sfa", "b", "sfb"},
)
def scale_step_of_zero(rng, faulty):
    m, n, k, tile = 32, 256, 1024, 64
    a, sfa = quantized(activations(rng, m, k), "fp8_vllm")
    b, sfb = quantized(weights(rng, n, k), "fp8_deepgemm_2d")
    steps = np.arange(k // tile)
    column = steps * (tile // 128) if faulty else steps * tile // 128
    out = product(values(a, sfa[:, column]), values(b, sfb[:, column])).astype(BF16)
    return {"a": a, "sfa": sfa, "b": b, "sfb": sfb, "out": out}


@reported(
    "https://github.com/ROCm/FlyDSL/pull/932",
    "In a grouped GEMM, tile i of 16 rows takes the first half of A's i-th chunk of 32 rows of "
    "scales, and later tiles find zeros past the end.",
    ids={"scale-layout"},
    operands={"a", "sfa"},
)
def scale_chunk_by_tile_number(rng, faulty):
    sizes, n, k = [32, 16, 48, 32], 128, 512
    m, owners = sum(sizes), np.repeat(np.arange(len(sizes)), sizes)
    a, sfa = quantized(activations(rng, m, k), "mxfp8_e4m3_rceil")
    b, sfb = quantized(weights(rng, len(sizes), n, k), "mx_aiter_even")
    memory = np.pad(sfa.view(np.uint8), [(0, m), (0, 0)]).view(sfa.dtype)
    rows = np.arange(m)
    read = memory[rows // 16 * 32 + rows % 16 if faulty else rows]
    out = product(values(a, read), values(b, sfb))[owners, rows].astype(BF16)
    return {"a": a, "sfa": sfa, "b": b, "sfb": sfb, "offsets": np.cumsum(sizes), "out": out}


@reported(
    "https://github.com/pytorch/FBGEMM/issues/6159",
    "The total is kept in units of the current block's scales, and a short last block never "
    "converts it back; with one tile of scales, that is one factor on the whole output.",
    ids={"global-scale", "scale-decode"},
)
def last_rescale_skipped(rng, faulty):
    m, n, k, block = 256, 256, 640, 256
    blocks = [np.s_[:, start : start + block] for start in range(0, k, block)]

    def by_tiles(x):
        scales = f32([[np.abs(f32(x[part])).max() / 448 for part in blocks]])
        return to_e4m3(f32(x) / np.repeat(scales, block, 1)[:, :k]), scales

    (a, sfa), (b, sfb) = by_tiles(activations(rng, m, k)), by_tiles(weights(rng, n, k))
    units, total = np.append(sfa * sfb, np.float32(1)), np.float32(0)
    for i, part in enumerate(blocks):
        total = total + product(elements(a[part]), elements(b[part]))
        if not faulty or part[1].stop <= k:
            total = total * (units[i] / units[i + 1])
    return {"a": a, "sfa": sfa, "b": b, "sfb": sfb, "out": total.astype(BF16)}


# Quantizers


@reported(
    "https://github.com/huggingface/transformers/pull/42775",
    "Under a static scale nothing clamps before the cast, so values beyond the range become NaN.",
    ids={"recipe"},
)
def cast_without_clamp(rng, faulty):
    x, scale = activations(rng, 32, 512), np.float32(4.5 / 448)
    y = f32(x) / scale
    codes = y.astype(E4M3) if faulty else to_e4m3(y)
    return {"x": x, "x_codes": codes, "x_scale": f32([scale]), "a_recipe": "fp8_static"}


@reported(
    "https://github.com/ml-explore/mlx/pull/3934",
    "The halves of a SIMD group are told apart by the index in the grid, so after the first 32 "
    "elements each two NVFP4 blocks share one maximum.",
    ids={"recipe"},
)
def maximum_of_two_blocks(rng, faulty):
    x = weights(rng, 64, 256)
    maxima = block_maxima(x, 16)
    if faulty:
        pairs = maxima.reshape(-1, 2)
        pairs[1:] = pairs[1:].max(1, keepdims=True)
    scales = to_e4m3(maxima / np.float32(6))
    codes = to_e2m1(f32(x) * np.repeat(1 / f32(scales), 16, 1))
    return {"x": x, "x_codes": codes, "x_scale": scales}


@reported(
    "https://github.com/pytorch/ao/pull/4900",
    "Both strides of the codes are 1, so each goes to offset row + column; the rows overwrite "
    "each other, most of the buffer stays as it was, and the scales are right.",
    ids={"data-layout", "unwritten"},
)
def codes_at_row_plus_column(rng, faulty):
    m, k = 64, 512
    x = activations(rng, m, k)
    codes, scales = to_fp8(x)
    memory, stride = np.zeros(m * k, E4M3), 1 if faulty else k
    for row in range(m):
        memory[row * stride : row * stride + k] = codes[row]
    return {"x": x, "x_codes": memory.reshape(m, k), "x_scale": scales}


@reported(
    "https://github.com/vllm-project/vllm/pull/35210",
    "Threads of 8 elements are counted as if each had 16, so the second half of every row gets "
    "neither codes nor scales.",
    ids={"unwritten"},
)
def too_few_threads_in_a_row(rng, faulty):
    m, k = 48, 512
    x = activations(rng, m, k)
    divisor = nvfp4_divisor(x)
    done = 8 * (k // 16 if faulty else k // 8)
    # The buffers come from an allocator that does not clear them.
    codes = rng.integers(0, 256, (m, k // 2), np.uint8)
    scales = rng.integers(0, 256, (m, k // 16), np.uint8).view(E4M3)
    codes[:, : done // 2], scales[:, : done // 16] = to_nvfp4(x[:, :done], divisor)
    return {"x": x, "x_global_scale": divisor, "x_codes": codes, "x_scale": scales}


@reported(
    "https://github.com/sgl-project/sglang/pull/37140",
    "A software cast takes e4m3's top exponent for an overflow, so everything from 256 up is "
    "stored as 448; it also rounds ties away from zero.",
    ids={"recipe"},
)
def top_binade_saturates(rng, faulty):
    x = activations(rng, 32, 512)
    codes, scales = to_fp8(x)
    if faulty:
        y = f32(x) / np.repeat(scales, 128, 1)
        step = np.exp2(np.maximum(np.floor(np.log2(np.abs(y))), -6) - 3)
        size = np.floor(np.abs(y) / step + 0.5) * step
        codes = np.copysign(np.where(size >= 256, 448, size), y).astype(E4M3)
    return {"x": x, "x_codes": codes, "x_scale": scales}


# Fused quantizers and MoE layers


def normalized(x, eps):
    return x / np.sqrt(np.mean(x * x, 1, keepdims=True) + np.float32(eps))


@reported(
    "https://github.com/vllm-project/vllm/issues/48324",
    "A fused add, RMSNorm and FP8 cast gets f32 weights, and reads their bytes as bf16.",
    ids={"norm-weight"},
)
def norm_weight_of_another_dtype(rng, faulty):
    m, n, eps, scale = 16, 1024, 1e-6, np.float32(6 / 448)
    x, residual = activations(rng, m, n), activations(rng, m, n)
    weight = 1 + f32((rng.standard_normal(n) / 4).astype(BF16))
    total = f32(x) + f32(residual)
    y = normalized(total, eps) * (f32(weight.view(BF16)[:n]) if faulty else weight)
    case = {"x": x, "residual": residual, "weight": weight, "eps": eps}
    case |= {"out_recipe": "fp8_static", "out_scale": f32([scale])}
    return case | {"out": to_e4m3(y * (1 / scale)), "residual_out": total.astype(BF16)}


@reported(
    "https://github.com/ROCm/aiter/pull/4506",
    "A fused RMSNorm writes its FP8 scales column by column, and returns them viewed as rows.",
    ids={"scale-layout"},
)
def scales_viewed_not_transposed(rng, faulty):
    m, n, eps = 24, 1024, 1e-6
    x, weight = activations(rng, m, n), (1 + rng.standard_normal(n) / 4).astype(BF16)
    codes, scales = to_fp8(normalized(f32(x), eps) * f32(weight))
    memory = np.ascontiguousarray(scales.T)
    returned = memory.reshape(scales.shape) if faulty else memory.T
    case = {"x": x, "weight": weight, "eps": eps, "out_scale_layout": "linear"}
    return case | {"out": codes, "out_scale": returned}


@reported(
    "https://github.com/vllm-project/vllm/pull/43694",
    "The router's weights belong on the input, and the experts' sum applies them once more.",
    ids={"router-weights"},
)
def router_weights_twice(rng, faulty):
    divisor = np.float32(64)
    case, w1, w2 = nvfp4_expert_weights(rng, divisor)
    x, (ids, router) = activations(rng, 16, 256), routes(rng, 16, 4, 1)

    def through_nvfp4(y):
        return values(*to_nvfp4(y.astype(BF16), divisor)) / divisor

    tokens = through_nvfp4(x * router.astype(BF16))
    again = router if faulty else np.ones_like(router)
    out = moe(tokens, w1, w2, ids, again, lambda gate, up: through_nvfp4(silu(gate) * up))
    case |= {"x": x, "topk_ids": ids, "topk_weights": router, "router_in": "input"}
    return case | {"out": out}


@reported(
    "https://github.com/vllm-project/vllm-gaudi/pull/1796",
    "Global expert ids index the local list, so on rank 1 every token of its own falls outside "
    "that list and is dropped.",
    ids={"routing", "expert-index", "unwritten"},
)
def global_ids_in_a_local_list(rng, faulty):
    case, w1, w2 = expert_weights(rng, "fp8_deepgemm_2d", experts=2)
    x, (ids, router) = activations(rng, 24, 256), routes(rng, 24, 8, 2)
    expert_map = np.array([-1, -1, 0, 1, -1, -1, -1, -1], np.int32)

    def through_fp8(y):
        return values(*quantized(y.astype(BF16), "fp8_vllm"))

    places = np.where(expert_map[ids] >= 0, ids, -1) if faulty else expert_map[ids]
    out = moe(through_fp8(x), w1, w2, places, router, lambda gate, up: through_fp8(silu(gate) * up))
    case |= {"x": x, "topk_ids": ids, "topk_weights": router, "expert_map": expert_map}
    return case | {"a_recipe": "fp8_vllm", "out": out}
