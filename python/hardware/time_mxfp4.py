"""Times a plain tl.dot_scaled kernel on the MXFP4 shapes, by the method of cuda_bench.

It needs PyTorch, Triton and a GPU. A is already quantized and nothing is masked along K, which
favours this kernel.
"""

import os
import statistics
from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl
from triton_kernels import MXFP4_SHAPES

# M, N and K of a tile, warps and stages. Each is the fastest for some shape, among about 150.
CONFIGS = [
    (16, 16, 256, 2, 5),
    (16, 16, 256, 4, 3),
    (16, 32, 256, 4, 3),
    (16, 64, 128, 4, 3),
    (32, 32, 128, 4, 3),
    (32, 128, 128, 4, 3),
    (64, 128, 64, 4, 3),
]


@triton.jit  # type: ignore[untyped-decorator]
def matmul(
    a: tl.tensor,
    sfa: tl.tensor,
    b: tl.tensor,
    sfb: tl.tensor,
    out: tl.tensor,
    m: int,
    n: int,
    k: int,
    tile_m: tl.constexpr,
    tile_n: tl.constexpr,
    tile_k: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * tile_m + tl.arange(0, tile_m)
    columns = tl.program_id(1) * tile_n + tl.arange(0, tile_n)
    total = tl.zeros((tile_m, tile_n), tl.float32)
    for step in range(k // tile_k):
        items = step * (tile_k // 2) + tl.arange(0, tile_k // 2)
        blocks = step * (tile_k // 32) + tl.arange(0, tile_k // 32)
        total = tl.dot_scaled(
            tl.load(a + (rows % m)[:, None] * (k // 2) + items[None, :]),
            tl.load(sfa + (rows % m)[:, None] * (k // 32) + blocks[None, :]),
            "e2m1",
            tl.load(b + (columns % n)[None, :] * (k // 2) + items[:, None]),
            tl.load(sfb + (columns % n)[:, None] * (k // 32) + blocks[None, :]),
            "e2m1",
            total,
        )
    inside = (rows < m)[:, None] & (columns < n)[None, :]
    tl.store(out + rows[:, None] * n + columns[None, :], total.to(tl.bfloat16), inside)


def microseconds(work: Callable[[], object]) -> float:
    """The median of 25 runs, each after clearing L2."""
    sweep = torch.zeros(1 << 27, device="cuda")
    clear = sweep.zero_ if "FPEMU_BENCH_DIRTY_L2" in os.environ else sweep.sum
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(25)]
    clear()  # the first launch of a kernel waits for the GPU
    work()
    torch.cuda._sleep(50_000_000)  # cycles in which Python gets ahead, so its time does not count
    for start, end in events:
        clear()
        start.record()
        work()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(1000 * float(start.elapsed_time(end)) for start, end in events)


def operand(rows: int, k: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Random codes and scales, and their values."""
    codes = torch.randint(0, 256, (rows, k // 2), device="cuda")
    scales = torch.randint(125, 128, (rows, k // 32), device="cuda")
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device="cuda")
    elements = torch.cat([sizes, -sizes])[torch.stack([codes & 15, codes >> 4], -1).flatten(1)]
    values = elements * torch.exp2(scales - 127.0).repeat_interleave(32, 1)
    return codes.byte(), scales.byte(), values


def main() -> None:
    for m, n, k in MXFP4_SHAPES:
        a, sfa, a_values = operand(m, k)
        b, sfb, b_values = operand(n, k)
        times = {}
        for config in CONFIGS:
            *tile, warps, stages = config
            out = torch.zeros(m, n, dtype=torch.bfloat16, device="cuda")
            kernel = matmul[triton.cdiv(m, tile[0]), triton.cdiv(n, tile[1])]
            arguments = a, sfa, b, sfb, out, m, n, k, *tile
            work = partial(kernel, *arguments, num_warps=warps, num_stages=stages)
            times[config] = microseconds(work)
            torch.testing.assert_close(out, (a_values @ b_values.T).bfloat16())
        best = min(times, key=times.__getitem__)
        print(f"{m}x{n}x{k}: {times[best]:.1f} us with {best}")


if __name__ == "__main__":
    main()
