"""Corners of torch.mm's outputs on an H100, at shapes for which cuBLAS takes unusual paths.

In the first two, the products cancel in pairs, so that the output is nothing but rounding error.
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
