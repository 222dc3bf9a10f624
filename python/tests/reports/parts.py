"""Random tensors, and the steps of a right kernel."""

import ml_dtypes
import numpy as np
from plain import BF16, E2M1, E4M3, unpack

import fpemu


def f32(x):
    return np.asarray(x).astype(np.float32)


def activations(rng, *shape):
    """Normal values in bf16, with rows of unequal size."""
    return (rng.standard_normal(shape) * rng.uniform(0.5, 2, (*shape[:-1], 1))).astype(BF16)


def weights(rng, *shape):
    """Values in bf16 that keep a product near the size of its activations."""
    return (f32(activations(rng, *shape)) / np.sqrt(shape[-1])).astype(BF16)


def quantized(x, recipe):
    """The codes and scales of a matrix, or of each in a stack."""
    if x.ndim > 2:
        each = [quantized(matrix, recipe) for matrix in x]
        return tuple(np.stack(part) for part in zip(*each, strict=True))
    q = fpemu.quantize(x, recipe)
    return q.codes, q.scales


def elements(codes):
    """The values of packed FP4 or of FP8, without their scales."""
    return E2M1[unpack(codes)] if codes.dtype == np.uint8 else codes.astype(np.float64)


def values(codes, scales):
    """The elements times their scales, whose tiles divide the matrix evenly."""
    x, scales = elements(codes), scales.astype(np.float64)
    for axis in (-2, -1):
        scales = np.repeat(scales, x.shape[axis] // scales.shape[axis], axis)
    return x * scales


def product(a, b):
    """A times B transposed, rounded once to f32."""
    return f32(a.astype(np.float64) @ b.astype(np.float64).swapaxes(-1, -2))


def silu(x):
    return x / (1 + np.exp(-x))


def to_e4m3(y):
    return np.clip(y, -448, 448).astype(E4M3)


def to_e2m1(y):
    """Rounds to nearest even, and packs two to a byte."""
    codes = np.clip(y, -6, 6).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4


def block_maxima(x, block):
    return np.abs(f32(x)).reshape(*x.shape[:-1], -1, block).max(-1)


def to_fp8(x, block=128):
    """Codes, and an f32 scale for each block of a row."""
    scales = block_maxima(x, block) / np.float32(448)
    return to_e4m3(f32(x) / np.repeat(scales, block, -1)), scales


def nvfp4_divisor(x):
    return np.float32(2688) / np.abs(f32(x)).max()


def to_nvfp4(x, divisor):
    """Codes and scales. An element is worth its code times its scale, over the divisor."""
    scales = to_e4m3(divisor * (block_maxima(x, 16) * np.float32(1 / 6)))
    steps = f32(scales) * (1 / divisor)
    return to_e2m1(f32(x) * np.repeat(np.where(steps == 0, 0, 1 / steps), 16, -1)), scales


def routes(rng, tokens, experts, topk):
    """Each token's experts, and their weights."""
    ids = rng.random((tokens, experts)).argsort(1)[:, :topk].astype(np.int32)
    return ids, f32(rng.uniform(0.2, 0.9, ids.shape))


def expert_weights(rng, recipe, experts=4, hidden=256, inner=128):
    """A MoE layer's weights as keywords of `verify`, and the values of both stacks."""
    w1, sfw1 = quantized(weights(rng, experts, 2 * inner, hidden), recipe)
    w2, sfw2 = quantized(weights(rng, experts, hidden, inner), recipe)
    return {"w1": w1, "sfw1": sfw1, "w2": w2, "sfw2": sfw2}, values(w1, sfw1), values(w2, sfw2)


def nvfp4_expert_weights(rng, divisor):
    """The same in NVFP4, for a layer that quantizes its activations under this divisor."""
    case = {"a_recipe": "nv_vllm", "x_global_scale": divisor, "h_global_scale": divisor}
    stacks = []
    for digit, shape in ((1, (4, 256, 256)), (2, (4, 256, 128))):
        w = weights(rng, *shape)
        divisors = f32([nvfp4_divisor(matrix) for matrix in w])
        codes, scales = to_nvfp4(w, divisors[:, None, None])
        case |= {f"w{digit}": codes, f"sfw{digit}": scales}
        case[f"alpha{digit}"] = 1 / (divisors * divisor)
        stacks.append(values(codes, scales) / divisors[:, None, None])
    return case, *stacks


def moe(x, w1, w2, ids, router, between):
    """A layer on dequantized values. `between(gate, up)` gives the second GEMM's input.

    An id that is not a place in `w1` adds nothing.
    """
    terms = np.zeros((*ids.shape, w2.shape[1]), np.float32)
    for expert in range(len(w1)):
        tokens, slots = np.nonzero(ids == expert)
        if len(tokens):
            gate, up = np.split(f32(product(x[tokens], w1[expert]).astype(BF16)), 2, 1)
            terms[tokens, slots] = product(between(gate, up), w2[expert])
    return (terms * router[..., None]).sum(1).astype(BF16)
