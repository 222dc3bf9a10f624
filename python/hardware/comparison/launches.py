"""Records Triton's launches with the memory before and after them, and replays them simulated."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton

import fpemu
from fpemu._triton_arguments import extent_of, tensor_in
from fpemu._triton_driver import BEFORE_ARGUMENTS, Compiled, ptx_of

_METADATA = (
    *("name", "enable_fp_fusion", "num_ctas", "num_warps", "shared", "tensordesc_meta"),
    *("global_scratch_size", "profile_scratch_size"),
)


@dataclass
class View:
    """A tensor, as the bytes that it spans in one of the launch's storages."""

    storage: int
    start: int
    size: int


@dataclass
class Launch:
    ptx: str
    signature: dict[str, Any]
    metadata: SimpleNamespace
    grid: tuple[int, int, int]
    values: tuple[Any, ...]
    before: list[bytes]
    after: dict[int, bytes]
    """The storages that the kernel changed."""
    whole_storages: bool

    def differences(self) -> list[str]:
        """Simulates the launch from the memory that it met, and compares every byte."""
        storages = [torch.tensor(np.frombuffer(own, np.uint8)) for own in self.before]

        def restored(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(restored, value))
            if isinstance(value, SimpleNamespace):
                return SimpleNamespace(**vars(value) | {"base": restored(value.base)})
            if isinstance(value, View):
                return storages[value.storage][value.start : value.start + value.size]
            return value

        card = f"sm{self.metadata.target.arch}"
        with fpemu.simulating(card, whole_storages=self.whole_storages) as simulation:
            kernel = Compiled(self.ptx, self.signature, self.metadata)
            kernel.run(simulation, self.grid, restored(self.values))
        found = []
        for i, storage in enumerate(storages):
            recorded = np.frombuffer(self.after.get(i, self.before[i]), np.uint8)
            if len(wrong := np.flatnonzero(recorded != storage.numpy())):
                found.append(
                    f"{len(wrong)} of {len(recorded)} bytes of storage {i}, from {wrong[0]}"
                )
        return found


class _Memory:
    """The storages that a launch's arguments lie in."""

    def __init__(self) -> None:
        self._storages: dict[int, Any] = {}

    def contents(self) -> list[bytes]:
        return [
            torch.empty(0, dtype=torch.uint8, device=own.device).set_(own).cpu().numpy().tobytes()
            for own in self._storages.values()
        ]

    def portable(self, kind: Any, value: Any) -> Any:
        if isinstance(kind, tuple):
            return tuple(self.portable(*pair) for pair in zip(kind, value, strict=True))
        if kind.startswith("tensordesc"):
            shape, strides = list(value.shape), list(value.strides)
            own = SimpleNamespace(shape=shape, strides=strides, padding=value.padding)
            own.base = self.portable("*", value.base)
            own.round_f32_to_tf32 = getattr(value, "round_f32_to_tf32", None)
            return own
        if not kind.startswith("*") or value is None:
            return None if kind == "constexpr" else value
        tensor = tensor_in(value, value.data_ptr())
        start = tensor.untyped_storage().data_ptr()
        self._storages.setdefault(start, tensor.untyped_storage())
        return View(list(self._storages).index(start), tensor.data_ptr() - start, extent_of(tensor))


@contextmanager
def recording(whole_storages: bool) -> Iterator[list[Launch]]:
    """The first launch of each kernel that is compiled inside, on a card or in the simulator."""
    launches: list[Launch] = []
    driver = triton.runtime.driver.active
    launcher_class = driver.launcher_cls

    class Recorder:
        def __init__(self, source: Any, metadata: Any) -> None:
            self._launcher = launcher_class(source, metadata)
            self._source, self._metadata, self._is_new = source, metadata, True

        def __getattr__(self, name: str) -> Any:
            return getattr(self._launcher, name)

        def __call__(self, x: int, y: int, z: int, *rest: Any) -> None:
            if not self._is_new or x * y * z == 0:
                self._launcher(x, y, z, *rest)
                return
            self._is_new = False
            signature, memory = dict(self._source.signature), _Memory()
            values = memory.portable(tuple(signature.values()), rest[BEFORE_ARGUMENTS:])
            before = memory.contents()
            self._launcher(x, y, z, *rest)
            after = {i: own for i, own in enumerate(memory.contents()) if own != before[i]}
            metadata = SimpleNamespace(**{key: getattr(self._metadata, key) for key in _METADATA})
            metadata.target = SimpleNamespace(arch=self._metadata.target.arch)
            ptx = ptx_of(self._source, self._metadata)
            call = ptx, signature, metadata, (x, y, z), values
            launches.append(Launch(*call, before, after, whole_storages))

    with patch.object(driver, "launcher_cls", Recorder):
        yield launches
