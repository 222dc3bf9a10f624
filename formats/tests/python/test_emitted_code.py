"""The index code that `fpemu layout` emits is run, and must find what `fpemu relayout` placed."""

import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

np = pytest.importorskip("numpy")


def cases(fpemu):
    """For each layout: its name, a size with padding where it pads, and every element's offset."""
    known = fpemu("layout", "?", "--shape", "1x1", status=2).split("Choose from")[1]
    for name in re.findall(r"\w{3,}", known):
        sizes = fpemu("layout", name, "--shape", "256x64")
        rows = 300 if "rows padded" in sizes else 384
        columns = 70 if "columns padded" in sizes else 128
        shape = f"{rows}x{columns}"
        if name == "triton_hopper_data":  # moves bits too, so relayout cannot carry numbers
            offsets = np.array([[0, 16], [64, 80]])
        else:
            np.save("in.npy", np.arange(rows * columns, dtype="i4").reshape(rows, columns) + 1)
            fpemu("relayout", "in.npy", "-o", "out.npy", "--to", name)
            stored = np.load("out.npy").ravel()
            placed = np.flatnonzero((stored > 0) & (stored <= rows * columns))
            offsets = placed[np.argsort(stored[placed])].reshape(rows, columns)
        yield name, shape, offsets


def check_compiled(fpemu, language, call, compiler, file):
    source, body, expected = "#include <cstdio>\n", "", []
    for name, shape, offsets in cases(fpemu):
        source += fpemu("layout", name, "--shape", shape, "--emit", language)
        body += f"""
            for (int r = 0; r < {offsets.shape[0]}; ++r)
              for (int c = 0; c < {offsets.shape[1]}; ++c)
                std::printf("%d\\n", int({name}{call}(r, c)));"""
        expected += offsets.ravel().tolist()
    Path(file).write_text(f"{source}\nint main() {{{body}}}\n")
    subprocess.run([*compiler, "-std=c++17", file, "-o", "program"], check=True)
    assert list(map(int, subprocess.check_output(["./program"]).split())) == expected


def test_cuda_as_plain_cpp(fpemu):
    check_compiled(fpemu, "cuda", "_offset", ["c++", "-Wall", "-Wextra", "-Werror"], "main.cc")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
def test_cuda_with_nvcc(fpemu):
    check_compiled(fpemu, "cuda", "_offset", ["nvcc"], "main.cu")


@pytest.mark.skipif(
    not shutil.which("nvcc") or "CUTLASS_PATH" not in os.environ,
    reason="needs nvcc, and CUTLASS in $CUTLASS_PATH",
)
def test_cute(fpemu):
    compiler = ["nvcc", f"-I{os.environ['CUTLASS_PATH']}/include"]
    check_compiled(fpemu, "cute", "_layout{}", compiler, "main.cu")


KERNEL = """
import triton.language as tl

@triton.jit
def kernel(out, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.arange(0, 512)[:, None]
    column = tl.arange(0, 128)[None, :]
    mask = (row < ROWS) & (column < COLUMNS)
    tl.store(out + row * COLUMNS + column, {}_offset(row, column), mask)
"""


def test_triton_in_its_interpreter(fpemu, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    torch = pytest.importorskip("torch")
    pytest.importorskip("triton")
    for name, shape, offsets in cases(fpemu):
        code = fpemu("layout", name, "--shape", shape, "--emit", "triton")
        Path(f"{name}.py").write_text(code + KERNEL.format(name))
        specification = importlib.util.spec_from_file_location(name, Path(f"{name}.py").resolve())
        module = importlib.util.module_from_spec(specification)
        specification.loader.exec_module(module)
        out = torch.zeros(offsets.shape, dtype=torch.int32)
        module.kernel[(1,)](out, *offsets.shape)
        assert np.array_equal(out.numpy(), offsets), name


def test_where_and_offset_are_inverses(fpemu):
    arguments = ["layout", "blocked_128x4", "--shape", "130x7"]
    assert fpemu(*arguments, "--where", "37,5") == "(37, 5) is at offset 597\n"
    assert fpemu(*arguments, "--offset", "597") == "offset 597 holds (37, 5)\n"
    assert "padding" in fpemu(*arguments, "--offset", "515")
    assert "outside" in fpemu(*arguments, "--where", "130,0", status=2)
    assert "no offset 2048" in fpemu(*arguments, "--offset", "2048", status=2)
