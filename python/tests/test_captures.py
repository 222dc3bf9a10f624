"""Outputs from an H100: whole operations, and corners of torch.mm's on cuBLAS's unusual paths.

In the first two corners the products cancel in pairs, so the output is only rounding error.
"""

from pathlib import Path

import pytest

import fpemu


def capture(name):
    return fpemu.load(Path(__file__).parent / "captures" / f"h100-mm-{name}.safetensors")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("residue", {"unit": "hopper", "k_slice": None, "k_residue": 64}),
        ("split-k8", {"unit": "hopper_mma_k8", "k_slice": 64, "k_residue": 32}),
    ],
)
def test_the_path_is_found(name, expected):
    report = fpemu.assert_gemm(**capture(name), require="bit-exact")
    assert expected.items() <= report.arithmetic.items()


def test_partial_sums_in_bf16_are_lossy():
    case = capture("bf16-partials")
    report = fpemu.verify(**case)
    assert (report.verdict, report.arithmetic["k_slice"]) == ("lossy", 72)
    assert 'partial_dtype="bf16"' in repr(report)
    case["out"][3, 4] += 20
    assert fpemu.verify(**case).verdict == "wrong"


OPERATIONS = sorted((Path(__file__).parents[2] / "captures/h100-operations").glob("*.safetensors"))


def test_all_operations_are_there():
    assert len(OPERATIONS) == 15


@pytest.mark.parametrize("path", OPERATIONS, ids=lambda path: path.stem)
def test_a_whole_operation_is_reproduced(path):
    case = fpemu.load(path)
    assert fpemu.verify(**case).verdict == "bit-exact"
    name = "out" if "out" in case else "x_codes"
    case[name][2:4] = case[name][[3, 2]]
    assert fpemu.verify(**case).verdict == "wrong"
