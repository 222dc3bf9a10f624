"""The simulator gives the bits that an H100 gave for our own kernels and random programs."""

import importlib
import json
from pathlib import Path

import pytest

import fpemu

pytest.importorskip("torch")
pytest.importorskip("triton")

ROOT = Path(__file__).parents[2]
CARD = json.loads((ROOT / "captures/h100-simulator.json").read_text())


@pytest.fixture
def comparison(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "python/hardware")
    return lambda module: importlib.import_module(f"comparison.{module}")


@pytest.mark.parametrize("name", CARD["kernels"])
def test_a_triton_kernel(comparison, name):
    with fpemu.simulating("h100"):
        out = getattr(comparison("own_workloads"), name)(comparison("tensors").Tensors())
    assert comparison("records").digest(out.numpy()) == CARD["kernels"][name]


def test_random_programs_over_every_scalar_form(comparison):
    programs, digest = comparison("ptx_programs"), comparison("records").digest
    assert len(CARD["programs"]) == programs.PER_ROUND
    for number, digests in enumerate(CARD["programs"]):
        program = programs.program(number)
        ptx, outputs = digests.split()
        assert digest(program.ptx.encode()) == ptx, "the generator has changed: record it again"
        assert digest(program.simulate(90)) == outputs, f"program {number} gives other bits"
