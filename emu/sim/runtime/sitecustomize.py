"""Every Python that starts inside `fpemu simulate` runs this, since it is on PYTHONPATH.

It imports nothing of fpemu until the program imports PyTorch.
"""

import importlib
import importlib.machinery
import importlib.util
import json
import os
import sys
from types import ModuleType
from typing import Any

# Each library, with the module of fpemu that adapts it.
_ADAPTERS = {
    "torch": "pytorch",
    "triton": "triton",
    "torch._inductor.runtime.benchmarking": "inductor",
}


def _adapter(name: str) -> Any:
    if importlib.util.find_spec("fpemu") is None:
        text = f"{sys.executable} needs fpemu's Python package to simulate {name}. Install it."
        with open(os.environ["FPEMU_SIMULATION_LOG"], "a", encoding="utf-8") as log:
            print(json.dumps({"refusal": text}), file=log)
        raise ImportError(text)
    if name == "aiter":
        importlib.import_module("torch")  # so that its adapter does not start within aiter's
    return importlib.import_module(f"fpemu._stand_in.{name}")


class _Finder:
    """Finds a library as usual, and has it adapted once its import is complete."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name.partition(".")[0] == "aiter" and os.environ["FPEMU_SIMULATED_VENDOR"] == "amd":
            return _adapter("aiter").spec_of(name)
        if name not in _ADAPTERS:
            return None
        others = (own.find_spec(name, path, target) for own in sys.meta_path if own is not self)
        spec: Any = next(filter(None, others), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    _adapter(_ADAPTERS[name]).install()

            spec.loader.exec_module = execute_and_adapt
        return spec


def _run_hidden_sitecustomize() -> None:
    others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path.insert(0, _Finder())
_run_hidden_sitecustomize()
