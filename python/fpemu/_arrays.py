"""Between the arrays of NumPy, PyTorch and JAX and the tensors of the C++ libraries."""

import importlib
import os
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import ml_dtypes  # noqa: F401  (tells NumPy the names of its dtypes)
import numpy as np

from . import _core
from ._errors import Error

Array: TypeAlias = Any
"""An array of NumPy, PyTorch or JAX."""

IN_SIMULATED_PROGRAM = "FPEMU_SIMULATED_CARD" in os.environ
"""Inside `fpemu simulate`, where CUDA tensors lie in the host's memory."""

# NumPy, ml_dtypes and PyTorch agree on these names.
_DTYPES = {
    "bool": "BOOL",
    **{
        f"{kind}{bits}": f"{kind[0].upper()}{bits}"
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
    "float4_e2m1fn_x2": "F4",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "float16": "F16",
    "bfloat16": "BF16",
    "float32": "F32",
    "float64": "F64",
    "complex64": "C64",
}
_NAMES = {ours: name for name, ours in _DTYPES.items()}
FP6 = {"float6_e2m3fn": "mxfp6_e2m3", "float6_e3m2fn": "mxfp6_e3m2"}


def is_torch(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _is_jax(value: object) -> bool:
    return "jax" in sys.modules and isinstance(value, sys.modules["jax"].Array)


def is_array(value: object) -> bool:
    return hasattr(value, "__array__") and not isinstance(value, type)


@cache  # NumPy takes microseconds to name a dtype, and a grouped GEMM has hundreds of arrays
def dtype_name(dtype: Any) -> str:
    return (
        str(dtype).removeprefix("torch.")
        if "torch" in type(dtype).__module__
        else np.dtype(dtype).name
    )


def _our_dtype(dtype: Any, what: str) -> str:
    name = dtype_name(dtype)
    if name in FP6:
        return "U8"
    if name not in _DTYPES:
        raise Error(f'"{what}" has the dtype {name}, but fpemu takes {", ".join(_DTYPES)}')
    return _DTYPES[name]


def _as_integers(tensor: Array) -> Array:
    """PyTorch cannot copy or convert some of its own narrow types."""
    return tensor.view(getattr(sys.modules["torch"], f"int{8 * tensor.element_size()}"))


def torch_view(tensor: Array, what: str, device: Any = "cpu") -> _core.Tensor:
    """The tensor where it lies, if that is `device`, or else a copy there."""
    if tensor.is_meta or tensor.layout != sys.modules["torch"].strided or tensor.is_nested:
        raise Error(
            f'"{what}" must be a dense tensor with data, not {tensor.layout} on {tensor.device}'
        )
    dtype = _our_dtype(tensor.dtype, what)
    plain = tensor
    # Each of PyTorch's steps takes microseconds, and most tensors need none.
    if tensor.device != device or tensor.is_conj() or tensor.is_neg():
        plain = _as_integers(tensor.detach().resolve_conj().resolve_neg()).to(device)
    if plain.data_ptr() == 0 and plain.numel() > 0:
        raise Error(
            f'"{what}" is a {type(tensor).__name__} that wraps its data. Give the plain tensor.'
        )
    return _core.Tensor(dtype, plain.shape, plain.stride(), plain.data_ptr(), plain, plain.is_cuda)


def _pack_fp4(array: Array, what: str, axis: int) -> Array:
    """ml_dtypes and JAX keep one FP4 element to a byte."""
    axis = axis if array.ndim > 1 else 0
    if array.ndim == 0 or array.shape[axis] % 2:
        raise Error(f'"{what}" is FP4 of shape {array.shape}, but its length along K must be even')
    codes = np.moveaxis(array.view(np.uint8), axis, -1) & 15
    return np.moveaxis(codes[..., ::2] | codes[..., 1::2] << 4, -1, axis)


def to_tensor(value: Array, what: str, k_axis: int = -1) -> _core.Tensor:
    """A view of the array in host memory. It is copied only if no such view exists."""
    if is_torch(value):
        return torch_view(value, what)
    if hasattr(value, "__cuda_array_interface__") and not _is_jax(value):
        raise Error(f'"{what}" is a {type(value).__module__} array. Give torch.as_tensor() of it.')
    array = np.asarray(value) if is_array(value) else np.asarray(value, np.float32)
    if dtype_name(array.dtype) == "float4_e2m1fn":
        array, dtype = _pack_fp4(array, what, k_axis), "F4"
    else:
        dtype = _our_dtype(array.dtype, what)
    if not array.dtype.isnative or any(step < 0 or step % array.itemsize for step in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    strides = [step // array.itemsize for step in array.strides]
    return _core.Tensor(dtype, array.shape, strides, array.ctypes.data, array, False)


class _Memory:
    """Lets NumPy view a tensor's items as integers, and keeps the tensor alive."""

    def __init__(self, tensor: _core.Tensor) -> None:
        self.tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.pointer, False),
            "typestr": f"<i{tensor.item_bytes}",
            "shape": tuple(tensor.shape),
            "strides": tuple(step * tensor.item_bytes for step in tensor.strides),
        }


def integers(tensor: _core.Tensor) -> Array:
    if 0 in tensor.shape:
        return np.empty(tensor.shape, f"i{tensor.item_bytes}")
    return np.asarray(_Memory(tensor))


@cache
def _devices() -> list[str]:
    return _core.devices()


@dataclass(frozen=True)
class Kind:
    """A library's arrays on a device."""

    library: str = "numpy"
    device: Any = None

    @staticmethod
    def of(values: Iterable[Array]) -> "Kind":
        """That of the first array that is on a GPU, or else not NumPy's."""
        kinds = [
            Kind("torch", value.device)
            if is_torch(value)
            else Kind("jax", min(value.devices(), key=str))
            for value in values
            if is_torch(value) or _is_jax(value)
        ]
        return next((kind for kind in kinds if kind.on_cuda), kinds[0] if kinds else Kind())

    @staticmethod
    def named(library: str, device: Any = None) -> "Kind":
        if library not in ("numpy", "torch", "jax"):
            raise Error(f'arrays must be "numpy", "torch" or "jax", not {library!r}')
        module = importlib.import_module(library)
        if library == "numpy" and device not in (None, "cpu"):
            raise Error(f'NumPy has no arrays on {device}. Add arrays="torch".')
        if library == "torch":
            device = module.empty(0, device=device or "cpu").device
        if library == "jax" and isinstance(device, str):
            platform, _, index = device.partition(":")
            device = module.devices(platform)[int(index or 0)]
        return Kind(library, device)

    @property
    def on_cuda(self) -> bool:
        return self.library == "torch" and self.device.type == "cuda"

    def engine(self) -> str:
        """Where emulation runs by default: on the arrays' GPU, if this build can use it."""
        usable = self.on_cuda and not IN_SIMULATED_PROGRAM and "cuda" in _devices()
        return f"cuda:{self.device.index}" if usable else "cpu"

    def guard(self) -> AbstractContextManager[object]:
        """Restores PyTorch's current GPU, which the C++ side may change."""
        if not self.on_cuda:
            return nullcontext()
        guard: AbstractContextManager[object] = sys.modules["torch"].cuda.device(self.device)
        return guard

    def wait(self) -> None:
        """Until the GPU has done what is in PyTorch's current stream."""
        sys.modules["torch"].cuda.current_stream(self.device).synchronize()

    def dtype(self, ours: str) -> Any:
        name = _NAMES[ours]
        if self.library != "torch":
            return np.dtype("uint8" if ours == "F4" else name)
        torch = sys.modules["torch"]
        # Before 2.8, PyTorch keeps these codes in bytes.
        return (
            getattr(torch, name, torch.uint8) if ours in ("F4", "F8_E8M0") else getattr(torch, name)
        )

    def typed(self, items: Array, ours: str) -> Array:
        """From a NumPy array of integers with the same bits."""
        if self.library == "torch":
            return sys.modules["torch"].from_numpy(items).to(self.device).view(self.dtype(ours))
        array = items.view(self.dtype(ours))
        return sys.modules["jax"].device_put(array, self.device) if self.library == "jax" else array

    def array(self, tensor: _core.Tensor) -> Array:
        """From a tensor that nothing else uses."""
        return self.typed(integers(tensor), tensor.dtype)
