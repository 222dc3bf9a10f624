"""Honest kernels, and the 16-bit steps and faults that are planted in them.

A way of summing takes two operands and gives their f32 sums, with no per-tensor scale.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from plain import BF16

import fpemu

from .products import DTYPES


def sgemm(a, b):
    return a.values() @ b.values().T


def dgemm(a, b):
    return np.float32(a.values().astype(float) @ b.values().astype(float).T)


def dequantizing(a, b):
    """The per-tensor scales go into f32 operands. They are taken out again for the epilogue."""
    factors = (1 if a.factor is None else a.factor) * (1 if b.factor is None else b.factor.T)
    return np.float32((a.dequantized() @ b.dequantized().T).astype(float) / factors)


def tiles_backwards(a, b):
    x, y = a.values(), b.values()
    return sum(x[:, k : k + 32] @ y[:, k : k + 32].T for k in range(0, x.shape[1], 32)[::-1])


def one_by_one(a, b):
    y = b.values()
    return np.stack([np.cumsum(row * y, 1, np.float32)[:, -1] for row in a.values()])


def on_unit(unit, order, a, b, **settings):
    k = a.codes.shape[1]
    blocks = np.arange(k).reshape(-1, 32)
    cut = len(blocks) * 3 // 8
    parts = {
        "forwards": [blocks],
        "backwards": [blocks[::-1]],
        "staggered": [np.roll(blocks, cut, 0)],
        "split unevenly": [blocks[:cut], blocks[cut:]],
    }[order]
    return sum(
        fpemu.emulate(
            **a.along(part.ravel()).tensors("a"),
            **b.along(part.ravel()).tensors("b"),
            unit=unit,
            out_dtype="f32",
            **settings,
        )
        for part in parts
        if part.size
    )


def draw_sums(random, product):
    """An honest way of summing, and its name."""
    if product.format == "f32" or random.random() < 0.45:
        sums = random.choice([sgemm, sgemm, dgemm, dequantizing, tiles_backwards, one_by_one])
        return sums, sums.__name__
    fp8 = product.format.startswith("e4m3")
    units = ["h100", "h100", "l4", "b200"] if fp8 else ["h100", "a100", "b200", "b200", "mi300x"]
    unit = str(random.choice(units))
    order = str(random.choice(["forwards", "forwards", "backwards", "staggered", "split unevenly"]))
    k_slice = 128 if fp8 and random.random() < 0.6 else None
    return partial(on_unit, unit, order, k_slice=k_slice), f"{unit} {order}, k_slice={k_slice}"


def silu(x):
    return x / (1 + np.exp(-x))


def silu_by_tanh(x):
    return x / 2 * np.tanh(x / 2) + x / 2


def scaled(product, b, total):
    """Row by row and then column by column, which is not quite the product of the two."""
    total = total if product.a.factor is None else total * product.a.factor
    return total if b.factor is None else total * b.factor.T


def finish(product, results, activation=silu):
    """From each branch's scaled sums to the f32 output."""
    value = results[0] if len(results) == 1 else activation(results[0]) * results[1]
    return value if product.bias is None else value + product.bias.astype(np.float32)


def run(product, sums, activation=silu):
    return finish(product, [scaled(product, b, sums(product.a, b)) for b in product.bs], activation)


def exact(product):
    x = product.a.values().astype(float)
    return finish(product, [scaled(product, b, x @ b.values().astype(float).T) for b in product.bs])


def narrowed(x, name):
    return np.asarray(x).astype(DTYPES[name]).astype(np.float32)


def to_tf32(x, nudge):
    return ((x.view(np.uint32) + np.uint32(nudge)) & np.uint32(0xFFFFE000)).view(np.float32)


def losses(random, product, sums):
    """The 16-bit steps that suit the product: by name, their cause ids and the kernel's output."""
    a, bs, half = product.a, product.bs, "f16" if product.out == "f16" else "bf16"
    to_half = partial(narrowed, name=half)
    has_alpha = product.alpha(bs[0]) is not None
    found = {}

    def each(branch):
        return lambda: finish(product, [branch(b) for b in bs])

    def split(b, parts, atomics):
        pieces = np.array_split(np.arange(product.k).reshape(-1, 32), min(parts, product.k // 32))
        results = [sgemm(a.along(k.ravel()), b.along(k.ravel())) for k in pieces]
        results = np.stack([to_half(scaled(product, b, result)) for result in results])
        if not atomics:
            return results.sum(0)
        total = 0
        for result in random.permuted(results, axis=0):
            total = to_half(total + result)
        return total

    if product.bias is not None:
        found["a cast before the bias"] = (
            {"intermediate-rounding", "narrow-partials"},
            each(lambda b: to_half(scaled(product, b, sums(a, b)))),
        )
    if has_alpha:
        # In f16, Marlin keeps both in range by a power of two.
        keep = to_half if half == "bf16" else partial(to_tf32, nudge=0x1000)
        found["a cast, then a 16-bit alpha"] = (
            {"narrow-partials", "alpha-rounding", "intermediate-rounding"},
            each(lambda b: keep(sums(a, b)) * keep(product.alpha(b))),
        )
        if product.format in ("nvfp4", "w4a16") and half == "bf16":
            of_a = 1 if a.factor is None else a.factor
            found["alpha in bf16 weights"] = (
                {"operand-rounding"},
                each(lambda b: a.values() @ to_half(b.values() * (b.factor * of_a)).T),
            )
        found["both operands dequantized to 16 bits"] = (
            {"operand-rounding"},
            each(lambda b: to_half(a.dequantized()) @ to_half(b.dequantized()).T),
        )
    if product.out != "f32" and len(bs) == 1:
        parts = int(random.choice([2, 4, 8, 16]))
        for atomics in (False, True):
            found[f"split-K {parts} in 16 bits, atomics={atomics}"] = (
                {"narrow-partials"},
                each(partial(split, parts=parts, atomics=atomics)),
            )
    if product.out == "bf16":
        found["a truncating cast"] = (
            {"output-rounding"},
            lambda: (run(product, sums).view(np.uint32) >> 16).astype(np.uint16).view(BF16),
        )
    if len(bs) == 2:

        def eager():
            gate, up = (to_half(scaled(product, b, sums(a, b))) for b in bs)
            return to_half(to_half(silu(gate)) * up)

        def compiled():
            gate, up = (scaled(product, b, sums(a, b)) for b in bs)
            return silu(to_half(gate)) * up if product.k % 256 else silu(gate) * to_half(up)

        found["compiled SwiGLU"] = ({"intermediate-rounding"}, compiled)
        found["eager SwiGLU"] = (
            {"intermediate-rounding", "narrow-partials", "output-rounding"},
            eager,
        )
    if product.format == "f32":
        for name, nudge in (("truncated", 0), ("rounded", 0x1000)):
            found[f"TF32, {name}"] = (
                {"operand-rounding"},
                each(lambda b, up=nudge: to_tf32(a.values(), up) @ to_tf32(b.values(), up).T),
            )
    return found


def faults(random, product, sums):
    """By name, the cause ids that are true of the fault and the kernel's output."""
    k, rows = product.k, len(product.a.codes)
    gain = np.float32(random.choice([1.02, 0.98, 1.01, 0.99, 1.005, 0.997, 1.1, 2, 0.5]))
    first = int(random.integers(k // 16)) * 16
    row, one = int(random.integers(rows)), int(random.integers(k))
    factors = {"global-scale", "power-of-two", "fused-scale"}

    def without(where):
        return lambda: run(replace(product, a=product.a.zeroed(where)), sums)

    def changed(change):
        def kernel():
            out = run(product, sums)
            change(out, np.sqrt(np.mean(out.astype(float) ** 2)))
            return out

        return kernel

    def times_gain():
        results = [scaled(product, b, sums(product.a, b)) for b in product.bs]
        return finish(product, [*results[:-1], results[-1] * gain])

    def add_noise(out, size):
        out += np.float32(0.03 * size) * random.standard_normal(out.shape, np.float32)

    def nudge(out, size):
        out[row, 5] += 0.05 * size

    def shift(out, size):
        out += np.float32(0.01 * size)

    found = {
        f"a gain of {gain:g}": (factors, times_gain),
        f"k = {one} lost": ({"k-range"}, without(np.s_[:, one])),
        "the last k lost": ({"k-range"}, without(np.s_[:, -1])),
        f"16 of K lost from {first}": ({"k-range"}, without(np.s_[:, first : first + 16])),
        "the last 32 of K lost": ({"k-range"}, without(np.s_[:, -32:])),
        f"row {row} loses 16 of K": ({"k-range"}, without(np.s_[row, first : first + 16])),
        "a tile of zeros": ({"unwritten"}, changed(lambda out, _: out[-16:, -16:].fill(0))),
        "a last row of NaN": ({"unwritten"}, changed(lambda out, _: out[-1].fill(np.nan))),
        "noise of 3%": (set(), changed(add_noise)),
        "one output off by 5%": (set(), changed(nudge)),
        "an offset of 1%": (set(), changed(shift)),
    }
    if product.bs[0].scales is not None:
        scales = product.bs[0].scales.copy()
        scales.view(np.uint8)[7, first // 32] -= 1
        wrong = replace(product, bs=(replace(product.bs[0], scales=scales), *product.bs[1:]))
        found["one scale a step too small"] = (set(), lambda: run(wrong, sums))
    return found
