"""Kernels of vLLM, its triton_kernels and torchao: none may raise an alarm when simulated."""

import importlib
import sys
from collections.abc import Iterator
from typing import Any

import pytest
import torch
import vllm_kernels
from test_real_mistakes import floats, of_gemm, of_moe, of_quantizer
from torchao.prototype.blockwise_fp8_training import kernels as blockwise

import fpemu

sys.path.insert(0, str(vllm_kernels.vllm_path("third_party")))
BLACKWELLS = ["b200", "rtx5090"]


@pytest.fixture(params=["h100", *BLACKWELLS])
def card(request: pytest.FixtureRequest) -> Iterator[str]:
    torch.manual_seed(0)
    with fpemu.simulating(request.param) as run:
        yield request.param
    assert run.launches


def library(module: str) -> Any:
    return importlib.import_module(f"triton_kernels.{module}")


def matmul_ogs(x: Any, w: Any, persistent: bool, **precision: Any) -> Any:
    flags, matmul = library("matmul_ogs_details.opt_flags"), library("matmul_ogs")
    flags.reset_opt_flags_constraints()
    flags.update_opt_flags_constraints({"is_persistent": persistent, "split_k": 1})
    return matmul.matmul_ogs(x, w, None, precision_config=matmul.PrecisionConfig(**precision))


def operands(m: int, n: int, a_format: str, profile: str = "outliers") -> dict[str, Any]:
    return fpemu.generate(m, n, 512, profile=profile, a_format=a_format, arrays="torch")


@pytest.mark.parametrize("persistent", [False, True])
def test_matmul_ogs_in_bf16(card: str, persistent: bool) -> None:
    case = operands(200, 272, "bf16")
    out = matmul_ogs(case["a"], case["b"].T, persistent)
    fpemu.assert_gemm(out, **case, unit=card, require="bit-exact")


@pytest.mark.parametrize(
    ("card", "persistent"),
    [("h100", False), *((card, flag) for card in BLACKWELLS for flag in (False, True))],
    indirect=["card"],
)
def test_matmul_ogs_with_mxfp4_weights(card: str, persistent: bool) -> None:
    tensor, layout = library("tensor"), library("tensor_details.layout")
    x, w = floats(200, 512).bfloat16(), floats(256, 512).bfloat16()
    codes, scales = library("numerics_details.mxfp").downcast_to_mxfp(w, torch.uint8, axis=-1)
    data, of_data = (
        tensor.wrap_torch_tensor(codes.T, tensor.FP4),
        tensor.wrap_torch_tensor(scales.T),
    )
    if persistent:
        kind, options = layout.make_default_matmul_mxfp4_w_layout(0)
        data = tensor.convert_layout(data, kind, **options)
        kind, options = layout.make_default_matmul_mxfp4_w_scale_layout(0, 8)
        of_data = tensor.convert_layout(of_data, kind, **options)
    out = matmul_ogs(x, data, persistent, weight_scale=of_data)
    fpemu.assert_gemm(out, a=x, b=codes, sfb=scales, b_format="mxfp4")


@pytest.mark.parametrize("way", ["up", "down"])
def test_downcast_to_mxfp(card: str, way: str) -> None:
    mxfp = library("numerics_details.mxfp")
    x = (floats(256, 512) * 2.0 ** torch.randint(-140, 120, (256, 1))).bfloat16()
    mode = mxfp.DequantScaleRoundingMode[f"ROUND_{way.upper()}"]
    codes, scales = mxfp.downcast_to_mxfp(x, torch.uint8, -1, mode)
    report = fpemu.verify(x=x, x_codes=codes, x_scale=scales, a_format="mxfp4")
    assert (report.verdict, report.recipes) == ("bit-exact", [f"mx_triton_{way}_away"]), report


def test_vllms_block_fp8(card: str) -> None:
    for case in (of_quantizer(), of_gemm(lambda _: {}), of_moe(lambda _: {})):
        report = fpemu.verify(**case)
        assert report, report


def test_torchaos_block_fp8(card: str) -> None:
    x, w = floats(256, 512).bfloat16(), floats(256, 512).bfloat16()
    a, sfa = blockwise.triton_fp8_blockwise_act_quant_lhs(x)
    fpemu.assert_quantized(x, a, sfa, require="bit-exact")
    b, sfb = blockwise.torch_blockwise_scale_weight_quant(w)
    out = blockwise.triton_fp8_gemm_1x128_128x128(a, b.T, sfa, sfb.T)
    fpemu.assert_gemm(out, a=a, b=b, sfa=sfa, sfb=sfb, unit=card, require="bit-exact")


@pytest.mark.parametrize("card", BLACKWELLS, indirect=True)
@pytest.mark.parametrize("rows", [16, 128])
def test_vllms_mxfp8_linear(card: str, rows: int) -> None:
    case = operands(72, 200, "mxfp8_e4m3")
    fpemu.assert_gemm(vllm_kernels.mxfp8_linear(case, rows), **case)


@pytest.mark.parametrize("card", BLACKWELLS, indirect=True)
def test_vllms_nvfp4_expert(card: str) -> None:
    case = operands(100, 200, "nvfp4", "adversarial")
    tiled = fpemu.relayout(case["sfa"], "blocked_128x4")
    out = vllm_kernels.nvfp4_expert(case["a"], tiled, case["b"], case["sfb"])
    fpemu.assert_gemm(out, **case, unit=card, require="bit-exact")
