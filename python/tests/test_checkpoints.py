"""Checkpoints from Python."""

import json
from pathlib import Path

import numpy as np
import pytest

import fpemu

LAYER = "model.layers.0.mlp.down_proj.weight"


@pytest.fixture
def model(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    monkeypatch.chdir(tmp_path)
    folder = Path("floats")
    folder.mkdir()
    x = np.random.default_rng(0).normal(size=(32, 64)).astype("f4")
    fpemu.save(folder / "model.safetensors", {LAYER: x, "lm_head.weight": x})
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    return folder


def test_a_model_goes_through_every_job(model: Path) -> None:
    planned = fpemu.quantize(model, recipe="mxfp4", dry_run=True)
    assert planned.quantized == [f"{LAYER} [32, 64]"]
    done = fpemu.quantize(model, "packed", recipe="mxfp4", to="quark")
    assert done.left == ["lm_head.weight [32, 64]: an output layer"]
    assert fpemu.convert("packed", "ct", to="compressed-tensors").lossless
    report = fpemu.inspect("ct")
    assert report and report.conventions == ["compressed-tensors"]

    fpemu.dequantize("ct", "values.safetensors", dtype=np.float32)
    expected = fpemu.dequantize(fpemu.quantize(fpemu.load(model)[LAYER], "mx_aiter_even"))
    assert fpemu.load("values.safetensors")[LAYER].tobytes() == expected.tobytes()
    measured = fpemu.drift(model, "ct").tensors[1]["errors"][0]["snr_db"]
    assert measured == fpemu.drift(model, recipe="mx_aiter_even").tensors[1]["errors"][0]["snr_db"]


def test_refusals_give_their_advice_in_python(model: Path) -> None:
    with pytest.raises(fpemu.Error, match=r'exclude="down_proj" matches no tensor'):
        fpemu.quantize(model, "packed", recipe="nvfp4", exclude="down_proj")
    fpemu.quantize(model, "packed", recipe="nvfp4")
    config = json.loads(Path("packed/config.json").read_text())
    config["quantization_config"] |= {"rotation": 16}
    Path("packed/config.json").write_text(json.dumps(config))
    with pytest.raises(fpemu.Error, match=r'add drop=\["rotation"\]\.'):
        fpemu.convert("packed", "out", to="modelopt")
    assert not Path("out").exists()
    assert not fpemu.convert("packed", "out", to="modelopt", drop="rotation").lossless
    Path("out/hf_quant_config.json").unlink()
    Path("out/config.json").write_text("{}")
    assert not fpemu.inspect("out")
