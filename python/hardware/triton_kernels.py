"""Two plain Triton kernels, the second with bugs that can be switched on."""

import torch
import triton
import triton.language as tl

# M, N and K of the MXFP4 leaderboard.
MXFP4_SHAPES = [
    (4, 2880, 512),
    (16, 2112, 7168),
    (32, 4096, 512),
    (32, 2880, 512),
    (64, 7168, 2048),
    (256, 3072, 1536),
]

# Each planted bug, and the cause that fpemu should name.
BUGS = {
    "B's nibbles swapped": "nibble-order",
    "last tile of K dropped": "k-range",
    "swizzled scales of B read as linear": "scale-layout",
    "divides by alpha": "global-scale",
    "grid rounded down": "unwritten",
    "output truncated": "output-rounding",
    "scale bias of 126": "power-of-two",
}


@triton.jit  # type: ignore[untyped-decorator]
def _matmul(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    tile: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * tile + tl.arange(0, tile)[:, None]
    columns = tl.program_id(1) * tile + tl.arange(0, tile)[None, :]
    total = tl.zeros((tile, tile), tl.float32)
    for first in range(0, k, 32):
        ks = first + tl.arange(0, 32)
        x = tl.load(a + rows * k + ks[None, :], (rows < m) & (ks[None, :] < k), 0.0)
        y = tl.load(b + ks[:, None] * n + columns, (ks[:, None] < k) & (columns < n), 0.0)
        total = tl.dot(x, y, total)
    tl.store(out + rows * n + columns, total.to(tl.float16), (rows < m) & (columns < n))


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    (m, k), n = a.shape, b.shape[1]
    out = a.new_empty(m, n)
    _matmul[triton.cdiv(m, 128), triton.cdiv(n, 128)](a, b, out, m, n, k, 128)
    return out


@triton.jit  # type: ignore[untyped-decorator]
def _scaled(
    a: tl.tensor,
    sfa: tl.tensor,
    b: tl.tensor,
    sfb: tl.tensor,
    out: tl.tensor,
    alpha: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    swizzled: tl.constexpr,
    bug: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]
    ns = tl.program_id(1) * 64 + tl.arange(0, 64)
    columns, b_rows = ns[None, :], ns[:, None]
    total = tl.zeros((64, 64), tl.float32)
    tiles = tl.cdiv(k, 128)
    if bug == "last tile of K dropped":
        tiles = k // 128
    for tile in range(tiles):
        items = tile * 64 + tl.arange(0, 64)
        blocks = tile * 4 + tl.arange(0, 4)[None, :]
        x = tl.load(a + rows * (k // 2) + items[None, :], (rows < m) & (items[None, :] < k // 2), 0)
        y = tl.load(b + items[:, None] * n + columns, (items[:, None] < k // 2) & (columns < n), 0)
        at = b_rows * (k // 32) + blocks
        if swizzled and bug != "swizzled scales of B read as linear":
            within = b_rows % 32 * 16 + b_rows // 32 % 4 * 4 + blocks % 4
            at = (b_rows // 128 * tl.cdiv(k, 128) + tile) * 512 + within
        sx = tl.load(sfa + rows * (k // 32) + blocks, (rows < m) & (blocks < k // 32), 127)
        sy = tl.load(sfb + at, (b_rows < n) & (blocks < k // 32), 127)
        if bug == "B's nibbles swapped":
            y = (y >> 4 | y << 4).to(tl.uint8)
        if bug == "scale bias of 126":
            sx = (sx + 1).to(tl.uint8)
        total = tl.dot_scaled(x, sx, "e2m1", y, sy, "e2m1", total)
    total = total / alpha if bug == "divides by alpha" else total * alpha
    if bug == "output truncated":
        total = (total.to(tl.int32, bitcast=True) >> 16 << 16).to(tl.float32, bitcast=True)
    tl.store(out + rows * n + columns, total.to(out.dtype.element_ty), (rows < m) & (columns < n))


def mxfp4_matmul(
    a: torch.Tensor,
    sfa: torch.Tensor,
    b: torch.Tensor,
    sfb: torch.Tensor,
    alpha: float = 1.0,
    dtype: torch.dtype = torch.bfloat16,
    bug: str = "",
) -> torch.Tensor:
    """Takes what tl.dot_scaled takes. A flat `sfb` is in the 128x4 layout."""
    m, n, k = a.shape[0], b.shape[1], 2 * a.shape[1]
    out = torch.zeros(m, n, dtype=dtype, device=a.device)
    grid = m // 64 if bug == "grid rounded down" else triton.cdiv(m, 64), triton.cdiv(n, 64)
    sfa, sfb = sfa.view(torch.uint8), sfb.view(torch.uint8)
    _scaled[grid](a, sfa, b, sfb, out, float(alpha), m, n, k, sfb.dim() == 1, bug)
    return out
