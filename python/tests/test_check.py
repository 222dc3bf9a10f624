"""One entry for every operation, and operands that bring their own scales."""

import json
import pickle

import numpy as np
import pytest
from plain import BF16, same_bits

import fpemu

RANDOM = np.random.default_rng(4)
X, W, UP = (RANDOM.standard_normal((rows, 256), np.float32) for rows in (24, 48, 48))


def test_a_quantizer_is_checked_as_the_command_checks_it(command, tmp_path):
    q = fpemu.quantize(X, "nv_ct", scale_layout="blocked_128x4")
    report = fpemu.assert_quantized(X, q.codes, q.scales, x_global_scale=q.global_scale)
    assert (report.op, report.parts) == ("quantize", {"quantize": "bit-exact"})
    assert "nv_ct" in report.recipes
    assert "blocked_128x4" in report.scale_layouts
    assert fpemu.assert_quantized(X, q).to_dict() == report.to_dict()
    assert pickle.loads(pickle.dumps(report)).to_html() == report.to_html()

    path = tmp_path / "case.safetensors"
    with pytest.raises(fpemu.Mismatch, match="no recipe reproduces") as failure:
        fpemu.assert_quantized(X, q.codes ^ 1, q.scales, save=path)
    assert (
        json.loads(command("verify", path, "--json", "-").stdout) == failure.value.report.to_dict()
    )


def test_each_group_is_a_part():
    groups = [fpemu.generate(m, 16, 64, seed=m) for m in (3, 5)]
    case = {name: [group[name] for group in groups] for name in ("a", "b", "sfa", "sfb")}
    right, other = fpemu.emulate(**case)
    report = fpemu.verify([right, -other], **case)
    assert (report.op, report.parts) == ("gemm", {"group 0": "bit-exact", "group 1": "wrong"})
    assert report.groups[0].parts == {"gemm": "bit-exact"}
    assert report.to_html().lower().startswith("<!doctype html>")
    assert "Group 1" in report.to_html()


def test_later_groups_are_judged_on_their_own_outputs():
    groups = [fpemu.generate(9, 48, 1024, seed=i, profile="adversarial") for i in range(5)]
    case = {name: [group[name] for group in groups] for name in ("a", "b", "sfa", "sfb")}
    units = ["blackwell", "blackwell", "hopper", "blackwell", "hopper"]
    out = [fpemu.emulate(**group, unit=unit) for group, unit in zip(groups, units, strict=True)]
    out[3][4, 7] *= 1.5
    report = fpemu.verify(out, **case)
    assert [name for name, verdict in report.parts.items() if verdict != "bit-exact"] == ["group 3"]
    assert report.groups[3].out_of_bound == 1
    for i in (0, 1, 2, 4):
        assert report.groups[i].arithmetic["unit"] == units[i]


def test_a_later_group_may_have_another_fault():
    groups = [fpemu.generate(24, 128, 256, seed=i) for i in range(3)]
    case = {name: [group[name] for group in groups] for name in ("a", "b", "sfa", "sfb")}
    out = [2 * fpemu.emulate(**group) for group in groups[:2]]
    out.append(fpemu.emulate(**groups[2], sfb_layout="blocked_128x4"))
    causes = [(x.group, x.id, x.confirmed) for x in fpemu.verify(out, **case).causes]
    assert causes == [
        (0, "power-of-two", True),
        (1, "power-of-two", True),
        (2, "scale-layout", True),
    ]


def test_a_large_output_is_marked_only_where_it_is_wrong():
    case = fpemu.generate(256, 2048, 8192, profile="outliers")
    out = fpemu.emulate(**case, unit="blackwell", k_slice=48 * 16, k_ways=3)
    out[:192] *= 2
    report = fpemu.verify(out, **case)
    assert 0.98 * 192 * 2048 < report.out_of_bound <= 192 * 2048
    assert report.causes[0].id == "power-of-two" and "rows 0-191" in report.causes[0].text


@pytest.mark.parametrize("recipe", ["nv_modelopt", "nv_ct", "mx_aiter_even"])
def test_a_quantized_operand_brings_its_scales_layout_and_share_of_alpha(recipe):
    a, b, up = (fpemu.quantize(x, recipe) for x in (X, W, UP))
    tiled = fpemu.quantize(W, recipe, scale_layout="blocked_128x4")
    alpha, alpha2 = (np.float32(a.multiplier) * np.float32(x.multiplier) for x in (b, up))
    out = fpemu.emulate(a.codes, b.codes, a.scales, b.scales, alpha)
    assert same_bits(fpemu.emulate(a, tiled), out)
    assert fpemu.assert_gemm(out, a=a, b=tiled, require="bit-exact")
    assert same_bits(fpemu.emulate(a=[a, a], b=[up, b])[1], out)
    assert same_bits(fpemu.emulate(a, b, alpha=2 * alpha), 2 * out)
    plain = {"a": a.codes, "sfa": a.scales, "b1": b.codes, "sfb1": b.scales, "alpha1": alpha}
    plain |= {"b2": up.codes, "sfb2": up.scales, "alpha2": alpha2}
    assert same_bits(fpemu.emulate(a=a, b1=b, b2=up), fpemu.emulate(**plain))
    weights_only = fpemu.emulate(X.astype(BF16), b.codes, sfb=b.scales, alpha=b.multiplier)
    assert same_bits(fpemu.emulate(X.astype(BF16), b), weights_only)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"sfb": np.zeros((48, 16), np.uint8)}, 'leave out "sfb"'),
        ({"sfb_layout": "blocked_128x4"}, "sfb_layout=linear"),
        ({"like": "flashinfer"}, "leave out like="),
    ],
)
def test_what_contradicts_a_quantized_operand_is_refused(more, message):
    a, b = (fpemu.quantize(x, "nv_modelopt") for x in (X, W))
    with pytest.raises(fpemu.Error, match=message):
        fpemu.emulate(a=a, b=b, **more)


def test_audit_gives_what_the_command_does(command, tmp_path):
    case = fpemu.generate(16, 32, 256, profile="leaderboard", out_dtype="bf16")
    fpemu.save(tmp_path / "case.safetensors", case)
    printed = command("audit", tmp_path / "case.safetensors", "--cosine", 0.9, "--json", "-")
    found = fpemu.audit(**case, cosine=0.9)
    assert found.to_dict() == json.loads(printed.stdout)
    assert not found
    still = [fault["text"] for fault in fpemu.audit(**found.better_inputs, cosine=0.9).unnoticed]
    assert any(fault["text"] not in still for fault in found.unnoticed)
    with pytest.raises(fpemu.Error, match="either as rtol= and atol=, or as cosine="):
        fpemu.audit(**case)


def test_advice_is_in_keywords_and_leaves_the_users_own_text_alone():
    q = fpemu.quantize(W, "nv_modelopt", scale_layout="blocked_128x4")
    with pytest.raises(fpemu.Error, match='sfb_layout="blocked_128x4"'):
        fpemu.emulate(X.astype(BF16), q.codes, sfb=q.scales)
    with pytest.raises(fpemu.Error, match="--unit h100"):
        fpemu.load("--unit h100.safetensors")
