"""Other people's CUDA C++, unchanged, in `fpemu simulate`. It needs nvcc and 8 GB of memory."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")


def simulate(card: str, *program: object) -> str:
    """What the program prints. Any fault or refusal fails the test."""
    words = [sys.executable, "-m", "fpemu", "simulate", "--card", card, "--", *map(str, program)]
    # Each of FlashInfer's compilers takes several GB.
    result = subprocess.run(
        words, capture_output=True, text=True, env=os.environ | {"MAX_JOBS": "2"}
    )
    assert result.returncode == 0 and "simulated:  0 " not in result.stderr, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("example", "capability"),
    [
        ("72a_blackwell_nvfp4_bf16_gemm", 100),
        ("72b_blackwell_nvfp4_nvfp4_gemm", 100),
        ("72c_blackwell_mixed_mxfp8_bf16_gemm", 100),
        ("75_blackwell_grouped_gemm_block_scaled", 100),
        ("79a_blackwell_geforce_nvfp4_bf16_gemm", 120),
        ("79b_blackwell_geforce_nvfp4_nvfp4_gemm", 120),
        ("79d_blackwell_geforce_nvfp4_grouped_gemm", 120),
    ],
)
def test_an_example_of_cutlass_passes_its_own_check(
    tmp_path: Path, example: str, capability: int
) -> None:
    package = importlib.metadata.distribution("nvidia-cutlass")
    root = Path(str(package.locate_file("cutlass_library/source")))
    (source,) = root.glob(f"examples/*/{example}.cu")
    folders = [f"-I{root / own}" for own in ("include", "tools/util/include", "examples/common")]
    target = f"arch=compute_{capability}a,code=compute_{capability}a"
    flags = f"-std=c++17 -O1 -DNDEBUG --expt-relaxed-constexpr -gencode {target}"
    build = f"nvcc {flags} {' '.join(folders)} {source} -o {tmp_path}/example"
    # More tiles than one cluster takes over, with ragged edges.
    run = f"{tmp_path}/example --m=1056 --n=1280 --k=512 --groups=2 --iterations=1"
    printed = simulate(f"sm{capability}", "sh", "-c", f"{build} && {run}")
    assert "Disposition: Passed" in printed and "Failed" not in printed


def test_thrust(tmp_path: Path) -> None:
    """Its kernels have flags in shared memory, and blocks that look back at earlier ones."""
    build = f"nvcc -std=c++17 -arch=sm_90 {HERE}/programs/thrust.cu -o {tmp_path}/thrust"
    assert simulate("h100", "sh", "-c", f"{build} && {tmp_path}/thrust") == "1 1 1 1\n"


def test_deepgemm_gives_the_bits_that_it_gave_on_an_h100() -> None:
    printed = simulate("h100", sys.executable, HERE / "programs/deep_gemm_digests.py")
    captured = (HERE.parents[1] / "captures/h100-deepgemm.json").read_text(encoding="utf-8")
    assert json.loads(printed) == json.loads(captured)


@pytest.mark.parametrize(
    ("gemm", "card"),
    [
        ("deep_gemm", "b200"),
        ("deep_gemm", "rtx5090"),
        ("flashinfer_plain_cuda", "b200"),
        ("flashinfer_cutlass", "b200"),
    ],
)
def test_a_blackwell_gemm_is_bit_exact(gemm: str, card: str) -> None:
    program = HERE / "programs/blackwell_libraries.py"
    assert "bit-exact" in simulate(card, sys.executable, program, gemm, card)
