"""The exact bits of FP4, FP8 and FP16 matrix kernels, and why a kernel misses them.

    fpemu.assert_gemm(out, a=a, b=b, sfa=sfa, sfb=sfb)

Every function takes NumPy, PyTorch and JAX arrays. docs/python.md is the manual.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from . import _core
from ._audit import Audit, audit
from ._checkpoints import Drift, Inspection, Outcome, convert, drift, inspect
from ._compute import Run, emulate, gemm, generate, run
from ._errors import Error
from ._formats import dequantize, load, quantize, relayout, save
from ._fuzz import FuzzResult, fuzz
from ._probe import Layout, probe
from ._quantized import Quantized
from ._report import Cause, Finding, Report
from ._simulate import Fault, KernelFault, Simulation, simulating
from ._verify import Mismatch, assert_gemm, assert_moe, assert_quantized, verify

if TYPE_CHECKING:
    from . import torch as torch

__version__ = _core.version

__all__ = [
    "Audit",
    "Cause",
    "Drift",
    "Error",
    "Fault",
    "Finding",
    "FuzzResult",
    "Inspection",
    "KernelFault",
    "Layout",
    "Mismatch",
    "Outcome",
    "Quantized",
    "Report",
    "Run",
    "Simulation",
    "assert_gemm",
    "assert_moe",
    "assert_quantized",
    "audit",
    "convert",
    "dequantize",
    "drift",
    "emulate",
    "fuzz",
    "gemm",
    "generate",
    "inspect",
    "load",
    "probe",
    "quantize",
    "relayout",
    "run",
    "save",
    "simulating",
    "verify",
]


def __getattr__(name: str) -> ModuleType:
    # PyTorch is optional and slow to import, so `fpemu.torch` waits until it is asked for.
    if name == "torch":
        return importlib.import_module(".torch", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
