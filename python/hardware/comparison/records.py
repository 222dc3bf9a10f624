"""What a card gave, kept so that the simulator can be checked against it on any machine."""

import hashlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .launches import Launch
from .ptx_operands import Words
from .ptx_programs import Program, program

_WARP = 32


def digest(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def first_differences(own: Program, inputs: Words, card: Words, simulated: Words) -> Any:
    """Where results differ though their operands agree. So a fault shows only where it starts."""
    differs = np.concatenate([np.zeros(inputs.shape, bool), card != simulated])
    inherited = [differs[result.sources].any(axis=0) for result in own.results]
    return differs[len(inputs) :] & ~np.array(inherited)


@dataclass
class ProgramRecord:
    """The digest of all outputs, and a few warps' outputs for each result that differed."""

    number: int
    capability: int
    ptx_digest: str
    digest: str
    results: int
    threads: list[int]
    outputs: Words

    @classmethod
    def of(cls, number: int, own: Program, capability: int, card: Words) -> "ProgramRecord":
        wrong = first_differences(own, own.inputs, card, own.simulate(capability))
        by_warp = wrong.reshape(len(wrong), -1, _WARP).sum(axis=2)
        worst = Counter(int(row.argmax()) for row in by_warp if row.any())
        warps = sorted(warp for warp, _ in worst.most_common(8))
        threads = [_WARP * warp + lane for warp in warps for lane in range(_WARP)]
        digests = digest(own.ptx.encode()), digest(card)
        return cls(number, capability, *digests, card.size, threads, card[:, threads])

    def differences(self) -> list[str]:
        own = program(self.number)
        if digest(own.ptx.encode()) != self.ptx_digest:
            return ["the generator has changed since the card ran this program"]
        simulated = own.simulate(self.capability)
        if digest(simulated) == self.digest:
            return []
        inputs, simulated = own.inputs[:, self.threads], simulated[:, self.threads]
        wrong = first_differences(own, inputs, self.outputs, simulated)
        values = np.concatenate([inputs, self.outputs])
        found = []
        for row in np.flatnonzero(wrong.any(axis=1)):
            result, at = own.results[row], wrong[row].argmax()
            given = ", ".join(f"{value:X}" for value in values[result.sources, at])
            bits = f"card {self.outputs[row, at]:X}, simulator {simulated[row, at]:X}"
            found.append(f"{result.text} of {given}: {bits} ({wrong[row].sum()} threads)")
        return found or ["the digest differs, in threads whose outputs were not kept"]


@dataclass
class WorkloadRecord:
    launches: list[Launch] = field(default_factory=list)
    digest: str = ""
    """Of what a workload of our own returns."""
    failure: str = ""
    """Why it stopped early."""
