"""Each preset on arguments that are put together here, as its library does it."""

import json

import numpy as np
import plain
import pytest

import fpemu
from fpemu import _core


def scaled_mm():
    c = plain.case(130, 48, 96)
    sfa, sfb = plain.blocked(c["sfa"]).ravel(), plain.blocked(c["sfb"]).ravel()
    return plain.gemm(**c), (c["a"], c["b"].T, sfa, sfb)


def functional_scaled_mm():
    out, (a, b, sfa, sfb) = scaled_mm()
    two_levels, swizzles = [2, 0], [1, 0]  # the numbers of PyTorch's enums
    scale_a, scale_b = [sfa, np.float32([0.3])], [sfb, np.float32([1.7])]
    inputs = a, b, scale_a, two_levels, scale_b, two_levels, swizzles, swizzles
    return out * (scale_a[1] * scale_b[1]), inputs


def vllm():
    c = plain.case(150, 128, 96)
    sfa, sfb = plain.blocked(c["sfa"]), plain.blocked(c["sfb"]).view(np.int32)
    return plain.gemm(**c, alpha=0.3), (c["a"], c["b"], sfa, sfb, np.float32(0.3))


def flashinfer(n=160, k=256, mx=False, m=7):
    c = plain.case(m, n, k, mx=mx)
    sfa, sfb = (plain.blocked(c[name]).view(np.uint8) for name in ("sfa", "sfb"))
    return plain.gemm(**c, alpha=0.3), (c["a"], c["b"].T, sfa, sfb.T, 0.3)


def a4w4():
    c = plain.case(20, 48, 192, mx=True)
    sfa, sfb = plain.aiter_scales(c["sfa"]), plain.aiter_scales(c["sfb"])
    return plain.gemm(**c), (c["a"], plain.aiter_data(c["b"]), sfa, sfb)


def floats_by_mxfp4():
    c = plain.case(5, 96, 256, mx=True)
    x = np.random.default_rng(0).normal(size=(5, 256)).astype(plain.BF16)
    a = fpemu.quantize(x, "mx_aiter_even")
    return plain.gemm(a.codes, c["b"], a.scales, c["sfb"]), x, c["b"], c["sfb"]


def a16wfp4(stripes=3):
    out, x, b, sfb = floats_by_mxfp4()
    scales = plain.aiter_scales(sfb).view(np.uint8).reshape(8, 256)[:stripes]
    return out, (x, plain.aiter_data(b).reshape(6, -1), scales)


def mxfp4_mm():
    out, x, b, sfb = floats_by_mxfp4()
    source = plain.values(b, sfb).astype(plain.BF16)
    return out, ((x, source, b, plain.aiter_data(b), plain.aiter_scales(sfb)),)


def dot_scaled():
    c = plain.case(mx=True)
    sfa, sfb = c["sfa"].view(np.uint8), c["sfb"].view(np.uint8)
    return plain.gemm(**c), (c["a"], sfa, c["b"].T.copy(), sfb)


def mm(as_tuple=False):
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 32, 32)).astype(np.float16)
    return a.astype("f4") @ b.astype("f4"), ((a, b),) if as_tuple else (a, b)


def leaderboard(n, batch=2, m=128, k=256, dual=False):
    rows = (m, 128, 128) if dual else (m, 128)
    operands = [[plain.operand(r, k, 9 * i + j) for j in range(batch)] for i, r in enumerate(rows)]
    data = [plain.batch_last([codes for codes, _ in one]) for one in operands]
    linear = [plain.batch_last([scales for _, scales in one]) for one in operands]
    views = [plain.six_dimensional([scales for _, scales in one]) for one in operands]
    sums = [
        plain.batch_last(
            [
                plain.gemm(a, b, sa, sb)[:, :n]
                for (a, sa), (b, sb) in zip(operands[0], other, strict=True)
            ]
        )
        for other in operands[1:]
    ]
    out = sums[0]
    if dual:
        out = out / (1 + np.exp(-out.astype("f8"))) * sums[1]
    return out.astype("f4"), ((*data, *linear, *views, np.zeros_like(out, np.float16)),)


def group_gemm():
    sizes = [(40, 128, 256, 1), (136, 128, 512, 1)]
    outs, tuples = zip(*(leaderboard(n, 1, m, k) for m, n, k, _ in sizes), strict=True)
    entries = [one[0] for one in tuples]
    lists = (
        [(e[0], e[1], e[6]) for e in entries],
        [e[2:4] for e in entries],
        [e[4:6] for e in entries],
    )
    return list(outs), ((*lists, sizes),)


CALLS = [
    ("torch.mm", mm),
    ("triton.dot", mm),
    ("torch._scaled_mm", scaled_mm),
    ("F.scaled_mm", functional_scaled_mm),
    ("vllm", vllm),
    ("flashinfer", flashinfer),
    ("flashinfer", lambda: flashinfer(mx=True)),
    ("flashinfer", lambda: flashinfer(128, 2048)),  # square scales
    ("aiter.gemm_a4w4", a4w4),
    ("aiter.gemm_a16wfp4_preshuffle", a16wfp4),
    ("aiter.gemm_a16wfp4_preshuffle", lambda: a16wfp4(8)),
    ("triton.dot_scaled", dot_scaled),
    ("gpumode.nvfp4_gemv", lambda: leaderboard(1)),
    ("gpumode.nvfp4_gemm", lambda: leaderboard(128)),
    ("gpumode.nvfp4_dual_gemm", lambda: leaderboard(128, dual=True)),
    ("gpumode.nvfp4_group_gemm", group_gemm),
    ("GPUMODE/mxfp4-mm", mxfp4_mm),
    ("gpumode.matmul", lambda: mm(as_tuple=True)),
]


def test_every_preset_is_tested():
    tested = {_core.preset(like).name for like, _ in CALLS}
    assert tested | plain.LAYER_PRESETS == set(_core.preset_names())


@pytest.mark.parametrize(("like", "make"), CALLS)
def test_preset(like, make, tmp_path, command):
    out, inputs = make()
    fpemu.assert_gemm(
        out, *inputs, like=like, require="rounding" if "dual" in like else "bit-exact"
    )
    fpemu.save(tmp_path / "case.safetensors", *inputs, out=out, like=like)
    assert command("verify", tmp_path / "case.safetensors").returncode == 0
    emulated = fpemu.emulate(*inputs, like=like)
    assert fpemu.verify(emulated, *inputs, like=like).verdict == "bit-exact"


def test_the_command_takes_like_as_a_flag(tmp_path, command):
    out, (a, b, sfa, sfb, alpha) = flashinfer()
    fpemu.save(tmp_path / "x.safetensors", a=a, b=b, sfa=sfa, sfb=sfb, alpha=alpha, out=out)
    assert command("verify", tmp_path / "x.safetensors", "--like", "flashinfer").returncode == 0
    assert command("verify", tmp_path / "x.safetensors").returncode == 2
    assert "gpumode.nvfp4_gemv" in command("list", "presets").stdout


def test_a_copy_of_square_flipped_scales_is_ambiguous():
    out, (a, b, sfa, sfb, alpha) = flashinfer(128, 2048)
    with pytest.raises(fpemu.Error, match="flattened"):
        fpemu.verify(out, a, b, sfa, sfb.copy(), alpha, like="flashinfer")
    assert fpemu.verify(out, a, b, sfa, sfb.T.ravel(), alpha, like="flashinfer")


@pytest.mark.parametrize("shape", [(128,), (128, 1), (1, 128)])
def test_flashinfers_alpha_runs_along_m(shape):
    c = plain.case(128, 128)
    _, (*inputs, _) = flashinfer(128, m=128)
    alpha = np.linspace(0.5, 2, 128, dtype="f4")
    given = (*inputs, alpha.reshape(shape))
    assert fpemu.verify(plain.gemm(**c) * alpha[:, None], *given, like="flashinfer")
    assert not fpemu.verify(plain.gemm(**c) * alpha, *given, like="flashinfer")


def test_alphas_that_a_library_does_not_take():
    for like, make in (("flashinfer", flashinfer), ("vllm", vllm), ("gemm_a4w4", a4w4)):
        out, inputs = make()
        per_row = [] if like == "flashinfer" else [(len(out), 1)]
        for shape in [out.shape, out.shape[1:], *per_row]:
            with pytest.raises(fpemu.Error, match="takes one number"):
                fpemu.verify(out, *inputs[:4], alpha=np.ones(shape, "f4"), like=like)


def test_scales_that_a_library_does_not_take():
    out, (a, b, sfa, sfb, alpha) = vllm()
    with pytest.raises(fpemu.Error, match="transposed view"):
        fpemu.verify(out, a, b, sfa.T, sfb, alpha, like="vllm")
    out, (a, b, sfa, recipe, sfb, *_) = functional_scaled_mm()
    for scales, message in (
        ({"sfa": sfa, "sfb": sfb[0]}, "or neither"),
        ({"sfa": sfa, "sfb": [sfb[0], np.ones(48, "f4")]}, "one f32 number"),
        ({"sfa": sfa, "sfb": sfb, "alpha": 2.0}, "Remove it"),
        ({"sfa": sfa[0], "sfb": sfb[0], "scale_recipe_a": recipe}, "does not go with"),
        ({"sfa": sfa[0], "sfb": sfb[0], "scale_recipe_a": 6}, "but fpemu takes"),
        ({"sfa": sfa[0], "sfb": sfb[0], "swizzle_a": 2}, "but fpemu takes"),
    ):
        with pytest.raises(fpemu.Error, match=message):
            fpemu.verify(out, a, b, **scales, like="F.scaled_mm")


def test_pytorchs_bias_runs_along_n_in_any_shape():
    c = plain.case(128, 128)
    inputs = c["a"], c["b"].T, plain.blocked(c["sfa"]), plain.blocked(c["sfb"])
    bias = np.arange(128, dtype="f4")
    like = {"like": "torch._scaled_mm"}
    assert fpemu.verify(plain.gemm(**c) + bias, *inputs, bias=bias[:, None], **like)
    with pytest.raises(fpemu.Error, match="N = 128 numbers"):
        fpemu.verify(plain.gemm(**c), *inputs, bias=np.zeros((128, 128), "f4"), **like)


@pytest.mark.parametrize("mx", [False, True])
def test_plain_bytes_that_fit_both_formats_need_a_name(mx):
    out, inputs = flashinfer(k=64, mx=mx)
    with pytest.raises(fpemu.Error, match=r"nvfp4 or of mxfp4\. Say which with a_format="):
        fpemu.verify(out, *inputs, like="flashinfer")
    for side in ("a_format", "b_format"):
        assert fpemu.verify(out, *inputs, like="flashinfer", **{side: "mxfp4" if mx else "nvfp4"})


def test_a_setting_wins_over_the_preset():
    c = plain.case(7, 128)
    sfa = fpemu.relayout(c["sfa"], "flashinfer_8x4")
    b = fpemu.relayout(c["b"], "trtllm_data_32")
    sfb = fpemu.relayout(c["sfb"], "trtllm_scale_32").reshape(128, -1)
    layouts = {
        "sfa_layout": "flashinfer_8x4",
        "b_layout": "trtllm_data_32",
        "sfb_layout": "trtllm_scale_32",
    }
    fpemu.assert_gemm(plain.gemm(**c), c["a"], b.T, sfa, sfb.T, like="flashinfer", **layouts)


def test_float_scales_of_scaled_mm():
    random = np.random.default_rng(0)
    a, b = random.normal(size=(2, 16, 64)).astype(plain.E4M3)
    rows, columns = random.uniform(0.1, 2, (2, 16, 1)).astype("f4")
    sums = (a.astype("f8") @ b.astype("f8").T).astype("f4")
    like = {"like": "torch._scaled_mm"}
    fpemu.assert_gemm(sums * (rows[0] * columns[0]), a, b.T, rows[0], columns[0], **like)
    fpemu.assert_gemm(sums * rows * columns.T, a, b.T, rows, columns.T, **like)
    fpemu.assert_gemm(sums, a, b.T, np.ones((16, 2), "f4"), np.ones((2, 1), "f4"), **like)
    with pytest.raises(fpemu.Error, match="but float scales for 16 rows"):
        fpemu.verify(sums, a, b.T, rows[:15], columns.T, **like)


def test_the_tuple_of_another_problem():
    out, inputs = leaderboard(128, dual=True)
    with pytest.raises(fpemu.Error, match="right preset"):
        fpemu.verify(out, *inputs, like="gpumode.nvfp4_gemm")
    with pytest.raises(fpemu.Error, match="is missing"):
        fpemu.verify(out, inputs[0][:5], like="gpumode.nvfp4_gemm")


def groups():
    cases = [
        plain.case(*sizes, seed=i)
        for i, sizes in enumerate([(8, 32, 64), (1, 16, 32), (40, 24, 256)])
    ]
    cases[1] |= {"a": cases[1]["a"][:0], "sfa": cases[1]["sfa"][:0]}  # an expert with no rows
    alphas = [0.3, 1.0, 1.7]
    outs = [
        plain.gemm(**c, alpha=alpha) if c["a"].size else np.empty((0, 16), "f4")
        for c, alpha in zip(cases, alphas, strict=True)
    ]
    return outs, {name: [c[name] for c in cases] for name in cases[0]} | {"alpha": alphas}


def test_groups():
    outs, lists = groups()
    assert all(map(plain.same_bits, fpemu.emulate(**lists), outs))
    assert list(fpemu.assert_gemm(outs, **lists, require="bit-exact").groups) == [0, 2]
    outs[2][1, 1] *= 2
    report = fpemu.verify(outs, **lists)
    assert (report.verdict, report.outputs, report.out_of_bound) == ("wrong", 256 + 960, 1)
    assert [group.verdict for group in report.groups.values()] == ["bit-exact", "wrong"]
    assert "Group 2" in report._repr_html_()
    assert "group 2 (40x24x256) is wrong" in repr(report)
    with pytest.raises(fpemu.Error, match=r"group 2: .*sfb"):
        fpemu.verify(outs, **{**lists, "sfb": lists["sfb"][:2]})


def test_groups_in_files(tmp_path, command):
    outs, lists = groups()
    inputs, golden = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
    fpemu.save(inputs, lists)
    assert "2.sfa" in fpemu.load(inputs)
    assert command("emulate", inputs, "-o", golden).returncode == 0
    assert plain.same_bits(fpemu.load(golden)["2.out"], outs[2])
    report = json.loads(command("verify", inputs, golden, "--json", "-").stdout)
    assert report["verdict"] == "bit-exact" and [g["group"] for g in report["groups"]] == [0, 2]
    fpemu.save(golden, out=[2 * out for out in outs])
    assert command("verify", inputs, golden).returncode == 1
