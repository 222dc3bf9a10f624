"""What stands in for a card in a Python that runs inside `fpemu simulate`.

The stand-in CUDA runtime gives PyTorch real CUDA tensors, whose memory is the host's. The modules
here supply what that runtime cannot run: PyTorch's own kernels, cuBLAS, Triton's driver and aiter.
"""

import ctypes
import json
import os
from functools import cache
from typing import Any, NoReturn

from .._errors import Error
from .._simulate import KernelFault

CARD = os.environ.get("FPEMU_SIMULATED_CARD", "")
"""Empty outside `fpemu simulate`."""
IS_AMD = os.environ.get("FPEMU_SIMULATED_VENDOR") == "amd"

_LAUNCH_FAILURE = 719


@cache
def _log_file() -> int:
    return os.open(os.environ["FPEMU_SIMULATION_LOG"], os.O_WRONLY | os.O_APPEND)


def log(**event: Any) -> None:
    """Adds to what the command's summary is made from."""
    os.write(_log_file(), f"{json.dumps(event)}\n".encode())


def refuse(text: str) -> NoReturn:
    """The command's status becomes 2, even if the program catches the error."""
    log(refusal=text)
    raise Error(text)


@cache
def _runtime() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def raise_failure_of_kernels() -> None:
    """As on a card, the fault of an extension's kernel surfaces in the next operation."""
    __tracebackhide__ = True
    text = ctypes.c_char_p()
    if status := _runtime().fpemuTakeFailure(ctypes.byref(text)):
        message = (text.value or b"").decode(errors="replace")
        raise KernelFault(message) if status == _LAUNCH_FAILURE else Error(message)


def poison_new_memory() -> None:
    _runtime().fpemuPoisonNewMemory()


def allocations() -> list[tuple[int, int]]:
    """The start and the size of each."""
    room = _runtime().fpemuAllocations(None, ctypes.c_size_t(0))
    numbers = (ctypes.c_size_t * (2 * room))()
    _runtime().fpemuAllocations(numbers, ctypes.c_size_t(room))
    return list(zip(numbers[::2], numbers[1::2], strict=True))
