"""Keeping gloo's threads from preempting the workers when they wake. No result depends on it.

With a worker on every core, such a preemption can cost more than the message does.
"""

import contextlib
import os
import sys
from pathlib import Path


def lower_priority() -> None:
    """Linux only. Without threads of that name, nothing happens."""
    if sys.platform == "linux":
        for thread in Path("/proc/self/task").glob("*"):  # psutil does not give threads' names
            with contextlib.suppress(OSError):
                if b"gloo" in (thread / "comm").read_bytes():
                    os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))
