"""Triton's launches, for the whole life of the process."""

import os
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

import torch
import triton

from .. import _core, _triton_driver
from .._simulate import Fault, Simulation
from . import CARD, IS_AMD, allocations, log, raise_failure_of_kernels, refuse

_patches = ExitStack()  # never closed


class _OnCard(Simulation):
    """Tensors are CUDA's, a kernel reaches all of the card's memory, and the command is told."""

    home = "the card"

    def can_reach(self, tensor: Any) -> bool:
        return bool(tensor.is_cuda or tensor.is_pinned())

    def complete(self, launch: _core.Launch) -> None:
        raise_failure_of_kernels()
        for start, size in allocations():
            launch.add_buffer("a tensor that is no argument", start, size)

    def note_launch(self, name: str, instructions: int, tcgen05: bool, fault: Fault | None) -> None:
        found = {} if fault is None else {"fault": asdict(fault)}
        log(simulated=name, instructions=instructions, tcgen05=tcgen05, **found)

    def note_refusal(self, text: str) -> None:
        log(refusal=text)


class _Driver(_triton_driver.Driver):
    def __init__(self) -> None:
        capability = 0 if IS_AMD else _core.capability_of(CARD)
        limit = _core.Launch().most_instructions
        super().__init__(_OnCard(CARD, capability, limit, whole_storages=True))

    @staticmethod
    def is_active() -> bool:
        return True

    def get_current_target(self) -> Any:
        if IS_AMD:
            refuse(f"Triton's kernels are not simulated for {CARD}")
        return super().get_current_target()

    def get_current_device(self) -> int:
        return 0

    def set_current_device(self, device: int) -> None:
        torch.cuda.set_device(device)

    def get_active_torch_device(self) -> Any:
        return torch.device("cuda", 0)

    def get_device_properties(self, device: object) -> dict[str, int]:
        count = torch.cuda.get_device_properties(0).multi_processor_count
        return super().get_device_properties(device) | {"multiprocessor_count": count}

    # The last three are for triton.testing.do_bench.
    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_empty_cache_for_benchmark(self) -> None:
        pass

    def clear_cache(self, _cache: None) -> None:
        pass


def install() -> None:
    if os.environ.get("TRITON_INTERPRET", "0") != "0":
        log(refusal="TRITON_INTERPRET is set, so Triton compiles nothing to simulate. Unset it.")
        return
    backends = triton.backends.backends
    backends["nvidia"] = replace(backends["nvidia"], driver=_Driver)
    _patches.enter_context(_triton_driver.installed(_Driver()))
