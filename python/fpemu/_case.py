"""From a function's arguments to the named arrays and the settings of a case."""

import numbers
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from . import _core, _scaled_mm
from ._arrays import FP6, Array, Kind, dtype_name, is_array, is_torch, to_tensor, torch_view
from ._errors import Error
from ._quantized import unpack_operands

SETTINGS = frozenset(_core.setting_names())
POSITIONAL = ("a", "b", "sfa", "sfb", "alpha")
# By operation, where they are not those of a GEMM.
_OTHER_POSITIONAL = {
    "quantize": ("x",),
    "gate": ("x",),
    "rmsnorm": ("x", "weight", "eps"),
    "moe": ("x", "w1", "w2", "topk_weights", "topk_ids"),
}
# The beginnings of the names that may be plain numbers.
_NUMBERS = (
    *("alpha", "bias", "sf", "eps", "x_amax", "x_scale", "h_scale", "out_scale"),
    *("x_global_scale", "h_global_scale", "out_global_scale"),
)
_INDICES = ("offsets", "sfa_offsets", "counts", "group_ids", "expert_map")


def setting_text(value: Any) -> str:
    if isinstance(value, str | numbers.Number):
        return str(value)
    if is_array(value):
        return str(value.item())
    if isinstance(value, list | tuple | set) and all(isinstance(item, str) for item in value):
        return ",".join(sorted(value)) or "none"
    try:
        return dtype_name(value)
    except TypeError:
        return repr(value)


def checked_settings(given: Mapping[str, Any]) -> dict[str, str]:
    return _core.checked({name: setting_text(v) for name, v in given.items() if v is not None})


def _spelled_as_settings(named: Mapping[str, Any]) -> dict[str, Any]:
    """`K_Slice` and `k-slice` become `k_slice`. The names of arrays stay as they are."""
    spelled: dict[str, Any] = {}
    for name, value in named.items():
        plain = name.strip().lower().replace("-", "_")
        if plain in spelled and plain in SETTINGS:
            raise Error(f"{plain} is given twice. Keep one.")
        spelled[plain if plain in SETTINGS else name] = value
    return spelled


def _is_numbers(value: object) -> bool:
    items = value if isinstance(value, list | tuple) and value else [value]
    return all(isinstance(item, numbers.Real) for item in items)


def _entries(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Lists are flattened as in a saved file: entry 2 of entry 0 is `0.2`."""
    if isinstance(value, list | tuple) and not _is_numbers(value):
        for index, item in enumerate(value):
            yield from _entries(f"{path}.{index}", item)
    elif value is not None:
        yield path, value


def _groups(role: str, value: Any) -> dict[str, Any]:
    """`a=[x, y]` gives `0.a` and `1.a`."""
    if isinstance(value, list | tuple) and not _is_numbers(value):
        return {f"{i}.{role}": item for i, item in enumerate(value) if item is not None}
    return {} if value is None else {role: value}


def role_of(name: str) -> str:
    """Without its group's number."""
    return next((part for part in name.split(".") if not part.isdigit()), name)


@dataclass(frozen=True)
class Case:
    arrays: dict[str, Array]
    settings: dict[str, str]

    @staticmethod
    def of(positional: Sequence[Any], named: Mapping[str, Any]) -> "Case":
        named = _spelled_as_settings(named)
        if "rtol" in named or "atol" in named:
            raise Error("there is no tolerance to choose: leave out rtol and atol")
        if isinstance(named.get("out"), str | os.PathLike):
            raise Error("out must be an array. For a saved case, use verify(**fpemu.load(path)).")
        if not positional and isinstance(named.get("data"), list | tuple):
            positional, named = named["data"], {**named, "data": None}
        like = checked_settings({"like": named.get("like")}).get("like")
        if like == _scaled_mm.PRESET:
            positional, named = (), _scaled_mm.as_case(positional, named)
        settings = checked_settings(
            {name: v for name, v in named.items() if name in SETTINGS or isinstance(v, str)}
        )
        arrays: dict[str, Array] = {}
        for name, value in named.items():
            if name not in SETTINGS and not isinstance(value, str):
                arrays.update(_groups(name, value))
        arrays = _with_positional(arrays, positional, like, settings.get("op", "gemm"))
        for name in _INDICES:
            if isinstance(arrays.get(name), list | tuple):
                arrays[name] = np.asarray(arrays[name])
        unpack_operands(arrays, settings)
        for name, value in arrays.items():
            role = role_of(name)
            if is_array(value):
                if role in ("a", "b", "b1", "b2") and dtype_name(value.dtype) in FP6:
                    settings.setdefault(f"{role[0]}_format", FP6[dtype_name(value.dtype)])
            elif not (_is_numbers(value) and role.startswith(_NUMBERS)):
                if _core.unused([role]) and role not in ("b1", "b2"):
                    _core.checked({name: str(value)})  # offers the nearest setting
                raise Error(
                    f'"{name}" must be a NumPy, PyTorch or JAX array, not {type(value).__name__}'
                )
        return Case(arrays, settings)

    @cached_property
    def kind(self) -> Kind:
        return Kind.of(self.arrays.values())

    def tensors(self) -> dict[str, _core.Tensor]:
        """In host memory."""
        return {name: to_tensor(v, name, self._k_axis(name, v)) for name, v in self.arrays.items()}

    def tensors_in_place(self) -> dict[str, _core.Tensor]:
        """As `tensors`, but what PyTorch has on a GPU is not copied to the host."""
        device = self.kind.device
        return {
            name: torch_view(value, name, device)
            if is_torch(value) and value.is_cuda
            else to_tensor(value, name, self._k_axis(name, value))
            for name, value in self.arrays.items()
        }

    def _k_axis(self, name: str, value: Array) -> int:
        if not is_array(value) or "float4" not in dtype_name(value.dtype):
            return -1
        settings = _core.spelled_out(self.settings)
        transposed = settings.get(f"{role_of(name)[0].replace('w', 'b')}_layout") == "transposed"
        return -1 - transposed - (value.ndim == 3 and settings.get("batch_axis") == "last")

    def warn_of_unused(self, stacklevel: int = 4) -> None:
        if unused := _core.unused([role_of(name) for name in self.arrays]):
            warnings.warn(f"fpemu has no use for {', '.join(unused)}", stacklevel=stacklevel)


def _with_positional(
    arrays: dict[str, Array], positional: Sequence[Any], like: str | None, op: str
) -> dict[str, Array]:
    preset = _core.preset(like) if like else None
    if preset and preset.one_tuple:
        if len(positional) == 1 and isinstance(positional[0], list | tuple):
            positional = positional[0]
        if preset.grouped:
            positional = positional[:3]  # the sizes that follow are in the shapes too
        if "w1" in preset.roles and positional and isinstance(positional[-1], Mapping):
            positional = positional[:-1]  # so are those of a MoE layer
        for index, value in enumerate(positional):
            arrays.update(_entries(str(index), value))
    elif preset and "0.0" in preset.paths:  # DeepGEMM's pairs
        if "counts" in preset.roles and len(positional) == 5:
            positional = positional[:4]  # `expected_m` is a hint, and changes no result
        for index, value in enumerate(positional):
            arrays.update(_entries(str(index), value))
    else:
        roles: Sequence[str] = _OTHER_POSITIONAL.get(op, POSITIONAL)
        if preset:
            roles = [
                r for r, path in zip(preset.roles, preset.paths, strict=True) if path.isdigit()
            ]
        if len(positional) > len(roles):
            raise Error(
                f"{like or 'fpemu'} takes {', '.join(roles) or 'nothing'} by position, but "
                f"there are {len(positional)} arguments. Give the others by name."
            )
        for role, value in zip(roles, positional, strict=False):
            if value is not None and any(role_of(name) == role for name in arrays):
                raise Error(f'"{role}" is given both by position and by name')
            arrays.update(_groups(role, value))
    if not preset:
        return arrays
    return {role: arrays[name] for name, role in preset.roles_of(list(arrays)).items()}
