"""An honest MoE layer in each family of formats, and its faults."""

import numpy as np
from plain import unpack

import fpemu

from . import kernels
from .kernels import narrowed
from .layers import (
    FACTORS,
    GAINS,
    Subject,
    by_row,
    draw_float_sums,
    draw_matrices,
    draw_rounder,
    pick,
)
from .products import DTYPES, Operand

# The recipes of the activations and of the weights.
FAMILIES = {
    "nvfp4": ("nv_vllm", "nv_vllm"),
    "mxfp4": ("mx_aiter_even", "mx_aiter_even"),
    "mxfp8 x mxfp4": ("mxfp8_e4m3_rceil", "mx_aiter_even"),
    "block fp8": ("fp8_vllm", "fp8_deepgemm_2d"),
    "weight-only": (None, "mx_aiter_even"),
}
GLOBAL_SCALE = np.float32(4)
FAULTS = dict.fromkeys(GAINS, FACTORS) | {
    "a token in the wrong expert": {"routing"},
    "a block lost in the first GEMM": set(),
    "a block lost in the second GEMM": set(),
    "gate and up exchanged": {"gate-up"},
    "no router weights": {"router-weights"},
    "a token's last expert lost": {"routing", "router-weights", "unwritten"},
}


def draw_product(random, family):
    """From f32 activations and quantized weights to f32 results, and the way's name."""
    recipe = FAMILIES[family][0]
    float_sums, way = draw_float_sums(random)
    unit = pick(random, None, None, "h100", "b200", "mi300x")
    order = pick(random, "forwards", "forwards", "backwards", "split unevenly")

    def product(x, w, lost):
        if family == "block fp8":
            q = fpemu.quantize(x, recipe)
            q.codes[lost] = 0
            return float_sums(q.codes, q.scales, w.codes, by_row(w))
        b, a = Operand(unpack(w.codes), w.scales), Operand(x.astype(DTYPES["bf16"]))
        if recipe:
            q = fpemu.quantize(x, recipe, global_scale=GLOBAL_SCALE if w.global_form else None)
            values = fpemu.dequantize(q.codes, q.scales, q.format)
            a = Operand(values.astype(DTYPES["bf16"]))  # which holds them exactly
            a = Operand(unpack(q.codes), q.scales) if "fp4" in q.format else a
        a = a.zeroed(lost)
        sums = kernels.on_unit(unit, order, a, b) if unit else kernels.sgemm(a, b)
        return sums * alpha_of(w)

    return product, way if family == "block fp8" else f"{unit} {order}"


def alpha_of(w):
    return np.float32(w.multiplier) / GLOBAL_SCALE if w.global_form else np.float32(1)


def draw_moe(random):
    family = pick(random, *FAMILIES)
    m, count, slots = pick(random, 1, 5, 12), pick(random, 4, 6), pick(random, 1, 2, 3)
    hidden, inner = pick(random, 256, 384), pick(random, 128, 256)
    kind, x, firsts = draw_matrices(random, m, 2 * inner, hidden, count)
    seconds = draw_matrices(random, 1, hidden, inner, count)[2]
    x = narrowed(x, "bf16")
    w1, w2 = ([fpemu.quantize(w, FAMILIES[family][1]) for w in ws] for ws in (firsts, seconds))
    ids = np.stack([random.permutation(count)[:slots] for _ in range(m)])
    weights = np.float32(random.uniform(0.2, 0.9, (m, slots)))
    product, way = draw_product(random, family)
    points, rounded = draw_rounder(random, "bf16", "product", "activation", "result", "expert")
    early, atomics = random.random() < 0.2, random.random() < 0.4
    arrivals, token = random.random((m, slots, hidden)).argsort(1), random.integers(m)

    def kernel(fault):
        routes = ids.copy()
        router = np.ones_like(weights) if fault == "no router weights" else weights.copy()
        if fault == "a token in the wrong expert":
            routes[token, 0] = min(set(range(count)) - set(ids[token]))
        router[token, -1] *= fault != "a token's last expert lost"
        terms = np.zeros((m, slots, hidden), np.float32)
        for expert in np.unique(routes):
            mine = np.nonzero(routes == expert)
            lost = {
                gemm: np.s_[:, 32 : 64 if f"{gemm} GEMM" in fault and expert == ids[0, 0] else 32]
                for gemm in ("first", "second")
            }
            both = rounded("product", product(x[mine[0]], w1[expert], lost["first"]))
            gate, up = np.split(both, 2, 1)[:: -1 if "exchanged" in fault else 1]
            weight = router[mine][:, None]
            h = rounded("activation", kernels.silu(gate)) * up * (weight if early else 1)
            result = product(np.float32(rounded("result", h)), w2[expert], lost["second"])
            terms[mine] = rounded("expert", result) * (1 if early else weight)
        terms *= GAINS.get(fault, 1)
        total = np.float32(0)
        for term in (np.take_along_axis(terms, arrivals, 1) if atomics else terms).swapaxes(0, 1):
            total = narrowed(total + narrowed(term, "bf16"), "bf16") if atomics else total + term
        return {"out": total.astype(DTYPES["bf16"])}, narrowed(total, "bf16")

    case = {"x": x.astype(DTYPES["bf16"]), "topk_ids": ids, "topk_weights": weights}
    case["a_recipe"] = FAMILIES[family][0]
    for digit, ws in (("1", w1), ("2", w2)):
        case[f"w{digit}"] = np.stack([w.codes for w in ws])
        case[f"sfw{digit}"] = np.stack([w.scales for w in ws])
        if family == "nvfp4":
            case[f"alpha{digit}"] = np.array([alpha_of(w) for w in ws])
            case["x_global_scale"] = case["h_global_scale"] = GLOBAL_SCALE
    title = f"{kind} MoE {family} {m}x{hidden}x{inner}, {slots} of {count}, {way}, {points}"
    return Subject(f"{title}, {early=}, {atomics=}", case, kernel, FAULTS)
