"""Drift figures, against the same figures worked out with NumPy."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def heavy(shape, seed=0):
    return np.random.default_rng(seed).standard_t(4, shape).astype(np.float32)


def rms(x):
    return np.sqrt(np.mean(np.square(x, dtype=np.float64)))


def quantize(x, form):
    """Codes, block scales, each element's scale, and the per-tensor scale."""
    size = 16 if form == "nvfp4" else 32
    largest = np.abs(x).reshape(*x.shape[:-1], -1, size).max(-1)
    if form == "nvfp4":
        outer = np.abs(x).max() / np.float32(2688)
        stored = np.maximum(largest / (6 * outer), 2**-9).astype(ml_dtypes.float8_e4m3fn)
    else:
        outer = np.float32(1)
        stored = np.exp2(np.floor(np.log2(largest)) - 2).astype(ml_dtypes.float8_e8m0fnu)
    scales = np.repeat(stored.astype(np.float32), size, -1)
    codes = np.clip(x / (scales * outer), -6, 6).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    return codes, stored, scales, outer


def operand(name, x, form):
    codes, stored, scales, outer = quantize(x, form)
    packed = codes[..., ::2] | codes[..., 1::2] << 4
    return {name: packed, "sf" + name: stored, name + "_source": x}, E2M1[codes] * scales, outer


def times(a, b):
    return a.astype(np.float64) @ b.astype(np.float64).swapaxes(-1, -2)


def verify(fpemu, tensors, *flags, status=0, **settings):
    """The report on what Hopper gives in bf16, unless the case has an output of its own."""
    save_file({k: np.array(v, order="C") for k, v in tensors.items()}, "case.st", settings)
    files = ["case.st"]
    if "out" not in tensors:
        fpemu("emulate", "case.st", "--unit", "hopper", "--out-dtype", "bf16", "-o", "out.st")
        files.append("out.st")
    printed = fpemu("verify", *files, *flags, "--json", "-", status=status)
    return printed if status == 2 else json.loads(printed)


def check_split(report, unquantized, quantized):
    got = load_file("out.st")["out"].astype(np.float64).reshape(quantized.shape)
    split = report["drift"]["split"]
    assert split["sampled"] == got.size
    assert split["rms_unquantized"] == pytest.approx(rms(unquantized))
    for part, error in [("quantization", quantized - unquantized), ("total", got - unquantized)]:
        assert split[part]["rms_error"] == pytest.approx(rms(error))
        assert split[part]["max_error"] == pytest.approx(np.abs(error).max())
        assert split[part]["bias"] == pytest.approx(error.mean(), abs=1e-6 * rms(error))
    assert split["output_rounding"]["rms_error"] == pytest.approx(rms(got - quantized), rel=1e-2)
    assert split["accumulation"]["rms_error"] < 1e-5 * rms(quantized)
    assert split["unexplained"]["max_error"] == 0
    assert report["warnings"] == []


@pytest.mark.parametrize("batch_axis", ["first", "last"])
def test_nvfp4_scales_in_alpha_are_not_applied_to_the_sources(fpemu, batch_axis):
    x, w = heavy((3, 20, 256)), 0.02 * heavy((3, 24, 256), 1)
    (a, qa, ga), (b, qb, gb) = operand("a", x, "nvfp4"), operand("b", w, "nvfp4")
    bias, acc, alpha = heavy(24, 2), heavy((3, 20, 24), 3) / (ga * gb), ga * gb
    unquantized = times(x, w) + np.float64(alpha) * acc + bias
    quantized = alpha * (times(qa, qb) + acc) + bias
    axis = -1 if batch_axis == "last" else 0
    tensors = {k: np.moveaxis(v, 0, axis) for k, v in (a | b | {"acc": acc}).items()}
    report = verify(fpemu, tensors | {"alpha": alpha, "bias": bias}, batch_axis=batch_axis)
    check_split(report, np.moveaxis(unquantized, 0, axis), np.moveaxis(quantized, 0, axis))


def test_with_mx_formats_alpha_is_part_of_the_operation(fpemu):
    x, w = heavy((20, 256)), heavy((24, 256), 1)
    (a, qa, _), (b, qb, _) = operand("a", x, "mxfp4"), operand("b", w, "mxfp4")
    report = verify(fpemu, a | b | {"alpha": np.float32(0.25)})
    check_split(report, times(x, w) / 4, times(qa, qb) / 4)


def test_dual_gemm(fpemu):
    x, w1, w2 = heavy((20, 256)), 0.05 * heavy((24, 256), 1), 0.05 * heavy((24, 256), 2)
    (a, qa, ga), (b1, q1, g1), (b2, q2, g2) = (
        operand(name, values, "nvfp4") for name, values in [("a", x), ("b1", w1), ("b2", w2)]
    )
    alphas = {"alpha1": ga * g1, "alpha2": ga * g2, "alpha": np.float32(2)}

    def gated(gate, up):
        return 2 * gate / (1 + np.exp(-gate)) * up

    check_split(
        verify(fpemu, a | b1 | b2 | alphas),
        gated(times(x, w1), times(x, w2)),
        gated(ga * g1 * times(qa, q1), ga * g2 * times(qa, q2)),
    )


@pytest.mark.parametrize("layout", [None, "linear", "transposed"])
def test_a_in_floats_is_its_own_source(fpemu, layout):
    x, w = heavy((20, 256)).astype(ml_dtypes.bfloat16), heavy((24, 256), 1)
    b, qb, _ = operand("b", w, "mxfp4")
    settings = {"a_recipe": "mx_torchao_floor", "a_layout": layout} if layout else {}
    qa = operand("a", x.astype(np.float32), "mxfp4")[1] if layout else x
    report = verify(fpemu, b | {"a": x.T if layout == "transposed" else x}, **settings)
    check_split(report, times(x, w), times(qa, qb))


def test_a_fault_is_not_counted_as_accumulation(fpemu):
    (a, qa, _), (b, qb, _) = (operand(n, heavy((32, 256), ord(n)), "mxfp4") for n in "ab")
    out = times(qa, qb).astype(np.float32)
    out[3, 4] += 32
    split = verify(fpemu, a | b | {"out": out}, status=1)["drift"]["split"]
    assert split["unexplained"]["rms_error"] == pytest.approx(1, rel=1e-4)
    assert split["accumulation"]["rms_error"] < 1e-4


def test_sources_that_do_not_fit(fpemu):
    x, w = heavy((20, 256)), heavy((24, 256), 1)
    case = operand("a", x, "mxfp4")[0] | operand("b", w, "mxfp4")[0]
    message = verify(fpemu, case | {"b_source": w.T}, status=2)
    assert '"b_source" is F32 [256, 24]' in message
    assert "[24, 256]" in message
    assert "Transpose it" in message
    assert "before quantization" in verify(fpemu, case | {"a_source": case["a"]}, status=2)
    assert "times that of the sources" in verify(fpemu, case | {"a_source": x / 7})["warnings"][0]
    assert "little in common" in verify(fpemu, case | {"a_source": x[::-1]})["warnings"][0]
    del case["b_source"]
    report = verify(fpemu, case)
    assert report["drift"]["split"] is None
    assert 'needs "b_source"' in report["warnings"][0]


def drift(fpemu, *arguments):
    return json.loads(fpemu("drift", *arguments, "--json", "-"))


@pytest.mark.parametrize(
    ("recipe", "form"), [("nv_modelopt", "nvfp4"), ("mx_torchao_floor", "mxfp4")]
)
def test_figures_of_a_recipe(fpemu, recipe, form):
    # The large one is read in several parts, and has its largest element in the last.
    tensors = {"large": heavy((1100, 2048)), "small": heavy((2, 8, 64), 1), "norm": heavy(64)}
    tensors["large"][-1, -1] = 500
    save_file(tensors | {"odd": heavy((4, 10))}, "w.st")
    report = drift(fpemu, "w.st", "--recipe", recipe)
    assert [entry["name"] for entry in report["skipped"]] == ["norm", "odd"]
    ratios = {}
    for entry in report["tensors"]:
        x, (error,) = tensors[entry["name"]], entry["errors"]
        codes, _, scales, outer = quantize(x, form)
        q = E2M1[codes] * scales * outer
        ratios[entry["name"]] = 20 * np.log10(rms(x) / rms(q - x))
        assert error["snr_db"] == pytest.approx(ratios[entry["name"]], abs=1e-4)
        assert error["max_error"] == pytest.approx(np.abs(q - x).max(), rel=1e-5)
        assert error["flushed"] == pytest.approx(np.mean(q == 0))
        beyond = np.abs(x) > 6 * scales * np.float64(outer) * (1 + 2**-20)
        assert error["clipped"] == pytest.approx(np.mean(beyond), rel=1e-4)
    assert report["totals"][0]["worst"] == sorted(ratios, key=ratios.get)


@pytest.mark.parametrize("recipe", ["nv_te_2d", "nv_ct", "nv_te_46_mae", "mxfp6_e3m2_rceil"])
def test_a_recipe_gives_the_error_of_the_checkpoint_it_writes(fpemu, recipe):
    tensors = {"large": heavy((700, 1632)), "stack": heavy((3, 24, 64), 1)}
    save_file({k: v.astype(ml_dtypes.bfloat16) for k, v in tensors.items()}, "w.st")
    fpemu("quantize", "w.st", "--recipe", recipe, "-o", "q.st")
    (predicted,) = drift(fpemu, "w.st", "--recipe", recipe)["totals"]
    (measured,) = drift(fpemu, "w.st", "q.st")["totals"]
    assert measured["tensors"] == 2
    for key in ["snr_db", "max_error", "clipped", "flushed", "changed"]:
        assert predicted[key] == pytest.approx(measured[key])


def test_two_checkpoints(fpemu):
    x = heavy((8, 64))
    broken = x.copy()
    broken[2, 3] = np.nan
    save_file({"same": x, "off": x, "nan": x, "turned": x, "first": x}, "a.st")
    save_file({"same": x, "off": x * 1.1, "nan": broken, "turned": x.T.copy(), "second": x}, "b.st")
    report = drift(fpemu, "a.st", "b.st")
    errors = {entry["name"]: entry["errors"][0] for entry in report["tensors"]}
    assert (errors["same"]["snr_db"], errors["same"]["changed"]) == (None, 0)
    assert errors["off"]["snr_db"] == pytest.approx(20, abs=1e-3)
    assert (errors["nan"]["nonfinite"], errors["nan"]["elements"]) == (1, 511)
    assert report["totals"][0]["worst"] == ["nan", "off", "same"]
    assert {entry["name"] for entry in report["skipped"]} == {"turned", "first", "second"}
    assert 'NaN or infinity in "nan"' in fpemu("drift", "a.st", "b.st")


@pytest.mark.parametrize("scale", [2.0**-90, 1, 2.0**90])
def test_lone_f64_arrays_of_any_size(fpemu, scale):
    x = heavy(4096).astype(np.float64) * scale
    np.save("x.npy", x)
    np.save("y.npy", x * 1.01)
    assert drift(fpemu, "x.npy", "y.npy")["totals"][0]["snr_db"] == pytest.approx(40, abs=1e-3)
    totals = drift(fpemu, "x.npy", "--recipe", "mx_ggml,MX-CT")["totals"]
    assert [15 < total["snr_db"] < 21 for total in totals] == [True, True]


def test_commands_that_cannot_be_used(fpemu):
    save_file({"w": heavy((4, 10))}, "w.st")
    before = Path("w.st").read_bytes()
    assert "does not divide into blocks" in fpemu("drift", "w.st", status=2)
    assert "nv_modelopt" in fpemu("drift", "w.st", "--recipe", "nv_modelop", status=2)
    assert "--recipe" in fpemu("drift", "w.st", "w.st", "--recipe", "nv_te", status=2)
    assert "one path or two" in fpemu("drift", "w.st", "w.st", "w.st", status=2)
    assert "also an input" in fpemu("drift", "w.st", "w.st", "--html", "./w.st", status=2)
    assert "both name" in fpemu("drift", "w.st", "--html", "r", "--json", "./r", status=2)
    assert Path("w.st").read_bytes() == before
