"""aiter's MXFP4 functions, with its names and arguments, computed by the emulator.

Where aiter checks an argument, the same kind of error comes here. Where it would read past a
tensor or misread one, a RuntimeError says so.
"""

import enum
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_map_only

from .._compute import emulate
from .._errors import Error
from .._formats import dequantize, quantize, relayout
from . import log, refuse
from .tensors import on_card, on_cpu

_Function = TypeVar("_Function", bound=Callable[..., Any])

_BLOCK = 32
_SCALE_TILE_ROWS, _SCALE_TILE_COLUMNS = 32, 8
_FP4, _E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu

QuantType = enum.Enum(
    "QuantType", "No per_Tensor per_Token per_1x32 per_1x128 per_128x128", start=0
)


def _served(kernel: bool) -> Callable[[_Function], _Function]:
    """The function gets and returns CPU tensors. With `kernel`, the caller's must be CUDA's."""

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def serve(*arguments: Any, **keywords: Any) -> Any:
            originals: dict[int, Any] = {}

            def for_cpu(tensor: Any) -> Any:
                if kernel and not tensor.is_cuda:
                    raise ValueError(f"{function.__name__} got a tensor that is not on the card")
                twin = on_cpu(tensor)
                originals[id(twin)] = tensor
                return twin

            def for_caller(tensor: Any) -> Any:
                if id(tensor) in originals:
                    return originals[id(tensor)]
                result = on_card(tensor) if any(t.is_cuda for t in originals.values()) else tensor
                vars(result).update(vars(tensor))
                return result

            given = tree_map_only(torch.Tensor, for_cpu, (arguments, keywords))
            try:
                result = function(*given[0], **given[1])
            except Error as error:
                refuse(f"cannot emulate aiter's {function.__name__}: {error}")
            log(emulated=f"aiter.{function.__name__}")
            return tree_map_only(torch.Tensor, for_caller, result)

        return serve  # type: ignore[return-value]

    return decorate


def _require(holds: bool, text: str, error: type[Exception] = RuntimeError) -> None:
    if not holds:
        raise error(text)


def _bytes(tensor: Any, name: str) -> Any:
    _require(tensor.element_size() == 1, f"{name} must hold bytes, not {tensor.dtype}")
    return tensor.view(torch.uint8)


def _rounded_up(number: int, step: int) -> int:
    return -(-number // step) * step


# ---- Quantizers and shuffles


def _quantized(x: Any, recipe: str, shuffle: bool = False) -> tuple[Any, Any]:
    rows = quantize(x.reshape(-1, x.shape[-1]), recipe)
    scales = _bytes(rows.scales, "a scale")
    codes = _bytes(rows.codes, "a code").reshape(*x.shape[:-1], -1)
    return codes, _shuffled(scales) if shuffle else scales


def _as_triton_quantizes(x: Any, scaling_mode: str, shuffle: bool = False) -> tuple[Any, Any]:
    _, columns = x.shape
    _require(columns // 2 % 2 == 0, f"x has {columns} columns, no multiple of 4", AssertionError)
    if scaling_mode != "even":
        raise Error(f'it has only the scaling_mode "even", not {scaling_mode!r}')
    padded = torch.nn.functional.pad(x, (0, -columns % _BLOCK))
    codes, scales = _quantized(padded, "mx_aiter_even", shuffle)
    return codes[:, : columns // 2].contiguous(), scales


@_served(kernel=True)
def dynamic_mxfp4_quant(x: Any, scaling_mode: str = "even") -> tuple[Any, Any]:
    codes, scales = _as_triton_quantizes(x, scaling_mode)
    return codes, scales.T.contiguous().T  # aiter's are column-major


@_served(kernel=True)
def typed_mxfp4_quant(x: Any, scaling_mode: str = "even", shuffle: bool = False) -> tuple[Any, Any]:
    """`fp4_utils.dynamic_mxfp4_quant`."""
    codes, scales = _as_triton_quantizes(x, scaling_mode, shuffle)
    return codes.view(_FP4), scales.view(_E8M0)


def per_1x32_f4_quant_triton(
    x: Any, scale: Any = None, quant_dtype: Any = _FP4, shuffle: bool = False
) -> tuple[Any, Any]:
    _require(quant_dtype == _FP4, "quant_dtype must be fp4x2", AssertionError)
    return typed_mxfp4_quant(x, shuffle=shuffle)


@_served(kernel=False)
def per_1x32_f4_quant(
    x: Any, scale: Any = None, quant_dtype: Any = _FP4, shuffle: bool = False, **others: Any
) -> tuple[Any, Any]:
    _require(quant_dtype == _FP4, "quant_dtype must be fp4x2", AssertionError)
    if others:
        raise Error(f"{', '.join(others)} is not covered")
    codes, scales = _quantized(x, "mx_aiter_rceil", shuffle)
    return codes.view(_FP4), scales.view(_E8M0)


def _only_for_mxfp4(kind: QuantType, quantizer: Any) -> Any:
    if kind != QuantType.per_1x32:
        refuse(f"aiter's quantizer for {kind} is not covered")
    return quantizer


def get_triton_quant(qType: QuantType) -> Any:
    return _only_for_mxfp4(qType, per_1x32_f4_quant_triton)


def get_torch_quant(qType: QuantType) -> Any:
    return _only_for_mxfp4(qType, per_1x32_f4_quant)


def _shuffled(scales: Any) -> Any:
    """aiter leaves the padding as it finds it, so here it holds NaNs."""
    rows, columns = scales.shape
    padding = (0, -columns % _SCALE_TILE_COLUMNS, 0, -rows % 256)
    padded = torch.nn.functional.pad(_bytes(scales, "a scale"), padding, value=0xFF)
    return relayout(padded, "aiter_scale").view(scales.dtype)


@_served(kernel=False)
def shuffle_scale(
    src: Any, experts_cnt: int | None = None, is_guinterleave: bool = False, gate_up: bool = False
) -> Any:
    if src is None or src.dtype == torch.float32:
        return src
    _require(src.dim() == 2, "the scales must be a matrix", AssertionError)
    if is_guinterleave:
        raise Error("is_guinterleave is not covered")
    return _shuffled(src)


def e8m0_shuffle(scale: Any) -> Any:
    return shuffle_scale(scale)


@_served(kernel=False)
def shuffle_weight(x: Any, layout: tuple[int, int] = (16, 16), **others: Any) -> Any:
    side, width = layout
    if any(others.values()) or side != width or side not in (16, 32) or x.element_size() != 1:
        raise Error("it is covered for bytes in the layouts (16, 16) and (32, 32), with no option")
    for size, step in zip(x.shape[-2:], (side, 2 * width), strict=True):
        _require(size % step == 0, f"a side of {size} is no multiple of {step}", AssertionError)
    rows = _bytes(x, "x").reshape(-1, x.shape[-1])
    result = relayout(rows, f"aiter_data_{side}x{side}").view(x.shape).view(x.dtype)
    result.is_shuffled = True
    return result


@_served(kernel=False)
def mxfp4_to_f32(x: Any) -> Any:
    codes = _bytes(x, "x").flatten()
    padded = torch.nn.functional.pad(codes, (0, -len(codes) % (_BLOCK // 2))).view(-1, _BLOCK // 2)
    ones = torch.ones(len(padded), 1, device="cpu").to(_E8M0)
    return dequantize(padded, ones, "mxfp4").flatten()[: 2 * len(codes)].view(*x.shape[:-1], -1)


@_served(kernel=False)
def e8m0_to_f32(scale_e8m0_biased: Any) -> Any:
    return scale_e8m0_biased.view(_E8M0).float()


# ---- GEMMs


def _plain_scales(scales: Any, name: str, codes: Any) -> Any:
    rows, columns = len(codes), -(-2 * codes.shape[1] // _BLOCK)
    fits = scales.dim() == 2 and scales.shape[0] >= rows and scales.shape[1] >= columns
    _require(fits, f"{name} has the shape {tuple(scales.shape)}, but needs {(rows, columns)}")
    return _bytes(scales, name)[:rows, :columns]


def _unshuffled_scales(scales: Any, name: str, codes: Any) -> Any:
    """In the shape that either of aiter's shuffles gives, or any longer one."""
    rows = _rounded_up(len(codes), _SCALE_TILE_ROWS)
    columns = _rounded_up(-(-2 * codes.shape[1] // _BLOCK), _SCALE_TILE_COLUMNS)
    _require(
        scales.is_contiguous()
        and scales.shape[-1] in (columns, _SCALE_TILE_ROWS * columns)
        and scales.numel() >= rows * columns,
        f"{name} has the shape {tuple(scales.shape)} and the strides {scales.stride()}, but "
        f"shuffled scales for {len(codes)} rows fill {rows} x {columns} bytes without gaps",
    )
    tiles = _bytes(scales, name).flatten()[: rows * columns].view(rows // _SCALE_TILE_ROWS, -1)
    linear = relayout(tiles, source="aiter_scale_triton", shape=(rows, columns))
    return _plain_scales(linear, name, codes)


def _unshuffled_weights(weights: Any, name: str, rows: int) -> Any:
    _require(weights.is_contiguous(), f"{name} is shuffled, so it must be contiguous")
    return relayout(_bytes(weights, name).view(rows, -1), source="aiter_data_16x16")


def _gemm(a: Any, b: Any, sfa: Any, sfb: Any, dtype: Any, out: Any, **case: Any) -> Any:
    """Everything is linear by now. `out` may have further rows."""
    depths = [2 * own.shape[1] for own in (a, b)]
    _require(depths[0] == depths[1], f"A has a K of {depths[0]}, and B of {depths[1]}")
    dtype = dtype if out is None else out.dtype
    result = emulate(
        a=a, b=b, sfa=sfa, sfb=sfb, a_format="mxfp4", b_format="mxfp4", out_dtype=dtype, **case
    )
    if out is None:
        return result
    fits = out.dim() == 2 and len(out) >= len(a) and out.shape[1] == len(b)
    _require(fits, f"the output has the shape {tuple(out.shape)}, but needs {tuple(result.shape)}")
    out[: len(a)] = result
    return out


def _a4w4(a: Any, b: Any, sfa: Any, sfb: Any, out: Any, alpha: Any, shuffled: Any) -> Any:
    a = _bytes(a, "A").view(-1, a.shape[-1])
    b = _bytes(b, "B") if shuffled is False else _unshuffled_weights(b, "B", len(b))
    scales = _unshuffled_scales(sfa, "A_scale", a), _unshuffled_scales(sfb, "B_scale", b)
    return _gemm(a, b, *scales, torch.bfloat16, out, alpha=None if alpha == 1 else alpha)


def _require_plain_bf16(dtype: Any, bias: Any, others: dict[str, Any]) -> None:
    quantizes = dtype in (_FP4, torch.float8_e4m3fn)
    _require(not quantizes, "gemm_a4w4 does not quantize its output", NotImplementedError)
    _require(dtype == torch.bfloat16, f"aiter's assembly kernels write only bf16, not {dtype}")
    for name, value in (others | {"bias": bias}).items():
        if value is not None and value is not False:
            raise Error(f"{name} is not covered")


@_served(kernel=True)
def gemm_a4w4(
    A: Any,
    B: Any,
    A_scale: Any,
    B_scale: Any,
    bias: Any = None,
    dtype: Any = torch.bfloat16,
    alpha: float | None = 1.0,
    beta: float | None = 0.0,
    bpreshuffle: bool | None = True,
    **others: Any,
) -> Any:
    _require_plain_bf16(dtype, bias, others)
    return _a4w4(A, B, A_scale, B_scale, None, alpha, bpreshuffle).view(*A.shape[:-1], -1)


@_served(kernel=True)
def gemm_a4w4_asm(
    A: Any,
    B: Any,
    A_scale: Any,
    B_scale: Any,
    out: Any,
    kernelName: str = "",
    bias: Any = None,
    alpha: float | None = 1.0,
    beta: float | None = 0.0,
    bpreshuffle: bool | None = True,
    log2_k_split: int | None = None,
) -> Any:
    _require_plain_bf16(out.dtype, bias, {})
    return _a4w4(A, B, A_scale, B_scale, out, alpha, bpreshuffle)


@_served(kernel=True)
def gemm_a4w4_blockscale(
    XQ: Any, WQ: Any, x_scale: Any, w_scale: Any, Out: Any, splitK: int = 0, kernelName: str = ""
) -> Any:
    return _a4w4(XQ, WQ, x_scale, w_scale, Out, 1, True)


def _require_reduced(skip_reduce: bool | None) -> None:
    if skip_reduce:
        raise Error("skip_reduce is not covered: the exact sum has no parts")


def _quantizing_gemm(x: Any, b: Any, sfb: Any, dtype: Any, y: Any, adds: bool = False) -> Any:
    a, sfa = _as_triton_quantizes(x, "even")
    return _gemm(a, b, sfa, sfb, dtype, y, acc=y.float() if adds and y is not None else None)


@_served(kernel=True)
def gemm_a16wfp4(
    x: Any,
    w: Any,
    w_scales: Any,
    atomic_add: bool | None = False,
    dtype: Any = torch.bfloat16,
    y: Any = None,
    config: Any = None,
) -> Any:
    b = _bytes(w, "w")
    return _quantizing_gemm(
        x, b, _plain_scales(w_scales, "w_scales", b), dtype, y, bool(atomic_add)
    )


@_served(kernel=True)
def gemm_a16wfp4_preshuffle(
    x: Any,
    w: Any,
    w_scales: Any,
    prequant: bool | None = True,
    dtype: Any = torch.bfloat16,
    y: Any = None,
    config: Any = None,
    skip_reduce: bool | None = False,
) -> Any:
    _require(bool(prequant), "aiter has only prequant=True", AssertionError)
    _require_reduced(skip_reduce)
    b = _unshuffled_weights(w, "w", 16 * len(w))
    return _quantizing_gemm(x, b, _unshuffled_scales(w_scales, "w_scales", b), dtype, y)


@_served(kernel=True)
def gemm_afp4wfp4(
    x: Any,
    w: Any,
    x_scales: Any,
    w_scales: Any,
    dtype: Any = torch.bfloat16,
    y: Any = None,
    config: Any = None,
    skip_reduce: bool | None = False,
) -> Any:
    _require_reduced(skip_reduce)
    a, b = _bytes(x, "x"), _bytes(w, "w")
    scales = _plain_scales(x_scales, "x_scales", a), _plain_scales(w_scales, "w_scales", b)
    return _gemm(a, b, *scales, dtype, y)


@_served(kernel=True)
def gemm_afp4wfp4_preshuffled_scales(
    x: Any,
    w: Any,
    x_scales: Any,
    w_scales: Any,
    dtype: Any = torch.bfloat16,
    y: Any = None,
    config: Any = None,
) -> Any:
    _require(len(x) >= _SCALE_TILE_ROWS, f"x needs 32 rows or more, not {len(x)}", AssertionError)
    a, b = _bytes(x, "x"), _bytes(w, "w")
    sfa = _unshuffled_scales(x_scales, "x_scales", a)
    return _gemm(a, b, sfa, _unshuffled_scales(w_scales, "w_scales", b), dtype, y)


@_served(kernel=True)
def gemm_afp4wfp4_preshuffle(
    x_fp4: Any,
    w_preshuf: Any,
    x_scales: Any,
    w_scales: Any,
    dtype: Any = torch.bfloat16,
    y: Any = None,
    config: Any = None,
    skip_reduce: bool | None = False,
) -> Any:
    """Under 32 rows, A's scales are not shuffled."""
    _require_reduced(skip_reduce)
    a, b = _bytes(x_fp4, "x_fp4"), _unshuffled_weights(w_preshuf, "w_preshuf", 16 * len(w_preshuf))
    scales_of_a = _plain_scales if len(a) < _SCALE_TILE_ROWS else _unshuffled_scales
    sfa = scales_of_a(x_scales, "x_scales", a)
    return _gemm(a, b, sfa, _unshuffled_scales(w_scales, "w_scales", b), dtype, y)
