"""Each preset of a whole operation, against the plain case that it stands for."""

import numpy as np
import pytest
from plain import BF16, LAYER_PRESETS, aiter_data, aiter_scales, blocked, same_bits

import fpemu

ROUTING = ("topk_weights", "topk_ids")


def moe(**settings):
    case = fpemu.generate(5, 256, 256, op="moe", experts=3, profile="outliers", **settings)
    return case, fpemu.emulate(**case)


def each(function, stack):
    return np.stack([function(matrix) for matrix in stack])


def up_first(stack):
    return np.roll(stack, stack.shape[1] // 2, 1)


def block_fp8(**more):
    return fpemu.generate(8, 128, 256, a_scaling="1x128", b_scaling="128x128", **more)


def test_deepgemm():
    c = block_fp8()
    pairs = (c["a"], c["sfa"]), (c["b"], c["sfb"])
    want = fpemu.emulate(**c, out_dtype="bf16")
    assert same_bits(fpemu.emulate(*pairs, like="deepgemm"), want)
    assert fpemu.verify(None, *pairs, want, like="deepgemm").verdict == "bit-exact"

    c = block_fp8(batch=2)
    pairs = (c["a"], c["sfa"]), (c["b"], c["sfb"])
    d = fpemu.emulate(**c, out_dtype="bf16")
    d[1, 3:] = 0
    assert fpemu.verify(d, *pairs, d, np.int32([8, 3]), 64, like="deepgemm_masked")
    assert not fpemu.verify(d, *pairs, d, np.int32([8, 4]), 64, like="deepgemm_masked")
    rows = tuple(x.reshape(16, -1) for x in pairs[0])
    ids, d = np.int32([0] * 8 + [1] * 3 + [-1] * 5), d.reshape(16, -1)
    assert fpemu.verify(d, rows, pairs[1], d, ids, like="deepgemm_contiguous")
    with pytest.raises(fpemu.Error, match="entry number 4"):
        fpemu.verify(d, rows, pairs[1], d, ids, (1, 1, 128), like="deepgemm_contiguous")


def test_gpumode_fp8_mm():
    c = block_fp8(a_format="e4m3fnuz")
    out = fpemu.emulate(**c, out_dtype="bf16")
    data = (*(np.asfortranarray(c[name]) for name in ("a", "b", "sfa", "sfb")), np.zeros_like(out))
    assert fpemu.verify(out, data, like="gpumode.fp8_mm").verdict == "bit-exact"


def test_vllm_triton():
    c, want = moe(a_recipe="fp8_vllm")
    leading = (c[name] for name in ("x", "w1", "w2", *ROUTING))
    got = fpemu.emulate(*leading, w1_scale=c["sfw1"], w2_scale=c["sfw2"], like="fused_experts")
    assert same_bits(got, want)


def test_the_cutlass_layers_of_vllm_and_flashinfer():
    c, want = moe()
    first = c["x_global_scale"], c["w1"], each(blocked, c["sfw1"]), c["alpha1"]
    second = c["h_global_scale"], c["w2"], each(blocked, c["sfw2"]), c["alpha2"]
    got = fpemu.emulate(c["x"], *first, *second, *map(c.get, ROUTING), like="cutlass_moe_fp4")
    assert same_bits(got, want)

    tiled = each(blocked, up_first(c["sfw1"])).view(np.int32)
    scales = [first[0], tiled, first[3], second[0], second[2].view(np.int32), second[3]]
    weights = up_first(c["w1"]).view(np.int64), c["w2"].view(np.int64)
    leading = c["x"], c["topk_ids"], c["topk_weights"], *weights
    assert same_bits(fpemu.emulate(*leading, quant_scales=scales, like="cutlass_fused_moe"), want)


def test_flashinfer_trtllm():
    c, _ = moe(b_format="mxfp4")
    weights = c["topk_weights"].astype(BF16)
    want = fpemu.emulate(**c | {"topk_weights": weights})
    given = {"hidden_states": c["x"], "topk_ids": c["topk_ids"] << 16 | weights.view(np.uint16)}
    interleaved = np.arange(512).reshape(2, -1)[::-1].T.ravel()
    for digit, rows in (("1", interleaved), ("2", slice(None))):
        codes, scales = c[f"w{digit}"][:, rows], c[f"sfw{digit}"][:, rows]
        given[f"gemm{digit}_weights"] = fpemu.relayout(codes, "trtllm_data_32")
        given[f"gemm{digit}_weights_scale"] = fpemu.relayout(scales, "trtllm_scale_32")
    assert same_bits(fpemu.emulate(**given, like="trtllm_fp4_moe"), want)


def test_aiter_and_gpumode():
    c, want = moe(a_recipe="mx_aiter_even")
    weights = [each(aiter_data, c[name]) for name in ("w1", "w2")]
    scales = [aiter_scales(np.concatenate(c[name])) for name in ("sfw1", "sfw2")]
    routing = [c[name] for name in ROUTING]
    named = {"w1_scale": scales[0], "w2_scale": scales[1]}
    assert same_bits(fpemu.emulate(c["x"], *weights, *routing, **named, like="aiter_moe"), want)
    plain = (c[name] for name in ("x", "w1", "w2", "sfw1", "sfw2"))
    data = (*plain, *weights, *scales, *routing, {"bs": 5})
    assert fpemu.assert_moe(want, data, like="gpumode.moe_mxfp4", require="bit-exact")


def test_flashinfer_groups():
    c = fpemu.generate(8, 32, 128, batch=2, profile="outliers", out_dtype="bf16")
    sfa = np.concatenate([blocked(matrix) for matrix in c["sfa"]])
    given = np.concatenate(c["a"]), c["b"], sfa, each(blocked, c["sfb"]), np.int32([0, 8, 16])
    got = fpemu.emulate(*given, like="group_gemm_nvfp4")
    assert same_bits(got, np.concatenate(fpemu.emulate(**c)))


@pytest.mark.parametrize("like", sorted(LAYER_PRESETS))
def test_fuzz_calls_a_kernel_as_its_library_would(like):
    def kernel(*arguments, **keywords):
        return fpemu.emulate(*arguments, **keywords, like=like)

    options = {"like": like, "arrays": "numpy", "trials": 4, "largest": (64, 256, 256)}
    if "group_gemm" in like or "trtllm" in like:
        with pytest.raises(fpemu.Error, match="fuzz cannot make the arguments"):
            fpemu.fuzz(kernel, **options)
    else:
        assert fpemu.fuzz(kernel, **options).verdicts.keys() == {"bit-exact"}


def test_scaled_grouped_mm_is_emulated():
    torch = pytest.importorskip("torch")
    c = fpemu.generate(16, 32, 256, batch=2, a_scaling="row", b_scaling="row", arrays="torch")
    want = fpemu.emulate(**c, unit="h100", out_dtype="bf16").flatten(0, 1)
    given = c["a"].flatten(0, 1), c["b"].mT, c["sfa"].flatten(), c["sfb"][..., 0]
    with fpemu.torch.emulating("h100"):
        out = torch._scaled_grouped_mm(*given, torch.tensor([16, 32], dtype=torch.int32))
    assert torch.equal(out, want)
