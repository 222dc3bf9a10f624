"""Every unit that MMA-Sim also models, against the published package, in bits."""

import pytest
import torch
from mmasim.amd.sim import MFMA
from mmasim.nv_ptx.sim import MMA, WGMMA, MMABlockScale, TCGen05MMA, TCGen05MMABlockScale
from safetensors.torch import load_file, save_file

M, N, K = 40, 48, 256
PROFILES = ["gaussian", "outliers", "positive", "faint", "adversarial", "specials"]


def mma(arch, k, a, b=None, acc="f32"):
    return MMA(arch, f"m16n8k{k}.{acc}.{a}.{b or a}.{acc}")


def tcgen05_scaled(k, kind, block, a, b, scale="ue8m0"):
    name = f"m128n256k{k}.kind::{kind}.block{block}.f32.{a}.{b}.{scale}"
    return TCGen05MMABlockScale("Blackwell", name)


def sm120_fp4(block, scale):
    name = f"m16n8k64.kind::mxf4nvf4.block{block}.f32.e2m1.e2m1.f32.{scale}"
    return MMABlockScale("RTX Blackwell", name)


# The unit, A's format, B's format, and the instruction.
INSTRUCTIONS = [
    ("blackwell", "nvfp4", "nvfp4", tcgen05_scaled(64, "mxf4nvf4", 16, "e2m1", "e2m1", "ue4m3")),
    ("blackwell", "mxfp4", "mxfp4", tcgen05_scaled(64, "mxf4", 32, "e2m1", "e2m1")),
    ("sm120", "nvfp4", "nvfp4", sm120_fp4(16, "ue4m3")),
    ("sm120", "mxfp4_block16", "mxfp4_block16", sm120_fp4(16, "ue8m0")),
    ("blackwell_mxf8f6f4", "mxfp4", "mxfp4", tcgen05_scaled(32, "mxf8f6f4", 32, "e2m1", "e2m1")),
    ("blackwell", "mxfp8_e4m3", "mxfp8_e5m2", tcgen05_scaled(32, "mxf8f6f4", 32, "e4m3", "e5m2")),
    ("blackwell", "mxfp6_e2m3", "mxfp6_e3m2", tcgen05_scaled(32, "mxf8f6f4", 32, "e2m3", "e3m2")),
    ("blackwell", "e4m3", "e5m2", TCGen05MMA("Blackwell", "m64n8k32.kind::f8f6f4.f32.e4m3.e5m2")),
    ("blackwell", "e4m3", "e4m3", TCGen05MMA("Blackwell", "m64n8k32.kind::f8f6f4.f16.e4m3.e4m3")),
    ("blackwell", "bf16", "bf16", TCGen05MMA("Blackwell", "m64n8k16.kind::f16.f32.bf16.bf16")),
    ("hopper", "f16", "f16", WGMMA("Hopper", "m64n8k16.f32.f16.f16")),
    ("hopper", "f16", "f16", WGMMA("Hopper", "m64n8k16.f16.f16.f16")),
    ("hopper", "bf16", "bf16", WGMMA("Hopper", "m64n8k16.f32.bf16.bf16")),
    ("hopper", "tf32", "tf32", WGMMA("Hopper", "m64n8k8.f32.tf32.tf32")),
    ("hopper", "e4m3", "e5m2", WGMMA("Hopper", "m64n8k32.f32.e4m3.e5m2")),
    ("hopper_mma_k8", "f16", "f16", mma("Hopper", 8, "f16")),
    ("sm120", "e5m2", "e4m3", mma("RTX Blackwell", 32, "e5m2", "e4m3")),
    ("ada", "e4m3", "e4m3", mma("Ada Lovelace", 32, "e4m3")),
    ("ada", "e5m2", "e5m2", mma("Ada Lovelace", 32, "e5m2", acc="f16")),
    ("ampere", "bf16", "bf16", mma("Ampere", 16, "bf16")),
    ("ampere", "tf32", "tf32", mma("Ampere", 8, "tf32")),
    ("turing", "f16", "f16", mma("Turing", 8, "f16")),
    ("volta", "f16", "f16", MMA("Volta", "m8n8k4.f32.f16.f16.f32")),
    ("volta", "f16", "f16", MMA("Volta", "m8n8k4.f16.f16.f16.f16")),
    ("cdna3", "f16", "f16", MFMA("CDNA3", "f32_16x16x16_f16")),
    ("cdna3", "bf16", "bf16", MFMA("CDNA3", "f32_16x16x16_bf16")),
    ("cdna3", "tf32", "tf32", MFMA("CDNA3", "f32_16x16x8_xf32")),
    ("cdna3", "e4m3fnuz", "e5m2fnuz", MFMA("CDNA3", "f32_16x16x32_fp8_bf8")),
]


def chain(instruction, tensors):
    """One instruction after another along K, from an accumulator of zero."""
    a, b = tensors["a"].view(instruction.a_type), tensors["b"].view(instruction.b_type)
    if a.shape[1] < K and instruction.k == 32:
        # This instruction takes each FP4 code in bits 2 to 5 of a byte.
        a, b = (torch.stack([x & 15, x >> 4], -1).flatten(1) << 2 for x in (a, b))
    operands = [a, b]
    operands += [
        tensors[name].view(instruction.s_type) for name in ("sfa", "sfb") if name in tensors
    ]
    c = torch.zeros(M, N, dtype=instruction.d_type)
    for a, b, *scales in zip(*(x.chunk(K // instruction.k, 1) for x in operands), strict=True):
        c = instruction(a, b.T, c, *scales[:1], *(x.T for x in scales[1:]))
    return c


def bits(x):
    """With one NaN for all."""
    return x.float().masked_fill(x.isnan(), torch.nan).view(torch.int32)


def agree(fpemu, unit, a, b, instruction, profile):
    formats = ["--a-format", a, "--b-format", b]
    fpemu("generate", "--shape", f"{M}x{N}x{K}", "--profile", profile, *formats, "-o", "made")
    tensors = {name: x for name, x in load_file("made").items() if name != "alpha"}
    save_file(tensors, "in")
    accumulator = "f16" if instruction.d_type == torch.float16 else "f32"
    fpemu("emulate", "in", *formats, "--unit", unit, "--acc-dtype", accumulator, "-o", "out")
    return torch.equal(bits(load_file("out")["out"]), bits(chain(instruction, tensors)))


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize(("unit", "a", "b", "instruction"), INSTRUCTIONS)
def test_equal_bits(fpemu, unit, a, b, instruction, profile):
    assert agree(fpemu, unit, a, b, instruction, profile)


def test_the_exact_sum_differs(fpemu):
    assert not agree(fpemu, "exact", *INSTRUCTIONS[0][1:], "outliers")
