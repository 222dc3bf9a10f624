"""The simulator's speed with all checks on, beside `fpemu.emulate` and Triton's interpreter."""

import os
import runpy
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import fpemu

ROOT = Path(__file__).parents[2]
KERNELS = runpy.run_path(str(ROOT / "python/tests/simulated_kernels.py"))


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    """The best of three runs, which leaves out the compiling."""
    seconds = []
    for _ in range(3):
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


def f16_case() -> tuple[dict[str, Any], Callable[[], Any]]:
    case = fpemu.generate(1024, 1024, 1024, a_format="f16", arrays="torch")
    return case, partial(KERNELS["pointer_gemm"], case["a"], case["b"], 128, 32)


def f16() -> None:
    case, gemm = f16_case()
    with fpemu.simulating("l4"):
        own, out = timed(gemm)
    fpemu.assert_gemm(out, **case, unit="l4", require="bit-exact")
    peer = subprocess.check_output(
        [sys.executable, __file__, "interpret"], env=os.environ | {"TRITON_INTERPRET": "1"}
    )
    ratio = float(peer) / own
    print(f"f16, 1024x1024x1024, l4: {own:.2f} s, {ratio:.1f} times the interpreter's speed")


def scalar() -> None:
    x, out = torch.randn(4096, 2048), torch.empty(4096, 1024)
    with fpemu.simulating("h100") as run:
        own, _ = timed(partial(KERNELS["swiglu"][(len(x),)], x, out, 1024))
    assert fpemu.verify(out, x=x, op="gate").verdict == "bit-exact"
    rate = run.instructions / len(run.launches) / own / len(os.sched_getaffinity(0))
    print(
        f"SwiGLU, 4096x2048, h100: {rate / 1e6:.1f} million warp instructions a second on each core"
    )


if sys.argv[1:] == ["interpret"]:
    print(timed(f16_case()[1])[0])
else:
    nvfp4("b200")
    nvfp4("sm120")
    f16()
    scalar()
