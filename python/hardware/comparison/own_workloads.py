"""Kernels of our own, whose outputs on an H100 the tests know by their digests."""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

from .tensors import FP8, Tensors


@triton.jit  # type: ignore[untyped-decorator]
def _functions(x: tl.tensor, out: tl.tensor) -> None:
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    v = tl.load(x + at)
    size = tl.abs(v) + 0.1
    tl.store(out + 6 * at, v / (1 + tl.exp(-v)) + size)
    tl.store(out + 6 * at + 1, tl.log(size) * tl.rsqrt(size) - tl.sqrt(size))
    tl.store(out + 6 * at + 2, tl.sin(v * 1e4))
    tl.store(out + 6 * at + 3, size / 3 + v)
    tl.store(out + 6 * at + 4, libdevice.tanh(v))
    tl.store(out + 6 * at + 5, (v * 20).to(tl.float8e4nv).to(tl.float32))


def functions(t: Tensors) -> Any:
    out = t.floats(4096, 6)
    _functions[(32,)](t.floats(4096), out, enable_fp_fusion=True)
    return out


@triton.jit  # type: ignore[untyped-decorator]
def _attention(q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor) -> None:
    """The sums of the weights come from a product, whose order no compiler can change."""
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
    scores = tl.dot(tl.load(q + at), tl.load(k + at))
    weights = tl.exp2((scores - tl.max(scores, 1)[:, None]) / 8).to(tl.bfloat16)
    sums = tl.dot(weights, tl.full((64, 64), 1, tl.bfloat16))
    tl.store(out + at, tl.dot(weights, tl.load(v + at)) / sums)


def attention(t: Tensors) -> Any:
    out = t.floats(64, 64)
    _attention[(1,)](t.bf16(64, 64), t.bf16(64, 64), t.bf16(64, 64), out)
    return out


@triton.jit  # type: ignore[untyped-decorator]
def _through_tma(a: tl.tensor, b: tl.tensor, out: tl.tensor, k: tl.tensor) -> None:
    row = tl.program_id(0) * 64
    total = tl.zeros((64, 32), tl.float32)
    for first in range(0, k, 64):
        total = tl.dot(a.load([row, first]), b.load([0, first]).T, total)
    out.store([row, 0], total)


def fp8_through_tma(t: Tensors) -> Any:
    tensors = t.floats(100, 208, dtype=FP8), t.floats(28, 208, dtype=FP8), t.floats(100, 28)
    boxes = [64, 64], [32, 64], [64, 32]
    _through_tma[(2,)](*map(TensorDescriptor.from_tensor, tensors, boxes), 208)
    return tensors[2]


@triton.jit  # type: ignore[untyped-decorator]
def _small_products(a: tl.tensor, b: tl.tensor, whole: tl.tensor, out: tl.tensor) -> None:
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)
    x, y, z = tl.load(a + at), tl.load(b + at), tl.load(whole + at)
    tl.store(out + at, tl.dot(x, y, input_precision="tf32"))
    tl.store(out + 1024 + at, tl.dot(x.to(tl.float16), y.to(tl.float16), out_dtype=tl.float16))
    tl.store(out + 2048 + at, tl.dot(z, z.T))


def small_products(t: Tensors) -> Any:
    """Too small for wgmma."""
    out, whole = t.floats(3, 32, 32), t.whole(-128, 128, 32, 32, dtype=torch.int8)
    _small_products[(1,)](t.f16(32, 32).float(), t.f16(32, 32).float(), whole, out)
    return out


WORKLOADS = [functions, attention, fp8_through_tma, small_products]
