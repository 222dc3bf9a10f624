"""Operands that bring their own scales: `Quantized`, and torchao's tensors."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from . import _core
from ._arrays import Array, dtype_name
from ._errors import Error


@dataclass(frozen=True)
class Quantized:
    """Codes and block scales, as the kind of array that was quantized."""

    codes: Array
    """uint8 with two elements to a byte for FP4, and one for FP6; float8 for MXFP8."""
    scales: Array
    format: str
    recipe: str
    shape: tuple[int, ...]
    """Of the values."""
    scale_shape: tuple[int, ...]
    """Of the scales, before any layout."""
    global_scale: float | None = None
    """NVFP4's second level, as the recipe's library stores it."""
    global_form: str | None = None
    """What `global_scale` is: "multiplier", "divisor" or "amax"."""
    multiplier: float = 1.0
    """What the values of codes and scales are multiplied by: this operand's share of `alpha`."""
    scale_layout: str = "linear"
    data_layout: str = "linear"


_MX_FORMATS = {
    "float4_e2m1fn_x2": "mxfp4",
    "fp6_e2m3": "mxfp6_e2m3",
    "fp6_e3m2": "mxfp6_e3m2",
    "float8_e4m3fn": "mxfp8_e4m3",
    "float8_e5m2": "mxfp8_e5m2",
}
_GLOBAL_SCALES = {"multiplier": "x_scale_2", "divisor": "x_global_scale", "amax": "x_amax"}


def _is_torchao(value: object) -> bool:
    return type(value).__module__.startswith("torchao.")


def is_quantized(value: object) -> bool:
    return isinstance(value, Quantized) or _is_torchao(value)


def _from_torchao(name: str, tensor: Any) -> Quantized:
    kind = type(tensor).__name__
    if kind == "NVFP4Tensor" and tensor.block_size == 16:
        format, second = "nvfp4", tensor.per_tensor_scale
    elif kind == "MXTensor" and tensor.block_size == 32:
        element = tensor.elem_dtype
        format = _MX_FORMATS[element if isinstance(element, str) else dtype_name(element)]
        second = None
    else:
        raise Error(
            f'"{name}" is a {kind}. Of torchao\'s tensors, fpemu takes NVFP4Tensor with blocks of '
            "16 and MXTensor with blocks of 32. Give the codes and scales as plain tensors."
        )
    if second is not None and second.numel() != 1:
        raise Error(f'"{name}" has {second.numel()} global scales. Give each matrix on its own.')
    codes, scales, shape = tensor.qdata, tensor.scale, tuple(tensor.shape)
    # `weight.t()` transposes the codes and the scales, but the blocks still run along K.
    if codes.ndim > 1 and codes.stride(-2) < codes.stride(-1):
        codes, scales, shape = codes.mT, scales.mT, (*shape[:-2], shape[-1], shape[-2])
    return Quantized(
        codes,
        scales,
        format,
        recipe="",
        shape=shape,
        scale_shape=(*shape[:-1], shape[-1] // tensor.block_size),
        global_scale=None if second is None else second.item(),
        global_form=None if second is None else "multiplier",
        multiplier=1.0 if second is None else second.item(),
        scale_layout="blocked_128x4" if tensor.is_swizzled_scales else "linear",
    )


def unpack_operands(arrays: dict[str, Array], settings: dict[str, str]) -> None:
    """Replaces each such operand with its codes, and adds the scales and settings that it brings.

    The operands' global scales make up alpha, unless the case has an alpha already.
    """
    operands = {
        name: value if isinstance(value, Quantized) else _from_torchao(name, value)
        for name, value in arrays.items()
        if is_quantized(value)
    }

    def add(name: str, value: Any, source: str) -> None:
        if name in arrays:
            raise Error(f'"{source}" brings its own scales, so leave out "{name}"')
        arrays[name] = value

    for name, operand in operands.items():
        group, dot, role = name.rpartition(".")
        arrays[name] = operand.codes
        if role == "x_codes":
            add("x_scale", operand.scales, name)
            if operand.global_form:
                add(_GLOBAL_SCALES[operand.global_form], operand.global_scale, name)
            continue
        if role == "out":
            add("out_scale", operand.scales, name)
            if operand.global_form:
                divisor = operand.global_form == "divisor"
                scale = operand.global_scale if divisor else 1 / operand.multiplier
                add("out_global_scale", scale, name)
            settings.setdefault("out_scale_layout", operand.scale_layout)
            continue
        if role not in ("a", "b", "b1", "b2"):
            raise Error(
                f'"{name}" must be a plain array. Only A, B and results may bring their own scales.'
            )
        if "like" in settings:
            raise Error(f'"{name}" brings its own format and layout, so leave out like=')
        add(f"{group}{dot}sf{role}", operand.scales, name)
        brought = {
            f"{role[0]}_format": operand.format,
            f"{role[0]}_layout": operand.data_layout,
            f"sf{role[0]}_layout": operand.scale_layout,
        }
        for setting, value in _core.checked(brought).items():
            if settings.setdefault(setting, value) != value:
                raise Error(f'"{name}" has {setting}={value}, but the case {settings[setting]}')
    _add_alphas(arrays, operands, quantizes_a="a_recipe" in settings)


def _add_alphas(
    arrays: dict[str, Array], operands: dict[str, Quantized], quantizes_a: bool
) -> None:
    for name in list(arrays):
        group, dot, role = name.rpartition(".")
        if role not in ("b", "b1", "b2"):
            continue
        alpha = f"alpha{role[1:]}"
        pair = operands.get(f"{group}{dot}a", operands.get("a")), operands.get(name)
        shares = [np.float32(x.multiplier) for x in pair if x and x.global_form]
        if not shares or alpha in arrays or f"{group}{dot}{alpha}" in arrays:
            continue
        if quantizes_a:
            raise Error(f'with a_recipe, give "{alpha}": the product of both global scales')
        arrays[f"{group}{dot}{alpha}"] = np.prod(shares, dtype=np.float32)
