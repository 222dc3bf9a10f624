"""Which faults a test with a tolerance would let through."""

import json
from dataclasses import dataclass
from typing import Any

from . import _core
from ._arrays import Array
from ._case import Case
from ._errors import plain_errors


@dataclass(frozen=True, repr=False)
class Audit:
    """What `audit` found. It is true if the test would catch every fault that was tried."""

    tried: int
    unnoticed: list[dict[str, Any]]
    """The faults that pass, each with its `id`, its `text` and the inputs it is `exposed_by`."""
    better_inputs: dict[str, Any] | None
    """A case of the same shape that exposes most of those faults, if there is one."""
    _json: str
    _text: str

    def to_dict(self) -> dict[str, Any]:
        """The object that `fpemu audit --json` writes."""
        data: dict[str, Any] = json.loads(self._json)
        return data

    def __bool__(self) -> bool:
        return not self.unnoticed

    def __repr__(self) -> str:
        return self._text.rstrip()


def audit(
    *inputs: Array,
    rtol: float | None = None,
    atol: float | None = None,
    cosine: float | None = None,
    device: str | None = None,
    **case: Any,
) -> Audit:
    """Plants common faults in a right kernel, and lists those that a test would not notice.

    Args:
        inputs, device, case: As for `emulate`. `out` or `out_dtype` gives the output's dtype.
        rtol, atol: The test's tolerances, as in `allclose`.
        cosine: Or else the cosine similarity that the test requires.
    """
    with plain_errors():
        given = Case.of(inputs, case)
        given.warn_of_unused(stacklevel=3)
        kind = given.kind
        with kind.guard():
            report, text, better = _core.audit(
                given.tensors(), given.settings, str(device or kind.engine()), rtol, atol, cosine
            )
    arrays = better and {name: kind.array(x) for name, x in better[0].items()} | better[1]
    data = json.loads(report)
    return Audit(data["tried"], data["unnoticed"], arrays, report, text)
