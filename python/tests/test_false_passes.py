"""Wrong kernels that a loose judge would pass."""

import os

import numpy as np
import pytest
from campaign import kernels
from campaign.products import DTYPES, draw_product
from plain import BF16, E4M3, case, gemm

import fpemu

# Each widens what an honest kernel may give.
LOOSE_SETTINGS = {
    "unit": ["h100", "l4", "a100", "b200", "mi300x", "exact"],
    "widen_to": ["f16", "bf16"],
    "acc_dtype": ["f16"],
    "k_slice": [16, 32, 128],
    "partial_dtype": ["f16", "bf16"],
    "total_dtype": ["f16", "bf16"],
    "operand_dtype": ["f16", "bf16"],
    "alpha_in": ["slices", "operands"],
    "alpha_dtype": ["f16", "bf16"],
    "sum_dtype": ["f16", "bf16"],
    "product_dtype": ["f16", "bf16"],
    "out_rounding": ["zero"],
    "allowed_steps": ["partial_dtype,total_dtype,operand_dtype,sum_dtype,alpha_dtype"],
}


def verdict_of(out, **given):
    try:
        return fpemu.verify(out, **given).verdict
    except fpemu.Error:
        return "refused"


def ruined(right, random):
    size = np.sqrt(np.mean(right**2))
    with_nan = right.copy()
    with_nan[-max(1, len(right) // 8) :] = np.nan
    noise = random.standard_normal(right.shape) * size
    return {"zeros": 0 * right, "negated": -right, "NaN rows": with_nan, "noise": noise}


def test_a_ruined_output_never_passes_whatever_is_declared():
    """`require="lossy"` is the weakest demand, so a verdict other than `wrong` would pass it."""
    verdicts = []
    for seed in range(int(os.environ.get("FPEMU_RUINED_CASES", 20))):
        random = np.random.default_rng([1, seed])
        product = draw_product(random, with_model=False)
        names = random.choice(list(LOOSE_SETTINGS), random.integers(4), replace=False)
        settings = {str(name): str(random.choice(LOOSE_SETTINGS[name])) for name in names}
        with np.errstate(all="ignore"):
            outputs = ruined(kernels.exact(product), random)
        for name, out in outputs.items():
            verdict = verdict_of(out.astype(DTYPES[product.out]), **product.case(), **settings)
            assert verdict in ("wrong", "refused"), (seed, product.title, settings, name)
            verdicts.append(verdict)
    assert verdicts.count("wrong") > len(verdicts) / 2


def e4m3(rows, k, seed, uniform=False):
    random = np.random.default_rng(seed)
    return (random.random((rows, k)) if uniform else random.standard_normal((rows, k))).astype(E4M3)


@pytest.mark.parametrize("unit", [None, "h100"])
@pytest.mark.parametrize("k_slice", [None, 128])
def test_small_faults_beside_the_13_bit_sums_of_fp8(unit, k_slice):
    a, b = e4m3(48, 4096, 0), e4m3(64, 4096, 1)

    def kernel(x):
        return fpemu.emulate(a=x, b=b, unit="h100", k_slice=k_slice)

    fewer = a.copy()
    fewer[:, 1234] = 0
    assert verdict_of(kernel(a).astype(BF16), a=a, b=b, unit=unit) == "bit-exact"
    for out in (kernel(a) * 1.02, kernel(fewer)):
        assert verdict_of(out.astype(BF16), a=a, b=b, unit=unit) == "wrong"


def test_zeros_for_a_long_sum_of_positive_fp8():
    a, b = e4m3(8, 16384, 0, uniform=True), e4m3(16, 16384, 1, uniform=True)
    assert verdict_of(np.zeros((8, 16), np.float32), a=a, b=b) == "wrong"


def test_an_f16_acc_does_not_choose_an_f16_accumulator():
    random = np.random.default_rng(0)
    a, b, c = (np.float16(random.standard_normal(s)) for s in ((16, 4096), (32, 4096), (16, 32)))
    right = np.float16(c + a.astype(float) @ b.astype(float).T)
    assert fpemu.verify(right, a=a, b=b, acc=c)
    assert verdict_of(0 * right, a=a, b=b, acc=c) == "wrong"


def two_level(alpha):
    """Scales near the top of e4m3, as a global scale makes them: the bare sums overflow f16."""
    given = case(32, 48, 512)
    for name in ("sfa", "sfb"):
        given[name] = (given[name].view(np.uint8) + 0x3E).view(E4M3)
    return given | {"alpha": alpha}


@pytest.mark.parametrize("settings", [{}, {"partial_dtype": "f16"}, {"alpha_dtype": "f16"}])
@pytest.mark.parametrize("alpha", [1e-5, 2.0**-27])
def test_an_overflow_or_underflow_excuses_nothing(alpha, settings):
    given = two_level(alpha)
    for name, out in ruined(gemm(**given), np.random.default_rng(0)).items():
        try:
            report = fpemu.verify(out.astype(BF16), **given, **settings)
        except fpemu.Error as error:
            assert settings and "cannot tell" in str(error), name
            continue
        assert report.verdict == "wrong", name
        confirmed = {cause.id for cause in report.causes if cause.confirmed}
        assert not confirmed & {"narrow-partials", "alpha-rounding"}, name


@pytest.mark.parametrize(
    "ignored",
    [
        {"activation_limit": 7},
        {"sigmoid_dtype": "bf16"},
        {"a_amax": 3},
        {"alpha1": 2.0},
        {"sfb2": case()["sfb"]},
        {"x_codes": case(seed=1)["a"]},
    ],
    ids=lambda ignored: next(iter(ignored)),
)
def test_nothing_that_fpemu_defines_is_ignored(ignored):
    with pytest.raises(fpemu.Error, match=next(iter(ignored))):
        fpemu.verify(gemm(**case()), **case(), **ignored)


def test_a_gain_does_not_pass_for_another_split_of_a_13_bit_sum():
    """On inputs of one sign, some split of K loses just the share that the gain leaves over."""
    random = np.random.default_rng(0)
    a, b = ((448 * random.random((rows, 10048))).astype(E4M3) for rows in (32, 64))
    out = fpemu.emulate(a, b, alpha=1e-5, unit="h100", out_dtype="bf16")
    gained = (out.astype(np.float32) * 1.02).astype(BF16)
    assert fpemu.verify(gained, a, b, alpha=1e-5).verdict == "wrong"


def test_an_activation_that_the_kernel_lacks_fails():
    assert fpemu.verify(gemm(**case()), **case(), activation="silu").verdict == "wrong"
