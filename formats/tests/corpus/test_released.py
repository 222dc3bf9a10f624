"""What commit 1301001 wrote still opens, with the values that it gave itself."""

import os
import subprocess
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
from loaders import load_with_quark
from safetensors.torch import load_file
from tiny_models import save_tiny

Fpemu = Callable[..., str]
RELEASED = os.environ.get("FPEMU_RELEASED")
pytestmark = pytest.mark.skipif(not RELEASED, reason="$FPEMU_RELEASED names no older program")


def released(command: str) -> None:
    subprocess.run([str(RELEASED), *command.split()], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("architecture", "options", "loaded"),
    [
        ("LlamaForCausalLM", "-o old --recipe nv_ct", True),
        ("LlamaForCausalLM", "-o old --recipe mx_ct", True),
        ("LlamaForCausalLM", "-o old --recipe nv_modelopt", True),
        ("LlamaForCausalLM", "-o old.gguf --recipe nv_ggml", True),
        (
            "LlamaForCausalLM",
            "-o old.safetensors --recipe nv_te --scale-layout blocked_128x4",
            True,
        ),
        ("MixtralForCausalLM", "-o old --recipe nv_modelopt", True),
        ("GptOssForCausalLM", "-o old --recipe mx_triton_up --to gpt-oss", True),
        # No library loaded these, and `inspect` now says so.
        ("LlamaForCausalLM", "-o old --recipe mx_aiter_even", False),
        ("LlamaForCausalLM", "-o old --recipe mx_triton_up --to gpt-oss", False),
        ("GptOssForCausalLM", "-o old --recipe mx_ct", False),
        ("Llama4ForCausalLM", "-o old --recipe nv_ct", False),
        ("GPT2LMHeadModel", "-o old --recipe nv_ct", False),
        ("BartForConditionalGeneration", "-o old --recipe nv_ct", False),
        ("BertForMaskedLM", "-o old --recipe nv_ct", False),
    ],
)
def test_old_output_opens(fpemu: Fpemu, architecture: str, options: str, loaded: bool) -> None:
    save_tiny(architecture, "floats", max_shard_size="100KB")
    released(f"quantize floats {options}")
    old = options.split()[1]
    released(f"dequantize {old} -o theirs.safetensors")
    fpemu("dequantize", old, "-o", "ours.safetensors")
    ours, theirs = load_file("ours.safetensors"), load_file("theirs.safetensors")
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert torch.equal(ours[name].view(torch.uint8), tensor.view(torch.uint8)), name
    fpemu("inspect", old, status=0 if loaded else 1)


def test_converting_repairs_an_old_folder_for_quark(fpemu: Fpemu) -> None:
    save_tiny("LlamaForCausalLM", "floats")
    released("quantize floats -o old --recipe mx_aiter_even")
    assert "lossless" in fpemu("convert", "old", "-o", "new", "--to", "quark")
    codes = load_with_quark("new").model.layers[0].mlp.up_proj.weight
    stored = load_file(Path("old/model.safetensors"))["model.layers.0.mlp.up_proj.weight"]
    assert torch.equal(codes, stored)
