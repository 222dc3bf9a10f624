"""The assert: a right kernel passes, and a wrong one is told what it does wrong."""

from typing import Any

import numpy as np

import fpemu

random = np.random.default_rng(0)
a = fpemu.quantize(random.standard_normal((64, 512), np.float32), "nv_modelopt")
b = fpemu.quantize(random.standard_normal((96, 512), np.float32), "nv_modelopt")
case: dict[str, Any] = {"a": a.codes, "b": b.codes, "sfa": a.scales, "sfb": b.scales}
alpha = np.float32(a.multiplier * b.multiplier)


def kernel(k: int) -> Any:
    """Stands in for a GPU kernel that sums the first `k` products."""
    x, y = (fpemu.dequantize(q.codes, q.scales, "nvfp4")[:, :k] for q in (a, b))
    return (alpha * (x @ y.T)).astype(np.float16)


print(fpemu.assert_gemm(kernel(512), **case, alpha=alpha))
try:
    fpemu.assert_gemm(kernel(448), **case, alpha=alpha)
except AssertionError as diagnosis:
    print(diagnosis)
else:
    raise SystemExit("the short loop went unnoticed")
