"""Running compiled Triton and Gluon kernels on the CPU."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from . import _core
from ._arrays import IN_SIMULATED_PROGRAM, Array
from ._errors import Error, plain_errors

UNCONFIRMED = "The model of tcgen05 rests on agreement with compilers, and has met no card."


@dataclass(frozen=True)
class Fault:
    """What a kernel did wrong, and where in its source."""

    id: str
    """out-of-bounds, misaligned, uninitialized, race, deadlock or assertion."""
    text: str
    file: str
    line: int
    block: tuple[int, ...]
    thread: tuple[int, ...]


class KernelFault(AssertionError):
    """A simulated launch failed a check. It stopped there, so its outputs are incomplete."""

    __module__ = "fpemu"

    faults: tuple[Fault, ...] = ()


@dataclass
class Simulation:
    """What has run inside `simulating`."""

    card: str
    capability: int
    most_instructions: int
    whole_storages: bool = False
    launches: list[str] = field(default_factory=list)
    """The kernels' names."""
    instructions: int = 0
    """Counted once for each warp."""
    used_tcgen05: bool = False
    exposed: dict[str, Array] = field(default_factory=dict, repr=False)

    def expose(self, **tensors: Array) -> None:
        """Lets kernels reach tensors that they get only as addresses, as in a table of pointers."""
        self.exposed.update(tensors)

    def run(self, name: str, kernel: _core.PtxKernel, launch: _core.Launch) -> None:
        __tracebackhide__ = True
        launch.most_instructions = self.most_instructions
        self.complete(launch)
        with self.refusing():
            outcome = kernel.run(launch)
        print(outcome.printed.decode(errors="replace"), end="")
        fault = None
        if (own := outcome.fault) is not None:
            fault = Fault(own.id, own.text, own.file, own.line, (*own.block,), (*own.thread,))
        self.note_launch(name, outcome.instructions, kernel.uses_tensor_memory, fault)
        if fault is None:
            return
        note = f"\n{UNCONFIRMED}" if kernel.uses_tensor_memory else ""
        failure = KernelFault(f"{name}, simulated for {self.card}:\n{own}{note}")
        failure.faults = (fault,)
        raise failure

    @contextmanager
    def refusing(self) -> Iterator[None]:
        """Around work whose errors mean that a kernel cannot be simulated."""
        try:
            with plain_errors():
                yield
        except Error as error:
            self.note_refusal(str(error))
            raise

    # `fpemu simulate` replaces the next five.
    home = "the CPU, as the kernel is simulated"

    def can_reach(self, tensor: Array) -> bool:
        return bool(tensor.is_cpu or (tensor.is_cuda and IN_SIMULATED_PROGRAM))

    def complete(self, launch: _core.Launch) -> None:
        """Adds memory that no argument names."""

    def note_launch(self, name: str, instructions: int, tcgen05: bool, fault: Fault | None) -> None:
        self.launches.append(name)
        self.instructions += instructions
        self.used_tcgen05 |= tcgen05

    def note_refusal(self, text: str) -> None:
        pass

    def __str__(self) -> str:
        launches = f"{len(self.launches)} launch{'' if len(self.launches) == 1 else 'es'}"
        text = f"Simulated {launches} for {self.card}: {self.instructions:,} warp instructions."
        return f"{text} {UNCONFIRMED}" if self.used_tcgen05 else text


simulations: list[Simulation] = []
"""Those that are under way."""


@contextmanager
def simulating(
    card: str, *, most_instructions: int | None = None, whole_storages: bool = False
) -> Iterator[Simulation]:
    """Compiles Triton and Gluon launches for `card`, and runs their PTX on CPU tensors.

    Args:
        card: An NVIDIA card of sm_80 or later, such as "h100", "b200" or "rtx5090".
        most_instructions: A block that runs more warp instructions is taken for an endless loop.
        whole_storages: A kernel may reach all the storage that an argument is a view of. This is
            for launchers that pass a slice of a padded tensor, and whose kernels fill the padding.

    Raises:
        KernelFault: A launch went out of bounds, raced, deadlocked, stored an undefined value or
            failed an assertion.
        Error: A kernel has an instruction that the simulator does not cover.
    """
    with plain_errors():
        capability = _core.capability_of(card)
    limit = _core.Launch().most_instructions if most_instructions is None else most_instructions
    simulation = Simulation(card, capability, limit, whole_storages)
    try:
        importlib.import_module("triton")  # first, as `fpemu simulate` then imports the driver too
        driver = importlib.import_module("._triton_driver", __package__)
    except ImportError as error:
        raise Error(f"simulating needs Triton 3.6 or later, and PyTorch: {error}") from error
    with driver.on_cpu_tensors(simulation):
        simulations.append(simulation)
        try:
            yield simulation
        finally:
            simulations.pop()
