"""Further exports of the real libraries: `inspect` passes them, and `dequantize` reads them."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from exports import by_compressed_tensors, by_modelopt, by_quark
from safetensors.torch import load_file
from tiny_models import load, save_tiny
from torchao import quantization as torchao
from torchao.prototype import mx_formats

Fpemu = Callable[..., str]

WRITERS = {
    "modelopt-nvfp4": partial(by_modelopt, "NVFP4_DEFAULT_CFG"),
    "modelopt-fp8": partial(by_modelopt, "FP8_DEFAULT_CFG"),
    "modelopt-fp8-channels": partial(by_modelopt, "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "modelopt-fp8-blocks": partial(by_modelopt, "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
    "modelopt-mxfp4": partial(by_modelopt, "MXFP4_DEFAULT_CFG"),
    "modelopt-mxfp8": partial(by_modelopt, "MXFP8_DEFAULT_CFG"),
    "quark-mxfp4": partial(by_quark, "mxfp4", {}),
    "quark-kv": partial(by_quark, "mxfp4", {"kv_cache_scheme": "fp8"}),
    "ct-nvfp4": partial(by_compressed_tensors, {"Linear": "NVFP4"}),
}


@pytest.mark.parametrize(
    ("architecture", "writer"),
    [
        ("LlamaForCausalLM", "modelopt-fp8-blocks"),
        ("LlamaForCausalLM", "modelopt-mxfp4"),
        ("LlamaForCausalLM", "modelopt-mxfp8"),
        ("LlamaForCausalLM", "quark-kv"),
        ("Llama4ForCausalLM", "modelopt-nvfp4"),
        ("Llama4ForCausalLM", "modelopt-fp8"),
        ("Llama4ForCausalLM", "modelopt-fp8-channels"),
        ("GptOssForCausalLM", "modelopt-nvfp4"),
        ("GptOssForCausalLM", "quark-mxfp4"),
        ("MixtralForCausalLM", "modelopt-nvfp4"),
        ("Qwen3MoeForCausalLM", "modelopt-nvfp4"),
        ("Qwen3MoeForCausalLM", "quark-mxfp4"),
        ("Qwen3MoeForCausalLM", "ct-nvfp4"),
        ("LlavaForConditionalGeneration", "modelopt-nvfp4"),
        ("LlavaForConditionalGeneration", "ct-nvfp4"),
    ],
)
def test_an_export_comes_back_as_its_model(fpemu: Fpemu, architecture: str, writer: str) -> None:
    """A wrong scale, order or transposition would leave far more than FP4's tenth of error."""
    save_tiny(architecture, "floats")
    WRITERS[writer](Path("floats"), Path("export"))
    assert "no problems" in fpemu("inspect", "export")
    fpemu("dequantize", "export", "-o", "values", "--dtype", "bf16")
    ours = load("values").state_dict()
    for name, original in load("floats").state_dict().items():
        assert (ours[name] - original).norm() <= 0.15 * original.norm(), name


@pytest.mark.parametrize(
    "config",
    [
        torchao.Float8WeightOnlyConfig(),
        mx_formats.NVFP4WeightOnlyConfig(use_dynamic_per_tensor_scale=False),
        mx_formats.MXDynamicActivationMXWeightConfig(),
    ],
    ids=["fp8", "nvfp4", "mxfp8"],
)
def test_reading_torchao(fpemu: Fpemu, config: object) -> None:
    save_tiny("LlamaForCausalLM", "floats")
    model = transformers.LlamaForCausalLM.from_pretrained(
        "floats", dtype=torch.bfloat16, quantization_config=transformers.TorchAoConfig(config)
    )
    model.save_pretrained("export", max_shard_size="40KB")
    fpemu("inspect", "export")
    fpemu("dequantize", "export", "-o", "values.safetensors", "--dtype", "bf16")
    ours = load_file("values.safetensors")
    packed = {name: x for name, x in model.state_dict().items() if hasattr(x, "qdata")}
    assert len(packed) == 14
    for name, weight in packed.items():
        assert torch.equal(ours[name], weight.dequantize(torch.bfloat16)), name


@pytest.mark.parametrize("mode", ["nvfp4", "mxfp4", "mxfp8"])
def test_reading_mlx(fpemu: Fpemu, mode: str) -> None:
    import mlx.core as mx
    from mlx_lm.utils import load_model, quantize_model, save_config, save_model

    save_tiny("LlamaForCausalLM", "floats")
    size, bits = 16 if mode == "nvfp4" else 32, int(mode[-1])
    model, config = quantize_model(*load_model(Path("floats")), size, bits, mode=mode)
    save_model("mlx", model)
    save_config(config, Path("mlx/config.json"))
    assert "no problems" in fpemu("inspect", "mlx")
    fpemu("dequantize", "mlx", "-o", "values", "--dtype", "bf16")
    ours, stored = mx.load("values/model.safetensors"), mx.load("mlx/model.safetensors")
    layers = [name.removesuffix(".scales") for name in stored if name.endswith(".scales")]
    assert len(layers) == 16
    for name in layers:
        theirs = mx.dequantize(stored[f"{name}.weight"], stored[f"{name}.scales"], mode=mode)
        assert mx.array_equal(ours[f"{name}.weight"], theirs), name
