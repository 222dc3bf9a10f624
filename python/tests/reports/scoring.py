"""A reported fault with its right answer, and how a diagnosis is graded against that."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import fpemu


@dataclass(frozen=True)
class Case:
    build: Callable[[np.random.Generator, bool], dict]
    """From a generator and `faulty` to the keywords of `fpemu.verify`."""
    source: str
    fault: str
    ids: frozenset[str]
    """The cause ids that are true of the fault."""
    operands: frozenset[str]
    """The tensors that may be blamed. If there are none, the operand is not graded."""

    @property
    def name(self):
        return self.build.__name__

    def arguments(self, faulty):
        """The faulty call or its repaired twin. Both have the same inputs."""
        seed = int.from_bytes(hashlib.sha256(self.source.encode()).digest()[:8], "big")
        with np.errstate(all="ignore"):
            return self.build(np.random.default_rng(seed), faulty)


def reported(source, fault, ids, operands=()):
    """Makes a `Case` of a function `(rng, faulty) -> dict`."""
    return lambda build: Case(build, source, fault, frozenset(ids), frozenset(operands))


def cases_of(module):
    return [value for value in vars(module).values() if isinstance(value, Case)]


@dataclass(frozen=True)
class Grade:
    detected: bool = False
    """The verdict is not a passing one."""
    named: bool = False
    """The first cause is a true one, and blames no innocent tensor."""
    misleads: bool = False
    """The first cause or a confirmed one is false, and so are all its alternatives."""


def grade(case: Case, report: fpemu.Report) -> Grade:
    if not report.causes:
        return Grade(detected=not report)
    first = report.causes[0]
    fair = first.operand is None or not case.operands or first.operand in case.operands
    claims = [first, *(cause for cause in report.causes if cause.confirmed)]
    return Grade(
        detected=not report,
        named=first.id in case.ids and fair,
        misleads=any(case.ids.isdisjoint([cause.id, *cause.alternatives]) for cause in claims),
    )
