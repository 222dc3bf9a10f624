"""Calls a library's Blackwell GEMM, which the library compiles itself, and checks the output."""

import importlib
import sys
from typing import Any

import torch

import fpemu


def nvfp4_case(m: int, n: int, k: int) -> dict[str, Any]:
    forms: dict[str, Any] = {
        "sfa_layout": "blocked_128x4",
        "sfb_layout": "blocked_128x4",
        "a_format": "nvfp4",
        "b_format": "nvfp4",
    }
    case = fpemu.generate(m, n, k, profile="outliers", arrays="torch", **forms)
    return {name: case[name].cuda().view(torch.uint8) for name in ("a", "b", "sfa", "sfb")} | forms


def check(out: Any, **case: Any) -> None:
    print(fpemu.assert_gemm(out, **case, unit=sys.argv[2], require="bit-exact"))


def flashinfer_cutlass() -> None:
    case, alpha = nvfp4_case(256, 384, 1024), torch.tensor(0.5, device="cuda")
    operands = case["a"], case["b"].T, case["sfa"].view(256, -1), case["sfb"].view(384, -1).T
    mm_fp4 = importlib.import_module("flashinfer").mm_fp4
    check(mm_fp4(*operands, alpha, torch.bfloat16, backend="cutlass"), **case, alpha=alpha)


def flashinfer_plain_cuda() -> None:
    """Its SVDQuant GEMM, with a correction of zero."""
    case = nvfp4_case(256, 3072, 3072)
    operands = case["a"], case["b"], case["sfa"].flatten(), case["sfb"].flatten()
    low_rank = (torch.zeros(rows, 32, device="cuda").bfloat16() for rows in (256, 3072))
    gemm = importlib.import_module("flashinfer").mm_nvfp4_svdquant
    check(gemm(*operands, torch.ones(1, device="cuda"), *low_rank, backend="cake"), **case)


def deep_gemm() -> None:
    library = importlib.import_module("deep_gemm")
    x, w = (torch.randn(rows, 1024, device="cuda").pow(3).bfloat16() for rows in (200, 512))
    a, sfa = library.utils.per_token_cast_to_fp8(x, True, gran_k=32)
    b, sfb = library.utils.per_token_cast_to_fp4(w, True, gran_k=32)
    out = torch.empty(200, 512, device="cuda")  # in f32, which shows how K was split
    library.fp8_fp4_gemm_nt((a, sfa), (b, sfb), out, recipe=(1, 1, 32))
    sfa, sfb = (scales.to(torch.float8_e8m0fnu) for scales in (sfa, sfb))
    check(out, a=a, b=b.view(torch.uint8), sfa=sfa, sfb=sfb)


torch.manual_seed(0)
globals()[sys.argv[1]]()
