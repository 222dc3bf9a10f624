"""Whole checkpoints, as the commands of the same names treat them."""

import json
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from . import _core
from ._errors import Error

AnyPath: TypeAlias = str | os.PathLike[str]
Names: TypeAlias = str | Sequence[str]


@dataclass(frozen=True, repr=False)
class Outcome:
    """What `quantize`, `convert` or `dequantize` did to a checkpoint."""

    text: str
    """What the command prints."""
    lossless: bool
    """Only after `convert`: the output is the whole model, and the same model."""
    losses: list[str]
    """What the options allowed `convert` to lose."""
    notes: list[str]
    warnings: list[str]
    quantized: list[str]
    """Only in a dry run: the layers that would be quantized."""
    left: list[str]
    """The large tensors that `quantize` leaves in floats, each with the reason."""

    def __repr__(self) -> str:
        return self.text.rstrip()


@dataclass(frozen=True, repr=False)
class _Printed:
    text: str
    _json: str

    def to_json(self) -> str:
        return self._json

    def to_dict(self) -> dict[str, Any]:
        data: dict[str, Any] = json.loads(self._json)
        return data

    def __repr__(self) -> str:
        return self.text.rstrip()


@dataclass(frozen=True, repr=False)
class Inspection(_Printed):
    """The fields of `fpemu inspect --json`. It is true if nothing was found."""

    conventions: list[str]
    weights: list[dict[str, Any]]
    findings: list[dict[str, str]]
    not_checked: list[str]

    def __bool__(self) -> bool:
        return not self.findings


@dataclass(frozen=True, repr=False)
class Drift(_Printed):
    """The fields of `fpemu drift --json`."""

    totals: list[dict[str, Any]]
    tensors: list[dict[str, Any]]
    skipped: list[dict[str, str]]
    warnings: list[str]
    _html: str = field(compare=False)

    def _repr_html_(self) -> str:
        return self._html


@contextmanager
def _python_errors() -> Iterator[None]:
    try:
        yield
    except (_core.Error, RuntimeError) as error:  # the second is the file system's
        raise Error(str(error)) from None


def _listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _outcome(done: _core.Outcome, output: str, stacklevel: int) -> Outcome:
    for warning in done.warnings:
        warnings.warn(warning, stacklevel=stacklevel)
    return Outcome(
        done.text(output),
        done.lossless,
        done.losses or [],
        done.notes,
        done.warnings,
        done.quantized,
        done.left,
    )


def _options(
    to: str | None, recipe: str | None, drop: Names, other_loader: bool, dry_run: bool
) -> _core.ConversionOptions:
    options = _core.ConversionOptions()
    if to is not None:
        options.choose_convention(to)
    if recipe is not None:
        options.choose_recipe(recipe)
    options.drop, options.other_loader, options.dry_run = _listed(drop), other_loader, dry_run
    return options


def quantize_checkpoint(
    source: AnyPath,
    output: AnyPath | None = None,
    *,
    recipe: str,
    to: str | None = None,
    include: Names = (),
    exclude: Names = (),
    amax: float | None = None,
    global_scale: float | None = None,
    scale_layout: str = "linear",
    data_layout: str = "linear",
    drop: Names = (),
    other_loader: bool = False,
    dry_run: bool = False,
) -> Outcome:
    """Quantizes a model's linear layers, or every matrix of a plain file.

    Args:
        output: Only a dry run needs none.
        recipe: "nvfp4", "mxfp4" or a name from `fpemu list recipes`.
        to: The convention to write.
        include: Shell patterns for layers to quantize besides the known ones.
        exclude: Shell patterns for layers to leave in floats.
    """
    written = os.fspath(output or "")
    with _python_errors():
        options = _options(to, recipe, drop, other_loader, dry_run)
        options.include, options.exclude = _listed(include), _listed(exclude)
        options.choose_scale(amax, global_scale)
        options.choose_layouts(scale_layout, data_layout)
        done = _core.quantize_checkpoint(os.fspath(source), written, options)
    return _outcome(done, written, stacklevel=4)


def convert(
    source: AnyPath,
    output: AnyPath | None = None,
    *,
    to: str,
    requantize: bool = False,
    recipe: str | None = None,
    drop: Names = (),
    other_loader: bool = False,
    dry_run: bool = False,
) -> Outcome:
    """Writes the same model in another convention, or raises `Error` and writes nothing.

    Args:
        requantize: Allows quantizing again where the values cannot be kept.
        recipe: Requantizes with this recipe.
        drop: What the output may lose: "activations", "kv-cache", or what a refusal names.
        other_loader: Writes even what the convention's own loader would misread.
    """
    written = os.fspath(output or "")
    with _python_errors():
        options = _options(to, recipe, drop, other_loader, dry_run)
        options.requantize = requantize
        done = _core.convert_checkpoint(os.fspath(source), written, options)
    return _outcome(done, written, stacklevel=3)


def dequantize_checkpoint(
    source: AnyPath, output: AnyPath, *, dtype: Any = "f32", drop: Names = ()
) -> Outcome:
    """Writes the model in float32, bfloat16 or float16."""
    written, name = os.fspath(output), getattr(dtype, "__name__", str(dtype))
    with _python_errors():
        done = _core.dequantize_checkpoint(os.fspath(source), written, name, _listed(drop))
    return _outcome(done, written, stacklevel=4)


def inspect(source: AnyPath) -> Inspection:
    """What a file or checkpoint holds, and what is wrong with it."""
    with _python_errors():
        report, text = _core.inspect(os.fspath(source))
    data = json.loads(report)
    fields = (data[key] for key in ("conventions", "weights", "findings", "not_checked"))
    return Inspection(text, report, *fields)


def drift(source: AnyPath, other: AnyPath | None = None, *, recipe: Names = ()) -> Drift:
    """The error of each tensor under some recipes, or that of `other` against `source`.

    Args:
        recipe: One name or several, or "all". The default is four FP4 recipes.
    """
    with _python_errors():
        second = None if other is None else os.fspath(other)
        report, text, html = _core.drift(os.fspath(source), second, _listed(recipe))
    data = json.loads(report)
    return Drift(
        text, report, data["totals"], data["tensors"], data["skipped"], data["warnings"], html
    )
