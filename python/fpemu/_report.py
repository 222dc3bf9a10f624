"""What `verify` found."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

from . import _core
from ._errors import plain_errors

Verdict = Literal["bit-exact", "rounding", "lossy", "wrong"]
_VERDICTS = ("bit-exact", "rounding", "lossy", "wrong")


@dataclass(frozen=True)
class Cause:
    """A fault. It is `confirmed` if emulating it reproduces the kernel's output."""

    id: str
    operand: str | None
    confirmed: bool
    text: str
    fix: str
    alternatives: list[str]
    settings: dict[str, str]
    """If the kernel is meant to work this way: the settings under which it passes."""
    stage: str | None
    """In an operation of several stages: the one that has the fault."""
    telling_input: dict[str, Any] | None
    """Where other faults fit too: the `profile` and `shape` of inputs that tell them apart."""
    group: int | None


@dataclass(frozen=True)
class Finding:
    """What is known of a fault beside its causes."""

    id: str
    text: str
    residual: float | None
    data: dict[str, list[float]]
    group: int | None


_Item = TypeVar("_Item", Cause, Finding)


def _each(kind: type[_Item], items: list[dict[str, Any]]) -> list[_Item]:
    blank: dict[str, Any] = {"group": None}
    return [kind(**{f.name: (blank | item)[f.name] for f in fields(kind)}) for item in items]


@dataclass(frozen=True)
class _Rendered:
    """A report of the C++ side as plain text, which can be pickled."""

    verdict: str
    warnings: list[str]
    json: str
    text: str
    page: str
    fragment: str
    groups: list["_Rendered"]

    @staticmethod
    def of(shown: "_core.Result | _Rendered") -> "_Rendered":
        groups = [*map(_Rendered.of, shown.groups)]
        return _Rendered(
            shown.verdict,
            shown.warnings,
            shown.json,
            shown.text,
            shown.page,
            shown.fragment,
            groups,
        )


class Report:
    """The fields of `fpemu verify --json`. It is true if the kernel passes."""

    op: str
    device: str
    # Only the report of a GEMM or a layer has these.
    outputs: int
    bit_equal: int
    out_of_bound: int
    arithmetic: dict[str, Any]
    also_match: list[dict[str, Any]]
    drift: dict[str, Any]
    # Only the report of a quantizer has these.
    recipes: list[str]
    closest: str
    data_layouts: list[str]
    scale_layouts: list[str]
    differing_blocks: int

    def __init__(self, shown: _core.Result | _Rendered) -> None:
        self._shown = shown
        self.verdict = cast(Verdict, shown.verdict)
        self.warnings: list[str] = shown.warnings

    @cached_property
    def _data(self) -> dict[str, Any]:
        """A passing check seldom looks further than the verdict, so the rest is read on demand."""
        return self.to_dict()

    if not TYPE_CHECKING:  # or a type checker would accept any name

        def __getattr__(self, name: str) -> Any:
            if name in Report.__annotations__ and name in self._data:
                return self._data[name]
            raise AttributeError(f"this report has no attribute {name!r}")

    @cached_property
    def parts(self) -> dict[str, Verdict]:
        """The verdict of each group or stage, by its name."""
        return {part["name"]: part["verdict"] for part in self._data["parts"]}

    @cached_property
    def causes(self) -> list[Cause]:
        return _each(Cause, self._data["causes"])

    @cached_property
    def findings(self) -> list[Finding]:
        return _each(Finding, self._data["findings"])

    @cached_property
    def groups(self) -> dict[int, "Report"]:
        """For a grouped GEMM, the report of each group that has rows."""
        numbers = [own["group"] for own in self._data.get("groups", [])]
        groups: Sequence[_core.Result | _Rendered] = self._shown.groups
        return dict(zip(numbers, map(Report, groups), strict=True))

    def passes(self, require: str = "rounding") -> bool:
        """Whether the verdict is `require` or better."""
        with plain_errors():
            worst = _core.verdict_to_require(require)
        return _VERDICTS.index(self.verdict) <= _VERDICTS.index(worst)

    def to_json(self) -> str:
        return self._shown.json

    def to_html(self) -> str:
        """The page that `fpemu verify --html` writes. It needs no network and no scripts."""
        return self._shown.page

    def to_dict(self) -> dict[str, Any]:
        data: dict[str, Any] = json.loads(self._shown.json)
        return data

    def __reduce__(self) -> tuple[Any, ...]:
        return Report, (_Rendered.of(self._shown),)

    def __bool__(self) -> bool:
        return self.passes()

    def __repr__(self) -> str:
        return self._shown.text.rstrip()

    def _repr_html_(self) -> str:
        return self._shown.fragment
