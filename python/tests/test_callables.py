"""fuzz and probe, on NumPy kernels with planted bugs."""

import itertools

import numpy as np
import plain
import pytest

import fpemu
from fpemu import _core

BLOCKED = {"sfa_layout": "blocked_128x4", "sfb_layout": "blocked_128x4"}
SMALL = {"largest": (160, 160, 320), "trials": 20, "save": False}


def blocked_kernel(a, b, sfa, sfb, alpha=1.0):
    blocks = a.shape[1] // 8
    linear = plain.unblocked(sfa, len(a), blocks), plain.unblocked(sfb, len(b), blocks)
    return plain.gemm(a, b, *linear, alpha)


def failure_of(kernel, **options):
    with pytest.raises(fpemu.Mismatch) as failure:
        fpemu.fuzz(kernel, **{**SMALL, **options})
    return failure.value


@pytest.mark.parametrize(
    ("kernel", "settings"),
    [
        (plain.gemm, {}),
        (plain.gemm, {"a_format": "mxfp4"}),
        (blocked_kernel, BLOCKED),
        (lambda x, w, xs, ws, s: blocked_kernel(x, w, xs, ws, s), {"like": "vllm"}),
        (lambda x, w, xs, ws, s: blocked_kernel(x, w.T, xs, ws.T, s), {"like": "flashinfer"}),
        (lambda a, b: a.astype("f4") @ b.astype("f4"), {"like": "torch.mm"}),
    ],
)
def test_a_right_kernel_survives(kernel, settings):
    result = fpemu.fuzz(kernel, **SMALL, **settings, arrays="numpy")
    assert sum(result.verdicts.values()) == 20 and result.unstable == 0


@pytest.mark.parametrize("like", sorted(set(_core.preset_names()) - plain.LAYER_PRESETS))
def test_arguments_are_made_as_each_preset_reads_them(like):
    def kernel(*inputs, out_dtype="f32"):
        return fpemu.emulate(*inputs, like=like, out_dtype=out_dtype)

    result = fpemu.fuzz(kernel, like=like, arrays="numpy", **{**SMALL, "trials": 5, "repeats": 1})
    assert set(result.verdicts) == {"bit-exact"}
    if like not in ("torch.mm", "triton.dot", "gpumode.matmul"):
        amd = "aiter" in like or "mxfp4" in like
        expected = "linear" if "triton" in like else "aiter_scale" if amd else "blocked_128x4"
        found = fpemu.probe(kernel, like=like, arrays="numpy", shape=(128, 256, 512))
        assert expected in found["sfb2" if "dual" in like else "sfb"].names


def test_a_ragged_edge_is_found_shrunk_and_saved(tmp_path, command):
    def kernel(a, b, sfa, sfb):
        out = plain.gemm(a, b, sfa, sfb)
        if len(a) > 32:
            out[len(a) // 32 * 32 :] *= -1
        return out

    failure = failure_of(kernel, save=tmp_path / "small.safetensors")
    saved = fpemu.load(failure.path)
    assert 32 < len(saved["a"]) < 64 and saved["out"].size < 3000 and "shrunk from" in str(failure)
    assert command("verify", failure.path).returncode == 1


def test_flushed_subnormal_scales():
    def kernel(a, b, sfa, sfb):
        flushed = (
            np.where(x.view(np.uint8) < 8, np.uint8(0), x.view(np.uint8)) for x in (sfa, sfb)
        )
        return plain.gemm(a, b, *(x.view(plain.E4M3) for x in flushed))

    failure = failure_of(kernel)
    assert "with subnormal scales" in str(failure)
    assert [cause.id for cause in failure.report.causes if cause.confirmed] == ["scale-decode"]


def test_large_scales_that_overflow_an_intermediate():
    def kernel(a, b, sfa, sfb):
        with np.errstate(all="ignore"):
            x, y = (plain.values(*pair).astype("f2").astype("f8") for pair in ((a, sfa), (b, sfb)))
            return (x @ y.T).astype("f4")

    assert "passes on Gaussian values" in str(failure_of(kernel, a_format="mxfp4"))


def test_padding_along_k_is_zero_as_blackwell_kernels_need():
    def kernel(a, b, sfa, sfb):
        return blocked_kernel(plain.padded(a, 1, 32), plain.padded(b, 1, 32), sfa, sfb)

    assert fpemu.fuzz(kernel, **SMALL, **BLOCKED).verdicts


def test_padding_rows_that_reach_the_result():
    def kernel(a, b, sfa, sfb):
        return blocked_kernel(a, b, sfa, sfb) + 0 * sfa.astype("f4").max()

    assert "hold no NaNs" in str(failure_of(kernel, **BLOCKED))
    assert fpemu.fuzz(kernel, **SMALL, **BLOCKED, poison=False).verdicts


@pytest.mark.parametrize("role", ["a", "b", "sfa", "sfb", "alpha"])
def test_an_input_that_is_overwritten(role):
    def kernel(a, b, sfa, sfb, alpha):
        out = plain.gemm(a, b, sfa, sfb, alpha)
        {"a": a, "b": b, "sfa": sfa, "sfb": sfb, "alpha": alpha}[role][...] = 0
        return out

    assert f'overwrote its input "{role}"' in str(failure_of(kernel))


@pytest.mark.parametrize("seed", range(20))
def test_the_tutorials_bug_is_named(seed):
    def kernel(a, b, sfa, sfb, alpha):
        tiles = a.shape[1] // 64
        x, y = (plain.values(*pair)[:, : 128 * tiles].astype("f4") for pair in ((a, sfa), (b, sfb)))
        return (x @ y.T * alpha).astype(plain.BF16)

    with pytest.raises(fpemu.Mismatch) as failure:
        fpemu.fuzz(kernel, seed=seed, save=False)
    assert [cause.id for cause in failure.value.report.causes if cause.confirmed] == ["k-range"]


def first_call(**settings):
    """The arguments that a kernel gets, by position and by name."""
    calls = []

    def kernel(*inputs, **keywords):
        calls.append((inputs, keywords))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fpemu.fuzz(kernel, arrays="numpy", **settings)
    return calls[0]


def test_scales_come_in_the_dtypes_that_the_libraries_want():
    (_, _, sfa, sfb, _), keywords = first_call(like="flashinfer", a_format="mxfp4")
    assert sfa.dtype == sfb.dtype == np.uint8
    assert keywords == {"block_size": 32, "use_nvfp4": False}
    (_, _, sfa, _, _), keywords = first_call(like="flashinfer")
    assert (sfa.dtype, keywords) == (plain.E4M3, {})
    (_, sfa, _, sfb), _ = first_call(like="triton", a_format="nvfp4")
    assert sfa.dtype == sfb.dtype == plain.E4M3
    (_, sfa, _, sfb), _ = first_call(like="triton", a_format="bf16", b_format="mxfp4")
    assert sfa is None and sfb.dtype == np.uint8
    (_, sfa, _, sfb), _ = first_call(like="triton", a_format="mxfp4", b_format="bf16")
    assert sfa.dtype == np.uint8 and sfb is None


def test_gpu_modes_multiples():
    groups = [
        sizes
        for seed in range(8)
        for sizes in first_call(like="nvfp4_group_gemm", seed=seed)[0][0][3]
    ]
    assert any(m % 4 for m, *_ in groups)
    assert all(len(first_call(like="mxfp4_mm", seed=seed)[0][0][1]) % 64 == 0 for seed in range(8))


def test_an_output_that_is_taken_to_be_zero():
    def kernel(a, b, sfa, sfb, out):
        out += plain.gemm(a, b, sfa, sfb)

    assert "zeroed output" in str(failure_of(kernel))


def test_a_write_past_the_output():
    def kernel(a, b, sfa, sfb, out):
        out[:] = plain.gemm(a, b, sfa, sfb)
        np.lib.stride_tricks.as_strided(out, (out.size + 1,), (4,))[-1] = 1

    assert 'wrote outside "out"' in str(failure_of(kernel))


def test_a_race():
    calls = itertools.count(1)

    def kernel(a, b, sfa, sfb):
        return plain.gemm(a, b, sfa, sfb, alpha=-1 if next(calls) % 4 == 0 else 1)

    assert "race" in str(failure_of(kernel))


def test_an_exception_is_a_failure_and_multiples_avoid_it():
    def kernel(a, b, sfa, sfb):
        if len(b) % 8:
            raise RuntimeError("N must be a multiple of 8")
        return plain.gemm(a, b, sfa, sfb)

    failure = failure_of(kernel)
    assert "1x1x16" in str(failure) and isinstance(failure.__cause__, RuntimeError)
    assert fpemu.fuzz(kernel, **SMALL, multiples=(1, 8, 1)).verdicts
    assert fpemu.fuzz(kernel, **SMALL, shapes=[(3, 16, 64)]).verdicts
    assert "does not fit" in str(failure_of(lambda a, b, sfa, sfb: np.ones((999, 2), "f4")))


def test_ctrl_c_in_the_kernel_is_no_failure():
    def kernel(a, b, sfa, sfb):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fpemu.fuzz(kernel)


def test_probe_names_a_known_layout(capsys):
    found = fpemu.probe(
        lambda a, b, sfa, sfb: plain.gemm(a, b, sfa, plain.unblocked(sfb, *sfb.shape))
    )
    assert (found["sfa"].name, found["sfb"].name) == ("linear", "blocked_128x4")
    assert "shape ((32,4,4),(4,8)), stride ((16,4,4096),(1,512))" in capsys.readouterr().out


def test_probe_gives_shapes_and_strides_for_a_new_layout():
    def kernel(a, b, sfa, sfb, alpha):
        rows, columns = sfa.shape
        linear = sfa.reshape(rows // 16, columns // 2, 16, 2).transpose(0, 2, 1, 3)
        return plain.gemm(a, b, linear.reshape(sfa.shape), sfb, 0.1 * alpha).astype(plain.BF16)

    found = fpemu.probe(kernel, a_format="mxfp4", shape=(48, 4, 320), quiet=True)["sfa"]
    assert (found.name, found.shape, found.stride) == (None, ((16, 3), (2, 5)), ((2, 160), (1, 32)))


def test_probe_keeps_offsets_that_follow_no_rule():
    order = np.random.default_rng(0).permutation(64).reshape(16, 4)
    found = fpemu.probe(
        lambda a, b, sfa, sfb: plain.gemm(a, b, sfa.ravel()[order], sfb), shape=(16, 8, 64)
    )
    assert found["sfa"].shape is None and np.array_equal(found["sfa"].offsets, order)
    with pytest.raises(fpemu.Error, match="ignore these scales"):
        fpemu.probe(
            lambda a, b, sfa, sfb: plain.gemm(a, b, np.ones_like(sfa), sfb), shape=(16, 8, 64)
        )
