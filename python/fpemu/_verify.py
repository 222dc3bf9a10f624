"""Judging a kernel's output."""

import os
import shlex
import warnings
from collections.abc import Sequence
from typing import Any

from . import _core
from ._arrays import Array
from ._case import Case
from ._errors import plain_errors
from ._report import Report


class Mismatch(AssertionError):
    """A kernel failed the check. The message is the diagnosis."""

    __module__ = "fpemu"

    report: Report | None = None
    """None only where `fuzz` got no output to judge."""
    path: str | None = None
    """The saved case, if there is one."""


def mismatch(
    text: str,
    report: Report | None,
    require: str,
    tensors: dict[str, _core.Tensor],
    settings: dict[str, str],
    path: str | os.PathLike[str] | None,
) -> Mismatch:
    """Saves the case if there is a path. A failure to do so must not hide the diagnosis."""
    lines = [text] if text else []
    require = _core.verdict_to_require(require)
    if report is not None:
        lines.append(repr(report))
        if report.passes():
            lines.append(f"The check failed because {require} was required.")
    saved = None if path is None else os.fspath(path)
    if saved is not None:
        try:
            _core.write(saved, tensors, settings)
            flag = "" if require == "rounding" else f" --require {require}"
            command = f"To look again: fpemu verify {shlex.quote(saved)}{flag}"
            lines.append(f"The inputs are in {saved}" if report is None else command)
        except _core.Error as error:
            lines.append(f"The case was not saved: {error}")
            saved = None
    failure = Mismatch("\n".join(lines))
    failure.report, failure.path = report, saved
    return failure


def _judge(case: Case, device: str | None, drift: bool = False) -> Report:
    kind = case.kind
    own = kind.engine()
    device = str(device or own)
    with kind.guard():
        if own != "cpu" and own in (device, f"{device}:0"):
            tensors = case.tensors_in_place()
            kind.wait()
        else:
            tensors = case.tensors()
        return Report(_core.verify(tensors, case.settings, device, drift))


def verify(
    out: Array = None, *inputs: Array, device: str | None = None, drift: bool = False, **case: Any
) -> Report:
    """Says whether `out` is the product of the case's operands and, if not, why.

    The tensors of another operation take the place of those: `x`, `x_codes` and `x_scale` for a
    quantizer, `x` for a gate, `x`, `weight` and `eps` for RMSNorm, `x`, `w1` and so on for MoE.

    Args:
        out: What the kernel wrote; a list for a grouped GEMM.
        inputs: `a, b, sfa, sfb, alpha`, or with `like=` that library's own arguments or tuple.
        device: Where the emulation runs, which changes no bit. By default, where the arrays are.
        drift: Also study how the error grows along K and differs between units, as `--drift` does.
        case: Tensors (`a`, `b`, `sfa`, `sfb`, `alpha`, `bias`, ...) and settings (`like`,
            `sfa_layout`, `unit`, ...), as `fpemu verify` takes them.

    Raises:
        Error: The case cannot be used, or cannot tell anything.
    """
    with plain_errors():
        return _judge(Case.of(inputs, {"out": out, **case}), device, drift)


def assert_gemm(
    out: Array = None,
    *inputs: Array,
    require: str = "rounding",
    save: str | os.PathLike[str] | None = None,
    device: str | None = None,
    **case: Any,
) -> Report:
    """`verify` as an assertion. It takes the place of `torch.testing.assert_close`.

    Args:
        require: The worst verdict that passes: "bit-exact", "rounding" or "lossy".
        save: Where to write the case if the check fails, for `fpemu verify`.

    Raises:
        Mismatch: The check failed. This is an `AssertionError` that carries the report.
        Error: The case cannot be used, or cannot tell anything.
    """
    __tracebackhide__ = True
    return _asserted(inputs, {"out": out, **case}, require, save, device)


def assert_moe(
    out: Array = None,
    *inputs: Array,
    require: str = "rounding",
    save: str | os.PathLike[str] | None = None,
    device: str | None = None,
    **case: Any,
) -> Report:
    """`assert_gemm` for a mixture-of-experts layer.

    Args:
        inputs: `x, w1, w2, topk_weights, topk_ids`, or with `like=` that library's arguments.
        case: The weights' scales `sfw1` and `sfw2`, `a_recipe` for the quantizer of the
            activations, and whatever else docs/operations.md lists.
    """
    __tracebackhide__ = True
    return _asserted(inputs, {"out": out, "op": "moe", **case}, require, save, device)


def assert_quantized(
    x: Array,
    x_codes: Array,
    x_scale: Array = None,
    *,
    require: str = "rounding",
    save: str | os.PathLike[str] | None = None,
    **case: Any,
) -> Report:
    """Asserts that some library's recipe turns `x` into a quantizer's codes and scales.

    Args:
        x_codes: What the quantizer wrote. A `Quantized` or a torchao tensor brings its own scales.
        require, save: As for `assert_gemm`.
        case: The global scale, as `x_global_scale` (a divisor), `x_scale_2` (a multiplier) or
            `x_amax`. `a_recipe`, `a_layout` and `sfa_layout` each admit only what they name.

    Raises:
        Mismatch: No recipe reproduces the bytes.
    """
    __tracebackhide__ = True
    tensors = {"x": x, "x_codes": x_codes, "x_scale": x_scale}
    return _asserted((), tensors | case, require, save, None)


def _asserted(
    inputs: Sequence[Array],
    case: dict[str, Any],
    require: str,
    save: str | os.PathLike[str] | None,
    device: str | None,
) -> Report:
    __tracebackhide__ = True
    with plain_errors():
        _core.verdict_to_require(require)
        given = Case.of(inputs, case)
        report = _judge(given, device)
    if not report.passes(require):
        tensors = {} if save is None else given.tensors()
        raise mismatch("", report, require, tensors, given.settings, save)
    for warning in report.warnings:
        warnings.warn(warning, stacklevel=3)
    return report
