"""Honest kernels of the whole operations, each with the faults that can be planted in it.

A `draw_` function gives a `Subject`. Its kernel takes the name of a fault, or "" for none.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from plain import E4M3

import fpemu

from . import kernels
from .kernels import narrowed
from .products import DTYPES, Operand, draw_data

GAINS = {f"a gain of {gain}": np.float32(gain) for gain in (1.02, 0.98, 1.1)}
FACTORS = {"global-scale", "power-of-two", "fused-scale"}
ACTIVATIONS = {
    "silu": kernels.silu,
    "gelu": lambda x: x / 2 * (1 + np.float32(np.vectorize(math.erf)(x * np.float32(0.5**0.5)))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3))),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
}


@dataclass(frozen=True)
class Subject:
    title: str
    case: dict
    kernel: Callable
    """Gives the outputs by name, and the values that they stand for."""
    faults: dict
    """By name, the cause ids that are true of the fault."""


def pick(random, *choices):
    return choices[random.integers(len(choices))]


def draw_matrices(random, m, n, k, count):
    """Activations, and weights that keep the results near their size."""
    kind = pick(random, "gaussian", "gaussian", "outliers", "uniform")
    x, ws = draw_data(random, kind, m, n, k, count)
    gain = np.sqrt(np.mean((x @ ws[0].T) ** 2))
    return kind, x, [np.float32(w / gain) for w in ws]


def draw_store(random, half):
    """How a result is written: its name, and from f32 values to the outputs and their values."""
    name = pick(random, half, half, half, "f32", "fp8_vllm", "fp8_vllm_row", "mx_ct", "nv_vllm")

    def store(values):
        if name in DTYPES:
            return {"out": values.astype(DTYPES[name])}, narrowed(values, name)
        q = fpemu.quantize(np.float32(values), name, global_scale=8 if name == "nv_vllm" else None)
        return {"out": q}, fpemu.dequantize(q)

    return name, store


def draw_float_sums(random):
    """An honest way to sum FP8 codes under float scales, one for each row and each 128 of K."""
    unit = pick(random, None, None, "h100", "h100", "l4", "b200", "mi300x")
    order = pick(random, "product", "a first", "b first", "in the operands")
    backwards = random.random() < 0.3

    def sums(a, sfa, b, sfb):
        total = np.float32(0)
        for block in range(sfa.shape[1])[:: -1 if backwards else 1]:
            x, y = (codes[:, 128 * block : 128 * block + 128] for codes in (a, b))
            of_a, of_b = sfa[:, block, None], sfb[:, block, None]
            if order == "in the operands":
                total = total + (x.astype(np.float32) * of_a) @ (y.astype(np.float32) * of_b).T
                continue
            part = fpemu.emulate(x, y, unit=unit) if unit else kernels.sgemm(Operand(x), Operand(y))
            first, second = {"product": (1, of_a * of_b.T), "a first": (of_a, of_b.T)}.get(
                order, (of_b.T, of_a)
            )
            total = total + part * first * second
        return total

    return sums, f"{unit} {order}{' backwards' * backwards}"


def by_row(q):
    """The scales of a block-FP8 matrix, repeated so that each row has its own."""
    return (
        q.scales if len(q.scales) == len(q.codes) else np.repeat(q.scales, 128, 0)[: len(q.codes)]
    )


def without_block(codes, row=slice(None)):
    codes = codes.copy()
    codes[row, 16:32] = 0
    return codes


def draw_block_gemm(random):
    """Block FP8: one product, or groups of rows by their offsets."""
    groups = pick(random, 1, 1, 3)
    m, n, k = pick(random, 4, 16, 33), pick(random, 128, 160, 256), pick(random, 256, 448, 1024)
    kind, x, ws = draw_matrices(random, m, n, k, groups)
    a = fpemu.quantize(x, pick(random, "fp8_vllm", "fp8_deepgemm_pow2"))
    recipe = pick(random, "fp8_deepgemm_2d", "fp8_deepgemm_2d", "fp8_deepgemm")
    bs = [fpemu.quantize(w, recipe) for w in ws]
    (sums, way), out = draw_float_sums(random), pick(random, "bf16", "bf16", "f32")
    ends = np.sort(np.append(random.integers(0, m + 1, groups - 1), m))
    owners = np.searchsorted(ends, np.arange(m), "right")

    def kernel(fault):
        codes = without_block(a.codes) if fault == "16 of K lost" else a.codes
        sfa = np.roll(a.scales, fault == "the next block's scales", 1)
        each = np.stack([sums(codes, sfa, b.codes, by_row(b)) for b in bs])
        taken = owners.copy()
        taken[m // 2] = (taken[m // 2] + (fault == "a row in the wrong group")) % groups
        values = each[taken, np.arange(m)] * GAINS.get(fault, 1)
        return {"out": values.astype(DTYPES[out])}, narrowed(values, out)

    case = {"a": a.codes, "sfa": a.scales, "b": bs[0].codes, "sfb": bs[0].scales}
    faults = dict.fromkeys(GAINS, FACTORS)
    faults |= {"16 of K lost": {"k-range"}, "the next block's scales": {"scale-layout"}}
    if groups > 1:
        case["b"], case["sfb"] = np.stack([b.codes for b in bs]), np.stack([b.scales for b in bs])
        case["offsets"], faults["a row in the wrong group"] = ends, {"unwritten", "data-layout"}
    return Subject(f"{kind} block FP8 {groups}x{m}x{n}x{k} to {out}, {way}", case, kernel, faults)


def draw_fused_gemm(random):
    """A product that is activated or gated, and perhaps quantized."""
    m, n, k = pick(random, 4, 16, 33), pick(random, 128, 256), pick(random, 128, 512, 1024)
    form = pick(random, "plain", "activated", "gated")
    kind, x, (w,) = draw_matrices(random, m, n * (1 + (form == "gated")), k, 1)
    a, b = (Operand(matrix.astype(DTYPES["bf16"])) for matrix in (x, w))
    order = pick(random, "forwards", "backwards", "split unevenly")
    unit, name = pick(random, None, "h100", "a100", "b200"), pick(random, *ACTIVATIONS)
    stored, store = draw_store(random, "bf16")

    def kernel(fault):
        own = a.zeroed(np.s_[:, 16:32]) if fault == "16 of K lost" else a
        values = kernels.on_unit(unit, order, own, b) if unit else kernels.sgemm(own, b)
        activation = ACTIVATIONS[other_than(name) if fault == "another activation" else name]
        if form == "gated":
            values = activation(values[:, :n]) * values[:, n:]
        return store((activation(values) if form == "activated" else values) * GAINS.get(fault, 1))

    case = {"a": a.codes, "b": b.codes, "gate_order": "gate_first" if form == "gated" else None}
    faults = dict.fromkeys(GAINS, FACTORS) | {"16 of K lost": {"k-range"}}
    if form != "plain":
        case["activation"], faults["another activation"] = name, {"activation"}
    title = f"{kind} {form} {name} {m}x{n}x{k} to {stored}, {unit} {order}"
    return Subject(title, case, kernel, faults)


def other_than(activation):
    return "gelu" if activation == "silu" else "silu"


def draw_rounder(random, half, *points):
    """Some of the points, and a function that rounds a value to 16 bits at those."""
    chosen = [point for point in points if random.random() < 0.5]
    return chosen, lambda point, values: narrowed(values, half) if point in chosen else values


def draw_gate(random):
    m, n, half = pick(random, 1, 8, 33), pick(random, 128, 384), pick(random, "bf16", "bf16", "f16")
    kind, x, _ = draw_matrices(random, m, 1, 2 * n, 1)
    x, name = x.astype(DTYPES[half]), pick(random, "silu", *ACTIVATIONS)
    stored, store = draw_store(random, half)
    points, rounded = draw_rounder(random, half, "activation", "result")
    by_tanh = name == "silu" and random.random() < 0.3

    def kernel(fault):
        gate, up = np.split(x.astype(np.float32), 2, 1)[:: -1 if fault == "exchanged" else 1]
        activation = kernels.silu_by_tanh if by_tanh else ACTIVATIONS[name]
        if fault == "another activation":
            activation = ACTIVATIONS[other_than(name)]
        values = rounded("activation", activation(gate)) * up * GAINS.get(fault, 1)
        values[-1, -16:] *= fault != "a lost block"
        return store(rounded("result", values))

    faults = dict.fromkeys(GAINS, FACTORS) | {"a lost block": {"unwritten"}}
    faults |= {"exchanged": {"gate-up"}, "another activation": {"activation"}}
    title = f"{kind} gate {name} {half} {m}x{n} to {stored}, {points}, by_tanh={by_tanh}"
    return Subject(title, {"op": "gate", "x": x, "activation": name}, kernel, faults)


def draw_norm(random):
    m, n, half = pick(random, 1, 8, 33), pick(random, 128, 1152), pick(random, "bf16", "f16")
    kind, x, _ = draw_matrices(random, 2 * m, 1, n, 1)
    x, residual = np.split(x.astype(DTYPES[half]), 2)
    weight = (1 + random.standard_normal(n) / 4).astype(DTYPES[half])
    case = {"x": x, "weight": weight, "eps": 1e-6, "residual": pick(random, None, residual)}
    stored, store = draw_store(random, half)
    points, rounded = draw_rounder(random, half, "residual", "normalized", "result")
    in_order = random.random() < 0.3

    def kernel(fault):
        values = x.astype(np.float32)
        if case["residual"] is not None and fault != "no residual":
            values = rounded("residual", values + residual.astype(np.float32))
        squares = (values**2)[:, 16 * (fault == "16 squares lost") :]
        total = squares.cumsum(1)[:, -1:] if in_order else squares.sum(1, keepdims=True)
        values = rounded("normalized", values / np.sqrt(total / n + np.float32(1e-6)))
        values = values * (weight.astype(np.float32) + (fault == "1 + weight"))
        return store(rounded("result", values * GAINS.get(fault, 1)))

    faults = dict.fromkeys(GAINS, FACTORS) | {"1 + weight": {"norm-weight"}}
    faults["16 squares lost"] = {"k-range"}
    if case["residual"] is not None:
        faults["no residual"] = {"residual"}
    title = f"{kind} rmsnorm {half} {m}x{n} to {stored}, {points}, in_order={in_order}"
    return Subject(title, case, kernel, faults)


def draw_quantizer(random):
    """FP8 under f32 scales, by the two ways in which libraries apply a scale."""
    m, n, block = pick(random, 1, 8, 33), pick(random, 256, 512), pick(random, 128, None)
    kind, x, _ = draw_matrices(random, m, 1, n, 1)
    x, inverts = x.astype(DTYPES["bf16"]), block and random.random() < 0.5

    def kernel(fault):
        blocks = x.astype(np.float32).reshape(m, -1, block or n)
        seen = blocks[..., : 64 if fault == "the maximum of 64" else None]
        scales = np.abs(seen).max(2, keepdims=True) / np.float32(448)
        scaled = (blocks * (1 / scales) if inverts else blocks / scales) * GAINS.get(fault, 1)
        if fault == "a truncating cast":
            scaled = (scaled.view(np.uint32) >> 20 << 20).view(np.float32)
        codes = np.clip(scaled, -448, 448).astype(E4M3)
        values = (codes.astype(np.float32) * scales).reshape(m, n)
        return {"x_codes": codes.reshape(m, n), "x_scale": scales[..., 0]}, values

    faults = {name: {"recipe"} for name in [*GAINS, "the maximum of 64", "a truncating cast"]}
    return Subject(f"{kind} quantizer {m}x{n} by {block}, {inverts=}", {"x": x}, kernel, faults)
