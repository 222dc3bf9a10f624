"""Times fpemu beside other programs: its quantizers beside torchao, and `convert` beside `cp`.

Needs the packages of formats/tests/python/requirements.txt, and 9 GB of free disk for `convert`.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor

HEAP_LIMIT = 256 << 20
ELEMENTS: dict[str, object] = {
    "mx": torch.float4_e2m1fn_x2,
    "mxfp8_e4m3": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
    "mxfp6_e2m3": "fp6_e2m3",
    "mxfp6_e3m2": "fp6_e3m2",
}


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def torchao_seconds() -> dict[str, float]:
    """For each family of recipes, the best time of torchao's fastest mode."""
    x = torch.randn(4096, 4096).bfloat16()
    modes = [mx_tensor.ScaleCalculationMode.FLOOR, mx_tensor.ScaleCalculationMode.RCEIL]
    work = {
        family: [partial(mx_tensor.to_mx, x, element, 32, mode) for mode in modes]
        for family, element in ELEMENTS.items()
    }
    scale = nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max())
    work["nv"] = [partial(nvfp4_tensor.nvfp4_quantize, x, 16, scale)]
    return {family: min(map(seconds, calls * 3)) for family, calls in work.items()}


def compare_quantizers(build: Path) -> None:
    threads = torch.get_num_threads()
    peers = torchao_seconds()
    command = [build / "formats_bench", "--benchmark_filter=^quantize", "--benchmark_format=json"]
    output = subprocess.check_output(
        list(map(str, command)), env=os.environ | {"OMP_NUM_THREADS": str(threads)}
    )
    print(f"quantize 4096 x 4096 bf16, threads: {threads}")
    for row in json.loads(output)["benchmarks"]:
        recipe = row["name"].split("/")[1]
        if row.get("error_occurred"):
            sys.exit(f"{recipe}: {row['error_message']}")
        peer = next(1000 * t for family, t in peers.items() if recipe.startswith(family + "_"))
        ours = row["real_time"]
        print(
            f"  {recipe:18} {ours:7.2f} ms  torchao {peer:4.0f} ms  {peer / ours:6.1f} x its speed"
        )


def make_checkpoint(folder: Path, layers: int) -> dict[str, torch.Tensor]:
    """ModelOpt's NVFP4 in four shards. Returns the tensors of the last."""
    folder.mkdir()
    codes = torch.randint(256, (14336, 2048), dtype=torch.uint8)
    scales = torch.randint(40, 120, (14336, 256), dtype=torch.uint8).view(torch.float8_e4m3fn)
    for shard in range(4):
        tensors = {}
        for layer in range(layers * shard, layers * (shard + 1)):
            tensors[f"layers.{layer}.weight"] = codes.roll(layer, 0)
            tensors[f"layers.{layer}.weight_scale"] = scales.clone()
            tensors[f"layers.{layer}.weight_scale_2"] = torch.tensor(1e-4)
        save_file(tensors, folder / f"model-{shard}.safetensors")
    return tensors


def compare_convert(build: Path, layers: int) -> None:
    def run(*command: object) -> None:
        subprocess.run(
            list(map(str, command)),
            check=True,
            capture_output=True,
            preexec_fn=partial(resource.setrlimit, resource.RLIMIT_DATA, (HEAP_LIMIT, HEAP_LIMIT)),
            env=os.environ | {"OMP_STACKSIZE": "512K"},  # stacks count as heap
        )

    with tempfile.TemporaryDirectory(dir=build) as scratch:
        source, out = Path(scratch, "source"), Path(scratch, "out")
        weight = f"layers.{4 * layers - 1}.weight"
        expected = make_checkpoint(source, layers)[weight]
        size = sum(file.stat().st_size for file in source.iterdir()) / 1e9
        convert = (build / "fpemu", "convert", source, "-o", out / "new", "--to")
        commands = {
            "cp": ("cp", "-r", "--reflink=never", source, out / "new"),
            "gguf": (*convert, "gguf"),
            "compressed-tensors": (*convert, "compressed-tensors"),
        }
        best = dict.fromkeys(commands, float("inf"))
        for name, command in list(commands.items()) * 2:
            shutil.rmtree(out, ignore_errors=True)
            out.mkdir()
            os.sync()
            best[name] = min(best[name], seconds(partial(run, *command)))
        last = max((out / "new").glob("*.safetensors"))
        with safe_open(last, "pt") as file:
            if not torch.equal(file.get_tensor(weight + "_packed"), expected):
                sys.exit("convert changed the codes")
    print(
        f"convert {size:.1f} GB of ModelOpt NVFP4, with the heap limited to {HEAP_LIMIT >> 20} MiB"
    )
    for name, taken in best.items():
        print(f"  {name:18} {taken:5.2f} s  {taken / best['cp']:4.2f} x the time of cp")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path(__file__).parents[2] / "build/release")
    parser.add_argument("--only", choices=["quantize", "convert"])
    parser.add_argument("--layers", type=int, default=31, help="in each shard, for convert")
    arguments = parser.parse_args()
    if arguments.only != "convert":
        compare_quantizers(arguments.build)
    if arguments.only != "quantize":
        compare_convert(arguments.build, arguments.layers)


if __name__ == "__main__":
    main()
