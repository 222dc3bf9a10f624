"""Right kernels that a strict judge would fail, and kernels that only lose precision."""

import numpy as np
import pytest
from campaign.kernels import narrowed, silu, silu_by_tanh, to_tf32
from plain import BF16, case, gemm, operand, same_bits, values

import fpemu


def bf16(x):
    return narrowed(x, "bf16")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("seed", range(25))
def test_many_equal_rows(seed):
    a, b = bf16(normal(64, 256, seed=2 * seed)), bf16(normal(24, 256, seed=2 * seed + 1))
    a[1 + seed % 3 :] = a[-1]
    assert fpemu.verify(a @ b.T, a=a.astype(BF16), b=b.astype(BF16))


def dual(m, k=512):
    (a, sfa), (b1, sfb1), (b2, sfb2) = operand(m, k, 0), operand(256, k, 1), operand(256, k, 2)
    given = {"a": a, "sfa": sfa, "b1": b1, "sfb1": sfb1, "b2": b2, "sfb2": sfb2}
    return given, gemm(a, b1, sfa, sfb1), gemm(a, b2, sfa, sfb2)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_silu_by_tanh_far_below_zero(dtype):
    given, gate, up = dual(32)
    assert (gate < -20).mean() > 0.2
    assert fpemu.verify((silu_by_tanh(gate) * up / 16).astype(dtype), **given, alpha=1 / 16)


ALPHA = np.float32(0.0137)
FP4 = case(48, 64, 1024) | {"alpha": ALPHA}
SUM = gemm(**case(48, 64, 1024))
BIAS = normal(64).astype(BF16)
F32 = {"a": normal(32, 512), "b": normal(48, 512, seed=1)}


def with_atomics():
    a, b = values(FP4["a"], FP4["sfa"]), values(FP4["b"], FP4["sfb"])
    parts = [bf16(ALPHA * np.float32(a[:, k] @ b[:, k].T)) for k in np.split(np.arange(1024), 4)]
    total = 0
    for part in np.random.default_rng(0).permuted(np.stack(parts), axis=0):
        total = bf16(total + part)
    return total.astype(BF16), FP4


def in_the_weights():
    weights = bf16(np.float32(values(FP4["b"], FP4["sfb"])) * ALPHA)
    return (values(FP4["a"], FP4["sfa"]) @ weights.T).astype(BF16), FP4


def eager_swiglu():
    given, gate, up = dual(1)
    gate, up = bf16(gate * ALPHA), bf16(up * ALPHA)
    return (bf16(silu(gate)) * up).astype(BF16), given | {"alpha1": ALPHA, "alpha2": ALPHA}


def compiled_swiglu(stored):
    """Inductor stores one product, and fuses the activation into the other's kernel."""

    def kernel():
        given, gate, up = dual(1)
        gate, up = gate * ALPHA, up * ALPHA
        gate, up = (bf16(gate), up) if stored == "gate" else (gate, bf16(up))
        return (silu(gate) * up).astype(BF16), given | {"alpha1": ALPHA, "alpha2": ALPHA}

    return kernel


def tf32(nudge):
    return lambda: (to_tf32(F32["a"], nudge) @ to_tf32(F32["b"], nudge).T, F32)


STEPS = {
    "a cast before the bias": (
        lambda: ((bf16(ALPHA * SUM) + np.float32(BIAS)).astype(BF16), FP4 | {"bias": BIAS}),
        {"product_dtype"},
    ),
    "a cast, then a 16-bit alpha": (
        lambda: ((bf16(SUM) * bf16(ALPHA)).astype(BF16), FP4),
        {"sum_dtype", "alpha_dtype"},
    ),
    "alpha in the weights": (in_the_weights, {"operand_dtype", "alpha_in"}),
    "split-K with atomics": (with_atomics, {"partial_dtype", "total_dtype", "alpha_in"}),
    "eager SwiGLU": (eager_swiglu, {"product_dtype", "activation_dtype"}),
    "a stored gate": (compiled_swiglu("gate"), {"gate_dtype"}),
    "a stored up": (compiled_swiglu("up"), {"up_dtype"}),
    "truncated TF32": (tf32(0), {"operand_dtype"}),
    "rounded TF32": (tf32(0x1000), {"operand_dtype"}),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_16_bit_step_is_lossy_until_it_is_declared(name):
    kernel, settings = STEPS[name]
    out, given = kernel()
    report = fpemu.verify(out, **given)
    assert report.verdict == "lossy"
    assert all(cause.confirmed for cause in report.causes)
    declared = report.causes[0].settings
    assert settings <= set(declared)
    assert fpemu.verify(out, **given, **declared)
    gained = (out.astype(np.float32) * 1.02).astype(out.dtype)
    assert fpemu.verify(gained, **given, **declared).verdict == "wrong"


@pytest.mark.parametrize(
    ("name", "declared"),
    [
        ("a cast before the bias", {"product_dtype": "bf16"}),
        ("a cast, then a 16-bit alpha", {"sum_dtype": "bf16", "alpha_dtype": "bf16"}),
        ("alpha in the weights", {"operand_dtype": "bf16", "alpha_in": "operands"}),
        ("eager SwiGLU", {"product_dtype": "bf16", "activation_dtype": "bf16"}),
        ("a stored gate", {"gate_dtype": "bf16"}),
        ("a stored up", {"up_dtype": "bf16"}),
    ],
)
def test_a_declared_step_is_emulated_as_numpy_takes_it(name, declared):
    out, given = STEPS[name][0]()
    assert same_bits(fpemu.emulate(**given, **declared, out_dtype="bf16"), out)


def test_a_preset_allows_its_librarys_step_and_no_other():
    out, given = STEPS["rounded TF32"][0]()
    arguments = out, given["a"], given["b"].T
    assert fpemu.verify(*arguments, like="triton.dot").arithmetic["operand_dtype"] == "tf32"
    assert fpemu.verify(*arguments, like="torch.mm").verdict == "lossy"
    in_bf16 = bf16(given["a"]) @ bf16(given["b"]).T
    assert fpemu.verify(in_bf16, *arguments[1:], like="triton.dot").verdict == "lossy"


def test_a_native_instruction_leads_among_equal_matches():
    given = fpemu.generate(32, 64, 512, profile="outliers", a_format="nvfp4", b_format="nvfp4")
    report = fpemu.verify(fpemu.emulate(**given, unit="b200"), **given)
    assert report.verdict == "bit-exact"
    assert report.arithmetic["unit"] in ("blackwell", "sm120")
    assert "widen_to" not in report.arithmetic


@pytest.mark.parametrize(("k", "seed"), [(16384, 133), (65536, 32)])
def test_a_13_bit_sum_whose_running_total_strays_far(k, seed):
    given = fpemu.generate(128, 256, k, a_format="e4m3", out_dtype="bf16")
    order = np.random.default_rng(seed).permutation(k)
    shuffled = given | {"a": given["a"][:, order], "b": given["b"][:, order]}
    out = fpemu.emulate(**shuffled, unit="hopper")
    assert fpemu.verify(out, **given, unit="hopper", k_slice=k).verdict == "rounding"
