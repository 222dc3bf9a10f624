"""Runs DeepGEMM's Hopper kernels, and prints a digest of each output.

It needs no fpemu. captures/h100-deepgemm.json is what it printed on an H100.
"""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

import deep_gemm
import numpy as np
import torch

BLOCK = 128
random = np.random.default_rng(0)


def fp8(*shape: int, rows: int = 1) -> tuple[Any, Any]:
    """Codes over the whole range, so that the order and the width of the sums show."""
    codes = random.integers(0, 127, shape) | random.integers(0, 2, shape) << 7
    blocks = (*shape[:-2], -(-shape[-2] // rows), shape[-1] // BLOCK)
    scales = random.integers(120 << 23, 128 << 23, blocks).astype(np.int32)
    data = torch.from_numpy(codes.astype(np.uint8)).view(torch.float8_e4m3fn)
    return data.cuda(), torch.from_numpy(scales).view(torch.float32).cuda()


def zeros(*shape: int, dtype: Any = torch.bfloat16) -> Any:
    return torch.zeros(shape, dtype=dtype, device="cuda")


def outputs() -> Iterator[tuple[str, Any]]:
    for m, n, k in [(128, 256, 512), (77, 384, 7168), (2048, 2048, 512)]:
        out = zeros(m, n)
        deep_gemm.fp8_gemm_nt(fp8(m, k), fp8(n, k, rows=BLOCK), out)
        yield f"fp8 {m}x{n}x{k}", out

    out = zeros(256, 256, dtype=torch.float32) + 1000
    deep_gemm.fp8_gemm_nt(fp8(256, 1024), fp8(256, 1024), out, c=out, recipe=(1, 1, BLOCK))
    yield "fp8 by rows, added to f32", out

    out, ids = zeros(384, 256), torch.tensor([0] * 128 + [2] * 256, dtype=torch.int32).cuda()
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
        fp8(384, 512), fp8(3, 256, 512, rows=BLOCK), out, ids
    )
    yield "fp8 contiguous groups", out

    out, counts = zeros(3, 128, 256), [37, 0, 128]
    on_card = torch.tensor(counts, dtype=torch.int32).cuda()
    operands = fp8(3, 128, 512), fp8(3, 256, 512, rows=BLOCK)
    deep_gemm.fp8_m_grouped_gemm_nt_masked(*operands, out, on_card, 64)
    yield "fp8 masked groups", torch.cat([own[:n] for own, n in zip(out, counts, strict=True)])


digests = {
    name: hashlib.sha256(out.cpu().view(torch.uint8).numpy().tobytes()).hexdigest()
    for name, out in outputs()
}
print(json.dumps(digests, indent=2))
