"""vLLM's Triton kernels, unchanged, with launchers of our own.

A launcher's keywords replace the right arguments, which is how a caller's mistakes are made.
They run inside `fpemu.simulating`, or with TRITON_INTERPRET=1 set before Triton is imported.
"""

import ast
import importlib.metadata
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl

FP8 = torch.float8_e4m3fn
GROUP = 128
_FP8_UTILS = "model_executor/layers/quantization/utils/fp8_utils.py"


def vllm_path(file: str) -> Path:
    return Path(str(importlib.metadata.distribution("vllm").locate_file(f"vllm/{file}")))


@cache
def _kernel(file: str, name: str, *helpers: tuple[str, str]) -> Any:
    """Takes the one function from its file, as importing vLLM needs a hundred other packages."""
    path = vllm_path(file)
    tree = ast.parse(path.read_text(encoding="utf-8"))
    (function,) = (x for x in tree.body if isinstance(x, ast.FunctionDef) and x.name == name)
    scope: dict[str, Any] = {"tl": tl, "triton": triton, "__name__": __name__}
    scope |= {helper[1]: _kernel(*helper) for helper in helpers}
    exec(compile(ast.Module([function], []), str(path), "exec"), scope)
    return scope[name]


def _launch(kernel: Any, programs: int, arguments: dict[str, Any]) -> None:
    kernel[(arguments.pop("programs", programs),)](**arguments)


def _strides(tensor: torch.Tensor, *names: str) -> dict[str, int]:
    return {f"stride_{name}": step for name, step in zip(names, tensor.stride(), strict=True)}


def block_gemm(case: dict[str, Any], **mistakes: Any) -> torch.Tensor:
    a, b, sfa, sfb = (case[name] for name in ("a", "b", "sfa", "sfb"))
    (m, k), n = a.shape, b.shape[0]
    out = torch.zeros(m, n, dtype=torch.float16)
    arguments = {"A": a, "B": b, "C": out, "As": sfa, "Bs": sfb, "M": m, "N": n, "K": k}
    arguments |= _strides(a, "am", "ak") | _strides(b, "bn", "bk") | _strides(out, "cm", "cn")
    arguments |= _strides(sfa, "As_m", "As_k") | _strides(sfb, "Bs_n", "Bs_k")
    arguments |= {"group_n": GROUP, "group_k": GROUP, "GROUP_SIZE_M": 1}
    arguments |= {"BLOCK_SIZE_M": 32, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": GROUP}
    arguments |= {"A_LARGE": False, "B_LARGE": False, "C_LARGE": False}
    programs = triton.cdiv(m, 32) * triton.cdiv(n, 64)
    _launch(_kernel(_FP8_UTILS, "_w8a8_triton_block_scaled_mm"), programs, arguments | mistakes)
    return out


def group_quantizer(
    x: torch.Tensor, column_major: bool = False, **mistakes: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """The kernel stores f32 and PyTorch casts that, as the interpreter's own cast is inexact."""
    rows, k = x.shape
    codes, scales = torch.zeros(rows, k), torch.zeros(rows, k // GROUP)
    arguments = {"y_ptr": x, "y_q_ptr": codes, "y_s_ptr": scales, "group_size": GROUP}
    arguments |= {"y_num_columns": k, "y_row_stride": k, "eps": 1e-10, "BLOCK": GROUP}
    arguments |= {"fp8_min": -448.0, "fp8_max": 448.0, "use_ue8m0": False}
    arguments |= {"y_s_col_stride": rows} if column_major else {}
    name = "_per_token_group_quant_fp8" + "_colmajor" * column_major
    _launch(_kernel(_FP8_UTILS, name), scales.numel(), arguments | mistakes)
    return codes.to(FP8), scales


def _expert_products(
    x: torch.Tensor, case: dict[str, Any], number: int, mistakes: dict[str, Any]
) -> torch.Tensor:
    """One program takes one pair of a token and an expert, as vLLM has it for few tokens."""
    w, sfw, ids = case[f"w{number}"], case[f"sfw{number}"], case["topk_ids"]
    pairs, (_, n, k) = ids.numel(), w.shape
    codes, scales = group_quantizer(x)
    out = torch.zeros(pairs, n, dtype=torch.float16)
    arguments = {"a_ptr": codes, "b_ptr": w, "c_ptr": out, "a_scale_ptr": scales}
    arguments |= {"b_scale_ptr": sfw, "topk_weights_ptr": case["topk_weights"]}
    arguments |= {"expert_ids_ptr": ids, "num_tokens_post_padded_ptr": torch.tensor([16 * pairs])}
    arguments |= dict.fromkeys(("a_desc", "b_desc", "b_bias_ptr", "sorted_token_ids_ptr"))
    arguments |= {"N": n, "K": k, "EM": 16 * pairs, "num_valid_tokens": pairs}
    arguments |= _strides(codes, "am", "ak") | _strides(w, "be", "bn", "bk")
    arguments |= _strides(scales, "asm", "ask") | _strides(sfw, "bse", "bsn", "bsk")
    arguments |= _strides(out, "cm", "cn") | {"stride_bbe": 0, "stride_bbn": 0}
    arguments |= {"group_n": GROUP, "group_k": GROUP, "GROUP_SIZE_M": 1, "SPLIT_K": 1}
    arguments |= {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": GROUP, "BLOCK_SIZE_K": GROUP}
    arguments |= {"top_k": pairs // len(x), "MUL_ROUTED_WEIGHT": number == 2}
    arguments |= {"naive_block_assignment": True, "use_fp8_w8a8": True, "compute_type": tl.float16}
    unused = ("use_int8_w8a8", "use_int8_w8a16", "per_channel_quant", "per_out_ch_quant")
    arguments |= dict.fromkeys((*unused, "HAS_BIAS", "SWAP_AB"), False)
    file = "model_executor/layers/fused_moe/fused_moe.py"
    kernel = _kernel(file, "fused_moe_kernel", (file, "write_zeros_to_output"))
    _launch(kernel, pairs * n // GROUP, arguments | mistakes)
    return out


def moe(
    case: dict[str, Any],
    first: dict[str, Any] | None = None,
    second: dict[str, Any] | None = None,
    activation: Callable[[torch.Tensor], torch.Tensor] = torch.nn.functional.silu,
) -> torch.Tensor:
    gate, up = _expert_products(case["x"], case, 1, first or {}).float().chunk(2, -1)
    by_pair = _expert_products((activation(gate) * up).half(), case, 2, second or {})
    return by_pair.float().unflatten(0, case["topk_ids"].shape).sum(1).half()


def mxfp8_linear(case: dict[str, Any], rows: int) -> torch.Tensor:
    """With tiles of that many rows."""
    a, b = case["a"], case["b"]
    sfa, sfb = (case[name].view(torch.uint8) for name in ("sfa", "sfb"))
    (m, k), n = a.shape, len(b)
    out = torch.empty(m, n)
    file = "model_executor/kernels/linear/mxfp8/rocm_native.py"
    kernel = _kernel(file, "_mxfp8_linear_kernel", (file, "_quant_mxfp8_tile"))
    strides = [step for tensor in (a, sfa, b, sfb, out) for step in tensor.stride()]
    grid = triton.cdiv(m, rows), triton.cdiv(n, 128)
    kernel[grid](a, sfa, b, sfb, out, m, n, k, *strides, rows, 128, 128, False, rows, 448.0, 0.0)
    return out


def nvfp4_expert(a: Any, tiled_sfa: Any, b: Any, sfb: Any) -> torch.Tensor:
    """One expert, on at most 128 tokens."""
    m, n, k = len(a), len(b), 2 * a.shape[1]
    out, ones = torch.empty(m, n), torch.ones(m)
    plan = torch.tensor([0, m, 1], dtype=torch.int32)
    folder = "models/inkling2/nvidia/ops"
    offsets = f"{folder}/block_scales.py", "_scale_offsets"
    kernel = _kernel(f"{folder}/moe_sm120.py", "_expert_gemm", offsets)
    tensors = a.view(torch.uint8), tiled_sfa, ones, b.view(torch.uint8), sfb, ones, out, plan
    kernel[1, 1, triton.cdiv(n, 128)](*tensors, 1, n, k, 128, 128, 128, 128)
    return out
