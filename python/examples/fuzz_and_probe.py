"""Given the kernel itself, fpemu finds the layout that it reads and the inputs that break it."""

from typing import Any

import numpy as np

import fpemu


def kernel(a: Any, b: Any, sfa: Any, sfb: Any) -> Any:
    """Takes B's scales in NVIDIA's 128x4 layout, and wrongly flushes subnormal scales of A."""
    sfa = np.where(sfa.view(np.uint8) < 8, np.zeros_like(sfa), sfa)
    sfb = fpemu.relayout(sfb, source="blocked_128x4", shape=(len(b), sfa.shape[1]))
    return fpemu.dequantize(a, sfa, "nvfp4") @ fpemu.dequantize(b, sfb, "nvfp4").T


layouts = fpemu.probe(kernel)
try:
    fpemu.fuzz(kernel, sfb_layout=layouts["sfb"].name)
except fpemu.Mismatch as failure:
    print(failure)
else:
    raise SystemExit("the flushed scales went unnoticed")
