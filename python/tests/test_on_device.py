"""Tensors that stay on a GPU give the report that their copies on the host give."""

import pytest

import fpemu

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def generated(*shape, **options):
    return fpemu.generate(*shape, arrays="torch", device="cuda", **options)


def assert_alike(got, expected):
    """The GPU adds the statistics of the errors in another order."""
    if isinstance(got, dict):
        assert got.keys() == expected.keys()
        for key in got.keys() - {"device"}:
            assert_alike(got[key], expected[key])
    elif isinstance(got, list):
        for pair in zip(got, expected, strict=True):
            assert_alike(*pair)
    else:
        assert got == (pytest.approx(expected, rel=1e-7) if isinstance(got, float) else expected)


def judged(case):
    """The search tries the card's own unit first, so only a declared unit gives equal reports."""
    report, on_cpu = fpemu.verify(**case), fpemu.verify(**case, device="cpu")
    assert (report.device, on_cpu.device) == ("cuda", "cpu")
    assert report.verdict == on_cpu.verdict
    own, expected = report.to_dict(), on_cpu.to_dict()
    assert_alike(own["drift"], expected["drift"])
    if "unit" in case:
        assert_alike(own, expected)
    return report


@pytest.mark.parametrize("out_dtype", ["f32", "bf16", "f16"])
@pytest.mark.parametrize("profile", ["gaussian", "outliers", "specials"])
@pytest.mark.parametrize("a_format", ["nvfp4", "mxfp4", "mxfp8_e4m3", "e4m3", "bf16"])
def test_a_right_output(a_format, profile, out_dtype):
    case = generated(70, 333, 640, batch=2, a_format=a_format, profile=profile, out_dtype=out_dtype)
    case |= {"out": fpemu.emulate(**case, unit="blackwell", device="cpu"), "unit": "blackwell"}
    try:
        fpemu.verify(**case, device="cpu")
    except fpemu.Error as error:
        with pytest.raises(fpemu.Error, match=str(error)[:40]):
            fpemu.verify(**case)
    else:
        assert judged(case).verdict == "bit-exact"


@pytest.mark.parametrize(
    ("options", "arithmetic"),
    [
        ({"a_format": "bf16"}, {"unit": "hopper", "k_slice": 512}),
        ({"a_format": "f16", "b_layout": "transposed"}, {"unit": "ampere"}),
        ({"sfa_layout": "blocked_128x4", "sfb_layout": "blocked_128x4"}, {"unit": "b300"}),
        ({"dual": True}, {"unit": "blackwell", "activation_form": "fast"}),
        ({"dual": True, "activation": "gelu"}, {"unit": "blackwell"}),
        ({"a_format": "mxfp4", "a_recipe": "mx_aiter_even"}, {"unit": "hopper"}),
        ({"batch": 3, "batch_axis": "last"}, {"unit": "blackwell"}),
    ],
)
def test_the_search_finds_the_arithmetic(options, arithmetic):
    case = generated(130, 260, 2048, profile="outliers", **options)
    case["out"] = fpemu.emulate(**case, **arithmetic, device="cpu")
    assert judged(case).verdict == "bit-exact"
    assert judged(case | {"unit": arithmetic["unit"]}).verdict == "bit-exact"


@pytest.mark.parametrize("place", [(0, 0), (77, 4095), (299, 4100)])
@pytest.mark.parametrize("unit", ["exact", "blackwell"])
def test_one_changed_output_is_seen(place, unit):
    case = generated(300, 4101, 256, profile="outliers")
    padded = torch.full((300, 4200), torch.nan, device="cuda")
    out = padded[:, 3:4104].copy_(fpemu.emulate(**case, unit=unit))
    assert fpemu.verify(out, **case).verdict == "bit-exact"
    out.view(torch.int32)[place] += 1
    assert fpemu.verify(out, **case).verdict != "bit-exact"
    out[place] += out.abs().max()
    report = judged(case | {"out": out, "unit": unit})
    assert (report.verdict, report.out_of_bound) == ("wrong", 1)


def test_a_report_does_not_change_with_its_tensors():
    case = generated(256, 256, 1024, profile="outliers")
    case["out"] = fpemu.emulate(**case, unit="blackwell")
    expected = fpemu.verify(**case).to_html()
    report = fpemu.verify(**case)
    for name in ("a", "b", "out"):
        case[name].view(torch.uint8).zero_()
    assert report.to_html() == expected


def test_the_check_waits_for_the_current_stream():
    case = generated(256, 256, 1024)
    right = fpemu.emulate(**case)
    out = torch.zeros_like(right)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        assert fpemu.verify(out.copy_(right), **case).verdict == "bit-exact"


def test_a_nearly_full_gpu_still_gives_a_verdict():
    case = generated(16384, 8192, 64, out_dtype="bf16") | {"alpha": 2.0}  # 1 GiB to compare
    case["out"] = fpemu.emulate(**case, device="cpu")
    fpemu.verify(**(small := generated(64, 64, 64)), out=fpemu.emulate(**small))
    torch.cuda.empty_cache()
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - 2**28, dtype=torch.uint8, device="cuda")
    try:
        assert fpemu.verify(**case).verdict == "bit-exact"
    finally:
        del ballast
        torch.cuda.empty_cache()


def test_a_failing_case_is_saved(tmp_path):
    case = generated(64, 128, 256)
    with pytest.raises(fpemu.Mismatch) as failure:
        fpemu.assert_gemm(2 * fpemu.emulate(**case), **case, save=tmp_path / "case.safetensors")
    assert fpemu.verify(**fpemu.load(failure.value.path)).verdict == "wrong"


@pytest.mark.parametrize("gain", [1, 2])
def test_groups_and_experts(gain):
    groups = [generated(m, 128, 512, profile="outliers", seed=m) for m in (5, 64, 130)]
    lists = {name: [group[name] for group in groups] for name in ("a", "b", "sfa", "sfb")}
    outs = [gain * out for out in fpemu.emulate(**lists, unit="blackwell")]
    assert fpemu.verify(outs, **lists).verdict == ("bit-exact" if gain == 1 else "wrong")
    for recipe in ("nv_vllm", "fp8_deepgemm"):
        layer = generated(40, 256, 128, op="moe", a_recipe=recipe)
        out = gain * fpemu.emulate(**layer, unit="hopper", device="cpu")
        assert judged(layer | {"out": out, "unit": "hopper"}).verdict == (
            "bit-exact" if gain == 1 else "wrong"
        )
