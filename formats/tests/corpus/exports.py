"""Tiny models, as each library's own code quantizes and saves them."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import compressed_tensors.quantization as ct
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from loaders import modelopt, modelopt_export, quark
from tiny_models import load, logits

TOKENS = torch.arange(3, 19)[None]


def by_compressed_tensors(presets: dict[str, str], floats: Path, folder: Path) -> None:
    """Takes the steps of llm-compressor's min-max observer. `presets` has one for each target."""
    model = load(floats)
    largest = max(x.data.float().abs().max() for x in model.parameters() if x.ndim == 2)
    groups = {name: ct.preset_name_to_scheme(name, [target]) for target, name in presets.items()}
    ct.apply_quantization_config(
        model, ct.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    )
    # One range for all layers gives the fused ones the same global scale.
    shared = generate_gparam(-largest, largest)
    for layer in model.modules():
        scheme = getattr(layer, "quantization_scheme", None)
        if scheme is None:
            continue
        weight, args = layer.weight.data, scheme.weights
        width = weight.numel() if args.strategy == "tensor" else args.group_size or weight.shape[1]
        low, high = weight.reshape(-1, width).aminmax(dim=1)
        two_levels = hasattr(layer, "weight_global_scale")
        scale, _ = calculate_qparams(low, high, args, shared if two_levels else None)
        layer.weight_scale.data = scale.reshape(layer.weight_scale.shape).to(
            layer.weight_scale.dtype
        )
        for name, value in [
            ("weight_global_scale", shared.item()),
            ("input_global_scale", 700.0),
            ("input_scale", 0.01),
        ]:
            if hasattr(layer, name):
                getattr(layer, name).data.fill_(value)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def by_modelopt(preset: str, floats: Path, folder: Path) -> None:
    model = modelopt.quantize(load(floats), getattr(modelopt, preset), logits)
    modelopt_export.export_hf_checkpoint(model, export_dir=folder)


def by_quark(scheme: str, options: dict[str, Any], floats: Path, folder: Path) -> None:
    from quark.torch.utils.llm import preprocess_for_quantization

    model = load(floats)
    preprocess_for_quantization(model)
    template = quark.LLMTemplate.get(model.config.model_type)
    quantizer = quark.ModelQuantizer(template.get_config(scheme, **options))
    model = quantizer.quantize_model(model, torch.utils.data.DataLoader(TOKENS))
    quark.export_safetensors(quantizer.freeze(model), str(folder))


# A name, its convention, and what writes it.
EXPORTS: dict[str, tuple[str, Callable[[Path, Path], None]]] = {}
for preset in "NVFP4", "NVFP4A16", "MXFP4", "MXFP4A16", "MXFP8", "FP8", "FP8_DYNAMIC":
    EXPORTS[f"ct-{preset}"] = (
        "compressed-tensors",
        partial(by_compressed_tensors, {"Linear": preset}),
    )
EXPORTS["ct-mixed"] = (
    "compressed-tensors",
    partial(by_compressed_tensors, {"re:.*attn.*_proj": "FP8_DYNAMIC", "re:.*mlp.*": "NVFP4"}),
)
for preset in "NVFP4_DEFAULT", "W4A8_NVFP4_FP8", "FP8_DEFAULT", "FP8_PER_CHANNEL_PER_TOKEN":
    EXPORTS[f"modelopt-{preset}"] = "modelopt", partial(by_modelopt, f"{preset}_CFG")
for scheme in "mxfp4", "nvfp4", "mxfp4_fp8", "mxfp4_mxfp6_e2m3", "mxfp6_e3m2", "fp8", "ptpc_fp8":
    EXPORTS[f"quark-{scheme}"] = "quark", partial(by_quark, scheme, {})
EXPORTS["quark-fp8-kv"] = "quark", partial(by_quark, "fp8", {"kv_cache_scheme": "fp8"})
