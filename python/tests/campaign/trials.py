"""One seed gives a product or a layer, and on it an honest kernel and its twins."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

import fpemu

from . import experts, kernels, layers
from .products import DTYPES, draw_product

LAYERS = {
    "block FP8": layers.draw_block_gemm,
    "fused GEMM": layers.draw_fused_gemm,
    "quantizer": layers.draw_quantizer,
    "gate": layers.draw_gate,
    "rmsnorm": layers.draw_norm,
    "MoE": experts.draw_moe,
}


@dataclass
class Tally:
    counts: Counter = field(default_factory=Counter)
    """By the kind of kernel and its verdict."""
    complaints: list = field(default_factory=list)
    """What must never happen, with the report that it happened in."""

    @property
    def cases(self):
        return sum(self.counts.values())

    @property
    def undecided(self):
        return sum(n for (_, verdict), n in self.counts.items() if verdict == "no verdict")


def judge(case):
    try:
        return fpemu.verify(**case)
    except fpemu.Error as error:
        if "cannot tell a right kernel" not in str(error):
            raise
        return str(error)


def note(tally, title, kind, true_ids, case, show):
    """Gives the verdict, the report, and a function that files a complaint about them."""
    report = judge(case)
    verdict = "no verdict" if isinstance(report, str) else report.verdict
    tally.counts[kind, verdict] += 1
    if show:
        print(f"{title}\n{report}")

    def complain(what):
        tally.complaints.append((what, title, report))

    for cause in [] if isinstance(report, str) else report.causes:
        if cause.confirmed and true_ids.isdisjoint([cause.id, *cause.alternatives]):
            complain("a false cause is confirmed")
    return verdict, report, complain


def allclose_catches(faulty, twin, right):
    """At twice the tightest rtol that the twin passes. The atol is rtol, or that times the RMS."""
    for size in (1, np.sqrt(np.mean(right**2))):
        tightest = np.max(np.abs(twin.astype(float) - right) / (size + np.abs(right)))
        tolerance = 2 * max(tightest, 2.0**-24)
        if not np.allclose(faulty.astype(float), right, tolerance, tolerance * size):
            return True
    return False


def try_seed(seed, tally, with_model, show=False):
    random = np.random.default_rng(seed)
    product = draw_product(random, with_model)
    sums, way = kernels.draw_sums(random, product)
    case, dtype = product.case(), DTYPES[product.out]
    if way.split()[0] in ("h100", "b200") and random.random() < 0.3:
        case["unit"] = way.split()[0]

    def record(kind, name, true_ids, out, case=case):
        title = f"seed {seed}: {product.title}, {way}, unit={case.get('unit')}, {name}"
        return note(tally, title, kind, true_ids, case | {"out": out}, show)

    def one_of(choices):
        name = list(choices)[random.integers(len(choices))]
        return name, choices[name][0], choices[name][1]().astype(dtype)

    activation = random.choice([kernels.silu, kernels.silu_by_tanh])
    twin = kernels.run(product, sums, activation).astype(dtype)
    verdict, _, complain = record("honest", activation.__name__, set(), twin)
    if verdict in ("lossy", "wrong"):
        complain("an honest kernel fails")

    if losses := kernels.losses(random, product, sums):
        name, ids, out = one_of(losses)
        # The matrix unit of a kernel with a 16-bit step need not be the twin's.
        verdict, report, complain = record("lossy", name, ids, out, case | {"unit": None})
        if verdict == "wrong" and np.isfinite(out.astype(float)).all():
            complain("a lossy kernel is wrong")
        if verdict == "lossy":
            again = judge(case | {"out": out, "unit": None} | report.causes[0].settings)
            if isinstance(again, str) or not again:
                complain("declaring the loss does not help")

    name, ids, out = one_of(kernels.faults(random, product, sums))
    caught = allclose_catches(out, twin, kernels.exact(product))
    verdict, _, complain = record("faulty" if caught else "faulty, within allclose", name, ids, out)
    if caught and verdict in ("bit-exact", "rounding"):
        complain("a fault passes")


def try_layer_seed(seed, tally, show=False):
    """A fault must fail if it moves some row of the result by 1.5% of that row's size.

    One changed output is not enough, since a right kernel may flip one FP4 code near a tie.
    """
    name = list(LAYERS)[seed % len(LAYERS)]
    random = np.random.default_rng(seed)
    subject = LAYERS[name](random)
    title = f"seed {seed}: {subject.title}"
    outputs, right = subject.kernel("")
    verdict, _, complain = note(
        tally, title, f"{name}, honest", set(), subject.case | outputs, show
    )
    if verdict in ("lossy", "wrong"):
        complain("an honest kernel fails")
    fault = layers.pick(random, *subject.faults)
    outputs, values = subject.kernel(fault)
    shows = np.any(np.linalg.norm(values - right, axis=1) > 0.015 * np.linalg.norm(right, axis=1))
    shows &= np.count_nonzero(values != right) > 1
    kind = f"{name}, {'faulty' if shows else 'slightly faulty'}"
    case = subject.case | outputs
    verdict, _, complain = note(tally, f"{title}, {fault}", kind, subject.faults[fault], case, show)
    if shows and verdict in ("bit-exact", "rounding"):
        complain("a fault passes")


def run(cases, first=0, with_model=False, show=False, of_layers=False):
    tally, seed = Tally(), first
    with np.errstate(all="ignore"):
        while tally.cases < cases:
            if of_layers:
                try_layer_seed(seed, tally, show)
            else:
                try_seed(seed, tally, with_model, show)
            seed += 1
    return tally
