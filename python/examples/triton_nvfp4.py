"""A Triton NVFP4 kernel for Blackwell, simulated and verified with no GPU."""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import fpemu

TILE, DEPTH = 128, 256


@triton.jit  # type: ignore[untyped-decorator]
def _scales(tiles: tl.tensor, band: tl.tensor, step: tl.tensor) -> tl.tensor:
    """The 128 x 16 scales of one step, from four tiles of the layout blocked_128x4."""
    stored = tiles.load([band, 4 * step, 0, 0]).reshape(4, 32, 4, 4)
    return stored.trans(2, 1, 0, 3).reshape(128, 16)


@triton.jit  # type: ignore[untyped-decorator]
def nvfp4_kernel(
    a: tl.tensor, b: tl.tensor, sfa: tl.tensor, sfb: tl.tensor, out: tl.tensor, steps: tl.tensor
) -> None:
    row, column = tl.program_id(0), tl.program_id(1)
    total = tl.zeros((128, 128), tl.float32)
    for step in range(steps):
        x, y = a.load([128 * row, 128 * step]), b.load([128 * column, 128 * step])
        of_x, of_y = _scales(sfa, row, step), _scales(sfb, column, step)
        total = tl.dot_scaled(x, of_x, "e2m1", y.T, of_y, "e2m1", total)
    out.store([128 * row, 128 * column], total.to(out.dtype))


def nvfp4_gemm(a: Any, b: Any, sfa: Any, sfb: Any, dtype: Any = torch.bfloat16) -> Any:
    """The scales must be in the layout blocked_128x4, and K a multiple of 256."""
    m, n, k = len(a), len(b), 2 * a.shape[1]
    out = torch.empty(m, n, dtype=dtype)
    data = [TensorDescriptor.from_tensor(x.view(torch.uint8), [TILE, DEPTH // 2]) for x in (a, b)]
    scales = [
        TensorDescriptor.from_tensor(x.view(-1, k // 64, 2, 256), [1, 4, 2, 256])
        for x in (sfa, sfb)
    ]
    grid = triton.cdiv(m, TILE), triton.cdiv(n, TILE)
    nvfp4_kernel[grid](
        *data, *scales, TensorDescriptor.from_tensor(out, [TILE, TILE]), k // DEPTH, num_stages=2
    )
    return out


def main() -> None:
    case = fpemu.generate(256, 256, 1024, profile="outliers", arrays="torch")
    a, b, sfa, sfb = (case[name] for name in ("a", "b", "sfa", "sfb"))
    tiled = [fpemu.relayout(scales, to="blocked_128x4") for scales in (sfa, sfb)]
    with fpemu.simulating("b200") as run:
        wrong = nvfp4_gemm(a, b, tiled[0], sfb)  # the bug: B's scales go in as they are
        right = nvfp4_gemm(a, b, *tiled)
    print(run)
    print(fpemu.verify(wrong, **case))
    print(fpemu.assert_gemm(right, **case, unit="b200", require="bit-exact"))


if __name__ == "__main__":
    main()
