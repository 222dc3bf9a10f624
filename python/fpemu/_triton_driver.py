"""Takes the place of Triton's CUDA driver: Triton compiles as usual, and fpemu runs the PTX."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.autotuner import Autotuner
from triton.runtime.cache import get_cache_manager

from . import _core
from ._errors import Error, plain_errors
from ._simulate import Simulation
from ._triton_arguments import Packer

# Triton keeps its compiled kernels by device, so each architecture gets a number that no card has.
_FIRST_DEVICE = 1000
_MOST_THREADS = 1024
# Few, so that a persistent kernel's loop runs more than once.
_MULTIPROCESSORS = 8
# After the grid, a launcher gets the stream, the function, two kinds of metadata and two hooks.
BEFORE_ARGUMENTS = 6


def ptx_of(source: Any, metadata: Any) -> str:
    files = get_cache_manager(metadata.hash).get_group(f"{source.name[:150]}.json") or {}
    paths = [path for name, path in files.items() if name.endswith(".ptx")]
    if not paths:
        raise Error(f"Triton kept no PTX for {metadata.name}. Unset TRITON_STORE_BINARY_ONLY.")
    return Path(paths[0]).read_text(encoding="utf-8", errors="replace")


class Compiled:
    """A kernel as Triton has compiled it."""

    def __init__(self, ptx: str, signature: dict[str, Any], metadata: Any) -> None:
        self._signature, self._metadata = signature, metadata
        with plain_errors():
            self._kernel = _core.PtxKernel(
                ptx, metadata.name, metadata.target.arch, metadata.enable_fp_fusion
            )

    def run(self, simulation: Simulation, grid: Sequence[int], values: Sequence[Any]) -> None:
        __tracebackhide__ = True
        metadata, (x, y, z) = self._metadata, grid
        launch = _core.Launch()
        launch.grid, launch.block = (x * metadata.num_ctas, y, z), (32 * metadata.num_warps, 1, 1)
        launch.cluster, launch.shared_bytes = (metadata.num_ctas, 1, 1), metadata.shared
        if metadata.launch_cooperative_grid:
            launch.resident_blocks = math.prod(launch.grid)
        packer = Packer(launch, metadata.tensordesc_meta, simulation)
        for (name, kind), value in zip(self._signature.items(), values, strict=True):
            packer.add(str(name), kind, value)
        for size in (metadata.global_scratch_size, metadata.profile_scratch_size):
            packer.add_scratch(size * math.prod(launch.grid))
        for name, tensor in simulation.exposed.items():
            packer.address_of(name, tensor)
        simulation.run(metadata.name, self._kernel, launch)


class _Launcher:
    def __init__(self, source: Any, metadata: Any) -> None:
        self._name = metadata.name
        with triton.runtime.driver.active.simulation.refusing():
            self._compiled = Compiled(ptx_of(source, metadata), source.signature, metadata)

    def __call__(self, x: int, y: int, z: int, *rest: Any) -> None:
        __tracebackhide__ = True
        driver = triton.runtime.driver.active
        if not isinstance(driver, Driver):
            raise Error(f"{self._name} was compiled inside `simulating`, and runs only there")
        if not driver.only_compiles and x * y * z != 0:
            self._compiled.run(driver.simulation, (x, y, z), rest[BEFORE_ARGUMENTS:])


class Driver:
    """The part of Triton's driver, and of that driver's `utils`, which launches need."""

    launcher_cls = _Launcher

    def __init__(self, simulation: Simulation) -> None:
        self.simulation = simulation
        self.utils = self
        self.only_compiles = False

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", self.simulation.capability, 32)

    def get_current_device(self) -> int:
        return _FIRST_DEVICE + self.simulation.capability

    def get_device_capability(self, _device: object = None) -> tuple[int, int]:
        return divmod(self.simulation.capability, 10)

    def get_current_stream(self, _device: object = None) -> int:
        return 0

    def get_active_torch_device(self) -> Any:
        return torch.device("cpu")

    def get_device_properties(self, _device: object) -> dict[str, int]:
        return {
            "max_shared_mem": _core.shared_limit(self.simulation.capability),
            "multiprocessor_count": _MULTIPROCESSORS,
            "max_num_regs": 65536,
            "warpSize": 32,
        }

    def get_torch_properties(self, _device: object = None) -> SimpleNamespace:
        major, minor = self.get_device_capability()
        return SimpleNamespace(
            name=self.simulation.card,
            major=major,
            minor=minor,
            multi_processor_count=_MULTIPROCESSORS,
            shared_memory_per_block_optin=_core.shared_limit(self.simulation.capability),
            warp_size=32,
        )

    def load_binary(self, *_: object) -> tuple[None, None, int, int, int]:
        """With no module, Triton has nothing to unload. Registers and spills are unknown."""
        return None, None, 0, 0, _MOST_THREADS

    def get_benchmarker(self) -> Callable[..., list[float]]:
        return self.compile_only

    def compile_only(self, launch: Callable[[], None], **_: object) -> list[float]:
        with patch.object(self, "only_compiles", True):
            launch()
        return [1.0] * 3


@contextmanager
def _first_fitting_configs(driver: Driver) -> Iterator[None]:
    """Nothing is timed here, so an autotuner takes its first configuration that fits the card.

    That choice must not outlive the simulation, nor enter the tuner's cache on disk.
    """
    bench, run = Autotuner._bench, Autotuner.run
    choices: dict[Any, dict[Any, Any]] = {}
    satisfied: set[Any] = set()

    def bench_until_one_fits(tuner: Any, *arguments: Any, **keywords: Any) -> list[float]:
        if tuner in satisfied:
            return [math.inf] * 3
        with patch.object(tuner, "do_bench", driver.compile_only):
            times: list[float] = bench(tuner, *arguments, **keywords)
        if math.isfinite(times[0]):
            satisfied.add(tuner)
        return times

    def run_with_own_choices(tuner: Any, *arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        satisfied.discard(tuner)
        with patch.multiple(tuner, cache=choices.setdefault(tuner, {}), cache_results=False):
            return run(tuner, *arguments, **keywords)

    with patch.multiple(Autotuner, _bench=bench_until_one_fits, run=run_with_own_choices):
        yield


@contextmanager
def installed(driver: Driver) -> Iterator[None]:
    # Asking for the active driver would look for a card.
    with patch.object(triton.runtime.driver, "_active", driver), _first_fitting_configs(driver):
        yield


@contextmanager
def on_cpu_tensors(simulation: Simulation) -> Iterator[None]:
    if triton.knobs.runtime.interpret:
        raise Error("TRITON_INTERPRET is set, so Triton compiles nothing to simulate. Unset it.")
    driver = Driver(simulation)
    # Launchers ask PyTorch about the card, to choose their tiles and grids.
    answers = patch.multiple(
        torch.cuda,
        get_device_capability=driver.get_device_capability,
        get_device_properties=driver.get_torch_properties,
    )
    with installed(driver), answers:
        yield
