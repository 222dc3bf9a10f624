"""The diagnosis of mistakes that callers make with vLLM's kernels and torchao's quantizers."""

from collections.abc import Callable
from typing import Any

import pytest
import torch
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, nvfp4_quantize
from torchao.prototype.mx_formats.utils import from_blocked, to_blocked
from vllm_kernels import FP8, GROUP, block_gemm, group_quantizer, moe

import fpemu

Case = dict[str, Any]
M, N, K = 72, 384, 640


def floats(*shape: int) -> torch.Tensor:
    """Rows and stretches of different sizes, with outliers."""
    x = torch.randn(*shape) * torch.rand(*shape[:-1], 1).add(0.5) * torch.rand(shape[-1]).add(0.5)
    return (x * torch.where(torch.rand(*shape) < 0.01, 8, 1)).half()


def in_tiles(w: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    tiles = w.float().unflatten(-1, (-1, GROUP)).unflatten(-3, (-1, GROUP))
    scales = tiles.abs().amax((-1, -3), keepdim=True) / 448
    return (tiles / scales).to(FP8).view(w.shape), scales.squeeze(-1).squeeze(-2)


def column_major(x: torch.Tensor) -> torch.Tensor:
    return x.mT.contiguous().mT


def of_gemm(mistakes: Callable[[Case], Case]) -> Case:
    case: Case = {}
    case["a"], case["sfa"] = group_quantizer(floats(M, K))
    case["b"], case["sfb"] = in_tiles(floats(N, K))
    return case | {"out": block_gemm(case, **mistakes(case))}


def of_quantizer(**mistakes: Any) -> Case:
    x = floats(M, K)
    codes, scales = group_quantizer(x, **mistakes)
    return {"x": x, "x_codes": codes, "x_scale": scales, "sfa_layout": "linear"}


def of_moe(mistakes: Callable[[Case], Case]) -> Case:
    tokens, experts, hidden, inner = 6, 4, 384, 256
    weights, ids = torch.randn(tokens, experts).softmax(-1).topk(2)
    case: Case = {"x": floats(tokens, hidden), "topk_weights": weights, "topk_ids": ids.int()}
    case["w1"], case["sfw1"] = in_tiles(floats(experts, 2 * inner, hidden) / 20)
    case["w2"], case["sfw2"] = in_tiles(floats(experts, hidden, inner) / 16)
    return case | {"out": moe(case, **mistakes(case)), "a_recipe": "fp8_vllm"}


def of_nvfp4(mistake: Callable[[Case], Case]) -> Case:
    """torchao's own decoding and product, of operands that a caller has prepared wrongly."""
    case: Case = {}
    for name, rows in (("a", 128), ("b", 256)):
        case[f"sf{name}"], case[name] = nvfp4_quantize(floats(rows, 512).float())
    seen = case | mistake(case)
    a, b = (
        NVFP4Tensor(seen[name], seen[f"sf{name}"], 16, torch.float32).dequantize() for name in "ab"
    )
    return case | {"out": (a @ b.T).bfloat16()}


def of_nv_quantizer(power: int = 1, swizzles: int = 1) -> Case:
    x = floats(256, 512).bfloat16()
    multiplier = x.float().abs().amax() / (448 * 6)
    scales, codes = nvfp4_quantize(x, per_tensor_scale=multiplier**power)
    for _ in range(swizzles):
        scales = to_blocked(scales).view(scales.shape)
    case = {"x": x, "x_codes": codes, "x_scale": scales, "x_scale_2": multiplier}
    return case | {"sfa_layout": "blocked_128x4"}


def of_mx_quantizer(block: int = 32) -> Case:
    x = floats(128, 512).bfloat16()
    scales, codes = to_mx(x, FP8, block)
    return {"x": x, "x_codes": codes, "x_scale": scales.repeat_interleave(block // 32, -1)}


RIGHT: dict[str, Callable[[], Case]] = {
    "gemm": lambda: of_gemm(lambda _: {}),
    "quantizer": of_quantizer,
    "moe": lambda: of_moe(lambda _: {}),
    "nvfp4": lambda: of_nvfp4(lambda _: {}),
    "nv quantizer": of_nv_quantizer,
    "mx quantizer": of_mx_quantizer,
}

# Each with the id of its cause, and the tensor to blame if there is one.
MISTAKES: dict[str, tuple[str, str | None, Callable[[], Case]]] = {
    "gemm: column-major scales of A": (
        "scale-layout",
        "sfa",
        lambda: of_gemm(lambda c: {"As": column_major(c["sfa"])}),
    ),
    "gemm: scales of B transposed": (
        "scale-layout",
        "sfb",
        lambda: of_gemm(lambda _: {"stride_Bs_n": 1, "stride_Bs_k": N // GROUP}),
    ),
    "gemm: a tile of K over two groups": (
        "scale-layout",
        None,
        lambda: of_gemm(lambda _: {"BLOCK_SIZE_K": 256}),
    ),
    "gemm: groups of 256 rows": (
        "scale-layout",
        "sfb",
        lambda: of_gemm(lambda _: {"group_n": 256}),
    ),
    "gemm: one scale for a row": (
        "scale-layout",
        "sfa",
        lambda: of_gemm(lambda _: {"stride_As_k": 0}),
    ),
    "gemm: B is K x N": (
        "data-layout",
        "b",
        lambda: of_gemm(lambda c: {"B": column_major(c["b"])}),
    ),
    "gemm: a stride of A from another shape": (
        "data-layout",
        "a",
        lambda: of_gemm(lambda _: {"stride_am": 512}),
    ),
    "gemm: column-major output": (
        "data-layout",
        "out",
        lambda: of_gemm(lambda _: {"stride_cm": 1, "stride_cn": M}),
    ),
    "gemm: a grid rounded down": ("unwritten", "out", lambda: of_gemm(lambda _: {"programs": 12})),
    "gemm: K rounded down": ("k-range", None, lambda: of_gemm(lambda _: {"K": 512})),
    "quantizer: column-major scales": (
        "scale-layout",
        None,
        lambda: of_quantizer(column_major=True),
    ),
    "quantizer: the limit of fnuz": (
        "recipe",
        None,
        lambda: of_quantizer(fp8_min=-224.0, fp8_max=224.0),
    ),
    "quantizer: a grid rounded down": ("unwritten", None, lambda: of_quantizer(programs=320)),
    "moe: router weights dropped": (
        "router-weights",
        None,
        lambda: of_moe(lambda _: {"second": {"MUL_ROUTED_WEIGHT": False}}),
    ),
    "moe: router weights in both products": (
        "router-weights",
        None,
        lambda: of_moe(lambda _: {"first": {"MUL_ROUTED_WEIGHT": True}}),
    ),
    "moe: gate and up exchanged": (
        "gate-up",
        None,
        lambda: of_moe(
            lambda c: {
                "first": {
                    "b_ptr": c["w1"].view(torch.uint8).roll(256, 1).view(FP8),
                    "b_scale_ptr": c["sfw1"].roll(2, 1),
                }
            }
        ),
    ),
    "moe: the first expert's scales": (
        "expert-index",
        "sfw2",
        lambda: of_moe(lambda _: {"second": {"stride_bse": 0}}),
    ),
    "moe: scales transposed": (
        "scale-layout",
        "sfw1",
        lambda: of_moe(lambda c: {"first": {"b_scale_ptr": column_major(c["sfw1"])}}),
    ),
    "moe: GELU for SiLU": (
        "activation",
        None,
        lambda: of_moe(lambda _: {"activation": torch.nn.functional.gelu}),
    ),
    "nvfp4: swizzled scales read as linear": (
        "scale-layout",
        "sfb",
        lambda: of_nvfp4(lambda c: {"sfb": to_blocked(c["sfb"]).view(256, -1)}),
    ),
    "nvfp4: linear scales unswizzled": (
        "scale-layout",
        "sfa",
        lambda: of_nvfp4(lambda c: {"sfa": from_blocked(c["sfa"], 128, 32)}),
    ),
    "nv quantizer: the global scale inverted": (
        "global-scale",
        None,
        lambda: of_nv_quantizer(power=-1),
    ),
    "nv quantizer: no global scale": ("global-scale", None, lambda: of_nv_quantizer(power=0)),
    "nv quantizer: swizzled twice": ("scale-layout", None, lambda: of_nv_quantizer(swizzles=2)),
    "mx quantizer: blocks of 64": ("recipe", None, lambda: of_mx_quantizer(64)),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", RIGHT)
def test_right_calls_pass(name: str, seed: int) -> None:
    torch.manual_seed(seed)
    report = fpemu.verify(**RIGHT[name]())
    assert report, report


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", MISTAKES)
def test_mistakes_are_named(name: str, seed: int) -> None:
    cause_id, tensor, make = MISTAKES[name]
    torch.manual_seed(seed)
    report = fpemu.verify(**make())
    assert report.causes and {cause.id for cause in report.causes} == {cause_id}, report
    assert report.causes[0].confirmed, report
    assert tensor in (None, report.causes[0].operand), report
