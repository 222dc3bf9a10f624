import numpy as np
import plain
import pytest

import fpemu

X = np.random.default_rng(0).normal(size=(48, 128)).astype(plain.BF16)


@pytest.mark.parametrize("recipe", ["mx_torchao_floor", "nv_modelopt", "nv_vllm", "nv_te"])
def test_quantize_and_back(recipe):
    q = fpemu.quantize(X, recipe)
    values = fpemu.dequantize(q)
    assert values.dtype == np.float32 and q.shape == X.shape
    # Libraries multiply by the global scale in different orders.
    np.testing.assert_allclose(values, plain.values(q.codes, q.scales) * q.multiplier, rtol=3e-7)
    assert np.abs(values - X.astype("f4")).mean() < 0.1
    shuffled = fpemu.quantize(
        X, recipe, scale_layout="blocked_128x4", data_layout="aiter_data_16x16"
    )
    assert plain.same_bits(shuffled.scales, plain.blocked(q.scales).ravel())
    assert plain.same_bits(shuffled.codes, plain.aiter_data(q.codes))
    assert plain.same_bits(fpemu.dequantize(shuffled), values)


def test_a_calibrated_maximum():
    q = fpemu.quantize(X, "nv_vllm", amax=21.0)
    assert (q.global_form, q.global_scale, q.multiplier) == ("divisor", 128.0, 1 / 128)


def test_bare_codes():
    codes, scales = plain.operand(4, 64, 0)
    values = fpemu.dequantize(codes, scales, "nvfp4", multiplier=0.5, dtype=plain.BF16)
    assert plain.same_bits(values, (plain.values(codes, scales) / 2).astype(plain.BF16))
    with pytest.raises(fpemu.Error, match="not mxfp4"):
        fpemu.dequantize(codes, scales, "mxfp4")


def test_a_nan_is_pointed_out():
    with pytest.warns(UserWarning, match="NaN"):
        fpemu.quantize(np.full((1, 32), np.nan, "f4"), "mx_torchao_floor")


def test_relayout():
    _, scales = plain.operand(130, 112, 0)
    stored = fpemu.relayout(scales, "blocked_128x4")
    assert plain.same_bits(stored, plain.blocked(scales).ravel())
    moved = fpemu.relayout(stored, "aiter_scale", source="blocked_128x4", shape=(130, 7))
    assert plain.same_bits(moved, plain.aiter_scales(scales))
    assert plain.same_bits(fpemu.relayout(plain.six_dimensional([scales]), shape=(130, 7)), scales)
    assert not np.shares_memory(fpemu.relayout(scales), scales)
    with pytest.raises(fpemu.Error, match="shape="):
        fpemu.relayout(stored, source="blocked_128x4")


@pytest.mark.parametrize("extension", ["safetensors", "pt"])
def test_save_and_load(extension, tmp_path):
    case, path = {**plain.case(), "bias": X.T[0]}, tmp_path / f"case.{extension}"
    fpemu.save(path, **case, unit="B200")
    loaded = fpemu.load(path)
    assert loaded.pop("unit") == "blackwell" and loaded.keys() == case.keys()
    assert all(plain.same_bits(loaded[name], case[name]) for name in case)
    loaded["a"][:] = 0  # the arrays are the caller's own
    assert fpemu.load(path)["a"].any()
    with pytest.raises(fpemu.Error, match="nothing"):
        fpemu.load(tmp_path / "nothing")
