"""Runs one of the leaderboards' submissions on inputs from fpemu, and checks its output."""

import runpy
import sys
from types import SimpleNamespace

import torch

import fpemu


def leaderboard_scales(case, names):
    """GPU MODE gives each matrix of scales twice: as it is, and as a 6-D view of its tiles."""
    plain = [case[name] for name in names]
    tiles = [fpemu.relayout(own[:, :, 0], "blocked_128x4") for own in plain]
    shapes = [(1, len(own) // 128, own.shape[1] // 4, 32, 4, 4) for own in plain]
    views = [own.view(shape) for own, shape in zip(tiles, shapes, strict=True)]
    return [*plain, *(own.permute(3, 4, 1, 5, 2, 0) for own in views)]


def nvfp4(m, n, k, **options):
    case = fpemu.generate(m, n, k, profile="outliers", arrays="torch", **options)
    types = {"a": torch.float4_e2m1fn_x2, "b": torch.float4_e2m1fn_x2, "s": torch.float8_e4m3fn}
    return {
        name: own.cuda().view(types[name[0]])[None].permute(1, 2, 0)
        for name, own in case.items()
        if torch.is_tensor(own) and own.dim() == 2
    }


def output(*shape):
    return torch.empty(*shape, dtype=torch.float16, device="cuda")


def nvfp4_gemv():
    case = nvfp4(256, 128, 1024)
    return case["a"], case["b"], *leaderboard_scales(case, ["sfa", "sfb"]), output(256, 1, 1)


def nvfp4_dual_gemm():
    case = nvfp4(128, 256, 512, dual=True)
    scales = leaderboard_scales(case, ["sfa", "sfb1", "sfb2"])
    return case["a"], case["b1"], case["b2"], *scales, output(128, 256, 1)


def matmul():
    """One of the two shapes at which the submission runs its own kernel."""
    m, n, k = 2048, 3072, 2048
    a, b = (torch.randn(shape, device="cuda").half() for shape in ((m, k), (k, n)))
    return a, b, output(m, n)


def mxfp4_mm():
    a, b = (torch.randn(rows, 512, device="cuda").pow(3).bfloat16() for rows in (8, 96))
    plain = fpemu.quantize(b, "mx_aiter_even")
    shuffled = fpemu.relayout(plain.codes, "aiter_data_16x16")
    return a, b, plain.codes, shuffled, fpemu.relayout(plain.scales, "aiter_scale")


path, name = sys.argv[1:]
sys.modules["task"] = SimpleNamespace(input_t=tuple, output_t=torch.Tensor)
data = globals()[name]()
out = runpy.run_path(path)["custom_kernel"](data)
print(fpemu.assert_gemm(out, data, like=f"gpumode.{name}"))
