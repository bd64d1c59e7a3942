"""The `steptrain` command."""

import gc
import signal
import sys
from typing import NoReturn


def main() -> NoReturn:
    try:
        gc.disable()  # importing makes no garbage, and a run's step process cannot start until it is done
        # Imported here, so that Ctrl-C in the half second that it takes shows no traceback.
        from steptrain.cli.app import run_command

        gc.freeze()
        gc.enable()
        code = run_command(sys.argv[1:])
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    # Only exit hooks are left. Cutting them short loses nothing: a step commits when its parent dies.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    gc.freeze()  # skips a slow last collection of every module at exit
    sys.exit(code)
