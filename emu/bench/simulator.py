"""The simulator's speed with all checks on, beside `fpemu.emulate` and Triton's interpreter.

usage: simulator.py [MATMUL.py]
MATMUL.py is an entry for GPU MODE's matmul_v2 leaderboard. The default is a kernel of our own.
"""

import os
import runpy
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

import fpemu

ROOT = Path(__file__).parents[2]
KERNELS = runpy.run_path(str(ROOT / "python/tests/simulated_kernels.py"))


def timed(call: Callable[[], Any], runs: int = 7) -> tuple[float, Any]:
    """The best of several runs, which leaves out the compiling."""
    seconds = []
    for _ in range(runs):
        start = time.perf_counter()
        result = call()
        seconds.append(time.perf_counter() - start)
    return min(seconds), result


def nvfp4(card: str) -> None:
    gemm = runpy.run_path(str(ROOT / "python/examples/triton_nvfp4.py"))["nvfp4_gemm"]
    case = fpemu.generate(1024, 2048, 7168, arrays="torch")
    tiled = [fpemu.relayout(case[name], "blocked_128x4") for name in ("sfa", "sfb")]
    with fpemu.simulating(card):
        own, out = timed(partial(gemm, case["a"], case["b"], *tiled))
    peer, expected = timed(partial(fpemu.emulate, **case, unit=card, out_dtype="bf16"))
    assert torch.equal(out, expected)
    print(f"TMA NVFP4, 1024x2048x7168, {card}: {own:.2f} s, {own / peer:.1f} times emulate's time")


def f16_case(entry: list[str]) -> tuple[dict[str, Any], Callable[[], Any]]:
    if not entry:
        case = fpemu.generate(1024, 1024, 1024, a_format="f16", arrays="torch")
        return case, partial(KERNELS["pointer_gemm"], case["a"], case["b"], 128, 32)
    sys.modules["task"] = SimpleNamespace(input_t=Any, output_t=Any)  # type: ignore[assignment]
    case = fpemu.generate(2048, 3072, 2048, a_format="f16", arrays="torch")
    tensors = case["a"], case["b"].T.contiguous(), torch.empty(2048, 3072, dtype=torch.float16)
    return case, partial(runpy.run_path(entry[0])["custom_kernel"], tensors)


def f16(entry: list[str]) -> None:
    case, gemm = f16_case(entry)
    with fpemu.simulating("l4") as run:
        own, out = timed(gemm, 3)
    assert run.launches, "the entry launches no Triton kernel for this shape"
    fpemu.assert_gemm(out, **case, unit="l4", require="bit-exact")
    peer = subprocess.check_output(
        [sys.executable, __file__, *entry], env=os.environ | {"TRITON_INTERPRET": "1"}
    )
    shape = "x".join(map(str, (*out.shape, case["a"].shape[1])))
    print(f"f16, {shape}, l4: {own:.2f} s, {float(peer) / own:.1f} times the interpreter's speed")


def scalar() -> None:
    x, out = torch.randn(4096, 2048), torch.empty(4096, 1024)
    with fpemu.simulating("h100") as run:
        own, _ = timed(partial(KERNELS["swiglu"][(len(x),)], x, out, 1024))
    assert fpemu.verify(out, x=x, op="gate").verdict == "bit-exact"
    cores = int(os.environ.get("OMP_NUM_THREADS", len(os.sched_getaffinity(0))))
    rate = run.instructions / len(run.launches) / own / cores
    print(
        f"SwiGLU, 4096x2048, h100: {rate / 1e6:.1f} million warp instructions a second on each core"
    )


if os.environ.get("TRITON_INTERPRET") == "1":
    print(timed(f16_case(sys.argv[1:])[1], 1)[0])
else:
    nvfp4("b200")
    nvfp4("sm120")
    scalar()
    f16(sys.argv[1:])
