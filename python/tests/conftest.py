import json
import subprocess
import sys

import pytest


@pytest.fixture
def command():
    """Runs the `fpemu` command."""

    def run(*arguments):
        words = [sys.executable, "-m", "fpemu", *map(str, arguments)]
        return subprocess.run(words, capture_output=True, text=True)

    return run


@pytest.fixture
def simulate(command, tmp_path):
    """Runs a program in `fpemu simulate`. The result's `summary` is the JSON."""

    def run(card, *program):
        path = tmp_path / "summary.json"
        result = command("simulate", "--card", card, "--json", path, "--", *program)
        result.summary = json.loads(path.read_text(encoding="utf-8"))
        assert result.returncode == result.summary["status"], result.stderr
        return result

    return run
