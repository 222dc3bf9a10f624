"""The products for which PyTorch calls a closed library, emulated with the card's matrix unit."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from .. import _core, _torch_products
from .._compute import emulate
from .._errors import Error
from . import CARD, IS_AMD, log, refuse

_Given = dict[str, Any]

_UNIT = "exact" if IS_AMD else CARD
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_PROMOTED_EVERY = 128  # elements of K, unless an FP8 product on Hopper has `use_fast_accum`


def _sums(a: Any, b: Any) -> Any:
    """a @ b in f32, for matrices or batches."""
    if 0 in a.shape or 0 in b.shape:
        return a.new_zeros((*a.shape[:-1], b.shape[-1]), dtype=torch.float32)
    arithmetic = {"unit": _UNIT}
    if a.dtype == torch.float32 and not IS_AMD:
        narrows = torch._C._get_cublas_allow_tf32()
        arithmetic = {"unit": _UNIT, "operand_dtype": "tf32"} if narrows else {"unit": "fp32"}
    return emulate(a=a, b=b.mT, out_dtype="f32", **arithmetic).reshape(*a.shape[:-1], -1)


def _product(given: _Given, like: Any) -> Any:
    return _sums(given["self"], given["mat2"]).to(like.dtype)


def _product_and_sum(given: _Given, like: Any) -> Any:
    a, b = (given[name] for name in ("mat1", "mat2", "batch1", "batch2") if name in given)
    result, beta = _sums(a, b) * given.get("alpha", 1), given.get("beta", 1)
    return (result if beta == 0 else result + beta * given["self"].float()).to(like.dtype)


def _groups(given: _Given, like: Any) -> Any:
    """A matrix holds its groups side by side, along the axis that the other operand leaves free."""
    a, b = given["self"], given["mat2"]
    if a.dim() == b.dim() == 3:
        return _product(given, like)
    out = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu")
    out.fill_(torch.nan)  # a card leaves what lies past the last group as it finds it
    for group, ends in enumerate(pairwise([0, *given["offs"].tolist()])):
        own = slice(*ends)
        if b.dim() == 3:
            out[own] = _sums(a[own], b[group])
        elif a.dim() == 3:
            out[:, own] = _sums(a[group], b[:, own])
        else:
            out[group] = _sums(a[:, own], b[own])
    return out


def _scaled(name: str, given: _Given) -> Any:
    """The order of the scales and the slices are those that an H100 showed."""
    capability = None if IS_AMD else _core.capability_of(CARD)
    in_blocks = _torch_products.has_block_scales(given)
    if capability and capability < (needed := 100 if in_blocks else 89):
        raise RuntimeError(f"{name} needs sm_{needed} for these operands, not sm_{capability}")
    settings: dict[str, Any] = {"unit": _UNIT}
    grouped = "grouped" in name
    if not in_blocks and (grouped or not _torch_products.has_scales_along_k(given)):
        if _torch_products.first_scales(given).numel() > 1:
            settings["scale_order"] = "a_first" if grouped else "b_first"
        if capability == 90 and not given.get("use_fast_accum"):
            settings["k_slice"] = _PROMOTED_EVERY
    return _torch_products.product(name, given, settings)


_PLAIN: dict[str, Callable[[_Given, Any], Any]] = {
    "mm": _product,
    "bmm": _product,
    "addmm": _product_and_sum,
    "addmm_": _product_and_sum,
    "baddbmm": _product_and_sum,
    "baddbmm_": _product_and_sum,
    "_grouped_mm": _groups,
}


def emulated(operator: Any, arguments: Sequence[Any], keywords: _Given) -> Any:
    """The result, from CPU tensors. None if the operator is no such product."""
    name = operator._opname
    if name not in _torch_products.FORMS and (
        name not in _PLAIN or arguments[0].dtype not in _FLOATS
    ):
        return None
    # PyTorch's own checks of the arguments, which also give the result's shape and type.
    shapes = tree_map_only(
        torch.Tensor,
        lambda own: torch.empty_strided(own.shape, own.stride(), dtype=own.dtype, device="meta"),
        (arguments, keywords),
    )
    like = operator(*shapes[0], **shapes[1])
    given = _torch_products.by_name(operator, arguments, keywords)
    try:
        if name in _PLAIN:
            result = _PLAIN[name](given, like)
        else:
            result = _scaled(name, given | {"out_dtype": like.dtype})
    except Error as error:
        refuse(f"cannot emulate torch.{name}: {error}")
    log(emulated=f"torch.{name}")
    out = given["self"] if name.endswith("_") else given.get("out")
    return result if out is None else out.resize_(result.shape).copy_(result)
