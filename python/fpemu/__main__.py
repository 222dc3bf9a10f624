"""The `fpemu` command, which is the C++ program."""

import os
import signal
import sys
from pathlib import Path

from . import _core


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would keep that
    os.environ["FPEMU_PYTHON"] = sys.executable  # for a script that `simulate` is given
    os.execv(Path(_core.__file__).parent / "bin" / "fpemu", ["fpemu", *sys.argv[1:]])


if __name__ == "__main__":
    main()
