"""Faults from public bug reports, each beside a repaired twin. The files lie beside the vectors."""

import os
from pathlib import Path

import pytest

import fpemu

REPORTS = Path(os.environ.get("FPEMU_VECTORS", "/nonexistent")).parent / "cases/reports"
pytestmark = pytest.mark.skipif(not REPORTS.exists(), reason="no cases beside $FPEMU_VECTORS")

# The one cause's id and operand, and words of the report.
ANSWERS = {
    "nan-scale-padding": ("padding", "sfa", "the scales past K = 480 reach the result"),
    "scales-cast-by-value": ("scale-decode", "sfb", "reach the kernel as byte 0"),
    "odd-last-block": ("k-range", None, "k = 64 to 95"),
    "expert-scale-offset": ("scale-layout", "sfb", "leaves out the padding"),
    "second-row-band": ("scale-layout", "sfa", "[128, 0] takes [0, 0]"),
    "columns-interleaved": ("data-layout", "b", "column 2i + 1 holds 32 + i"),
    "float-block-scales": ("scale-decode", "sfa", "not powers of two"),
    "quantizer-scale-pitch": ("scale-layout", "x_scale", "19 blocks a row"),
    "quantizer-unrounded-scale": ("recipe", "x_codes", "follow the unrounded scale"),
    "quantizer-zero-codes": ("unwritten", "x_codes", "Every code is zero"),
}
SETTINGS = {"quantizer-scale-pitch": {"sfa_layout": "aiter_scale"}}
TWINS_SETTINGS = SETTINGS | {"quantizer-zero-codes": {"code_rounding": "stochastic"}}


def verify(name, **settings):
    return fpemu.verify(**fpemu.load(REPORTS / f"{name}.safetensors") | settings)


@pytest.mark.parametrize("name", ANSWERS)
def test_the_fault_gets_its_answer(name):
    cause_id, operand, words = ANSWERS[name]
    report = verify(name, **SETTINGS.get(name, {}))
    assert report.verdict == "wrong"
    assert {(x.id, x.operand, x.confirmed) for x in report.causes} == {(cause_id, operand, True)}
    assert words in " ".join(str(report).split())


@pytest.mark.parametrize("name", ANSWERS)
def test_the_twin_passes(name):
    assert verify(f"{name}-fixed", **TWINS_SETTINGS.get(name, {}))


def test_activations_in_8_bit_integers_are_recognised():
    (cause,) = verify("int8-activations-correct").causes
    assert cause.settings == {"a_recipe": "q8_ggml"}
    assert verify("int8-activations-correct", **cause.settings)
