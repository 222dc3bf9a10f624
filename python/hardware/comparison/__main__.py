"""`record` needs an H100, and writes a folder. `check` compares the simulator with such a folder.

Run as `PYTHONPATH=python/hardware python -m comparison`, with torchao and vLLM installed.
"""

import argparse
import fnmatch
import json
import lzma
import multiprocessing
import os
import pickle
import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton

import fpemu

from .on_card import record_programs, record_workload, workloads
from .ptx_programs import PER_ROUND
from .records import WorkloadRecord

_PROGRAMS_IN_A_JOB = 26
_SECONDS_FOR_A_JOB = 90


def _describe_machine(dry: bool) -> dict[str, str]:
    card = "no card: a dry run" if dry else torch.cuda.get_device_name()
    tools = {"triton": triton.__version__, "ptxas": triton.knobs.nvidia.ptxas.version}
    return {"card": card, "torch": str(torch.__version__), **tools}


def _save(job: Callable[[], Any], path: Path) -> None:
    path.write_bytes(lzma.compress(pickle.dumps(job()), preset=1))


def record(folder: Path, pattern: str, rounds: int, dry: bool) -> None:
    """Each job has a process of its own, so that a crash or a hang costs only that job."""
    jobs: dict[str, Callable[[], Any]] = {"machine": partial(_describe_machine, dry)}
    jobs |= {name: partial(record_workload, name, dry) for name in workloads(not dry)}
    numbers = range(rounds * PER_ROUND)
    for first in numbers[::_PROGRAMS_IN_A_JOB]:
        some = numbers[first : first + _PROGRAMS_IN_A_JOB]
        jobs[f"programs.{first:04}"] = partial(record_programs, some, dry)
    waiting = [name for name in jobs if name == "machine" or fnmatch.fnmatch(name, pattern)]
    folder.mkdir(parents=True, exist_ok=True)
    running: dict[Any, float] = {}
    while waiting or running:
        while waiting and len(running) < len(os.sched_getaffinity(0)):
            name = waiting.pop(0)
            path = folder / f"{name}.xz"
            _save(partial(WorkloadRecord, failure="its process did not finish"), path)
            own = multiprocessing.get_context("fork").Process(None, _save, name, (jobs[name], path))
            own.start()
            running[own] = time.monotonic()
        time.sleep(0.05)
        for own, start in list(running.items()):
            if (seconds := time.monotonic() - start) > _SECONDS_FOR_A_JOB:
                own.kill()
            if not own.is_alive():
                print(f"{own.name}: {seconds:.0f} s, status {own.exitcode}", flush=True)
                del running[own]


def _load(folder: Path, pattern: str) -> dict[str, Any]:
    """These are pickles: read only folders that you have recorded."""
    paths = sorted(folder.glob(f"{pattern}.xz"))
    return {path.stem: pickle.loads(lzma.decompress(path.read_bytes())) for path in paths}


def _differences(own: Any) -> list[str]:
    try:
        found: list[str] = own.differences()
    except (fpemu.Error, AssertionError) as error:
        return [str(error)]
    return found


def check(folder: Path, pattern: str) -> bool:
    faults: list[str] = []
    totals: Counter[str] = Counter()
    kernels: set[tuple[str, str]] = set()
    for name, own in _load(folder, pattern).items():
        if isinstance(own, WorkloadRecord):
            faults += [f"{name} stopped: {own.failure}"] if own.failure else []
            for launch in own.launches:
                found = _differences(launch)
                faults += [f"{name}, {launch.metadata.name}: {text}" for text in found]
                totals[f"launches that {'differ' if found else 'agree'}"] += 1
                if not found and launch.after:
                    kernels.add((name.split(".")[0], launch.metadata.name))
        elif isinstance(own, list):
            for program in own:
                found = _differences(program)
                faults += [f"program {program.number}: {text}" for text in found]
                totals[f"programs that {'differ' if found else 'agree'}"] += 1
                totals["results in programs that agree"] += 0 if found else program.results
    totals.update(f"different kernels of {source} that agree" for source, _ in kernels)
    print(*faults, _load(folder, "machine")["machine"], sep="\n")
    print(*(f"{count:,} {what}" for what, count in sorted(totals.items())), sep="\n")
    return bool(totals) and not faults


def digests(folder: Path) -> dict[str, Any]:
    """Those of our own kernels, and of the first round of programs."""
    programs = [own for some in _load(folder, "programs.*").values() for own in some]
    return _load(folder, "machine") | {
        "kernels": {name[4:]: own.digest for name, own in _load(folder, "own.*").items()},
        "programs": [f"{own.ptx_digest} {own.digest}" for own in programs[:PER_ROUND]],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["record", "check", "digests"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="*", help="such as 'vllm.*' or 'programs.*'")
    parser.add_argument("--rounds", type=int, default=30, help=f"of {PER_ROUND} random programs")
    parser.add_argument("--dry", action="store_true", help="record the simulator, with no card")
    options = parser.parse_args()
    if options.command == "check":
        return 0 if check(options.folder, options.only) else 1
    if options.command == "record":
        record(options.folder, options.only, options.rounds, options.dry)
    else:
        print(json.dumps(digests(options.folder), indent=1))
    return 0


if __name__ == "__main__":
    sys.exit(main())
