"""Tiny checkpoints that the real tools wrote, each with the right answer for one kind of fault."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

np = pytest.importorskip("numpy")
torch = pytest.importorskip("torch")
safetensors = pytest.importorskip("safetensors.torch")

Fpemu = Callable[..., str]
CASES = Path(os.environ.get("FPEMU_VECTORS", "missing")).resolve().parent / "cases/checkpoints"
pytestmark = pytest.mark.skipif(not CASES.is_dir(), reason="no cases beside $FPEMU_VECTORS")

EXPORTS = sorted(path.parent.name for path in CASES.glob("*/expected.npz"))
CT = ("--to", "compressed-tensors")


def tensors(folder: str | Path) -> dict[str, Any]:
    return safetensors.load_file(Path(folder, "model.safetensors"))


def quantization(folder: str | Path) -> dict[str, Any]:
    return json.loads(Path(folder, "config.json").read_text())["quantization_config"]


def schemes(fpemu: Fpemu, folder: str | Path) -> dict[str, Any]:
    report = json.loads(fpemu("inspect", folder, "--json", "-"))
    layers = {
        weight["name"]: (weight["type"], weight.get("activations"))
        for weight in report["weights"]
        if len(weight["tensors"]) > 1
    }
    return layers | {"KV cache": report["kv_cache"]}


@pytest.mark.parametrize("case", [case for case in EXPORTS if case != "ct-hadamard"])
def test_dequantize_gives_the_librarys_bits(fpemu: Fpemu, case: str) -> None:
    rounded = case.startswith(("ct-", "mlx-"))
    fpemu("dequantize", CASES / case, "-o", "out", "--dtype", "bf16" if rounded else "f32")
    ours = tensors("out")
    for name, expected in np.load(CASES / case / "expected.npz").items():
        assert ours[name].shape == expected.shape, name
        assert ours[name].float().numpy().tobytes() == expected.tobytes(), name
    assert all(name.endswith((".weight", "_proj")) for name in ours)
    assert not any("quantization" in path.read_text() for path in Path("out").glob("*.json"))
    assert "no problems" in fpemu("inspect", "out")


@pytest.mark.parametrize("case", [*EXPORTS, "modelopt-awq"])
def test_inspect_passes_every_sound_export(fpemu: Fpemu, case: str) -> None:
    partly_read = case in ("ct-hadamard", "torchao-mxfp4")
    assert ("no problems" in fpemu("inspect", CASES / case)) != partly_read


def test_inspect_finds_the_broken_ones(fpemu: Fpemu) -> None:
    assert "down_proj.weight: it is nvfp4" in fpemu("inspect", CASES / "broken-ignore", status=1)
    model = CASES.parent / "reports/missing-input-scale"
    findings = json.loads(fpemu("inspect", model, "--json", "-", status=1))["findings"]
    assert [(x["id"], ".experts.2." in x["text"]) for x in findings] == [
        ("missing-scale", True)
    ] * 3
    assert "--drop activations" in fpemu("convert", model, "-o", "out", "--to", "quark", status=2)


@pytest.mark.parametrize(
    ("case", "to"),
    [
        ("ct-a16attn", "modelopt"),
        ("ct-a16attn", "quark"),
        ("ct-fp8attn", "modelopt"),
        ("ct-nested", "compressed-tensors"),
        ("fp8block-partly", "compressed-tensors"),
        ("modelopt-fp8attn", "compressed-tensors"),
        ("modelopt-fp8attn", "quark"),
        ("modelopt-kv8", "compressed-tensors"),
        ("quark-mxfp4_fp8", "compressed-tensors"),
        ("quark-nvfp4", "modelopt"),
    ],
)
def test_convert_keeps_every_scheme(fpemu: Fpemu, case: str, to: str) -> None:
    assert "lossless" in fpemu("convert", CASES / case, "-o", "out", "--to", to)
    assert schemes(fpemu, "out") == schemes(fpemu, CASES / case)
    report = json.loads(fpemu("drift", CASES / case, "out", "--json", "-"))
    assert report["totals"][0]["max_error"] < 1e-7  # the last bit of a reciprocal


@pytest.mark.parametrize(
    ("case", "to"),
    [
        ("ct-hadamard", "compressed-tensors"),
        ("modelopt-awq", "modelopt"),
        ("modelopt-kv4", "modelopt"),
        ("quark-mxfp6_e2m3", "quark"),
    ],
)
def test_its_own_convention_keeps_everything(fpemu: Fpemu, case: str, to: str) -> None:
    assert "lossless" in fpemu("convert", CASES / case, "-o", "out", "--to", to)
    assert quantization("out") == quantization(CASES / case)
    assert tensors("out").keys() == tensors(CASES / case).keys()


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("dequantize ct-hadamard", "transform_config"),
        ("convert ct-hadamard --to modelopt", "transform_config"),
        ("convert ct-mxfp4xfp8 --to quark", "dynamic e4m3 per 1x128"),
        ("convert modelopt-awq --to compressed-tensors", "pre_quant_scale"),
        ("convert modelopt-kv4 --to compressed-tensors", "KV cache is nvfp4"),
        ("convert modelopt-w4a8 --to compressed-tensors", "nvfp4_block32"),
        ("convert mlx-nvfp4 --to compressed-tensors", "embed_tokens"),
        ("convert torchao-nvfp4 --to modelopt", "different global scales"),
        ("convert broken-ignore --to modelopt", "down_proj"),
        ("quantize float-gpt2 --recipe nv_ct", "Conv1D"),
        ("quantize float-gpt2 --recipe nv_ct --include *c_fc", "Conv1D"),
        ("quantize float-bart --recipe nv_ct --exclude q_proj", '"*q_proj*"'),
        ("quantize float-bart --recipe mxfp4 --to gpt-oss", "only stacks of experts"),
        ("quantize float-llama4 --recipe nv_ct --exclude *.experts.*", "stack of floats"),
        ("quantize gguf-limits.safetensors --recipe mx_ggml --to gguf", "ggml takes"),
    ],
)
def test_refusals_name_the_cause_and_write_nothing(fpemu: Fpemu, command: str, named: str) -> None:
    verb, case, *options = command.split()
    assert named in fpemu(verb, CASES / case, "-o", "out", *options, status=2)
    assert not list(Path().iterdir())


def test_awq_is_folded_into_the_weight(fpemu: Fpemu) -> None:
    layer = "model.layers.0.mlp.down_proj"
    stored = tensors(CASES / "modelopt-awq")
    factors = stored.pop(f"{layer}.pre_quant_scale")
    safetensors.save_file(stored, "bare.safetensors")
    fpemu("dequantize", "bare.safetensors", "-o", "bare/")
    fpemu("dequantize", CASES / "modelopt-awq", "-o", "out")
    name = f"{layer}.weight"
    assert torch.equal(tensors("out")[name], tensors("bare")[name] * factors.float())


def test_the_kv_caches_scales_get_the_targets_names(fpemu: Fpemu) -> None:
    fpemu("convert", CASES / "modelopt-kv8", "-o", "out", *CT)
    attention = "model.layers.0.self_attn"
    for of in "kv":
        before = tensors(CASES / "modelopt-kv8")[f"{attention}.{of}_proj.{of}_scale"]
        assert torch.equal(tensors("out")[f"{attention}.{of}_scale"], before.reshape(1))


def test_quantize_takes_only_linear_layers(fpemu: Fpemu) -> None:
    said = fpemu("quantize", CASES / "float-bart", "-o", "model.safetensors", "--recipe", "nvfp4")
    assert "model.shared.weight [32, 32]: an embedding" in said
    assert tensors(".")["model.shared.weight"].dtype == torch.bfloat16
    fpemu("quantize", CASES / "float-bert", "-o", "bert", "--recipe", "nvfp4")
    assert "cls.predictions.decoder" in quantization("bert")["ignore"]
    assert Path("bert/1_Pooling/config.json").exists()
    fpemu("quantize", CASES / "float-gptoss", "-o", "oss", "--recipe", "mxfp4", *CT)
    assert all(x.ndim == 2 for name, x in tensors("oss").items() if name.endswith("_packed"))
    fpemu("quantize", CASES / "float-fused", "-o", "fused", "--recipe", "nv_ct")
    scales = {x.item() for name, x in tensors("fused").items() if name.endswith("global_scale")}
    assert len(scales) == 2


def test_stacked_experts_are_split_and_joined_again(fpemu: Fpemu) -> None:
    fpemu("convert", CASES / "modelopt-llama4", "-o", "split", "--to", "quark", "--other-loader")
    fpemu("dequantize", "split", "-o", "joined")
    for name, expected in np.load(CASES / "modelopt-llama4/expected.npz").items():
        assert np.array_equal(tensors("joined")[name].numpy(), expected), name


@pytest.mark.parametrize("case", ["float-llama4", "float-bert"])
def test_transformers_loads_what_quantize_writes(fpemu: Fpemu, case: str) -> None:
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("compressed_tensors")
    fpemu("quantize", CASES / case, "-o", "packed", "--recipe", "nvfp4")
    fpemu("dequantize", "packed", "-o", "floats", "--dtype", "bf16")
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained("floats").architectures[0])
    logits = []
    for folder in "packed", "floats":
        model, loading = kind.from_pretrained(folder, output_loading_info=True)
        assert not any(loading.values())
        with torch.no_grad():
            logits.append(model(torch.arange(1, 9)[None], use_cache=False).logits)
    assert torch.equal(*logits)
