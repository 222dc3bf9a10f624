import json
import os
import pickle
import signal
import threading
import time

import ml_dtypes
import numpy as np
import plain
import pytest

import fpemu
from fpemu._arrays import to_tensor


def test_a_right_kernel_passes():
    case = plain.case()
    report = fpemu.assert_gemm(
        plain.gemm(**case, alpha=0.37).astype(np.float16), **case, alpha=0.37
    )
    assert report and report.verdict == "bit-exact" and report.outputs == 40 * 96
    assert json.loads(report.to_json()) == report.to_dict()
    assert "bit-exact" in repr(report) and report._repr_html_().startswith("<div")


def test_a_failure_carries_its_report_and_a_case_for_the_command(tmp_path, command):
    case, path = plain.case(), tmp_path / "a case.safetensors"
    out = plain.gemm(**case)
    out[3, 5] += 1
    with pytest.raises(AssertionError, match="wrong: 1 of 3,840") as failure:
        fpemu.assert_gemm(out, **case, save=path, unit="exact")
    assert f"fpemu verify '{path}'" in str(failure.value)
    assert failure.value.report.out_of_bound == 1
    assert str(pickle.loads(pickle.dumps(failure.value))) == str(failure.value)
    again = command("verify", path, "--json", "-")
    assert (
        again.returncode == 1
        and json.loads(again.stdout)["bound"] == failure.value.report.to_dict()["bound"]
    )
    assert fpemu.load(path)["unit"] == "exact"
    assert fpemu.verify(**fpemu.load(path)).verdict == "wrong"


def test_a_path_that_cannot_be_written_does_not_hide_the_diagnosis(tmp_path):
    case = plain.case()
    (tmp_path / "file").touch()
    with pytest.raises(fpemu.Mismatch, match=r"(?s)wrong.*not saved"):
        fpemu.assert_gemm(-plain.gemm(**case), **case, save=tmp_path / "file" / "x.safetensors")


def test_require():
    case = fpemu.generate(32, 32, 512, a_format="f16")
    out = fpemu.emulate(**case)
    out[0, 0] = np.nextafter(out[0, 0], np.float32(np.inf))
    assert fpemu.assert_gemm(out, **case).verdict == "rounding"
    with pytest.raises(fpemu.Mismatch, match="bit-exact was required"):
        fpemu.assert_gemm(out, **case, require="bit-exact")


def test_settings_may_be_spelled_otherwise():
    case = fpemu.generate(16, 16, 1024, **{"A-Format": "BF16"}, profile="outliers")
    expected = fpemu.emulate(**case, unit="hopper", k_slice=256, out_dtype="f32")
    typed = {"Unit": "H100", "K-Slice": 256, "OUT_DTYPE": np.float32}
    assert fpemu.emulate(**case, **typed).tobytes() == expected.tobytes()
    with pytest.raises(fpemu.Error, match="k_slice is given twice"):
        fpemu.emulate(**case, **typed, k_slice=128)


def test_the_unit_and_the_path_are_found():
    case = fpemu.generate(48, 64, 1024, a_format="bf16", profile="outliers")
    report = fpemu.verify(fpemu.emulate(**case, unit="a100", k_slice=256), **case)
    assert (report.arithmetic["unit"], report.arithmetic["k_slice"]) == ("ampere", 256)


@pytest.mark.parametrize(
    "restride",
    [
        np.asfortranarray,
        lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
        lambda x: np.repeat(x, 3, axis=1)[:, ::3],
        lambda x: np.concatenate([x, x], axis=1)[:, x.shape[1] :],
        lambda x: x.astype(">f4") if x.dtype == np.float32 else x,
    ],
)
def test_any_strides(restride):
    case = plain.case()
    case["out"] = plain.gemm(**case)
    fpemu.assert_gemm(**{name: restride(x) for name, x in case.items()}, require="bit-exact")


def test_views_are_not_copied():
    view = np.zeros((8, 64), plain.BF16)[1::2, 3::5].T
    view.flags.writeable = False
    tensor = to_tensor(view, "a")
    assert (tensor.pointer, tensor.strides) == (view.ctypes.data, [5, 128])


def test_fp4_with_one_element_to_a_byte():
    case = plain.case(mx=True)
    out = plain.gemm(**case)
    a, b = (plain.unpack(case[name]).view(ml_dtypes.float4_e2m1fn) for name in "ab")
    fpemu.assert_gemm(out, a, b, case["sfa"], case["sfb"], require="bit-exact")
    fpemu.assert_gemm(out, a, case["sfa"], b.T, case["sfb"], like="triton", require="bit-exact")


def test_fp6_says_its_format():
    random = np.random.default_rng(0)
    a, b = random.normal(size=(2, 8, 64)).astype(ml_dtypes.float6_e3m2fn)
    one = np.ones((8, 2), plain.E8M0)
    fpemu.assert_gemm(a.astype("f4") @ b.astype("f4").T, a, b, one, one, require="bit-exact")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rtol": 1e-3}, "no tolerance"),
        ({"sfa_layot": "linear"}, "sfa_layout"),
        ({"k_slize": 64}, "k_slice"),
        ({"like": "vlm"}, "vllm"),
        ({"unit": 7}, "unit"),
        ({"require": "perfect"}, "bit-exact"),
        ({"sfb": None}, r"scales: add them as sfb=\.\.\."),
        ({"a": [[1, 2]]}, "JAX array, not list"),
        ({"a": np.array([["x"]])}, "has the dtype"),
        ({"sfa": plain.blocked(plain.case()["sfa"]).ravel()}, 'sfa_layout="blocked_128x4"'),
        ({"device": "tpu"}, "cpu"),
    ],
)
def test_bad_input_is_an_error_and_no_failed_assertion(change, message):
    case = plain.case()
    with pytest.raises(fpemu.Error, match=message):
        fpemu.assert_gemm(plain.gemm(**case), **{**case, **change})


def test_an_unused_tensor_is_pointed_out():
    case = plain.case()
    with pytest.warns(UserWarning, match="scale_a"):
        fpemu.assert_gemm(plain.gemm(**case), **case, scale_a=np.ones(1))
    with pytest.warns(UserWarning, match="scale_a"):
        fpemu.emulate(**case, scale_a=np.ones(1))


def test_other_threads_run_during_work_and_ctrl_c_stops_it():
    # Many minutes of work. The signal can be sent only while the GIL is free.
    a = np.broadcast_to(np.random.default_rng(0).normal(size=4096).astype("f2"), (2**15, 4096))
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    start = time.monotonic()
    try:
        timer.start()
        with pytest.raises(KeyboardInterrupt):
            fpemu.emulate(a, a, unit="hopper", out_dtype=np.float16)
    finally:
        signal.signal(signal.SIGINT, before)
    assert time.monotonic() - start < 60


def test_jax():
    jnp = pytest.importorskip("jax.numpy")
    case = plain.case()
    expected = plain.gemm(**case).astype(plain.BF16)
    case["a"] = plain.unpack(case["a"]).view(ml_dtypes.float4_e2m1fn)
    arrays = {name: jnp.asarray(x) for name, x in case.items()}
    out = fpemu.emulate(**arrays, out_dtype=jnp.bfloat16)
    assert isinstance(out, jnp.ndarray) and plain.same_bits(np.asarray(out), expected)
    fpemu.assert_gemm(out, **arrays, require="bit-exact")
    assert isinstance(fpemu.quantize(out, "nv_modelopt").scales, jnp.ndarray)


def test_the_diagnosis_is_in_the_message_and_in_python_words():
    case = plain.case(128, 128)
    case["sfb"] = plain.unblocked(case["sfb"], 128, 16)
    with pytest.raises(fpemu.Mismatch, match="scale-layout") as failure:
        fpemu.assert_gemm(plain.gemm(**case), **plain.case(128, 128))
    cause = failure.value.report.causes[0]
    assert (cause.id, cause.operand, cause.confirmed) == ("scale-layout", "sfb", True)
    assert 'sfb_layout="blocked_128x4"' in str(failure.value)


def test_advice_is_python(tmp_path):
    case = plain.case(k=1024)
    out = fpemu.emulate(**case, k_slice=64, total_dtype="bf16")
    assert 'add k_slice=64, total_dtype="bf16"' in repr(fpemu.verify(out, **case))
    with pytest.raises(fpemu.Error, match=r"verify\(\*\*fpemu.load"):
        fpemu.verify(tmp_path / "case.pt")
