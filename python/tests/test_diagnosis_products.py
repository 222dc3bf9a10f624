"""Rules that are recovered from a GEMM's output, and the reports and campaigns in short."""

import numpy as np
import plain
import pytest
from index_faults.grading import run
from plain import BF16, E4M3, unpack
from reports import parts, tuned
from reports.scoring import cases_of, grade

import fpemu

M, N, K = 64, 128, 512
RANDOM = np.random.default_rng(0)


def misread(**changes):
    """An NVFP4 case whose kernel reads some tensors through these functions."""
    case = plain.case(M, N, K)
    read = case | {name: change(case[name]) for name, change in changes.items()}
    return case | {"out": plain.gemm(**read).astype(BF16)}


def order_within(period, axis, seed=0):
    def change(x):
        order = np.random.default_rng(seed).permutation(period)
        return np.take(x, (np.arange(0, x.shape[axis], period)[:, None] + order).ravel(), axis)

    return change


def shuffled(x):
    """FlashInfer's shuffle_matrix_a."""
    return x.reshape(-1, 8, 4, x.shape[1]).swapaxes(1, 2).reshape(x.shape)


def unshuffled(x):
    return x.reshape(-1, 4, 8, x.shape[1]).swapaxes(1, 2).reshape(x.shape)


def elements(change):
    def on_bytes(x):
        codes = change(unpack(x))
        return codes[:, ::2] | codes[:, 1::2] << 4

    return on_bytes


def swizzled(x):
    rows, columns = np.indices(x.shape)
    return x[rows, columns ^ rows % 8 << 4]


def stale(x):
    tile = x.shape[1] // 8
    return np.concatenate([x[:, : 5 * tile], x[:, 3 * tile : 4 * tile], x[:, 6 * tile :]], 1)


def row_wise(change):
    a, b = (parts.to_e4m3(RANDOM.standard_normal((rows, K)) * 40) for rows in (M, N))
    sfa, sfb = (parts.f32(RANDOM.uniform(0.01, 0.04, (rows, 1))) for rows in (M, N))
    out = (parts.product(parts.f32(a), parts.f32(b)) * sfa * change(sfb).T).astype(BF16)
    return {"a": a, "b": b, "sfa": sfa, "sfb": sfb, "out": out}


def group_alphas():
    cases = [plain.case(16, 64, 256, seed) for seed in range(3)]
    alphas = np.float32([0.3, 0.7, 1.1])
    outs = [plain.gemm(**case, alpha=alphas[0]).astype(BF16) for case in cases]
    stacked = {name: np.stack([case[name] for case in cases]) for name in ("b", "sfb")}
    rows = {name: np.concatenate([case[name] for case in cases]) for name in ("a", "sfa")}
    return (
        stacked
        | rows
        | {"alpha": alphas, "offsets": np.int32([16, 32, 48]), "out": np.concatenate(outs)}
    )


def stored(change):
    case = misread()
    return case | {"out": change(case["out"])}


def in_last_tile(change):
    def confined(x):
        tail = x.shape[1] * 3 // 4
        return np.concatenate([x[:, :tail], change(x[:, tail:])], 1)

    return confined


FAULTS = {
    "a shuffle too many": (lambda: misread(b=shuffled, sfb=shuffled), "data-layout", "FlashInfer"),
    "a shuffle too few": (
        lambda: misread(b=unshuffled, sfb=unshuffled),
        "data-layout",
        "trtllm_data_32",
    ),
    "any order of rows": (
        lambda: misread(b=order_within(16, 0), sfb=order_within(16, 0)),
        "data-layout",
        "within each 16, column",
    ),
    "any order of scales' rows": (
        lambda: misread(sfb=order_within(32, 0)),
        "scale-layout",
        "within each 32, row",
    ),
    "any order of elements": (
        lambda: misread(b=elements(order_within(64, 1))),
        "nibble-order",
        "within each 64, element",
    ),
    "any order of blocks": (
        lambda: misread(sfa=order_within(32, 1)),
        "scale-layout",
        "block 0 takes",
    ),
    "any layout of scales": (
        lambda: misread(
            sfb=lambda s: s.reshape(2, 4, 8, 2, 4, 8).transpose(3, 1, 5, 0, 4, 2).reshape(s.shape)
        ),
        "scale-layout",
        "the address to be",
    ),
    "a swizzle": (lambda: misread(a=swizzled), "data-layout", "as in a swizzle"),
    "a stale stage": (lambda: misread(b=stale, sfb=stale), "data-layout", "only for k = 320-383"),
    "a stale stage of both": (
        lambda: misread(a=stale, sfa=stale, b=stale, sfb=stale),
        "k-range",
        "counts 2 times",
    ),
    "nibbles in a tail": (
        lambda: misread(b=in_last_tile(lambda x: x << 4 | x >> 4)),
        "nibble-order",
        "only for k = 384-511",
    ),
    "mantissas lost": (
        lambda: misread(sfb=lambda s: (s.view(np.uint8) & 0x7E).view(E4M3)),
        "scale-decode",
        "decodes the byte",
    ),
    "a row-wise scale": (
        lambda: row_wise(lambda s: s[np.arange(N) % 64]),
        "scale-layout",
        "modulo 64",
    ),
    "another group's alpha": (group_alphas, "fused-scale", "alpha of group 0"),
    "tiles of the output": (
        lambda: stored(lambda out: out.reshape(-1, 8, N // 8, 8).swapaxes(1, 3).reshape(out.shape)),
        "data-layout",
        "are exchanged",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_rule_is_recovered(name):
    build, cause_id, words = FAULTS[name]
    report = fpemu.verify(**build())
    assert report.causes and (report.causes[0].id, report.causes[0].confirmed) == (
        cause_id,
        True,
    ), str(report)
    assert words in report.causes[0].text, str(report)


def test_random_index_faults_are_located():
    tally = run(range(60))
    assert [title for outcome, title, _ in tally.failures if outcome == "false"] == []
    assert tally.share() >= 0.9


# One row of A, where a rule near the planted one reproduces every output.
@pytest.mark.parametrize("seed", [402987, 403531, 502199, 504570, 506156, 509768, 532690, 545516])
def test_a_single_row_confirms_no_false_rule(seed):
    assert run([seed]).counts["all", "false"] == 0


@pytest.mark.parametrize("case", cases_of(tuned), ids=lambda case: case.name)
def test_a_public_report_is_named(case):
    assert fpemu.verify(**case.arguments(faulty=False))
    report = fpemu.verify(**case.arguments(faulty=True))
    assert grade(case, report).named and not grade(case, report).misleads, str(report)


def test_fuzz_runs_the_inputs_that_tell_two_faults_apart():
    def kernel(a, b, sfa, sfb):
        return plain.gemm(a, b, sfa, sfb[np.arange(len(sfb)) % 32])

    # With 64 rows of B, the last 32 could as well take the 32 before them.
    with pytest.raises(fpemu.Mismatch) as failure:
        fpemu.fuzz(kernel, largest=(64, 256, 256), save=False, arrays="numpy")
    cause = failure.value.report.causes[0]
    assert (cause.id, cause.telling_input) == ("scale-layout", None), failure.value
