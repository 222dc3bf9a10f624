"""Has `torch.compile` launch its kernels through Triton's driver, which simulates them."""

import importlib
from typing import Any


def install() -> None:
    config: Any = importlib.import_module("torch._inductor.config")
    config.use_static_cuda_launcher = False
    config.compile_threads = 1
    # Nothing is timed, so every configuration takes as long, and the first one wins.
    benchmarker = importlib.import_module("torch._inductor.runtime.benchmarking").benchmarker
    benchmarker.benchmark_gpu = lambda *_arguments, **_keywords: 1.0
