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
