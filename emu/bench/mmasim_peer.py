"""Times `fpemu emulate`, as a whole process, beside MMA-Sim on the same NVFP4 product."""

import argparse
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import torch
from mmasim.nv_ptx.sim import TCGen05MMABlockScale
from safetensors.torch import load_file, save_file

PROGRAM = Path(__file__).parents[2] / "build/release/fpemu"
INSTRUCTION = "m128n256k64.kind::mxf4nvf4.block16.f32.e2m1.e2m1.ue4m3"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="256x1024x7168", help="MxNxK, with K in 64s")
    shape = parser.parse_args().shape
    with tempfile.TemporaryDirectory() as folder:

        def fpemu(command: str) -> None:
            subprocess.run([PROGRAM, *command.split()], cwd=folder, check=True, capture_output=True)

        fpemu(f"generate --shape {shape} -o made")
        a, b, sfa, sfb = map(load_file(f"{folder}/made").__getitem__, ("a", "b", "sfa", "sfb"))
        save_file({"a": a, "b": b, "sfa": sfa, "sfb": sfb}, f"{folder}/in")
        ours = min(timeit.repeat(lambda: fpemu("emulate in --unit blackwell -o out"), number=1))
        expected = load_file(f"{folder}/out")["out"].clone()

    instruction = TCGen05MMABlockScale("Blackwell", INSTRUCTION)
    a, b = a.view(torch.uint8), b.view(torch.uint8)
    out = torch.zeros_like(expected)

    def model() -> None:
        for m in range(0, len(a), instruction.m):
            for n in range(0, len(b), instruction.n):
                rows, columns = slice(m, m + instruction.m), slice(n, n + instruction.n)
                operands = (a[rows], b[columns].T, out[rows, columns], sfa[rows], sfb[columns].T)
                out[rows, columns] = instruction(*operands)

    theirs = timeit.timeit(model, number=1)
    if not torch.equal(out.view(torch.int32), expected.view(torch.int32)):
        sys.exit("the outputs differ")
    print(f"NVFP4 {shape}, threads: {torch.get_num_threads()}, all bits equal")
    print(f"  fpemu {ours:.3f} s  mmasim {theirs:.1f} s  {theirs / ours:.0f} x its speed")


if __name__ == "__main__":
    main()
