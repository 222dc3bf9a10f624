"""MXFP8, MXFP6 and FP4 against the released torchao."""

import pytest

torch = pytest.importorskip("torch")
st = pytest.importorskip("safetensors.torch")
mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
nv = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")

ELEMENTS = {
    "mxfp8_e4m3": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
    "mxfp6_e2m3": "fp6_e2m3",
    "mxfp6_e3m2": "fp6_e3m2",
    "mx_torchao": torch.float4_e2m1fn_x2,
}


def inputs():
    """Heavy tails over 120 binades, with zero blocks. In bf16, many elements are exact ties."""
    torch.manual_seed(0)
    blocks = torch.randn(4096, 32) ** 3 * 2.0 ** torch.randint(-60, 60, (4096, 1))
    blocks[::50] *= 0
    x = blocks.reshape(256, 512)
    return {"f32": x, "bf16": x.bfloat16()}


def same_bytes(a, b):
    return torch.equal(a.view(torch.uint8).flatten(), b.view(torch.uint8).flatten())


@pytest.mark.parametrize("rule", ["floor", "rceil"])
@pytest.mark.parametrize("family", ELEMENTS)
def test_mx(fpemu, family, rule):
    st.save_file(inputs(), "x.safetensors")
    fpemu("quantize", "x.safetensors", "-o", "q.safetensors", "--recipe", f"{family}_{rule}")
    fpemu("dequantize", "q.safetensors", "-o", "d.safetensors")
    ours, values = st.load_file("q.safetensors"), st.load_file("d.safetensors")
    for name, x in inputs().items():
        scales, codes = mx.to_mx(x, ELEMENTS[family], 32, mx.ScaleCalculationMode(rule))
        assert same_bytes(ours[f"{name}_scale"], scales)
        assert same_bytes(ours[name], codes)
        assert torch.equal(
            values[name], mx.to_dtype(codes, scales, ELEMENTS[family], 32, torch.float32)
        )


def test_nvfp4_with_blocked_scales(fpemu):
    torch.manual_seed(0)
    x = torch.randn(130, 112).bfloat16()
    st.save_file({"x": x}, "x.safetensors")
    options = ["--recipe", "nv_torchao", "--scale-layout", "blocked_128x4"]
    fpemu("quantize", "x.safetensors", "-o", "q.safetensors", *options)
    ours = st.load_file("q.safetensors")
    per_tensor = nv.per_tensor_amax_to_scale(x.abs().max())
    scales, codes = nv.nvfp4_quantize(x, 16, per_tensor)
    assert ours["x_scale_2"] == per_tensor
    assert same_bytes(ours["x"], codes)
    assert same_bytes(ours["x_scale"], mx.to_blocked(scales))
