"""Triton and Gluon kernels for the simulator's tests."""

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell, hopper
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor
from triton.tools.tensor_descriptor import TensorDescriptor

# Triton 3.6 has it under the second name.
tma_load = getattr(hopper.tma, "async_load", hopper.tma.async_copy_global_to_shared)


@triton.jit
def copy(x, out, n, masks_load: tl.constexpr = True, masks_store: tl.constexpr = True):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    values = tl.load(x + at, (at < n) | (not masks_load))
    tl.store(out + at, values, (at < n) | (not masks_store))


@triton.jit
def _pointer_gemm(a, b, out, m, n, k, a_m, a_k, b_n, b_k, tile: tl.constexpr, depth: tl.constexpr):
    rows = tl.program_id(0) * tile + tl.arange(0, tile)[:, None]
    columns = tl.program_id(1) * tile + tl.arange(0, tile)[None, :]
    total = tl.zeros((tile, tile), tl.float32)
    for first in range(0, k, depth):
        ks = first + tl.arange(0, depth)
        x = tl.load(a + rows * a_m + ks[None, :] * a_k, (rows < m) & (ks[None, :] < k), 0.0)
        y = tl.load(b + ks[:, None] * b_k + columns * b_n, (ks[:, None] < k) & (columns < n), 0.0)
        total = tl.dot(x, y, total)
    tl.store(out + rows * n + columns, total, (rows < m) & (columns < n))


def pointer_gemm(a, b, tile=64, depth=64, **options):
    (m, k), n = a.shape, len(b)
    out = torch.empty(m, n)
    grid = triton.cdiv(m, tile), triton.cdiv(n, tile)
    _pointer_gemm[grid](a, b, out, m, n, k, *a.stride(), *b.stride(), tile, depth, **options)
    return out


@triton.jit
def _descriptor_gemm(a, b, out, m, n, k, specializes: tl.constexpr):
    """Persistent, and with a descriptor that is made on the device."""
    tiles = tl.make_tensor_descriptor(out, [m, n], [n, 1], [128, 128])
    across = tl.cdiv(n, 128)
    count = tl.cdiv(m, 128) * across
    for tile in tl.range(tl.program_id(0), count, 2, flatten=True, warp_specialize=specializes):
        row, column = tile // across * 128, tile % across * 128
        total = tl.zeros((128, 128), tl.float32)
        for first in range(0, k, 64):
            total = tl.dot(a.load([row, first]), b.load([column, first]).T, total)
        tiles.store([row, column], total.to(tl.float16))


def descriptor_gemm(a, b, specializes=False, **options):
    out = torch.empty(len(a), len(b), dtype=torch.float16)
    tiles = [TensorDescriptor.from_tensor(x, [128, 64]) for x in (a, b)]
    _descriptor_gemm[(2,)](
        *tiles, out, *out.shape, a.shape[1], specializes, num_stages=2, **options
    )
    return out


@triton.jit
def _scaled_gemm(a, b, sfa, sfb, out, k: tl.constexpr, of_a: tl.constexpr, of_b: tl.constexpr):
    pack_a: tl.constexpr = 1 + (of_a == "e2m1")
    pack_b: tl.constexpr = 1 + (of_b == "e2m1")
    lines = tl.arange(0, 128)[:, None]
    total = tl.zeros((128, 128), tl.float32)
    for step in range(k // 128):
        x = tl.load(a + (lines * k + step * 128) // pack_a + tl.arange(0, 128 // pack_a))
        y = tl.load(b + (lines * k + step * 128) // pack_b + tl.arange(0, 128 // pack_b))
        at = lines * (k // 32) + step * 4 + tl.arange(0, 4)
        total = tl.dot_scaled(x, tl.load(sfa + at), of_a, y.T, tl.load(sfb + at), of_b, total)
    tl.store(out + lines * 128 + tl.arange(0, 128), total)


def scaled_gemm(a, b, sfa, sfb):
    """128 x 128 outputs of MX operands."""
    out = torch.empty(128, 128)
    kinds = ["e4m3" if x.dtype == torch.float8_e4m3fn else "e2m1" for x in (a, b)]
    a, b = (x if x.dtype == torch.float8_e4m3fn else x.view(torch.uint8) for x in (a, b))
    _scaled_gemm[(1,)](
        a, b, sfa.view(torch.uint8), sfb.view(torch.uint8), out, 32 * sfa.shape[1], *kinds
    )
    return out


@triton.jit
def swiglu(x, out, n: tl.constexpr):
    at = tl.program_id(0) * 2 * n + tl.arange(0, n)
    gate, up = tl.load(x + at).to(tl.float32), tl.load(x + at + n).to(tl.float32)
    tl.store(out + tl.program_id(0) * n + tl.arange(0, n), gate / (1 + tl.exp(-gate)) * up)


@triton.jit
def ranks(x, totals, ordered, counts, n: tl.constexpr):
    values = tl.load(x + tl.program_id(0) * n + tl.arange(0, n))
    tl.store(totals + tl.program_id(0) * n + tl.arange(0, n), tl.cumsum(values))
    tl.store(ordered + tl.program_id(0) * n + tl.arange(0, n), tl.sort(values))
    tl.atomic_add(counts + values, 1)


@gluon.jit
def _staged_product(a, b, out, on_blackwell: gl.constexpr, bug: gl.constexpr):
    x = gl.allocate_shared_memory(a.dtype, a.block_type.shape, a.layout)
    y = gl.allocate_shared_memory(b.dtype, b.block_type.shape, b.layout)
    loaded = gl.allocate_shared_memory(gl.int64, [1], hopper.mbarrier.MBarrierLayout())
    done = gl.allocate_shared_memory(gl.int64, [1], hopper.mbarrier.MBarrierLayout())
    hopper.mbarrier.init(loaded, count=1)
    hopper.mbarrier.init(done, count=1)
    if on_blackwell:
        sums = blackwell.allocate_tensor_memory(
            gl.float32, [128, 64], blackwell.TensorMemoryLayout([128, 64], col_stride=1)
        )
    else:
        sums = gl.zeros(
            [128, 64], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
        )
        sums = hopper.warpgroup_mma_init(sums)
    size: gl.constexpr = a.block_type.nbytes + b.block_type.nbytes
    for step in gl.static_range(2):
        hopper.mbarrier.expect(loaded, size + 16 * (bug == "expects too much"))
        tma_load(a, [0, 64 * step], loaded, x)  # loads
        tma_load(b, [0, 64 * step], loaded, y)
        if bug != "no wait for the loads":
            hopper.mbarrier.wait(loaded, step * (bug != "a stale phase"))  # waits
        if on_blackwell:
            adds = step > 0 or bug == "never cleared"
            blackwell.tcgen05_mma(x, y.permute((1, 0)), sums, use_acc=adds)  # multiplies
            blackwell.tcgen05_commit(done)
            if (bug != "reloads too early" or step == 1) and (
                bug != "reads too early" or step == 0
            ):
                hopper.mbarrier.wait(done, step)
        else:
            sums = hopper.warpgroup_mma(x, y.permute((1, 0)), sums, is_async=True)  # multiplies
            if bug != "reloads too early" or step == 1:
                sums = hopper.warpgroup_mma_wait(0, deps=[sums])
    total = sums
    if on_blackwell:
        total = sums.load(gl.BlockedLayout([1, 64], [32, 1], [4, 1], [0, 1]))  # reads
    rows = gl.arange(0, 128, gl.SliceLayout(1, total.type.layout))[:, None]
    columns = gl.arange(0, 64, gl.SliceLayout(0, total.type.layout))[None, :]
    gl.store(out + rows * 64 + columns, total)  # stores


def staged_product(a, b, on_blackwell, bug=""):
    """128 x 64 x 128 in f16, in two steps through one buffer, with every wait written out."""
    out = torch.empty(128, 64)
    shapes = [[128, 64], [64, 64]]
    tiles = [
        GluonDescriptor.from_tensor(
            x, shape, gl.NVMMASharedLayout.get_default_for(shape, gl.float16)
        )
        for x, shape in zip((a, b), shapes, strict=True)
    ]
    _staged_product[(1,)](*tiles, out, on_blackwell, bug)
    return out
