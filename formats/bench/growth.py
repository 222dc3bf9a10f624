"""How time and memory grow with a job: each runs at a usual size and at ten times that.

The larger matrices have over 2^31 elements, and their last rows must come out as they do alone.
Needs NumPy, Linux and 16 GB of free disk.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

TILE = 128  # rows


def save(path: str, shapes: dict[str, list[int]], data: Iterable[bytes], keys: int = 0) -> None:
    """A safetensors file of F16 tensors."""
    header: dict[str, object] = {"__metadata__": {f"{path}.{i}": "value" for i in range(keys)}}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * shape[0] * shape[1]
        header[name] = {"dtype": "F16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(data)


def gaussian(rows: int, columns: int) -> bytes:
    return np.random.default_rng(0).normal(size=(rows, columns)).astype("f2").tobytes()


def save_matrix(path: str, tiles: int, columns: int) -> None:
    """The last tile has the others' values in another order, and so the same maximum."""
    last = gaussian(TILE, columns)
    data = [last[6:] + last[:6]] * (tiles - 1) + [last]
    save(path, {"x.weight": [TILE * tiles, columns]}, data)


def ending(path: str, count: int | None = None) -> bytes:
    """The last bytes of a file's tensors; by default all of them."""
    with open(path, "rb") as file:
        file.seek(8 + int.from_bytes(file.read(8), "little"))
        if count is not None:
            file.seek(-count, os.SEEK_END)
        return file.read()


def check_ending(whole: str, last: str) -> None:
    expected = ending(last)
    if ending(whole, len(expected)) != expected or not any(expected):
        sys.exit(f"the last rows of {whole} are wrong")
    os.remove(whole)


def measure(program: Path, command: str) -> str:
    """Processor time in the program and in the kernel, and the peak of memory besides files."""
    process = subprocess.Popen([program, *command.split()], stdout=subprocess.DEVNULL)
    peak = 0
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        status = Path(f"/proc/{process.pid}/status").read_text().split()
        if "RssAnon:" in status:
            peak = max(peak, int(status[status.index("RssAnon:") + 1]))
        time.sleep(0.02)
    if ended[1] != 0:
        sys.exit(f"fpemu {command} failed")
    return f"{ended[2].ru_utime:7.2f} + {ended[2].ru_stime:5.2f} s {peak / 1024:5.0f} MiB"


# Each job yields its commands, with a name for those that count.
Steps = Iterator[tuple[str, str]]


def many_tensors(scale: int) -> Steps:
    os.mkdir("floats")
    index: dict[str, str] = {}
    for shard in range(100 * scale):
        shapes = {f"layers.{shard}.{'n' * 100}.{i}.up_proj.weight": [2, 64] for i in range(40)}
        save(f"floats/{shard}.safetensors", shapes, [gaussian(80, 64)], keys=100)
        index |= dict.fromkeys(shapes, f"{shard}.safetensors")
    Path("floats/model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    yield "quantize", "quantize floats -o q --recipe nv_modelopt"
    yield "inspect", "inspect q --json report"
    yield "convert", "convert q -o converted --to compressed-tensors"
    yield "dequantize", "dequantize q -o values.safetensors"
    yield "relayout", "relayout values.safetensors -o moved.npz --to transposed"
    yield "drift", "drift floats q"


def many_groups(scale: int) -> Steps:
    shapes = {f"{i}.{name}": [4, 64] for i in range(256 * scale) for name in "ab"}
    save("case", shapes, [gaussian(4 * len(shapes), 64)])
    yield "emulate", "emulate case -o out --unit hopper"
    yield "verify", "verify case out --unit hopper --require bit-exact"


def large_matrix(scale: int) -> Steps:
    def both(name: str, command: str) -> Steps:
        yield "", command.format("last")
        yield name, command.format("whole")

    save_matrix("whole", 128 * scale, 14336)
    save_matrix("last", 1, 14336)
    yield from both("quantize", "quantize {0} -o {0}.q --recipe nv_modelopt")
    yield "drift", "drift whole whole.q"
    yield from both("relayout", "relayout {0} -o {0}.moved --to blocked_128x4")
    check_ending("whole.moved", "last.moved")
    os.remove("whole")
    yield "inspect", "inspect whole.q"
    yield from both("convert", "convert {0}.q -o {0}.gguf --to gguf")
    yield from both("dequantize", "dequantize {0}.gguf -o {0}.values --dtype f16")
    check_ending("whole.values", "last.values")
    case = "a={0}.q:x.weight sfa={0}.q:x.weight_scale --n 8 --unit blackwell "
    case += "b=last.q:x.weight sfb=last.q:x.weight_scale"
    yield from both("emulate, as A", f"emulate {case} -o {{0}}.out")
    yield "verify, as A", f"verify {case} whole.out --require bit-exact".format("whole")
    check_ending("whole.out", "last.out")


def large_output(scale: int) -> Steps:
    save_matrix("whole", round(116 * scale**0.5), 32)
    save_matrix("last", 1, 32)
    case = "a={0}.q:x.weight sfa={0}.q:x.weight_scale --unit blackwell --out-dtype f16 "
    case += "b=whole.q:x.weight sfb=whole.q:x.weight_scale"
    for name in "whole", "last":
        yield "", f"quantize {name} -o {name}.q --recipe mx_ct"
        yield "emulate" * (name == "whole"), f"emulate {case} -o {{0}}.out".format(name)
    yield "verify", f"verify {case} whole.out --require bit-exact".format("whole")
    check_ending("whole.out", "last.out")


def main() -> None:
    jobs = {job.__name__: job for job in (many_tensors, many_groups, large_matrix, large_output)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=jobs, action="append")
    parser.add_argument("--build", type=Path, default=Path(__file__).parents[2] / "build/release")
    options = parser.parse_args()
    program = options.build.resolve() / "fpemu"
    os.environ["OMP_WAIT_POLICY"] = "passive"  # a thread that spins would count as work
    for job in options.only or jobs:
        figures: dict[str, list[str]] = {}
        for scale in 1, 10:
            with tempfile.TemporaryDirectory(dir=program.parent) as folder:
                os.chdir(folder)
                for name, command in jobs[job](scale):
                    figures.setdefault(name, []).append(measure(program, command))
        figures.pop("", None)
        for name, both in figures.items():
            print(f"{job:13}{name:14}", *both, flush=True)


if __name__ == "__main__":
    main()
