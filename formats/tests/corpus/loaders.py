"""Each convention's own loader, and what it makes of a checkpoint's layers."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from tiny_models import load, logits

# Both libraries use torch.jit.script as they are imported, and this PyTorch has none.
with mock.patch("torch.jit.script", lambda function, *_, **__: function, create=True):
    import modelopt.torch.export as modelopt_export
    import modelopt.torch.quantization as modelopt
    import quark.torch as quark
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

__all__ = ["LOADERS", "Layer", "load_with_quark", "modelopt", "modelopt_export", "quark"]

# The bits of an element, and how many elements of a row share a scale: a number, "row" or "all".
Scheme = tuple[int, int | str]


@dataclass
class Layer:
    values: torch.Tensor  # [N, K] in bf16
    weights: Scheme
    activations: Scheme | None
    input_multiplier: float | None  # of static activations


def _through_transformers(folder: Path) -> dict[str, Layer]:
    def scheme(args: Any) -> Scheme:
        extent = {"tensor": "all", "channel": "row", "token": "row"}
        return args.num_bits, extent.get(args.strategy, args.group_size or "tile")

    model = load(folder)
    logits(model)  # the first run unpacks the weights
    layers = {}
    for name, module in model.named_modules():
        own = getattr(module, "quantization_scheme", None)
        if own is None or own.weights is None:
            continue
        multiplier = None
        if hasattr(module, "input_global_scale"):
            multiplier = 1 / module.input_global_scale.item()
        elif hasattr(module, "input_scale"):
            multiplier = module.input_scale.item()
        inputs = own.input_activations and scheme(own.input_activations)
        layers[name] = Layer(module.weight.data, scheme(own.weights), inputs, multiplier)
    return layers


def load_with_quark(folder: str | Path) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    model = getattr(transformers, config.architectures[0])._from_config(
        config, dtype=torch.bfloat16
    )
    return quark.import_model_from_safetensors(model, model_dir=str(folder))


def _through_quark(folder: Path) -> dict[str, Layer]:
    def scheme(quantizer: Any) -> Scheme:
        spec = (quantizer[0] if isinstance(quantizer, torch.nn.Sequential) else quantizer).qspec
        extent = {"per_tensor": "all", "per_channel": "row"}
        return int(spec.dtype.value[2]), extent.get(spec.qscheme.value, spec.group_size)

    model = load_with_quark(folder)
    logits(model)
    layers = {}
    for name, module in model.named_modules():
        if getattr(module, "weight_quantizer", None) is None:
            continue
        inputs = module.input_quantizer
        last = inputs[-1] if isinstance(inputs, torch.nn.Sequential) else inputs
        static = last is not None and not last.qspec.is_dynamic
        layers[name] = Layer(
            module._get_qweight(module.weight).bfloat16(),
            scheme(module.weight_quantizer),
            None if inputs is None else scheme(inputs),
            last.scale.item() if static else None,
        )
    return layers


def _through_modelopt(folder: Path) -> dict[str, Layer]:
    """ModelOpt has no loader. Its decoder gives the values, and its own code the schemes."""
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format

    def scheme(args: dict[str, Any]) -> Scheme:
        return args["num_bits"], args.get("group_size", "row" if "strategy" in args else "all")

    config = json.loads((folder / "hf_quant_config.json").read_text())
    groups = convert_hf_quant_config_format(config)["config_groups"].values()
    tensors = load_file(folder / "model.safetensors")
    layers = {}
    for name in (key.removesuffix(".weight_scale") for key in tensors if key.endswith("t_scale")):
        if name.endswith("input_scale"):
            continue
        (group,) = [x for x in groups if x["targets"] == ["Linear"] or name in x["targets"]]
        codes, scales = tensors[f"{name}.weight"], tensors[f"{name}.weight_scale"]
        if codes.dtype == torch.uint8:
            shape = torch.Size((codes.shape[0], 2 * codes.shape[1]))
            values = NVFP4QTensor(shape, torch.float32, codes).dequantize(
                scale=scales,
                double_scale=tensors[f"{name}.weight_scale_2"],
                block_sizes={-1: group["weights"]["group_size"]},
            )
        else:
            values = codes.float() * scales.reshape(-1, 1)
        inputs, stored = group.get("input_activations"), tensors.get(f"{name}.input_scale")
        layers[name] = Layer(
            values.bfloat16(),
            scheme(group["weights"]),
            inputs and scheme(inputs),
            None if stored is None else stored.item(),
        )
    return layers


def _through_gguf(folder: Path) -> dict[str, Layer]:
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(folder / "model.gguf").tensors}
    layers = {}
    for key, tensor in tensors.items():
        block = {"NVFP4": 16, "MXFP4": 32}.get(tensor.tensor_type.name)
        if block is None:
            continue
        name = key.removesuffix(".weight")
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        if f"{name}.scale" in tensors:
            values = values * np.float32(tensors[f"{name}.scale"].data[0])
        stored = tensors.get(f"{name}.input_scale")
        layers[name] = Layer(
            torch.from_numpy(values).bfloat16(),
            (4, block),
            None if stored is None else (4, 16),
            None if stored is None else float(stored.data[0]),
        )
    return layers


LOADERS = {
    "compressed-tensors": _through_transformers,
    "quark": _through_quark,
    "modelopt": _through_modelopt,
    "gguf": _through_gguf,
}
