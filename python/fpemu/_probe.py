"""Finding the layout in which a kernel reads its scales."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._errors import Error, plain_errors
from ._fuzz import three_sizes
from ._kernel import Kernel

_Modes = tuple[tuple[int, ...], tuple[int, ...]]


@dataclass(frozen=True, repr=False, eq=False)
class Layout:
    """From which byte a kernel takes the scale of each row and block."""

    names: list[str]
    """The known layouts that agree with it at the size that was probed."""
    shape: _Modes | None
    """The row's and the block's digits, fastest first, as in CuTe. None if there are none."""
    stride: _Modes | None
    offsets: NDArray[np.int64]
    """By row and block; -1 where no single byte acted as the scale."""
    text: str

    @property
    def name(self) -> str | None:
        """The value for `sfa_layout=` or `sfb_layout=`, if there is one."""
        return self.names[0] if self.names else None

    def __repr__(self) -> str:
        return self.text


def _layout(found: _core.ProbedLayout) -> Layout:
    def digits(field: int) -> _Modes | None:
        rows, columns = (tuple(mode[field] for mode in modes) for modes in found.modes)
        return (rows, columns) if rows else None

    offsets = np.array(found.offsets, np.int64).reshape(-1, found.columns)
    return Layout(found.names, digits(0), digits(1), offsets, found.text.rstrip())


def probe(
    kernel: Callable[..., Any],
    *,
    shape: Sequence[int] | None = None,
    quiet: bool = False,
    arrays: str | None = None,
    device: Any = None,
    **settings: Any,
) -> dict[str, Layout]:
    """Recovers the layout in which a kernel really reads each tensor of scales, and prints it.

    The kernel is called as by `fuzz`. Its formats and the layout of its data must be as the
    settings say; a layout of scales only gives their tensor its shape.

    Args:
        shape: `(M, N, K)`. The default needs no padding in any known layout.
        quiet: Print nothing.

    Returns:
        The layouts, under "sfa" and "sfb" (or "sfb1" and "sfb2").
    """
    sizes = None if shape is None else three_sizes("shape", shape)
    with plain_errors():
        call = Kernel(kernel, settings, arrays, device)
    try:
        with plain_errors():
            found = _core.probe(call, call.settings, call.takes, sizes)
    except Error as error:
        raise error from call.raised
    layouts = {one.role: _layout(one) for one in found}
    if not quiet:
        print(*layouts.values(), sep="\n")
    return layouts
