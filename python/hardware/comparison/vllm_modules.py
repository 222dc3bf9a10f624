"""Imports vLLM's files of Triton kernels, unchanged, without the hundred packages that it needs.

All else that such a file imports from vLLM is a stand-in.
"""

import enum
import importlib.machinery
import importlib.util
import math
import sys
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice


class _Platform:
    def __getattr__(self, name: str) -> Any:
        return lambda *_: name in ("is_cuda", "is_cuda_alike", "has_device_capability")

    def fp8_dtype(self) -> Any:
        return torch.float8_e4m3fn


_QUANT_MODES = "NONE FP8_PER_TENSOR INT8_PER_TOKEN_HEAD FP8_PER_TOKEN_HEAD INT4_PER_TOKEN_HEAD"
_NAMES: dict[str, Any] = {
    **{"triton": triton, "tl": tl, "tldevice": libdevice, "HAS_TRITON": True},
    **{"LOG2E": math.log2(math.e), "RCP_LN2": math.log2(math.e), "LOGE2": math.log(2)},
    **{"current_platform": _Platform(), "VLLM_BATCH_INVARIANT": False},
    "KVQuantMode": enum.IntEnum("KVQuantMode", _QUANT_MODES, start=0),
    "get_max_shared_memory_bytes": lambda *_: 99 * 1024,
    "num_compute_units": lambda *_: 3,
    "scalar_types": SimpleNamespace(float4_e2m1f=SimpleNamespace(max=lambda: 6.0)),
    "use_tensor_descriptor": bool,
    "_get_matmul_config": lambda *given: given[-1],
}
_HELPERS = ("triton_attention_helpers", "triton_helpers")


class _StandIn(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _NAMES.get(name, MagicMock())


class _Importer:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.wanted = set(_HELPERS)

    def find_spec(self, name: str, *_: object) -> Any:
        package, *parts = name.split(".")
        if package != "vllm":
            return None
        if parts and parts[-1] in self.wanted and (path := self._file(parts)).exists():
            return importlib.util.spec_from_file_location(name, path)
        return importlib.machinery.ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def _file(self, parts: list[str]) -> Path:
        return self.folder.joinpath(*parts).with_suffix(".py")

    def create_module(self, spec: Any) -> ModuleType:
        return _StandIn(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """A stand-in has no code."""


@cache
def _importer() -> _Importer:
    spec = importlib.util.find_spec("vllm")
    if spec is None or spec.origin is None:
        raise ImportError("install python/corpus/requirements.txt, with --no-deps")
    importer = _Importer(Path(spec.origin).parent)
    sys.meta_path.insert(0, importer)
    sys.path.insert(0, str(importer.folder / "third_party"))
    return importer


def vllm(module: str) -> Any:
    _importer().wanted.add(module.split(".")[-1])
    return importlib.import_module(f"vllm.{module}")


def triton_kernels(module: str) -> Any:
    _importer()
    return importlib.import_module(f"triton_kernels.{module}")
