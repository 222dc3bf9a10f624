"""From the arguments of a Triton launch to the parameters and the memory of its PTX."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch

from . import _core
from ._errors import Error, plain_errors
from ._simulate import Simulation

_FLOATS = {
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp32": np.float32,
    "f32": np.float32,
    "fp64": np.float64,
}
_SCRATCH_ALIGNMENT = 128
_TF32 = 11  # a tensor map's type that rounds what it loads


def tensor_in(value: Any, address: int, depth: int = 2) -> Any:
    """Triton takes any object with `data_ptr()`. Only the tensor that it wraps has an extent."""
    if isinstance(value, torch.Tensor):
        return value if value.data_ptr() == address else None
    parts = getattr(value, "__dict__", {}).values() if depth > 0 else ()
    found = (tensor_in(part, address, depth - 1) for part in parts)
    return next((tensor for tensor in found if tensor is not None), None)


def extent_of(tensor: Any) -> int:
    """The bytes from its first element to its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * int(tensor.element_size()) if tensor.numel() > 0 else 0


class Packer:
    def __init__(
        self,
        launch: _core.Launch,
        descriptors: Sequence[dict[str, Any]] | None,
        simulation: Simulation,
    ) -> None:
        """`descriptors` say how each tensor descriptor is compiled. Before sm_90 there are none."""
        self._launch = launch
        self._simulation = simulation
        self._descriptors = iter(descriptors or ())
        self._tensors: list[Any] = []  # which must outlive the launch

    def add(self, name: str, kind: Any, value: Any) -> None:
        """`kind` is a type of Triton's signatures, such as "*fp16" or "i32", or a tuple of them."""
        if isinstance(kind, tuple):
            for i, (own_kind, own) in enumerate(zip(kind, value, strict=True)):
                self.add(f"{name}[{i}]", own_kind, own)
        elif kind.startswith("tensordesc"):
            self._add_descriptor(name, kind, value)
        elif kind.startswith("*"):
            self.add(name, "u64", self.address_of(name, value))
        elif kind in _FLOATS:
            self._launch.add_parameter(np.array(value, _FLOATS[kind]).tobytes())
        elif kind != "constexpr":
            size = max(int(kind[1:]) // 8, 1)
            self._launch.add_parameter((int(value) % 256**size).to_bytes(size, "little"))

    def add_scratch(self, size: int) -> None:
        scratch = np.zeros(size + _SCRATCH_ALIGNMENT, np.uint8)
        self._tensors.append(scratch)
        start = scratch.ctypes.data + -scratch.ctypes.data % _SCRATCH_ALIGNMENT
        self.add("scratch", "u64", self._launch.add_buffer("Triton's scratch memory", start, size))

    def address_of(self, name: str, value: Any) -> int:
        """The kernel may reach a tensor from its first element to its last, and no further."""
        if value is None or isinstance(value, int):
            return value or 0
        tensor = tensor_in(value, value.data_ptr())
        if tensor is None or not self._simulation.can_reach(tensor):
            raise Error(f'"{name}" must be a PyTorch tensor on {self._simulation.home}')
        size = extent_of(tensor)
        if size > 0 and tensor.data_ptr() == 0:
            raise Error(
                f'"{name}" is a {type(tensor).__name__} that wraps its data. Give the plain tensor.'
            )
        self._tensors.append(tensor)
        if self._simulation.whole_storages and size > 0:
            storage = tensor.untyped_storage()
            offset: int = tensor.data_ptr() - storage.data_ptr()
            return self._launch.add_buffer(name, storage.data_ptr(), storage.nbytes()) + offset
        return self._launch.add_buffer(name, tensor.data_ptr(), size)

    def _add_descriptor(self, name: str, kind: str, descriptor: Any) -> None:
        if kind.startswith("tensordesc_im2col"):
            raise Error(f'"{name}" is an im2col descriptor, which the simulator does not cover')
        address = self.address_of(name, descriptor.base)
        shape, strides = list(descriptor.shape), list(descriptor.strides)
        fills_nan = descriptor.padding == "nan"
        rounds = getattr(descriptor, "round_f32_to_tf32", None)
        if (form := next(self._descriptors, None)) is None:
            for number in (address, *shape, *strides):
                self.add(name, "i64", number)
            for flag in (fills_nan,) if rounds is None else (fills_nan, rounds):
                self.add(name, "i1", flag)
        else:
            sizes = [*shape[:-1], shape[-1] * (2 if form["fp4_padded"] else 1)]
            steps = [step * form["elem_size"] for step in strides[:-1]]
            element = _TF32 if rounds else form["elem_type"]
            with plain_errors():
                self._launch.add_tensor_map(
                    address,
                    sizes[::-1],
                    steps[::-1],
                    form["block_size"][::-1],
                    element,
                    form["swizzle"],
                    fills_nan,
                )
        self.add(name, ("i32",) * len(shape) + ("i64",) * len(strides), shape + strides)
