"""`quantize` gives a folder that its library loads, with the logits of the dequantized weights."""

from collections.abc import Callable
from pathlib import Path

import pytest
import torch
from loaders import load_with_quark
from tiny_models import load, logits, save_tiny

Fpemu = Callable[..., str]

DENSE = [
    "LlamaForCausalLM",
    "Qwen3ForCausalLM",
    "Gemma3ForCausalLM",
    "Phi3ForCausalLM",
    "OPTForCausalLM",
    "GPTNeoXForCausalLM",
    "GPTBigCodeForCausalLM",
    "BloomForCausalLM",
    "FalconForCausalLM",
]
ENCODERS = [
    "BartForConditionalGeneration",
    "T5ForConditionalGeneration",
    "WhisperForConditionalGeneration",
    "BertForMaskedLM",
    "RobertaForMaskedLM",
    "DistilBertForMaskedLM",
]
EXPERTS = [
    "MixtralForCausalLM",
    "Qwen2MoeForCausalLM",
    "Qwen3MoeForCausalLM",
    "DeepseekV3ForCausalLM",
    "GptOssForCausalLM",
    "Llama4ForCausalLM",
]
VISION = [
    "ViTForImageClassification",
    "SiglipForImageClassification",
    "LlavaForConditionalGeneration",
]


def check_logits(fpemu: Fpemu, model: torch.nn.Module) -> None:
    assert "no problems" in fpemu("inspect", "packed")
    fpemu("dequantize", "packed", "-o", "values", "--dtype", "bf16")
    ours = logits(model)
    assert torch.equal(ours, logits(load("values")))
    assert not torch.equal(ours, logits(load("floats")))


@pytest.mark.parametrize("recipe", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("architecture", DENSE + ENCODERS + EXPERTS + VISION)
def test_transformers_loads(fpemu: Fpemu, architecture: str, recipe: str) -> None:
    save_tiny(architecture, "floats")
    fpemu("quantize", "floats", "-o", "packed", "--recipe", recipe)
    assert (".experts." in fpemu("inspect", "packed")) == (architecture in EXPERTS)
    check_logits(fpemu, load("packed"))


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("LlamaForCausalLM", "--include lm_head --exclude *.1.mlp.*"),
        ("LlavaForConditionalGeneration", "--exclude *vision*"),
        ("LlavaForConditionalGeneration", "--exclude *language_model*.0.mlp.*"),
    ],
)
def test_transformers_loads_a_selection(fpemu: Fpemu, architecture: str, options: str) -> None:
    save_tiny(architecture, "floats", max_shard_size="60KB")
    fpemu("quantize", "floats", "-o", "packed", "--recipe", "nvfp4", *options.split())
    check_logits(fpemu, load("packed"))


def test_transformers_loads_experts_that_were_saved_in_stacks(fpemu: Fpemu) -> None:
    save_tiny("Qwen3MoeForCausalLM", "floats", save_original_format=False)
    assert "experts" not in fpemu("quantize", "floats", "-o", "packed", "--recipe", "mxfp4")
    check_logits(fpemu, load("packed"))


@pytest.mark.parametrize("recipe", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize(
    "architecture",
    [
        "LlamaForCausalLM",
        "Gemma3ForCausalLM",
        "BartForConditionalGeneration",
        "Qwen3MoeForCausalLM",
        "DeepseekV3ForCausalLM",
    ],
)
def test_quark_loads(fpemu: Fpemu, architecture: str, recipe: str) -> None:
    save_tiny(architecture, "floats")
    fpemu("quantize", "floats", "-o", "packed", "--recipe", recipe, "--to", "quark")
    fpemu("dequantize", "packed", "-o", "values", "--dtype", "bf16")
    ours, values = logits(load_with_quark("packed")), logits(load("values"))
    # Quark puts modules of its own in place of the experts, and those round elsewhere.
    assert (ours - values).norm() < (ours - logits(load("floats"))).norm() / 4


@pytest.mark.parametrize(
    "architecture",
    [
        "MixtralForCausalLM",
        "Llama4ForCausalLM",
        "GptOssForCausalLM",
        "BertForMaskedLM",
        "LlavaForConditionalGeneration",
    ],
)
def test_what_is_refused_for_quark_would_not_load(fpemu: Fpemu, architecture: str) -> None:
    save_tiny(architecture, "floats")
    command = ("quantize", "floats", "-o", "packed", "--recipe", "mxfp4", "--to", "quark")
    assert "--other-loader" in fpemu(*command, status=2)
    fpemu(*command, "--other-loader")
    with pytest.raises(ValueError, match=r"misses the keys|tied_param"):
        load_with_quark("packed")


def test_gpt2_is_refused(fpemu: Fpemu) -> None:
    save_tiny("GPT2LMHeadModel", "floats")
    assert "Conv1D" in fpemu("quantize", "floats", "-o", "packed", "--recipe", "nvfp4", status=2)
    assert not Path("packed").exists()


# These two fail once transformers is repaired. The limits in loader_limits.cc can then go.


def test_transformers_still_skips_the_global_scales_of_experts(fpemu: Fpemu) -> None:
    save_tiny("MixtralForCausalLM", "floats")
    fpemu("quantize", "floats", "-o", "packed", "--recipe", "nvfp4", "--other-loader")
    assert load("packed").model.layers[0].mlp.experts.down_proj.abs().max() == 448 * 6


def test_transformers_still_fails_on_experts_in_floats(fpemu: Fpemu) -> None:
    save_tiny("MixtralForCausalLM", "floats")
    command = ("quantize", "floats", "-o", "packed", "--recipe", "mxfp4", "--exclude", "*experts*")
    assert "--other-loader" in fpemu(*command, status=2)
    fpemu(*command, "--other-loader")
    with pytest.raises(RuntimeError, match="conversion"):
        load("packed")
