"""A real model, quantized by fpemu, gives the logits of compressed-tensors' own quantization."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
hub = pytest.importorskip("huggingface_hub")
ct = pytest.importorskip("compressed_tensors.quantization")
ct_utils = pytest.importorskip("compressed_tensors.quantization.utils")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FUSED = [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")]


@pytest.fixture(scope="module")
def source():
    try:
        return hub.snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    except Exception as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")


def logits(model, folder):
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(
        "Four bits are", return_tensors="pt"
    )
    with torch.no_grad():
        return model(**tokens).logits


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)


def quantized_by_the_library(source, preset):
    """Takes the steps of llm-compressor's min-max observer, then compresses and decompresses."""
    from compressed_tensors.compressors import ModelCompressor

    model = load(source)
    scheme = ct.preset_name_to_scheme(preset, ["Linear"])
    config = ct.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    ct.apply_quantization_config(model, config)
    for name, layer in model.named_modules():
        if getattr(layer, "quantization_scheme", None) is None:
            continue
        global_scale = None
        if hasattr(layer, "weight_global_scale"):
            parent, own = name.rsplit(".", 1)
            group = next((group for group in FUSED if own in group), [own])
            weights = [model.get_submodule(f"{parent}.{member}").weight for member in group]
            global_scale = min(ct_utils.generate_gparam(*w.data.aminmax()) for w in weights)
            layer.weight_global_scale.data = global_scale
        low, high = layer.weight.data.unflatten(1, (-1, scheme.weights.group_size)).aminmax(dim=2)
        scale, _ = ct_utils.calculate_qparams(low, high, scheme.weights, global_scale)
        layer.weight_scale.data = scale.to(layer.weight_scale.dtype)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return model


@pytest.mark.parametrize(("recipe", "preset"), [("nv_ct", "NVFP4A16"), ("mx_ct", "MXFP4A16")])
def test_logits_equal_the_librarys(fpemu, source, recipe, preset):
    fpemu("quantize", source, "-o", "ours", "--recipe", recipe)
    assert "no problems" in fpemu("inspect", "ours")
    ours = logits(load("ours"), "ours")
    assert torch.equal(ours, logits(quantized_by_the_library(source, preset), source))
    assert not torch.equal(ours, logits(load(source), source))

    fpemu("dequantize", "ours", "-o", "floats/", "--dtype", "bf16")
    assert torch.equal(ours, logits(load("floats"), "floats"))
