"""Whole operations through every entry point, and the input that they refuse."""

import json

import numpy as np
import pytest
from plain import BF16, E4M3, same_bits

import fpemu

BLOCKS = {"a_scaling": "1x128", "b_scaling": "128x128", "out_dtype": "bf16"}
CASES = {
    "block fp8": ((9, 160, 448), BLOCKS),
    "row-wise fp8": ((9, 48, 256), {"a_scaling": "row", "b_scaling": "row", "out_dtype": "bf16"}),
    "gelu gemm": ((9, 64, 256), {"activation": "gelu", "out_dtype": "bf16"}),
    "gemm to nvfp4": ((9, 64, 256), {"out_recipe": "nv_vllm", "gate_order": "interleaved"}),
    "gemm to fp8": ((9, 128, 256), {"out_recipe": "fp8_static", "a_format": "e4m3"}),
    "gate": ((9, 128), {"op": "gate"}),
    "gate to fp8": ((9, 256), {"op": "gate", "activation": "gelu_tanh", "out_recipe": "fp8_vllm"}),
    "rmsnorm": ((9, 256), {"op": "rmsnorm"}),
    "add rmsnorm to mxfp4": (
        (9, 256),
        {"op": "rmsnorm", "residual": True, "out_recipe": "mx_aiter_even"},
    ),
    "nvfp4 moe": ((9, 256, 128), {"op": "moe"}),
    "mxfp4 moe": ((9, 256, 128), {"op": "moe", "a_recipe": "mx_aiter_even"}),
    "mxfp8 moe": (
        (9, 256, 128),
        {"op": "moe", "a_recipe": "mxfp8_e4m3_rceil", "b_format": "mxfp4"},
    ),
    "block fp8 moe": ((9, 256, 128), {"op": "moe", "a_recipe": "fp8_vllm"}),
    "weight-only moe": ((9, 256, 128), {"op": "moe", "b_format": "nvfp4"}),
}
every_operation = pytest.mark.parametrize("name", CASES)


def generated(name, **more):
    sizes, settings = CASES[name]
    return fpemu.generate(*sizes, **{"profile": "outliers", **settings, **more})


def emulated(case, **arithmetic):
    outputs = fpemu.emulate(**case, **arithmetic)
    return outputs if isinstance(outputs, dict) else {"out": outputs}


@every_operation
@pytest.mark.parametrize("unit", ["exact", "h100", "b200"])
def test_an_emulation_is_found_again(name, unit):
    case = generated(name)
    report = fpemu.verify(**case | emulated(case, unit=unit), drift=True)
    assert (report.verdict, report.op) == ("bit-exact", case.get("op", "gemm"))
    assert "bit-exact" in report.to_html()


@every_operation
def test_other_inputs_fail(name):
    case = generated(name)
    report = fpemu.verify(**case | emulated(generated(name, seed=1)) | scales_given_in(case))
    assert report.verdict == "wrong"
    assert "wrong" in report.to_html()


def scales_given_in(case):
    return {name: case[name] for name in case.keys() & {"out_scale"}}


@every_operation
@pytest.mark.parametrize("device", ["cuda", "vulkan"])
def test_a_device_changes_no_bit(name, device):
    if not any(known.startswith(device) for known in fpemu._core.devices()):
        pytest.skip(f"there is no {device} device")
    case = generated(name)
    here, there = (emulated(case, unit="b200", device=where) for where in ("cpu", device))
    assert all(same_bits(here[output], there[output]) for output in here)


@every_operation
def test_a_loose_test_is_exposed(name):
    case = generated(name, profile="gaussian")
    loose, tight = (fpemu.audit(**case, rtol=size, atol=size) for size in (1e4, 0.3))
    assert len(tight.unnoticed) < len(loose.unnoticed)


@every_operation
def test_fuzz_passes_a_right_kernel_and_fails_a_stale_one(name):
    settings = CASES[name][1]
    options = {"trials": 6, "largest": (20, 256, 256), "save": False}
    options |= {key: value for key, value in settings.items() if key != "residual"}
    given = {key: value for key, value in generated(name).items() if isinstance(value, str)}

    def right(**tensors):
        return fpemu.emulate(**tensors | given)

    def stale(**tensors):
        first = "a" if "a" in tensors else "x"
        return right(**tensors | {first: np.flip(tensors[first], -1).copy()})

    if "op" not in settings:
        right, stale = by_the_names_of_a_gemm(right, name), by_the_names_of_a_gemm(stale, name)
    assert set(fpemu.fuzz(right, **options).verdicts) <= {"bit-exact", "rounding"}
    with pytest.raises(fpemu.Mismatch):
        fpemu.fuzz(stale, **options)


def by_the_names_of_a_gemm(function, name):
    def kernel(a, b, sfa=None, sfb=None, out_global_scale=None, out_scale=None):
        scale = out_scale if name == "gemm to fp8" else None
        return function(
            a=a, b=b, sfa=sfa, sfb=sfb, out_global_scale=out_global_scale, out_scale=scale
        )

    return kernel


@pytest.mark.parametrize(
    "flags",
    [
        "--op moe --shape 5x256x128 --experts 3 --topk 2 --a-recipe fp8_vllm",
        "--op rmsnorm --shape 5x256 --residual --out-recipe nv_vllm",
        "--op gate --shape 5x256",
        "--op quantize --shape 5x256 --a-recipe fp8_deepgemm_pow2 --sfa-layout packed_ue8m0",
        "--shape 5x256x256 --a-scaling 1x128 --b-scaling 128x128 --sfa-layout tma_aligned",
    ],
)
def test_the_commands(command, tmp_path, flags):
    case, out = tmp_path / "case.safetensors", tmp_path / "out.safetensors"
    for words in (["generate", *flags.split(), "-o", case], ["emulate", case, "-o", out]):
        done = command(*words)
        assert done.returncode == 0, done.stderr
    done = command("verify", case, out, "--json", "-")
    assert json.loads(done.stdout)["verdict"] == "bit-exact"


def spread(scales, rows, shape):
    return np.repeat(np.repeat(scales, rows, 0), 128, 1)[: shape[0], : shape[1]]


@pytest.mark.parametrize("order", ["product", "a_first", "b_first"])
def test_promotion_with_ragged_blocks_and_negative_scales(order):
    case = generated("block fp8", out_dtype="f32")
    case["sfa"], case["sfb"] = case["sfa"] * np.float32([1, -1, 1, -1]), -case["sfb"]
    total = np.float32(0)
    for block, k in enumerate(range(0, 448, 128)):
        a, b = (case[name][:, k : k + 128].astype(float) for name in "ab")
        part, of_a = np.float32(a @ b.T), case["sfa"][:, block, None]
        of_b = np.repeat(case["sfb"][:, block], 128)[:160]
        if order == "product":
            total = total + part * (of_a * of_b)
        else:
            total = total + (part * of_a * of_b if order == "a_first" else part * of_b * of_a)
    assert same_bits(fpemu.emulate(**case, scale_order=order, epilogue="separate"), total)
    assert fpemu.verify(total, **case).verdict == "bit-exact"


def test_groups_by_offsets_ids_and_counts():
    whole = fpemu.generate(8, 32, 128, batch=3, profile="outliers")
    each = fpemu.emulate(**whole)
    b = {"b": whole["b"], "sfb": whole["sfb"]}
    rows = {name: np.concatenate([whole[name][0], whole[name][2, :5]]) for name in ("a", "sfa")}
    want = np.concatenate([each[0], each[2, :5]])
    assert same_bits(fpemu.emulate(**rows, **b, offsets=[8, 8, 13]), want)
    assert same_bits(fpemu.emulate(**rows, **b, offsets=[0, 8, 8, 13]), want)
    want[6:8] = np.nan
    ids = [0] * 6 + [-1] * 2 + [2] * 5
    assert fpemu.verify(want, **rows, **b, group_ids=ids).parts == {
        "group 0": "bit-exact",
        "group 2": "bit-exact",
    }
    each[1, 3:] = np.nan
    assert fpemu.verify(each, **whole, counts=[8, 3, 0])
    assert not fpemu.verify(each, **whole, counts=[8, 4, 0])
    with pytest.raises(fpemu.Error, match="must rise within the 13 rows"):
        fpemu.emulate(**rows, **b, offsets=[8, 7, 13])


def test_ids_of_another_rank_add_nothing():
    case = generated("mxfp4 moe", experts=4)
    alone = case | {"topk_weights": case["topk_weights"] * (case["topk_ids"] >= 2)}
    second_half = case | {name: case[name][2:] for name in ("w1", "w2", "sfw1", "sfw2")}
    want = fpemu.emulate(**alone).astype(np.float32)
    for how in ({"expert_map": [-1, -1, 0, 1]}, {"first_expert": 2}):
        assert np.array_equal(fpemu.emulate(**second_half, **how).astype(np.float32), want)
    with pytest.raises(fpemu.Error, match="0 to 1"):
        fpemu.emulate(**second_half)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("block fp8", "sfb"),
        ("rmsnorm", "weight"),
        ("add rmsnorm to mxfp4", "residual"),
        *(("nvfp4 moe", tensor) for tensor in ("w1", "w2", "sfw2", "alpha1", "topk_weights")),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(name, tensor):
    case = generated(name)
    with pytest.raises(fpemu.Error, match=f'"{tensor}"'):
        fpemu.emulate(**case | {tensor: case[tensor][..., :-1]})


def test_the_rounding_points_of_a_moe_layer_are_reported():
    case = generated("nvfp4 moe")
    out = fpemu.emulate(**case, round_at=["product", "expert"])
    leading = [case.pop(name) for name in ("x", "w1", "w2", "topk_weights", "topk_ids")]
    report = fpemu.assert_moe(out, *leading, **case, require="bit-exact")
    assert report.arithmetic["round_at"] == "product,expert"


def test_stochastic_rounding_must_be_unbiased():
    random = np.random.default_rng(0)
    x = random.standard_normal((64, 256)).astype(BF16)
    scales = fpemu.quantize(x, "fp8_vllm").scales
    y = x.astype(np.float32) / np.repeat(scales, 128, 1)

    def verdict(noise):
        bits = y.view(np.uint32) + random.integers(0, noise, y.shape, np.uint32)
        codes = np.clip((bits >> 20 << 20).view(np.float32), -448, 448).astype(E4M3)
        return fpemu.verify(x=x, x_codes=codes, x_scale=scales, code_rounding="stochastic").verdict

    assert [verdict(noise) for noise in (1 << 20, 3 << 18, 1 << 21)] == [
        "rounding",
        "wrong",
        "wrong",
    ]


def test_a_global_scale_for_each_token():
    x = np.random.default_rng(0).standard_normal((5, 64), np.float32)
    scales = np.float32(2688) / np.abs(x).max(1)
    rows = [
        fpemu.quantize(row[None], "nv_vllm", global_scale=g)
        for row, g in zip(x, scales, strict=True)
    ]
    parts = [np.concatenate([getattr(q, part) for q in rows]) for part in ("codes", "scales")]
    assert fpemu.assert_quantized(x, *parts, x_global_scale=scales, require="bit-exact")
    assert not fpemu.verify(x=x, x_codes=parts[0], x_scale=parts[1], x_global_scale=scales[::-1])


def test_codes_padded_along_k():
    case = fpemu.generate(5, 32, 96, profile="outliers")
    padded = case | {name: np.pad(case[name], [(0, 0), (0, 16)]) for name in "ab"}
    assert same_bits(fpemu.emulate(**padded, k=96), fpemu.emulate(**case))


def test_the_activations_of_ggml_are_eight_bit_integers():
    case = fpemu.generate(3, 16, 64, a_format="f32", b_format="mxfp4")
    blocks = case["a"].reshape(3, 2, 32)
    d = np.abs(blocks).max(2, keepdims=True) / np.float32(127)
    whole = np.trunc(blocks * (1 / d) + np.copysign(0.5, blocks))
    w = fpemu.dequantize(case["b"], case["sfb"], "mxfp4").astype(float)
    out = np.float32((whole * d.astype(np.float16)).reshape(3, 64) @ w.T)
    operands = {name: case[name] for name in ("a", "b", "sfb")}
    assert fpemu.verify(out, **operands, a_recipe="q8_ggml")
    assert not fpemu.verify(out, **operands)
