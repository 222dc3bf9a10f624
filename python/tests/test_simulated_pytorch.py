"""`fpemu simulate` on programs that use PyTorch."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).resolve().parent / "programs"
SUBMISSIONS = Path(os.environ.get("FPEMU_VECTORS", "/nonexistent")).parent / "cases/submissions"
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="no Triton")


@pytest.fixture(autouse=True)
def _own_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.mark.skipif(not SUBMISSIONS.exists(), reason="no cases beside $FPEMU_VECTORS")
@pytest.mark.parametrize(
    ("name", "card", "simulated", "emulated"),
    [
        ("nvfp4_gemv", "b200", {}, {"torch._scaled_mm": 1}),
        ("nvfp4_dual_gemm", "b200", {}, {"torch._scaled_mm": 2}),
        ("matmul", "l4", {"_matmul_128x128x32_default": 1}, {}),
        ("mxfp4_mm", "mi355x", {}, {"aiter.gemm_a16wfp4_preshuffle": 1}),
    ],
)
def test_a_submission(simulate, name, card, simulated, emulated):
    path = SUBMISSIONS / f"{name}.py"
    result = simulate(card, sys.executable, PROGRAMS / "submission.py", path, name)
    assert result.returncode == 0, result.stderr
    assert (result.summary["simulated"], result.summary["emulated"]) == (simulated, emulated)
    assert ("Nothing is simulated" in result.stderr) == (card == "mi355x")


@pytest.mark.parametrize(("card", "tests"), [("h100", "pytorch_cases"), ("mi355x", "aiter_cases")])
def test_cases(simulate, card, tests):
    result = simulate(card, *PYTEST, PROGRAMS / f"{tests}.py")
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.summary["emulated"] and result.summary["on_cpu"]


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_an_extension(simulate):
    right = simulate("b200", sys.executable, PROGRAMS / "extension.py", 3)
    assert (right.stdout, right.summary["simulated"]) == ("[1.0, 3.0, 5.0]\n", {"Shift": 1})
    wrong = simulate("b200", sys.executable, PROGRAMS / "extension.py", 4)
    (fault,) = wrong.summary["faults"]
    assert "x[threadIdx.x] + 1" in Path(fault["file"]).read_text().splitlines()[fault["line"] - 1]
    assert "fpemu.KernelFault" in wrong.stderr and not wrong.stdout


STRAY = """
import contextlib, torch, triton, triton.language as tl

@triton.jit
def stray(x):
    tl.store(x + tl.arange(0, 8), 1)

with contextlib.suppress(Exception):
    stray[(1,)](torch.empty(7, device="cuda"))
"""


@pytest.mark.parametrize(
    ("card", "source", "status", "words"),
    [
        ("b200", STRAY, 1, "program.py:6: out-of-bounds: "),
        ("mi355x", STRAY, 2, "Triton's kernels are not simulated for mi355x"),
        (
            "mi355x",
            "import aiter\ntry: aiter.fused_moe()\nexcept: pass",
            2,
            "aiter.fused_moe is not",
        ),
    ],
)
def test_a_caught_error_still_fails_the_command(simulate, tmp_path, card, source, status, words):
    (tmp_path / "program.py").write_text(source)
    result = simulate(card, sys.executable, tmp_path / "program.py")
    assert (result.returncode, result.summary["program_status"]) == (status, 0)
    assert words in result.stderr
