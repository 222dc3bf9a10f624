"""Faulty MoE layers and fused operations in NumPy. Each must get its cause, and its stage."""

import numpy as np
import pytest
from plain import BF16, blocked
from reports import parts
from reports.parts import f32, silu, values

import fpemu

EXPERTS, TOKENS = 4, 24
DIVISOR = np.float32(64)


def layer(family):
    random = np.random.default_rng(1)
    if family == "nvfp4":
        case = parts.nvfp4_expert_weights(random, DIVISOR)[0]
    else:
        case = parts.expert_weights(random, "fp8_deepgemm_2d")[0] | {"a_recipe": "fp8_vllm"}
        for name in ("sfw1", "sfw2"):
            case[name] = case[name] * f32(2 ** random.uniform(-1, 1, case[name].shape))
    ids, weights = parts.routes(random, TOKENS, EXPERTS, 2)
    return case | {
        "x": parts.activations(random, TOKENS, 256),
        "topk_ids": ids,
        "topk_weights": weights,
    }


def run(case, scales_h=True):
    """The layer's output for these tensors."""
    if "alpha1" in case:

        def through(y, _=True):
            return values(*parts.to_nvfp4(y.astype(BF16), DIVISOR))

    else:

        def through(y, scaled=True):
            codes, scales = parts.quantized(y.astype(BF16), "fp8_vllm")
            return values(codes, scales if scaled else np.ones_like(scales))

    w1, w2 = (
        values(case[f"w{i}"], case[f"sfw{i}"]) * case.get(f"alpha{i}", f32([1]))[:, None, None]
        for i in (1, 2)
    )
    ids, weights = case["topk_ids"], case["topk_weights"]
    return parts.moe(
        through(case["x"]), w1, w2, ids, weights, lambda g, u: through(silu(g) * u, scales_h)
    )


def with_changed(*names, change):
    return lambda case: run(
        case | {name: change(case[name].copy()) for name in names if name in case}
    )


def at(where, value):
    def change(items):
        items[where] = value(items)
        return items

    return change


def halves_exchanged(w):
    return np.roll(w, w.shape[1] // 2, 1)


def misrouted(ids):
    ids[7, 0] = min(set(range(EXPERTS)) - set(ids[7]))
    return ids


ALL = ("w1", "sfw1", "alpha1", "w2", "sfw2", "alpha2")
# The kernel, the cause, the stage and words of the text.
MOE_FAULTS = {
    "gate and up": (
        with_changed("w1", "sfw1", change=halves_exchanged),
        "gate-up",
        "gate",
        "exchanges",
    ),
    "gate and up in the scales": (
        with_changed("sfw1", change=halves_exchanged),
        "gate-up",
        "first product",
        '"sfw1"',
    ),
    "gate and up in one expert": (
        with_changed("w1", "sfw1", change=at(2, lambda w: halves_exchanged(w)[2])),
        "gate-up",
        "first product",
        "experts 2",
    ),
    "next expert's w2": (
        with_changed("w2", "sfw2", change=lambda w: np.roll(w, -1, 0)),
        "expert-index",
        "second product",
        "i + 1",
    ),
    "one expert's scales": (
        with_changed("sfw1", change=at(3, lambda w: w[1])),
        "expert-index",
        "first product",
        "3",
    ),
    "experts in another order": (
        with_changed(*ALL, change=lambda w: w[[2, 0, 3, 1]]),
        "expert-index",
        "dispatch",
        "expert 0",
    ),
    "no router weights": (
        with_changed("topk_weights", change=np.ones_like),
        "router-weights",
        "combine",
        "not applied",
    ),
    "router weights twice": (
        with_changed("topk_weights", change=np.square),
        "router-weights",
        "combine",
        "twice",
    ),
    "another slot's weight": (
        with_changed("topk_weights", change=lambda w: w[:, ::-1]),
        "router-weights",
        "combine",
        "slot",
    ),
    "no router weights in a tail": (
        with_changed("topk_weights", change=at(np.s_[16:], lambda _: 1)),
        "router-weights",
        "combine",
        "only in the rows 16-23",
    ),
    "a routed factor": (
        with_changed("topk_weights", change=lambda w: 2.5 * w),
        "global-scale",
        "combine",
        "2.5",
    ),
    "a misrouted token": (
        with_changed("topk_ids", change=misrouted),
        "routing",
        "dispatch",
        "Token 7",
    ),
    "ids read by columns": (
        with_changed("topk_ids", change=lambda ids: ids.reshape(2, -1).T),
        "routing",
        "dispatch",
        "topk_ids",
    ),
    "another token": (
        with_changed("x", change=lambda x: x[np.arange(TOKENS) // 2]),
        "data-layout",
        "dispatch",
        "i / 2",
    ),
    "scales stuck along K": (
        with_changed("sfw1", change=at(np.s_[:], lambda s: s[..., :1])),
        "scale-layout",
        "first product",
        "block",
    ),
    "a tile of K lost": (
        with_changed("w2", change=at(np.s_[..., -32:], lambda _: 0)),
        "k-range",
        "second product",
        "skips the last",
    ),
}
ONLY_NVFP4 = {
    "another expert's alpha": (
        with_changed("alpha2", change=lambda x: x[[1, 0, 3, 2]]),
        "expert-index",
        "second product",
        "alpha2",
    ),
    "one expert's alpha": (
        with_changed("alpha1", change=at(2, lambda x: x[0])),
        "expert-index",
        "first product",
        "alpha1",
    ),
    "no activation scale in alpha": (
        with_changed("alpha1", change=lambda x: x * DIVISOR),
        "global-scale",
        "first product",
        "activation's global scale",
    ),
    "swizzled scales": (
        with_changed("sfw2", change=lambda s: np.stack([blocked(x) for x in s])),
        "scale-layout",
        "second product",
        "blocked_128x4",
    ),
    "FlashInfer's shuffle": (
        with_changed(
            "w1",
            "sfw1",
            change=lambda w: w.reshape(4, -1, 8, 4, w.shape[2]).swapaxes(2, 3).reshape(w.shape),
        ),
        "data-layout",
        "first product",
        "trtllm_data_32",
    ),
}
ONLY_FP8 = {
    "no scales of the intermediate": (
        lambda case: run(case, scales_h=False),
        "scale-decode",
        "requantize",
        "not applied",
    ),
    "transposed scales": (
        with_changed("sfw1", change=lambda s: s.swapaxes(1, 2)),
        "scale-layout",
        "first product",
        "transposed",
    ),
}
CASES = [
    (family, name)
    for family, own in (("nvfp4", ONLY_NVFP4), ("fp8", ONLY_FP8))
    for name in MOE_FAULTS | own
]


def expect(report, cause_id, stage, words):
    assert report.verdict == "wrong"
    assert [(x.id, x.stage, x.confirmed) for x in report.causes] == [(cause_id, stage, True)], str(
        report
    )
    assert words in report.causes[0].text, str(report)


@pytest.mark.parametrize(("family", "name"), CASES)
def test_a_fault_of_a_moe_layer(family, name):
    kernel, *right_answer = (MOE_FAULTS | ONLY_NVFP4 | ONLY_FP8)[name]
    case = layer(family)
    expect(fpemu.verify(**case, out=kernel(case)), *right_answer)


@pytest.mark.parametrize("family", ["nvfp4", "fp8"])
def test_the_right_layers_pass(family):
    case = layer(family)
    assert fpemu.verify(**case, out=run(case))


def norm(squared=slice(None), weight=lambda w: w, store=lambda y: {"out": y.astype(BF16)}):
    random = np.random.default_rng(2)
    x, w = parts.activations(random, 32, 512), f32(random.uniform(0.5, 1.5, 512)).astype(BF16)
    root = np.sqrt(np.mean(f32(x)[:, squared] ** 2, 1, keepdims=True) + 1e-6)
    return {"x": x, "weight": w, "eps": 1e-6} | store(f32(f32(x) / root * f32(weight(w))))


def fp8_result(change):
    return lambda y: dict(zip(("out", "out_scale"), change(*parts.to_fp8(y)), strict=True))


def gated_gemm(change):
    random = np.random.default_rng(3)
    a, sfa = parts.quantized(parts.activations(random, 32, 256), "mx_torchao_floor")
    b, sfb = parts.quantized(parts.weights(random, 256, 256), "mx_torchao_floor")
    gate, up = np.split(f32(parts.product(values(a, sfa), values(b, change(sfb)))), 2, 1)
    out = (silu(gate) * up).astype(BF16)
    return {"a": a, "sfa": sfa, "b": b, "sfb": sfb, "gate_order": "gate_first", "out": out}


FUSED_FAULTS = {
    "half of the squares": (lambda: norm(squared=slice(256)), "k-range", "rmsnorm", "first 256"),
    "a tile's weights": (
        lambda: norm(weight=lambda w: np.tile(w[:128], 4)),
        "norm-weight",
        "rmsnorm",
        "modulo 128",
    ),
    "rows exchanged": (
        lambda: norm(store=lambda y: {"out": y.astype(BF16)[np.arange(32) ^ 8]}),
        "data-layout",
        "store",
        "xor 8",
    ),
    "scales of another row": (
        lambda: norm(store=fp8_result(lambda codes, scales: (codes, scales[::-1]))),
        "scale-layout",
        "quantize",
        "31 - i",
    ),
    "inverse scales": (
        lambda: norm(store=fp8_result(lambda codes, scales: (codes, 1 / scales))),
        "recipe",
        "quantize",
        "inverse",
    ),
    "a gated GEMM's scales": (
        lambda: gated_gemm(lambda s: s[:, np.arange(8) // 2]),
        "scale-layout",
        "product",
        "i / 2",
    ),
}


@pytest.mark.parametrize("name", FUSED_FAULTS)
def test_a_fault_of_a_fused_operation(name):
    build, *right_answer = FUSED_FAULTS[name]
    expect(fpemu.verify(**build()), *right_answer)
