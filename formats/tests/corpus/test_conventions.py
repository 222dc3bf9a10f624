"""From each library's own export to each convention, judged by the loaders of both."""

from collections.abc import Callable
from pathlib import Path

import pytest
import torch
from exports import EXPORTS
from loaders import LOADERS, Layer
from safetensors.torch import load_file
from tiny_models import load, logits, save_tiny

Fpemu = Callable[..., str]

# The conversions that must be refused. Every other one must succeed.
REFUSED = {
    "compressed-tensors": "modelopt-W4A8_NVFP4_FP8 quark-mxfp4_mxfp6_e2m3 quark-mxfp6_e3m2",
    "quark": "ct-MXFP8 modelopt-W4A8_NVFP4_FP8",
    "modelopt": "ct-MXFP4 ct-MXFP8 quark-mxfp4 quark-mxfp4_fp8 quark-mxfp4_mxfp6_e2m3 "
    "quark-mxfp6_e3m2",
}
FIT_GGUF = "ct-NVFP4 ct-NVFP4A16 ct-MXFP4A16 modelopt-NVFP4_DEFAULT quark-nvfp4"


@pytest.fixture(scope="module", params=EXPORTS)
def export(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Path:
    root = tmp_path_factory.mktemp("export")
    save_tiny("LlamaForCausalLM", root / "floats")
    EXPORTS[request.param][1](root / "floats", root / request.param)
    return root / request.param


def layers_of(export: Path) -> dict[str, Layer]:
    layers = LOADERS[EXPORTS[export.name][0]](export)
    assert len(layers) == 14
    return layers


def assert_same_values(ours: torch.Tensor, theirs: torch.Tensor) -> None:
    """The loaders multiply in different orders, and some round a scale to bf16 first."""
    torch.testing.assert_close(ours, theirs, rtol=2**-7, atol=0)


def test_reading(fpemu: Fpemu, export: Path) -> None:
    assert "no problems" in fpemu("inspect", export)
    fpemu("dequantize", export, "-o", "floats", "--dtype", "bf16")
    ours = load("floats").state_dict()
    for name, layer in layers_of(export).items():
        assert torch.equal(ours[f"{name}.weight"], layer.values), name


@pytest.mark.parametrize("to", [*LOADERS, "gpt-oss"])
def test_converting(fpemu: Fpemu, export: Path, to: str) -> None:
    command = ("convert", export, "-o", "out", "--to", to)
    fits = export.name in FIT_GGUF.split() if to == "gguf" else to != "gpt-oss"
    if not fits or export.name in REFUSED.get(to, "").split():
        fpemu(*command, status=2)
        assert not Path("out").exists()
        return
    assert ("lossless" in fpemu(*command)) == (to != "gguf")
    assert "no problems" in fpemu("inspect", "out")
    before, after = layers_of(export), LOADERS[to](Path("out"))
    assert after.keys() == before.keys()
    for name, old in before.items():
        new = after[name]
        assert_same_values(new.values, old.values)
        # MXFP4 becomes NVFP4 of the same values for ModelOpt.
        assert new.weights == (
            (4, 16) if (to, export.name[:5]) == ("modelopt", "ct-MX") else old.weights
        )
        assert new.activations == old.activations
        assert (new.input_multiplier or 0) == pytest.approx(old.input_multiplier or 0, rel=2**-8)


@pytest.mark.parametrize("export", ["ct-NVFP4", "ct-MXFP4A16"], indirect=True)
@pytest.mark.parametrize("to", ["compressed-tensors", "quark", "modelopt"])
def test_converting_from_gguf(fpemu: Fpemu, export: Path, to: str) -> None:
    fpemu("convert", export, "-o", "gguf", "--to", "gguf")
    fpemu("convert", "gguf", "-o", "out", "--to", to)
    after = LOADERS[to](Path("out"))
    for name, old in LOADERS["gguf"](Path("gguf")).items():
        assert_same_values(after[name].values, old.values)
        assert after[name].activations == old.activations


@pytest.mark.parametrize("export", ["quark-fp8-kv"], indirect=True)
def test_transformers_gets_quarks_kv_cache(fpemu: Fpemu, export: Path) -> None:
    fpemu("convert", export, "-o", "out", "--to", "compressed-tensors")
    attention = load("out").model.layers[1].self_attn
    stored = load_file(export / "model.safetensors")
    for of in "kv":
        scale = stored[f"model.layers.1.self_attn.{of}_proj.output_scale"]
        assert getattr(attention, f"{of}_scale").item() == scale.item()


def test_converting_gpt_oss(fpemu: Fpemu) -> None:
    save_tiny("GptOssForCausalLM", "floats")
    fpemu("quantize", "floats", "-o", "oss", "--recipe", "mxfp4")
    for to in "compressed-tensors", "quark":
        assert "stack of experts" in fpemu("convert", "oss", "-o", "out", "--to", to, status=2)
    expected = logits(load("oss"))
    for to in "gguf", "modelopt":
        fpemu("convert", "oss", "-o", to, "--to", to)
        fpemu("convert", to, "-o", f"back-{to}", "--to", "gpt-oss")
        assert torch.equal(logits(load(f"back-{to}")), expected)
