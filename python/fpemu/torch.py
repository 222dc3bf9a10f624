"""PyTorch's block-scaled products on machines whose hardware has none."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from . import _scaled_mm
from ._case import checked_settings
from ._compute import emulate
from ._errors import Error, plain_errors

__all__ = ["emulating"]


def _along_k(scales: Any) -> bool:
    return _scaled_mm.is_block_scale(scales) or (scales.dim() == 2 and scales.shape[1] > 1)


def _first_form(given: dict[str, Any]) -> dict[str, Any] | None:
    """The tensors of torch._scaled_mm. It ignores `scale_result` unless the output is FP8."""
    if not _along_k(given["scale_a"]):
        return None
    return {"sfa": given["scale_a"], "sfb": given["scale_b"], "like": "torch._scaled_mm"}


def _second_form(given: dict[str, Any]) -> dict[str, Any] | None:
    """Those of torch.nn.functional.scaled_mm, where a second scale is the per-tensor one."""
    if not any(map(_along_k, given["scale_a"][:1])):
        return None
    case = {"contraction_dim": given.get("contraction_dim"), "like": _scaled_mm.PRESET}
    for side in "ab":
        recipes = given[f"recipe_{side}"]
        if _scaled_mm.is_block_scale(given["scale_a"][0]):
            _scaled_mm.require_swizzled(side, recipes, given[f"swizzle_{side}"])
        case |= {f"scale_{side}": given[f"scale_{side}"], f"scale_recipe_{side}": recipes}
    return case


def _grouped_form(given: dict[str, Any]) -> dict[str, Any]:
    """Those of torch._scaled_grouped_mm. With a 3-D A it is a batch, and has no offsets."""
    if given["mat2"].dim() != 3:
        raise Error("fpemu takes groups of rows, so mat2 must be G x K x N")
    case = {"sfa": given["scale_a"], "sfb": given["scale_b"], "offsets": given.get("offs")}
    return case | {"like": "torch._scaled_grouped_mm"}


_FORMS: dict[str, Callable[[dict[str, Any]], dict[str, Any] | None]] = {
    "aten::_scaled_mm": _first_form,
    "aten::_scaled_mm_v2": _second_form,
    "aten::_scaled_grouped_mm": _grouped_form,
}


class emulating(TorchDispatchMode):  # type: ignore[misc, unused-ignore]
    """Within it, fpemu computes `torch._scaled_grouped_mm`, and `scaled_mm` with block scales.

        with fpemu.torch.emulating("b200"):
            out = torch._scaled_mm(a, b.t(), sfa, sfb, out_dtype=torch.bfloat16)

    The result has the bits of that unit or card, and lies on the tensors' device. Single products
    with a scale per tensor or row, and all other operations, are left to PyTorch. It holds for the
    calling thread.

    Args:
        unit: A name from `fpemu list units`.
        settings: The rest of the arithmetic, such as `k_slice`.
    """

    def __init__(self, unit: str = "b200", **settings: Any) -> None:
        super().__init__()
        with plain_errors():
            self._settings = checked_settings({"unit": unit, **settings})

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # a subclass, such as torchao's, comes back with plain tensors
        kwargs = kwargs or {}
        form = _FORMS.get(func._schema.name)
        names = (argument.name for argument in func._schema.arguments)
        given = dict(zip(names, args, strict=False)) | kwargs if form else {}
        case = form(given) if form and not given["self"].is_meta else None
        if case is None:
            return func(*args, **kwargs)
        out = given.get("out")
        dtype = given.get("out_dtype") or (None if out is None else out.dtype)
        if dtype is None and form is _grouped_form:
            dtype = torch.bfloat16
        if dtype is None:
            raise Error("say which out_dtype: torch.bfloat16, torch.float16 or torch.float32")
        a, b = given["self"], given["mat2"]
        if a.dim() == b.dim() == 2 and 0 in (a.shape[0], b.shape[1]):
            result = torch.empty(a.shape[0], b.shape[1], dtype=dtype, device=a.device)
        else:
            case |= {"bias": given.get("bias"), "out_dtype": dtype, **self._settings}
            result = emulate(a=a, b=b, **case)
        return result if out is None else out.resize_(result.shape).copy_(result)
