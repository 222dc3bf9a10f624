"""Whether a report locates a planted fault: its tensor, and the addresses of its rule."""

import time
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

import fpemu

from .kernels import plant

OUTCOMES = ("located", "symptom", "missed", "false", "harmless")
INDEX_FAULTS = {"scale-layout", "data-layout", "offset-overflow", "shard-boundary", "nibble-order"}
TRUE_OF_ZEROS = ("as byte 0", "The kernel skips", "counts 0 times", "all hold 0")


def agrees(planted, finding):
    """Whether the sample of moves in a finding is what the planted fault does."""
    data = {name: np.array(numbers, np.int64) for name, numbers in finding.data.items()}
    if "batches" not in data or "rows" not in data:
        return False
    (name,) = set(data) - {"batches", "rows", "columns"}
    index, used = [data["batches"], data["rows"], data["columns"]], data[name]
    buffer, fault = planted.buffer, planted.fault
    if name.startswith("rows of "):
        # Whole rows of A or B. An output cannot tell that from moved rows or columns of its own.
        axis = 2 if planted.tensor == "out" and name.endswith("b") else 1
        if planted.tensor not in ("out", name[-1]):
            return False
        places = [index[0], 0 * used, 0 * used]
        sources = [used // buffer.shape[axis], 0 * used, 0 * used]
        places[axis], sources[axis] = index[1], used % buffer.shape[axis]
        across = np.argmax(planted.struck.any((0, axis)))
        places[3 - axis] = sources[3 - axis] = 0 * used + across
        index, other = (sources, places) if planted.writes else (places, sources)
        used = buffer.address(other)
    elif name != planted.tensor or np.any(index[2] >= buffer.shape[2]):
        return False
    elif planted.writes and " takes " in finding.text:
        # The same moves, told from the other end.
        homes = buffer.address(buffer.indices()).ravel()
        numbers = np.full(buffer.size, -1)
        numbers[homes] = np.arange(homes.size)
        index, used = (
            np.unravel_index(np.maximum(numbers[used], 0), buffer.shape),
            buffer.address(index),
        )
    # At a region's edge, an item whose move changes nothing may be listed or not.
    inside = planted.struck[tuple(index)]
    return inside.mean() >= 0.75 and np.all((fault.address(list(index)) == used)[inside])


def leaves_places_unwritten(planted):
    index = planted.buffer.indices()
    homes = planted.buffer.address(index)
    return not np.isin(homes, np.where(planted.struck, planted.fault.address(index), homes)).all()


def grade(planted, report):
    """A "symptom" is a cause that is true of the outputs, but is not the planted rule."""
    if report.passes():
        return "harmless"
    maps = [finding for finding in report.findings if finding.id in ("map", "misplaced")]
    if report.causes and any(agrees(planted, finding) for finding in maps):
        first = report.causes[0]
        if first.id in INDEX_FAULTS or INDEX_FAULTS & set(first.alternatives):
            return "located"
    confirmed = {cause.id for cause in report.causes if cause.confirmed}
    # Stores that all went astray do leave their own places unwritten.
    if confirmed == {"unwritten"} and planted.writes and leaves_places_unwritten(planted):
        return "symptom"
    # Scales from the padding are byte 0, their products are lost, and whole rows of those are zero.
    if planted.reads_zeros and all(
        any(words in cause.text for words in TRUE_OF_ZEROS) for cause in report.causes
    ):
        return "symptom"
    # An order in one operand is the inverse order in the other, and the report blames neither.
    if planted.tensor in "ab" and [(x.id, x.operand) for x in report.causes] == [
        ("data-layout", None)
    ]:
        return "symptom"
    return "false" if confirmed else "missed"


@dataclass
class Tally:
    counts: Counter = field(default_factory=Counter)  # by (aspect, outcome)
    failures: list = field(default_factory=list)
    slowest: float = 0

    def share(self, aspect="all"):
        judged = sum(self.counts[aspect, outcome] for outcome in OUTCOMES if outcome != "harmless")
        return self.counts[aspect, "located"] / max(judged, 1)

    def add(self, other):
        self.counts += other.counts
        self.failures += other.failures
        self.slowest = max(self.slowest, other.slowest)


def run(seeds):
    tally = Tally()
    for seed in seeds:
        planted = plant(seed)
        start = time.perf_counter()
        try:
            report = fpemu.verify(**planted.case)
            outcome = grade(planted, report)
        except fpemu.Error as error:
            report, outcome = error, "missed"
        tally.slowest = max(tally.slowest, time.perf_counter() - start)
        confined = "in a region" if planted.region else "everywhere"
        for aspect in ("all", planted.tensor, planted.fault.kind, confined):
            tally.counts[aspect, outcome] += 1
        if outcome in ("missed", "false"):
            title = (
                f"{seed} {planted.title}: {planted.tensor}, {planted.fault.words}; {planted.region}"
            )
            tally.failures.append((outcome, title, str(report)))
    return tally
