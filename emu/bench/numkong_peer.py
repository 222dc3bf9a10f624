"""Times `fpemu.emulate` on NVFP4 beside NumKong's products: `pip install . numkong`.

NumKong has no FP4 and no block scales. In bf16 it gets the same values, widened. In e2m3, its
nearest narrow type, it gets the elements without their scales. Its conversions and its packing of B
are not timed, and it adds in an order of its own.
"""

import argparse
import os
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numkong
import numpy as np
from numpy.typing import NDArray

import fpemu

THREADS = int(os.environ.get("OMP_NUM_THREADS", len(os.sched_getaffinity(0))))
ONE = 0x38  # in e4m3


def seconds(work: Callable[[], object]) -> float:
    time.sleep(0.15)  # the other library's threads spin for a while after their last job
    return min(timeit.repeat(work, number=1, repeat=10))


def numkong_seconds(a: NDArray[np.float32], b: NDArray[np.float32], dtype: str) -> float:
    left = numkong.Tensor(a).astype(dtype)
    right = numkong.dots_pack(numkong.Tensor(b).astype(dtype), dtype=dtype)
    out = numkong.zeros((len(a), len(b)), dtype="float32")
    height = -(-len(a) // THREADS)

    def multiply(first: int) -> None:
        end = min(first + height, len(a))
        numkong.dots_packed(left, right, out=out, start_row=first, end_row=end)

    with ThreadPoolExecutor(THREADS) as pool:
        best = seconds(lambda: list(pool.map(multiply, range(0, len(a), height))))
    np.testing.assert_allclose(np.asarray(out)[::61], a[::61] @ b.T, atol=0.01)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="1024x4096x7168", help="MxNxK")
    shape = parser.parse_args().shape
    m, n, k = map(int, shape.split("x"))
    case = fpemu.generate(m, n, k, unit="blackwell")
    ours = seconds(lambda: fpemu.emulate(**case))
    print(f"NVFP4 {shape}, threads: {THREADS}, fpemu {1000 * ours:.1f} ms")

    values, elements = [], []
    for name in "a", "b":
        scales = case["sf" + name]
        ones = np.full(scales.shape, ONE, np.uint8).view(scales.dtype)
        values.append(fpemu.dequantize(case[name], scales, "nvfp4"))
        elements.append(fpemu.dequantize(case[name], ones, "nvfp4"))
    expected = values[0][::61] @ values[1].T
    np.testing.assert_allclose(fpemu.emulate(**case)[::61], expected, atol=0.01)
    for dtype, (a, b) in ("bf16", values), ("e2m3", elements):
        theirs = numkong_seconds(a, b, dtype)
        print(
            f"  NumKong {dtype} {1000 * theirs:.1f} ms: fpemu has {theirs / ours:.2f} x its speed"
        )


if __name__ == "__main__":
    main()
