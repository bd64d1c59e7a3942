"""The background host: `python -m steptrain.embedded STOP_MARK`, as started by `launcher.spawn`."""

import os
import sys
import time
from pathlib import Path

from steptrain.embedded.home import Home, host_settings
from steptrain.embedded.launcher import PATIENCE_SECONDS, find
from steptrain.embedded.serving import Serving, exit_normally_on_signals
from steptrain.errors import SteptrainError

IDLE_LIMIT_SECONDS = 60


def serve_until_idle(stop_mark: str, idle_limit_seconds: float = IDLE_LIMIT_SECONDS) -> None:
    """Wait for the home's lock and serve. Give up if another host gets it, or `steptrain stop` is run."""
    home = Home.from_environment()
    settings = host_settings(home, os.environ, Path.cwd())
    deadline = time.monotonic() + PATIENCE_SECONDS
    while home.exists() and home.stop_mark() == stop_mark and time.monotonic() < deadline:
        if serving := Serving.claim(home, settings, background=True):
            try:
                serving.run(idle_limit_seconds)
            finally:
                serving.close()
        if serving or find(home):
            return
        time.sleep(0.05)


if __name__ == "__main__":
    exit_normally_on_signals()
    try:
        serve_until_idle(sys.argv[1])
    except SteptrainError as error:
        sys.exit(error.message)
