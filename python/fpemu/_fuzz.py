"""Trying a kernel on awkward inputs."""

import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from . import _core
from ._errors import Error, plain_errors
from ._kernel import Kernel
from ._report import Report
from ._verify import mismatch


@dataclass(frozen=True)
class FuzzResult:
    """How the trials went, none of which failed."""

    verdicts: dict[str, int]
    unstable: int
    """Trials that passed, but whose bits changed from one run to the next."""
    inconclusive: int
    """Trials that got no verdict, and so prove nothing."""

    def __str__(self) -> str:
        counts = {**self.verdicts, "inconclusive": self.inconclusive}
        text = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
        changed = f"; in {self.unstable} the bits changed between runs" if self.unstable else ""
        return f"{sum(counts.values())} trials: {text}{changed}"


def three_sizes(name: str, sizes: Sequence[int]) -> list[int]:
    if not isinstance(sizes, Sequence) or len(sizes) != 3 or min(sizes) < 1:
        raise Error(f"{name} must be three positive sizes (M, N, K), not {sizes!r}")
    return [int(size) for size in sizes]


def fuzz(
    kernel: Callable[..., Any],
    *,
    trials: int = 50,
    repeats: int = 2,
    seed: int = 0,
    largest: Sequence[int] = (320, 320, 1024),
    multiples: Sequence[int] | None = None,
    shapes: Sequence[Sequence[int]] = (),
    poison: bool = True,
    require: str = "rounding",
    save: str | os.PathLike[str] | Literal[False] | None = None,
    arrays: str | None = None,
    device: Any = None,
    **settings: Any,
) -> FuzzResult:
    """Checks a kernel on ragged shapes and awkward values, and shrinks the first failure.

    Args:
        kernel: Takes its arguments by their names in a case (`a`, `b`, `sfa`, `sfb`, and if it
            likes `alpha` and `out`), or else as the library named by `like=` does. It returns
            its output, or fills `out`. With `op=` it takes that operation's tensors by name, and
            returns `out`, `out_scale` and `residual_out` in that order, as far as it has them.
        repeats: How often it runs on each input.
        largest: The largest M, N and K.
        multiples: The kernel takes only multiples of these as M, N and K. By default, the
            library's. What the formats and layouts need is always kept to.
        shapes: Try only these `(M, N, K)`.
        poison: Put NaNs in the scales' unread padding, around each input and in the output buffer.
        require: The worst verdict that passes.
        save: Where the failing case goes; by default, into a new temporary folder.
        arrays: "numpy", "torch" or "jax". The default is "torch" with `like=`, with a GPU as
            `device` or inside `simulating`, and otherwise "numpy".
        device: Where the kernel's arguments lie. For PyTorch, the default is a GPU if there is one.
        settings: `like`, formats, layouts, and any arithmetic to hold the kernel to.

    Raises:
        Mismatch: With the smallest failure found, its diagnosis and its file.
        Error: No trial got a verdict.
    """
    __tracebackhide__ = True
    if seed < 0:
        raise Error(f"the seed must not be negative, but it is {seed}")
    options = _core.FuzzOptions()
    options.trials, options.repeats, options.seed = trials, repeats, seed
    options.poison = bool(poison)
    options.largest = three_sizes("largest", largest)
    options.shapes = [three_sizes("each of shapes", shape) for shape in shapes]
    if multiples is not None:
        options.multiples = three_sizes("multiples", multiples)
    with plain_errors():
        call = Kernel(kernel, settings, arrays, device)
        engine = call.kind.engine()
        with call.kind.guard():
            verdicts, unstable, inconclusive, failure = _core.fuzz(
                call, call.settings, call.takes, engine, options, require
            )
            if failure is None:
                return FuzzResult(verdicts, unstable, inconclusive)
            text, tensors, used, judged = failure
            report = Report(_core.verify(tensors, used, engine, False)) if judged else None
    raised = call.raised if "the kernel raised" in text else None
    if raised:
        text += (
            f"\nIt was given {call.kind.library} arrays, which arrays= changes. "
            "If it does not take this shape, say so with multiples= or shapes=."
        )
    if save is None:
        save = Path(tempfile.mkdtemp(prefix="fpemu-")) / "fuzz.safetensors"
    raise mismatch(text, report, require, tensors, used, save or None) from raised
