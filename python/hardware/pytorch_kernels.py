"""PyTorch's own kernels on random problems, each with the case that describes it."""

import math
import random
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

Case = dict[str, Any]
Kernel = tuple[Callable[[Any], Any], Case]
"""A function of the operand A, and the case, whose `a` is the A to give it."""

HALVES = [torch.float16, torch.bfloat16]


class Problem:
    def __init__(self, seed: int) -> None:
        self.draw = random.Random(seed)
        torch.manual_seed(seed)
        self.kind = self.draw.choice(["gaussian", "gaussian", "uniform", "outliers", "repeated"])
        step = self.draw.choice([16, 16, 64, 128])
        self.m, self.n, self.k = (
            math.ceil(math.exp(self.draw.uniform(math.log(least), math.log(most))) / unit) * unit
            for least, most, unit in ((1, 512, 1), (32, 1024, step), (64, 16384, step))
        )

    def __str__(self) -> str:
        return f"{self.kind} {self.m}x{self.n}x{self.k}"

    def matrix(self, *shape: int) -> Any:
        x = torch.rand(shape) if self.kind == "uniform" else torch.randn(shape)
        return x * torch.where(torch.rand(shape) < 0.01, 30, 1) if self.kind == "outliers" else x

    def operands(self, dtype: Any = torch.float32, *batch: int) -> tuple[Any, Any]:
        a = self.matrix(*batch, self.m, self.k)
        if self.kind == "repeated":
            a[..., self.m // 4 :, :] = a[..., -1:, :].clone()
        b = self.matrix(*batch, self.n, self.k) * self.draw.choice([1, 0.02])
        return a.to(dtype), b.to(dtype)

    def bias(self, dtype: Any) -> Any:
        return torch.randn(self.n).to(dtype) if self.draw.random() < 0.5 else None


def linear(problem: Problem) -> Kernel:
    a, b = problem.operands(problem.draw.choice([*HALVES, *HALVES, torch.float32]))
    bias = problem.bias(a.dtype)
    return lambda x: F.linear(x, b, bias), {"a": a, "b": b, "bias": bias}


def addmm(problem: Problem) -> Kernel:
    a, b = problem.operands(problem.draw.choice([*HALVES, torch.float32]))
    c = torch.randn(problem.m, problem.n).to(a.dtype)
    acc = c.float() if c.dtype == torch.bfloat16 else c
    return lambda x: torch.addmm(c, x, b.t()), {"a": a, "b": b, "acc": acc}


def bmm(problem: Problem) -> Kernel:
    a, b = problem.operands(problem.draw.choice(HALVES), 3)
    return lambda x: torch.bmm(x, b.mT), {"a": a, "b": b}


def scaled_mm(problem: Problem, axis: int | None) -> Kernel:
    def quantized(x: Any) -> tuple[Any, Any]:
        scale = (x.abs().max() if axis is None else x.abs().amax(axis, keepdim=True)) / 448
        return (x / scale).to(torch.float8_e4m3fn), scale

    (a, sfa), (b, sfb) = (quantized(x) for x in problem.operands())
    dtype = problem.draw.choice([torch.bfloat16, torch.float32] if axis is None else HALVES[1:])
    bias = None if dtype == torch.float32 else problem.bias(dtype)
    fast = problem.draw.random() < 0.5

    def kernel(x: Any) -> Any:
        return torch._scaled_mm(x, b.t(), sfa, sfb.t(), bias, out_dtype=dtype, use_fast_accum=fast)

    case = {"a": a, "b": b.t(), "sfa": sfa, "sfb": sfb.t(), "bias": bias}
    return kernel, case | {"like": "torch._scaled_mm"}


def tf32(problem: Problem) -> Kernel:
    a, b = problem.operands()

    def kernel(x: Any) -> Any:
        torch.set_float32_matmul_precision("high")
        out = x @ b.t()
        torch.set_float32_matmul_precision("highest")
        return out

    return kernel, {"a": a, "b": b}


def compiled(problem: Problem) -> Kernel:
    """Triton's matmul from Inductor's template, with a bias or as a SwiGLU."""
    dtype = problem.draw.choice(HALVES)
    (a, b), (_, up) = problem.operands(dtype), problem.operands(dtype)
    b, up, bias = b / 8, up / 8, problem.bias(dtype)
    dual = problem.draw.random() < 0.5 and problem.kind != "uniform"

    def layer(x: Any) -> Any:
        return F.silu(x @ b.t()) * (x @ up.t()) if dual else F.linear(x, b, bias)

    torch.compiler.reset()
    options = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON"}
    kernel = torch.compile(layer, options=options if problem.draw.random() < 0.25 else None)
    return kernel, {"a": a} | ({"b1": b, "b2": up} if dual else {"b": b, "bias": bias})


KERNELS: dict[str, Callable[[Problem], Kernel]] = {
    "linear": linear,
    "addmm": addmm,
    "bmm": bmm,
    "_scaled_mm, per tensor": lambda problem: scaled_mm(problem, None),
    "_scaled_mm, row-wise": lambda problem: scaled_mm(problem, 1),
    "TF32": tf32,
    "torch.compile": compiled,
}
