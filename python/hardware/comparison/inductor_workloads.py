"""Functions for which torch.compile writes the Triton kernels."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
import triton
from torch.nn import functional

from .tensors import FP8, Tensors, device


def compiled(function: Callable[..., Any], *arguments: Any, **settings: Any) -> Any:
    """In the simulator, Inductor writes Triton for CPU tensors, and compiles it for the card."""
    from torch._inductor import config
    from torch._inductor.runtime import triton_helpers, triton_heuristics

    # Its static launcher, and kernels that it has cached, would go around Triton's driver.
    settings |= {"use_static_cuda_launcher": False, "fx_graph_cache": False, "compile_threads": 1}
    settings |= {"cpu_backend": "triton", "triton.autotune_pointwise": False}
    target = triton.runtime.driver.active.get_current_target()
    with ExitStack() as stack:
        stack.enter_context(config.patch(settings))
        if device().type == "cpu":
            stack.enter_context(patch.object(triton_heuristics, "GPUTarget", lambda *_: target))
            stack.enter_context(patch.object(triton_helpers, "set_driver_to_cpu", lambda: None))
        torch.compiler.reset()
        return torch.compile(function, fullgraph=True, dynamic=False)(*arguments)


def _norms(x: Any, y: Any, weight: Any) -> Any:
    layer = functional.layer_norm(x, weight.shape, weight, weight)
    return layer, functional.rms_norm(y + 1, y.shape[1:]), x.var(0)


def _activations(x: Any) -> Any:
    own = functional
    return own.gelu(x), own.gelu(x, approximate="tanh"), own.silu(x), own.mish(x), own.elu(x)


def _special_functions(x: Any) -> Any:
    size = x.abs() + 0.1
    return x.sin(), (1e4 * x).cos(), x.atan(), size.log(), size**x, size.lgamma(), x % size


def _in_f64(x: Any) -> Any:
    return (x.exp() / (x * x + 1).sqrt()).sum(1)


def _losses(logits: Any, labels: Any) -> Any:
    return logits.softmax(1), functional.cross_entropy(logits, labels, reduction="none")


def _scans(x: Any) -> Any:
    return x.cumsum(1), x.argmax(0), x.sort(dim=1, stable=True).values


def _quantizer(x: Any) -> Any:
    blocks = x.float().unflatten(1, (-1, 32))
    scales = blocks.abs().amax(2, keepdim=True).clamp(min=1e-12) / 448
    return (blocks / scales).to(FP8), scales, (x * 20).round().clamp(-128, 127).to(torch.int8)


def _adam(weight: Any, gradient: Any, mean: Any, square: Any) -> Any:
    mean, square = mean.lerp(gradient, 0.1), square.abs() * 0.999 + gradient * gradient * 0.001
    return weight * 0.99 - 1e-3 * (mean / 0.271) / ((square / 0.003).sqrt() + 1e-8), mean, square


def _embedding(table: Any, tokens: Any, angles: Any) -> Any:
    even, odd = functional.embedding(tokens, table).chunk(2, 1)
    return torch.cat([even * angles.cos() - odd * angles.sin(), odd * angles.cos() + even], 1)


def _images(x: Any) -> Any:
    larger = functional.interpolate(x, scale_factor=1.5, mode="bilinear")
    return larger, functional.avg_pool2d(x, 3, 2), functional.group_norm(x, 2)


CASES: dict[str, tuple[Callable[..., Any], Callable[[Tensors], tuple[Any, ...]]]] = {
    "norms": (_norms, lambda t: (t.floats(24, 1500), t.bf16(30, 384), t.floats(1500))),
    "activations": (_activations, lambda t: (t.floats(5000),)),
    "special_functions": (_special_functions, lambda t: (t.floats(5000),)),
    "in_f64": (_in_f64, lambda t: (t.floats(20, 200).double(),)),
    "losses": (_losses, lambda t: (t.floats(12, 3000), t.whole(0, 3000, 12).long())),
    "scans": (_scans, lambda t: (t.floats(20, 200),)),
    "quantizer": (_quantizer, lambda t: (t.bf16(40, 256),)),
    "adam": (_adam, lambda t: tuple(t.floats(5000) for _ in range(4))),
    "embedding": (
        _embedding,
        lambda t: (t.floats(50, 128), t.whole(0, 50, 30).long(), t.floats(30, 64)),
    ),
    "images": (_images, lambda t: (t.floats(2, 4, 20, 20),)),
}
"""Functions, with makers of their arguments."""


def _workload(name: str) -> Callable[[Tensors], Any]:
    def run(t: Tensors) -> Any:
        function, arguments = CASES[name]
        return compiled(function, *arguments(t))

    run.__name__ = name
    return run


def matmul_template(t: Tensors) -> None:
    settings = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "TRITON"}
    settings |= {"test_configs.max_mm_configs": 2}
    arguments = t.bf16(100, 256), t.bf16(256, 136), t.bf16(136)
    compiled(lambda a, b, bias: functional.gelu(a @ b + bias), *arguments, **settings)


def flex_attention(t: Tensors) -> None:
    from torch.nn.attention.flex_attention import flex_attention as attend

    def with_distances(q: Any, k: Any, v: Any) -> Any:
        return attend(q, k, v, lambda score, _b, _h, i, j: score - (i - j).abs() / 16)

    compiled(with_distances, *(t.f16(1, 2, 200, 64) for _ in range(3)))


WORKLOADS = [_workload(name) for name in CASES]
ONLY_FOR_CUDA_TENSORS = [flex_attention, matmul_template]
"""Inductor has these templates for no other device. Their recorded launches replay anywhere."""
