"""Runs one workload, or some random programs, on the card. A dry run has the simulator for it."""

import subprocess
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
import triton
from triton.runtime.autotuner import Autotuner

import fpemu

from . import inductor_workloads, own_workloads, torchao_workloads, vllm_workloads
from .launches import recording
from .ptx_operands import Words
from .ptx_programs import BLOCK, THREADS, Program, program
from .records import ProgramRecord, WorkloadRecord, digest
from .tensors import Tensors, device

CAPABILITY = 90
# Their launchers pass slices of padded tensors, whose padding the kernels write on purpose.
_FILL_PADDING = {"vllm.moe_routing_and_experts"}
_run_tuned = Autotuner.run
Workload = Callable[[Tensors], Any]


def workloads(has_card: bool) -> dict[str, Workload]:
    """The slow ones come first."""
    sources: dict[str, list[Any]] = {
        "inductor": inductor_workloads.ONLY_FOR_CUDA_TENSORS * has_card
        + inductor_workloads.WORKLOADS,
        "vllm": vllm_workloads.WORKLOADS,
        "torchao": torchao_workloads.WORKLOADS,
        "own": own_workloads.WORKLOADS,
    }
    return {f"{source}.{own.__name__}": own for source, some in sources.items() for own in some}


@contextmanager
def simulating_workload(name: str, card: str) -> Iterator[fpemu.Simulation]:
    """Libraries' launchers insist on CUDA tensors, and select the device that those are on."""
    with ExitStack() as stack:
        if name.startswith(("vllm", "torchao")):
            stack.enter_context(patch.object(torch.Tensor, "is_cuda", True))
            stack.enter_context(patch.object(torch.accelerator, "device_index", nullcontext))
        yield stack.enter_context(fpemu.simulating(card, whole_storages=name in _FILL_PADDING))


def _with_first_config(tuner: Any, *arguments: Any, **keywords: Any) -> Any:
    tuner.configs = tuner.configs[:1]
    return _run_tuned(tuner, *arguments, **keywords)


def record_workload(name: str, dry: bool) -> WorkloadRecord:
    record = WorkloadRecord()
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.uint8, device=device()))
    with ExitStack() as stack:
        if dry:
            stack.enter_context(simulating_workload(name, "h100"))
        stack.enter_context(patch.object(Autotuner, "run", _with_first_config))
        record.launches = stack.enter_context(recording(name in _FILL_PADDING))
        try:
            out = workloads(not dry)[name](Tensors())
            record.digest = digest(out.cpu().numpy()) if name.startswith("own") else ""
        except Exception:
            record.failure = traceback.format_exc(-4)
    return record


def _outputs(own: Program, dry: bool) -> Words:
    with TemporaryDirectory() as folder:
        source, binary = Path(folder, "random.ptx"), Path(folder, "random.cubin")
        source.write_text(own.ptx)
        ptxas = triton.knobs.nvidia.ptxas.path
        subprocess.run([ptxas, f"-arch=sm_{CAPABILITY}", source, "-o", binary], check=True)
        if dry:
            return own.simulate(CAPABILITY)
        import cupy

        kernel = cupy.RawModule(path=str(binary)).get_function("random")
        out = cupy.zeros((len(own.results), THREADS), cupy.uint64)
        kernel((THREADS // BLOCK,), (BLOCK,), (cupy.asarray(own.inputs), out))
        words: Words = out.get()
        return words


def record_programs(numbers: range, dry: bool) -> list[ProgramRecord]:
    programs = ((number, program(number)) for number in numbers)
    return [ProgramRecord.of(i, own, CAPABILITY, _outputs(own, dry)) for i, own in programs]
