"""What a page takes its reader to have. Each function works in the page's folder, and may return
names for its Python."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from pages import ROOT
from safetensors.torch import load_file, save_file


def _fpemu(command):
    subprocess.run(["fpemu", *command.split()], check=True, capture_output=True)


def _floats(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def case():
    """case.safetensors, from a right kernel, and the same in pieces."""
    _fpemu("generate --shape 64x128x256 -o inputs.safetensors")
    _fpemu("emulate inputs.safetensors -o out.safetensors")
    tensors = load_file("inputs.safetensors") | load_file("out.safetensors")
    save_file(tensors, "case.safetensors")
    torch.save({"c" if name == "out" else name: x for name, x in tensors.items()}, "dump.pt")
    for name in ("result", "second", "third"):
        np.save(name, tensors["out"].numpy())


def examples():
    """The programs of python/examples can be imported."""
    sys.path.append(str(ROOT / "python/examples"))


def misread_scales():
    """The output of a kernel that takes B's linear scales for swizzled ones."""
    import fpemu

    inputs = fpemu.generate(128, 768, 1024)
    return inputs | {"fpemu": fpemu, "out": fpemu.emulate(**inputs, sfb_layout="blocked_128x4")}


def model():
    """A small checkpoint in bf16, as model-bf16."""
    Path("model-bf16").mkdir()
    names = ["lm_head", "model.layers.0.mlp.up_proj", "model.layers.0.self_attn.q_proj"]
    weights = {f"{name}.weight": _floats(64 << i, 256).bfloat16() for i, name in enumerate(names)}
    save_file(weights, "model-bf16/model.safetensors")
    Path("model-bf16/config.json").write_text(json.dumps({"model_type": "llama"}))


def floats():
    """x.safetensors and x.npy, and a quantizer's codes.npy and scales.npy."""
    save_file({"x": _floats(128, 256)}, "x.safetensors")
    _fpemu("quantize x.safetensors -o quantized.safetensors --recipe mx_aiter_even")
    quantized = load_file("quantized.safetensors")
    np.save("x", _floats(128, 256).numpy())
    np.save("codes", quantized["x"].view(torch.uint8).numpy())
    np.save("scales", quantized["x_scale"].view(torch.uint8).numpy())


def sources():
    """dump.safetensors, a case that was quantized from x.pt and w.pt."""
    floats = {"a": _floats(64, 256), "b": _floats(128, 256)}
    torch.save(floats["a"], "x.pt")
    torch.save(floats["b"], "w.pt")
    save_file(floats, "floats.safetensors")
    _fpemu("quantize floats.safetensors -o q.safetensors --recipe mx_aiter_even")
    q = load_file("q.safetensors")
    tensors = {"a": q["a"], "b": q["b"], "sfa": q["a_scale"], "sfb": q["b_scale"]}
    save_file(tensors, "operands.safetensors")
    _fpemu("emulate operands.safetensors -o out.safetensors")
    save_file(tensors | load_file("out.safetensors"), "dump.safetensors")


def scales():
    """scales.safetensors in the linear layout, and dump.npy with 300 x 10 in blocked_128x4."""
    save_file({"sf": (_floats(300, 10).abs() * 50).to(torch.uint8)}, "scales.safetensors")
    np.save("dump", np.arange(384 * 12).astype(np.uint8))


def gpu_mode():
    """data.pt and out.pt of GPU MODE's GEMM, and groups.pt and outs.pt of its grouped GEMM."""
    sys.path.append(str(ROOT / "python/tests"))
    from test_like import group_gemm, leaderboard

    def as_torch(x):
        if isinstance(x, list | tuple):
            return type(x)(map(as_torch, x))
        if not isinstance(x, np.ndarray):
            return x
        return torch.from_numpy(x.view(f"u{x.itemsize}")).view(getattr(torch, x.dtype.name))

    (out, (data,)), (outs, (groups,)) = leaderboard(128), group_gemm()
    for name, value in {"data": data, "out": out, "groups": groups, "outs": outs}.items():
        torch.save(as_torch(value), f"{name}.pt")
    return {"data": data, "custom_kernel": lambda data: out}
