"""Quantizing, layouts and files."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, overload

from . import _core
from ._arrays import Array, Kind, integers, to_tensor
from ._case import Case, setting_text
from ._checkpoints import AnyPath, Names, Outcome, dequantize_checkpoint, quantize_checkpoint
from ._errors import Error, plain_errors
from ._quantized import Quantized


def _moved(
    tensor: _core.Tensor, source: str, to: str, shape: Sequence[int] | None = None
) -> _core.Tensor:
    return tensor if source == to == "linear" else _core.relayout(tensor, source, to, shape)


def _number(value: Any) -> float | None:
    return None if value is None else float(value.item() if hasattr(value, "item") else value)


def _quantize_array(
    x: Array,
    recipe: str,
    *,
    amax: Any = None,
    global_scale: Any = None,
    scale_layout: str = "linear",
    data_layout: str = "linear",
) -> Quantized:
    kind = Kind.of([x])
    with plain_errors():
        _core.checked({"sfa_layout": scale_layout, "a_layout": data_layout})
        codes, scales, name, second, nonfinite = _core.quantize(
            to_tensor(x, "x"), recipe, _number(amax), _number(global_scale)
        )
        if nonfinite:
            warnings.warn(f"{nonfinite} blocks hold a NaN or an infinity", stacklevel=3)
        stored, form, multiplier = second or (None, None, 1.0)
        return Quantized(
            kind.array(_moved(codes, "linear", data_layout)),
            kind.array(_moved(scales, "linear", scale_layout)),
            name,
            recipe,
            (*codes.shape[:-1], codes.shape[-1] * (2 if "fp4" in name else 1)),
            tuple(scales.shape),
            stored,
            form,
            multiplier,
            scale_layout,
            data_layout,
        )


def _dequantize_array(
    codes: Quantized | Array,
    scales: Array = None,
    format: str | None = None,
    *,
    multiplier: Any = None,
    dtype: Any = "f32",
) -> Array:
    with plain_errors():
        if isinstance(codes, Quantized):
            if any(given is not None for given in (scales, format, multiplier)):
                raise Error("a Quantized brings its own scales, format and multiplier")
            q = codes
            stored = (*q.shape[:-1], q.shape[-1] // (2 if "fp4" in q.format else 1))
            values = _core.dequantize(
                _moved(to_tensor(q.codes, "codes"), q.data_layout, "linear", stored),
                _moved(to_tensor(q.scales, "scales"), q.scale_layout, "linear", q.scale_shape),
                q.format,
                q.recipe,
                q.global_scale,
                setting_text(dtype),
            )
            return Kind.of([q.codes]).array(values)
        if scales is None or format is None:
            raise Error('codes need their scales and a format: dequantize(codes, scales, "nvfp4")')
        tensors = to_tensor(codes, "codes"), to_tensor(scales, "scales")
        values = _core.dequantize(*tensors, format, None, _number(multiplier), setting_text(dtype))
        return Kind.of([codes]).array(values)


@overload
def quantize(
    x: AnyPath,
    output: AnyPath | None = None,
    *,
    recipe: str,
    to: str | None = None,
    include: Names = (),
    exclude: Names = (),
    amax: float | None = None,
    global_scale: float | None = None,
    scale_layout: str = "linear",
    data_layout: str = "linear",
    drop: Names = (),
    other_loader: bool = False,
    dry_run: bool = False,
) -> Outcome: ...
@overload
def quantize(
    x: Array,
    recipe: str,
    *,
    amax: Any = None,
    global_scale: Any = None,
    scale_layout: str = "linear",
    data_layout: str = "linear",
) -> Quantized: ...
def quantize(x: Any, *arguments: Any, **options: Any) -> Outcome | Quantized:
    """Quantizes an array along its last dimension, or a checkpoint, as the recipe's library would.

        q = quantize(x, "nv_modelopt")
        quantize("model-bf16", "model-nvfp4", recipe="nvfp4", exclude="*vision*")

    Args:
        x: An array of float32, bfloat16 or float16, or the path of a model or a file.
        recipe: A name from `fpemu list recipes`; for a checkpoint also "nvfp4" or "mxfp4".
        amax: For two-level NVFP4, a calibrated maximum in place of the tensor's own.
        global_scale: Or the global scale itself, in the recipe's own form.

    A checkpoint also takes the options of `fpemu quantize`, and gives an `Outcome`.
    """
    if isinstance(x, str | os.PathLike):
        return quantize_checkpoint(x, *arguments, **options)
    return _quantize_array(x, *arguments, **options)


@overload
def dequantize(
    codes: AnyPath, output: AnyPath, *, dtype: Any = "f32", drop: Names = ()
) -> Outcome: ...
@overload
def dequantize(
    codes: Quantized | Array,
    scales: Array = None,
    format: str | None = None,
    *,
    multiplier: Any = None,
    dtype: Any = "f32",
) -> Array: ...
def dequantize(codes: Any, *arguments: Any, **options: Any) -> Any:
    """The values of a `Quantized`, of linear codes and scales of a `format`, or of a checkpoint.

        x = dequantize(codes, scales, "nvfp4")
        dequantize("model-nvfp4", "model-bf16", dtype="bf16")

    Args:
        multiplier: With bare codes, NVFP4's per-tensor scale.
        dtype: float32, bfloat16 or float16, by name or as a dtype.
    """
    if isinstance(codes, str | os.PathLike):
        return dequantize_checkpoint(codes, *arguments, **options)
    return _dequantize_array(codes, *arguments, **options)


def relayout(
    x: Array, to: str = "linear", *, source: str = "linear", shape: Sequence[int] | None = None
) -> Array:
    """A copy of scales or packed data in another layout, in the shape that its library gives it.

    Args:
        to: A name from `fpemu list layouts`.
        source: The layout that `x` is in. GPU MODE's 6-D view is recognised by its shape.
        shape: The matrix's `(rows, columns)` or `(batch, rows, columns)`, where `source` does not
            keep it. Columns count bytes: K / 2 for FP4, and K / 16 or K / 32 for scales.
    """
    with plain_errors():
        return Kind.of([x]).array(_core.relayout(to_tensor(x, "x"), source, to, shape))


def load(
    path: str | os.PathLike[str], *, arrays: str = "numpy", device: Any = None
) -> dict[str, Any]:
    """A file's tensors and settings by name, so that `verify(**load(path))` judges a saved case.

    It reads safetensors, .npy, .npz, .pt and GGUF, and runs no code from the file.

    Args:
        arrays: "numpy", "torch" or "jax".
    """
    kind = Kind.named(arrays, device)
    with plain_errors():
        tensors, settings = _core.read(os.fspath(path))
    # Copies, since the tensors are read-only views of the file.
    loaded = {name: kind.typed(integers(t).copy(), t.dtype) for name, t in tensors.items()}
    return settings | loaded


def save(path: str | os.PathLike[str], /, *inputs: Any, **case: Any) -> None:
    """Writes tensors and settings, in the kind of file that the extension names.

    They are given as to `verify`, or as one dictionary. The file appears whole or not at all.
    """
    if len(inputs) == 1 and isinstance(inputs[0], Mapping):
        case, inputs = {**inputs[0], **case}, ()
    with plain_errors():
        given = Case.of(inputs, case)
        _core.write(os.fspath(path), given.tensors(), given.settings)
