"""PyTorch's block-scaled products on machines whose hardware has none."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from . import _torch_products
from ._case import checked_settings
from ._errors import plain_errors

__all__ = ["emulating"]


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
        space, _, name = func._schema.name.partition("::")
        if space != "aten" or name not in _torch_products.FORMS:
            return func(*args, **kwargs)
        given = _torch_products.by_name(func, args, kwargs)
        is_ours = "grouped" in name or _torch_products.has_scales_along_k(given)
        if given["self"].is_meta or not is_ours:
            return func(*args, **kwargs)
        result, out = _torch_products.product(name, given, self._settings), given.get("out")
        return result if out is None else out.resize_(result.shape).copy_(result)
