"""GEMMs and quantizers with one index fault each."""

from dataclasses import dataclass

import numpy as np
from plain import BF16, E2M1, E4M3, E8M0, unpack

from .faults import Buffer, Fault, draw_fault, draw_region, pick, read, write

# The element's kind and its largest value, the block, and the scale's dtype.
FORMATS = {
    "nvfp4": ("fp4", 6, 16, E4M3),
    "mxfp4": ("fp4", 6, 32, E8M0),
    "mxfp8": ("fp8", 448, 32, E8M0),
    "fp8": ("fp8", 448, 128, np.float32),
}


@dataclass
class Planted:
    case: dict
    tensor: str
    buffer: Buffer
    fault: Fault
    struck: np.ndarray  # which of the tensor's items the fault strikes
    region: str
    title: str
    writes: bool = False
    reads_zeros: bool = False  # most of the scales that the fault changes come from padding


def quantize(x, name):
    """Codes and scales. NVFP4's global scale is 1, and MX scales are rounded up."""
    kind, largest, block, dtype = FORMATS[name]
    scales = np.abs(x).reshape(*x.shape[:-1], -1, block).max(-1) / np.float32(largest)
    scales = (2 ** np.ceil(np.log2(scales)) if dtype == E8M0 else scales).astype(dtype)
    y = np.clip(x / np.repeat(scales.astype(np.float32), block, -1), -largest, largest)
    if kind == "fp8":
        return y.astype(E4M3), scales
    middles = (E2M1[:7] + E2M1[1:8]) / 2
    low, high = (np.searchsorted(middles, np.abs(y), side) for side in ("left", "right"))
    codes = (np.where(low % 2 == 0, low, high) + 8 * np.signbit(y)).astype(np.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4, scales


def values(codes, scales):
    x = E2M1[unpack(codes)] if codes.dtype == np.uint8 else codes.astype(np.float64)
    if scales is None:
        return x
    return x * np.repeat(scales.astype(np.float64), x.shape[-1] // scales.shape[-1], -1)


def source(random, *shape):
    """Gaussian rows of different sizes, at times with outliers."""
    x = random.standard_normal(shape) * 2 ** random.uniform(-1, 1, (*shape[:-1], 1))
    if random.random() < 0.3:
        x *= np.where(random.random(shape) < 0.01, 12, 1)
    return x.astype(BF16).astype(np.float32)


def gemm(random):
    name = pick(random, "nvfp4", "nvfp4", "mxfp4", "mxfp8", "fp8")
    batch = pick(random, 1, 1, 1, 2, 3)
    m, n = pick(random, 1, 8, 24, 64, 100, 128, 200), pick(random, 64, 96, 128, 192, 256, 320)
    k = pick(random, 256, 384, 512, 768, 1024)
    tiled = name != "fp8" and random.random() < 0.5
    items = {}
    for side, rows in (("a", m), ("b", n)):
        items[side], items["sf" + side] = quantize(source(random, batch, rows, k), name)
    if name != "fp8" and random.random() < 0.2:
        items["a"] = source(random, batch, m, k).astype(BF16)
        del items["sfa"]
    buffers = {
        tensor: (Buffer.blocked if tiled and tensor[0] == "s" else Buffer.linear)(*x.shape)
        for tensor, x in items.items()
    }
    case = dict(items)
    for tensor in [tensor for tensor in items if tiled and tensor[0] == "s"]:
        case[tensor] = buffers[tensor].lay(items[tensor])
        case[tensor + "_layout"] = "blocked_128x4"
    case |= {"b_format": name} if name == "mxfp4" else {}
    case |= {"a_format": name} if name == "mxfp4" and "sfa" in items else {}
    dtype = pick(random, BF16, BF16, np.float32)

    def product(x):
        with np.errstate(all="ignore"):
            out = values(x["a"], x.get("sfa")) @ values(x["b"], x["sfb"]).swapaxes(1, 2)
            return out.astype(np.float32).astype(dtype)

    tensor = pick(random, *items, "out")
    buffer = buffers.get(tensor, Buffer.linear(batch, m, n))
    fault = draw_fault(random, buffer)
    axes = {"batch": (batch, 1), "m": (m, pick(random, 8, 32)), "n": (n, pick(random, 8, 32))}
    axes |= {} if tensor == "out" else {"k": (k, max(FORMATS[name][2], pick(random, 32, 64)))}
    masks, region = draw_region(random, axes)
    outputs = masks["batch"][:, None, None] & masks["m"][:, None] & masks["n"]
    index = buffer.indices()
    reads_zeros = False
    if tensor == "out":
        struck = outputs
        addresses = np.where(struck, fault.address(index), buffer.address(index))
        out = write(random, np.zeros(buffer.size, dtype), addresses, product(items))
    else:
        rows = masks["m" if tensor[-1] == "a" else "n"]
        columns = masks["k"][:: k // buffer.shape[2]]
        struck = masks["batch"][:, None, None] & rows[:, None] & columns
        addresses = np.where(struck, fault.address(index), buffer.address(index))
        misread = read(random, buffer.lay(items[tensor]), addresses)
        zeros = misread.view(np.uint8) == 0
        reads_zeros = (
            tiled and tensor[0] == "s" and zeros.sum() * 2 >= np.sum(misread != items[tensor])
        )
        out = np.where(outputs, product(items | {tensor: misread}), product(items))
    case["out"] = out.reshape(batch, m, n)
    title = f"{name} {batch}x{m}x{n}x{k}{' tiled' * tiled} {np.dtype(dtype).name}"
    return Planted(case, tensor, buffer, fault, struck, region, title, tensor == "out", reads_zeros)


def quantizer(random):
    name = pick(random, *FORMATS)
    rows, k = pick(random, 24, 64, 100, 128, 256), pick(random, 256, 384, 512, 1024)
    x = source(random, 1, rows, k)
    items = dict(zip(("x_codes", "x_scale"), quantize(x, name), strict=True))
    tiled = name != "fp8" and random.random() < 0.5
    buffers = {"x_codes": Buffer.linear(*items["x_codes"].shape)}
    buffers["x_scale"] = (Buffer.blocked if tiled else Buffer.linear)(*items["x_scale"].shape)
    tensor = pick(random, *items)
    buffer = buffers[tensor]
    fault = draw_fault(random, buffer)
    axes = {"rows": (rows, pick(random, 8, 32)), "k": (k, max(FORMATS[name][2], 64))}
    masks, region = draw_region(random, axes)
    struck = (masks["rows"][:, None] & masks["k"][:: k // buffer.shape[2]])[None]
    index = buffer.indices()
    addresses = np.where(struck, fault.address(index), buffer.address(index))
    stored = {own: buffers[own].lay(items[own]) for own in items}
    stored[tensor] = write(random, np.zeros_like(stored[tensor]), addresses, items[tensor])
    case = {"x": x[0].astype(BF16), "x_codes": stored["x_codes"].reshape(rows, -1)}
    case |= {"x_scale": stored["x_scale"] if tiled else stored["x_scale"].reshape(rows, -1)}
    case |= {"a_layout": "linear", "sfa_layout": "blocked_128x4" if tiled else "linear"}
    title = f"{name} quantizer {rows}x{k}{' tiled' * tiled}"
    return Planted(case, tensor, buffer, fault, struck, region, title, True)


def plant(seed):
    random = np.random.default_rng(seed)
    return pick(random, gemm, gemm, gemm, gemm, quantizer)(random)
