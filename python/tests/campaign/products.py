"""Operands in the usual formats, from the usual kinds of data."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from plain import BF16, E2M1, E4M3, unpack

import fpemu

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = """Four bits hold sixteen values, so a block of weights shares one scale. A kernel reads
the codes and the scales, multiplies them in a matrix unit, and adds 7,168 products for each output.
def check(out, a, b): assert abs(out - a @ b.T).max() < 1e-2  # is that enough? Nobody knew!
On Tuesday the ferry left Bergen at nine, and by noon the rain had turned to snow over the fjord."""
DTYPES = {"f32": np.float32, "f16": np.float16, "bf16": BF16}


@dataclass(frozen=True)
class Operand:
    codes: np.ndarray
    """One to an element."""
    scales: np.ndarray | None = None
    factor: np.ndarray | None = None
    """The per-tensor or per-row scale, as a column."""

    def values(self):
        if self.scales is None:
            return self.codes.astype(np.float32)
        block = self.codes.shape[1] // self.scales.shape[1]
        return np.float32(E2M1[self.codes] * np.repeat(self.scales.astype(float), block, 1))

    def dequantized(self):
        return self.values() if self.factor is None else self.values() * self.factor

    def along(self, k):
        """With these elements of K, which are whole blocks."""
        if self.scales is None:
            return replace(self, codes=self.codes[:, k])
        block = self.codes.shape[1] // self.scales.shape[1]
        return replace(self, codes=self.codes[:, k], scales=self.scales[:, k[::block] // block])

    def zeroed(self, where):
        codes = self.codes.copy()
        codes[where] = 0
        return replace(self, codes=codes)

    def tensors(self, name):
        if self.scales is None:
            return {name: self.codes}
        return {name: self.codes[:, ::2] | self.codes[:, 1::2] << 4, f"sf{name}": self.scales}


@dataclass(frozen=True)
class Product:
    title: str
    format: str
    a: Operand
    bs: tuple[Operand, ...]
    """One, or the gate's and up's."""
    bias: np.ndarray | None
    out: str

    @property
    def k(self):
        return self.a.codes.shape[1]

    def alpha(self, b):
        if self.a.factor is None and b.factor is None:
            return None
        one = np.ones((1, 1), np.float32)
        return (one if self.a.factor is None else self.a.factor) * (
            one if b.factor is None else b.factor.T
        )

    def case(self):
        case = {**self.a.tensors("a"), "bias": self.bias}
        for digit, b in zip(["1", "2"] if len(self.bs) == 2 else [""], self.bs, strict=True):
            case |= {**b.tensors(f"b{digit}"), f"alpha{digit}": self.alpha(b)}
        return case


@cache
def model_layers():
    """The input and the weight of each linear layer, as the model reads a few sentences."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    layers = []

    def keep(layer, inputs, _):
        layers.append((inputs[0][0].numpy(), layer.weight.detach().numpy()))

    for layer in model.model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(keep)
    with torch.no_grad():
        model(**transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt"))
    return layers


def draw_data(random, kind, m, n, k, count):
    """The activations, and `count` matrices of weights."""
    if kind == "model":
        x, w = model_layers()[random.integers(len(model_layers()))]
        first = random.integers(len(x) - min(m, len(x)) + 1)
        return x[first : first + m], [w[random.permutation(len(w))[:n]] for _ in range(count)]

    def matrix(rows):
        if kind == "uniform":
            return random.random((rows, k), np.float32)
        if kind == "constant":
            return np.full((rows, k), random.choice([1, 1, 0.5, 0.1, 0.3, 3]), np.float32)
        x = random.standard_normal((rows, k), np.float32)
        return x * np.where(random.random(x.shape) < 0.01, 30, 1) if kind == "outliers" else x

    x = matrix(m)
    if kind == "repeated":
        x[random.integers(max(1, m // 4)) :] = x[-1]
    size = random.choice([1, 0.02])
    return np.float32(x), [np.float32(matrix(n) * size) for _ in range(count)]


def quantized(x, format):
    if format in DTYPES:
        return Operand(x.astype(DTYPES[format]))
    if format in ("nvfp4", "mxfp4"):
        q = fpemu.quantize(x, "nv_modelopt" if format == "nvfp4" else "mx_aiter_even")
        factor = np.full((1, 1), q.multiplier, np.float32) if format == "nvfp4" else None
        return Operand(unpack(q.codes), q.scales, factor)
    if format == "e4m3_plain":
        return Operand(np.clip(x, -448, 448).astype(E4M3))
    factor = np.abs(x).max(1 if format == "e4m3_rows" else None, keepdims=True) / np.float32(448)
    return Operand((x / factor).astype(E4M3), None, factor)


def draw_product(random, with_model):
    def pick(*choices):
        return choices[random.integers(len(choices))]

    kinds = ["gaussian", "gaussian", "outliers", "uniform", "uniform", "constant", "repeated"]
    kind = pick(*kinds, *["model"] * 3 * with_model)
    format = pick(
        *["nvfp4"] * 3, "mxfp4", "w4a16", "e4m3", "e4m3_plain", "e4m3_rows", "f16", "bf16", "f32"
    )
    m, n = pick(1, 4, 16, 33, 64), pick(32, 48, 64, 128)
    k = pick(*[64, 128, 256, 512] * 4, *[1024] * 6, 2080, 2080, 4096, 4096, 4096, 16384)
    if k > 4096:
        m, n = min(m, 33), min(n, 48)
    x, ws = draw_data(random, kind, m, n, k, pick(1, 1, 1, 1, 1, 2))
    out = pick("f32", "bf16", "bf16", "f16")
    right = [x @ w.T for w in ws]
    if out == "f16" and not 0.01 < np.abs(np.prod(right, 0)).max() < 20000:
        out = "bf16"
    half = "f16" if out == "f16" else "bf16"
    a = quantized(x, half if format == "w4a16" else format)
    bs = tuple(quantized(w, "nvfp4" if format == "w4a16" else format) for w in ws)
    bias = None
    if len(ws) == 1 and random.random() < 0.3:
        bias = (random.standard_normal(len(ws[0])) * 0.3 * np.abs(right).mean()).astype(DTYPES[out])
    shape = f"{len(x)}x{len(ws[0])}x{x.shape[1]}"
    extra = " dual" * (len(ws) - 1) + " with bias" * (bias is not None)
    return Product(f"{kind} {format} {shape}{extra} to {out}", format, a, bs, bias, out)
