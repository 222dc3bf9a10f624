"""What `verify` found."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, TypeVar

from . import _core
from ._errors import as_python, plain_errors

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
    group: int | None


@dataclass(frozen=True)
class Finding:
    """What is known of a fault that has no confirmed cause."""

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

    json: str
    text: str
    page: str
    groups: list["_Rendered"]

    @staticmethod
    def of(shown: "_core.Report | _Rendered") -> "_Rendered":
        return _Rendered(shown.json, shown.text, shown.html(), [*map(_Rendered.of, shown.groups)])

    def html(self) -> str:
        return self.page


class Report:
    """The fields of `fpemu verify --json`. It is true if the kernel passes."""

    def __init__(self, shown: _core.Report | _Rendered) -> None:
        self._shown = shown
        data = self.to_dict()
        self.verdict: Verdict = data["verdict"]
        self.device: str = data["device"]
        self.outputs: int = data["outputs"]
        self.bit_equal: int = data["bit_equal"]
        self.out_of_bound: int = data["out_of_bound"]
        self.arithmetic: dict[str, Any] = data["arithmetic"]
        self.also_match: list[dict[str, Any]] = data["also_match"]
        self.drift: dict[str, Any] = data["drift"]
        self.causes: list[Cause] = _each(Cause, data["causes"])
        self.findings: list[Finding] = _each(Finding, data["findings"])
        self.warnings: list[str] = data["warnings"]
        groups: Sequence[_core.Report | _Rendered] = shown.groups
        self.groups: dict[int, Report] = {
            own["group"]: Report(group)
            for own, group in zip(data.get("groups", []), groups, strict=True)
        }
        """For a grouped GEMM, the report of each group that has rows."""

    def passes(self, require: str = "rounding") -> bool:
        """Whether the verdict is `require` or better."""
        with plain_errors():
            worst = _core.verdict_to_require(require)
        return _VERDICTS.index(self.verdict) <= _VERDICTS.index(worst)

    def to_json(self) -> str:
        return self._shown.json

    def to_dict(self) -> dict[str, Any]:
        data: dict[str, Any] = json.loads(self._shown.json)
        return data

    def __reduce__(self) -> tuple[Any, ...]:
        return Report, (_Rendered.of(self._shown),)

    def __bool__(self) -> bool:
        return self.passes()

    def __repr__(self) -> str:
        return as_python(self._shown.text).rstrip()

    def _repr_html_(self) -> str:
        return self._shown.html()
