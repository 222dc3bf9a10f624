"""Fixtures for the Python tests that drive the program."""

import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent
PROGRAM = Path(os.environ.get("FPEMU_PROGRAM", ROOT / "build/release/fpemu")).resolve()


@pytest.fixture
def program():
    return PROGRAM


@pytest.fixture
def fpemu(tmp_path, monkeypatch):
    """Runs the program in a scratch folder, checks its exit status and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        result = subprocess.run([PROGRAM, *map(str, arguments)], capture_output=True, text=True)
        assert result.returncode == status, result.stdout + result.stderr
        return result.stderr if status == 2 else result.stdout

    return run
