"""PyTorch's scaled products, from the arguments of their operators to an emulated result."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from . import _scaled_mm
from ._compute import emulate
from ._errors import Error

_Given = dict[str, Any]


def by_name(operator: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> _Given:
    names = (argument.name for argument in operator._schema.arguments)
    return dict(zip(names, arguments, strict=False)) | dict(keywords)


def first_scales(given: _Given) -> Any:
    """A's scales, without any second level. None if they are missing."""
    scales = given["scale_a"]
    return next(iter(scales), None) if isinstance(scales, list | tuple) else scales


def has_block_scales(given: _Given) -> bool:
    return _scaled_mm.is_block_scale(first_scales(given))


def has_scales_along_k(given: _Given) -> bool:
    own = first_scales(given)
    return has_block_scales(given) or (own is not None and own.dim() == 2 and own.shape[1] > 1)


def _first_form(given: _Given) -> _Given:
    """The tensors of torch._scaled_mm. It ignores `scale_result` unless the output is FP8."""
    if given.get("scale_result") is not None and given["out_dtype"].itemsize == 1:
        raise Error("scale_result is not covered")
    return {"sfa": given["scale_a"], "sfb": given["scale_b"], "like": "torch._scaled_mm"}


def _second_form(given: _Given) -> _Given:
    """Those of torch.nn.functional.scaled_mm, where a second scale is the per-tensor one."""
    case = {"contraction_dim": given.get("contraction_dim"), "like": _scaled_mm.PRESET}
    for side in "ab":
        recipes = given[f"recipe_{side}"]
        if has_block_scales(given):
            _scaled_mm.require_swizzled(side, recipes, given[f"swizzle_{side}"])
        case |= {f"scale_{side}": given[f"scale_{side}"], f"scale_recipe_{side}": recipes}
    return case


def _grouped_form(given: _Given) -> _Given:
    """Those of torch._scaled_grouped_mm. With a 3-D A it is a batch, and has no offsets."""
    if given["mat2"].dim() != 3:
        raise Error("fpemu takes groups of rows, so mat2 must be G x K x N")
    case = {"sfa": given["scale_a"], "sfb": given["scale_b"], "offsets": given.get("offs")}
    return case | {"like": "torch._scaled_grouped_mm"}


def _second_grouped_form(given: _Given) -> _Given:
    """Those of torch.nn.functional.scaled_grouped_mm, where a second scale is per group."""
    (sfa, *of_a), (sfb, *of_b) = given["scale_a"], given["scale_b"]
    if given.get("contraction_dim"):
        raise Error("contraction_dim is not covered")
    case = _grouped_form(given | {"scale_a": sfa, "scale_b": sfb})
    return case | {"alpha": of_a[0] * of_b[0]} if of_a and of_b else case


FORMS: dict[str, Callable[[_Given], _Given]] = {
    "_scaled_mm": _first_form,
    "_scaled_mm_v2": _second_form,
    "_scaled_grouped_mm": _grouped_form,
    "_scaled_grouped_mm_v2": _second_grouped_form,
}


def product(name: str, given: _Given, settings: Mapping[str, Any]) -> Any:
    """`name` is one of FORMS. The result is a new tensor, even if an `out` is given."""
    torch, out = sys.modules["torch"], given.get("out")
    dtype = given.get("out_dtype") or (None if out is None else out.dtype)
    if dtype is None and "grouped" in name:
        dtype = torch.bfloat16
    if dtype is None:
        raise Error("say which out_dtype: torch.bfloat16, torch.float16 or torch.float32")
    case = FORMS[name](given | {"out_dtype": dtype})
    a, b = given["self"], given["mat2"]
    if a.dim() == b.dim() == 2 and 0 in (a.shape[0], b.shape[1]):
        return torch.empty(a.shape[0], b.shape[1], dtype=dtype, device=a.device)
    return emulate(a=a, b=b, bias=given.get("bias"), out_dtype=dtype, **case, **settings)
