"""The cores and the memory that this process may use, within a container's limits.

psutil does not read cgroups. It is imported late, because most commands load this module and never call it.
"""

import contextlib
import math
import sys
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores(cgroup: Path = _CGROUP) -> int:
    """Return the smaller of the CPU affinity and the container's CPU quota."""
    import psutil

    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, then v1
        with contextlib.suppress(OSError, ValueError):
            quota, period = (int(word) for name in files for word in (cgroup / name).read_text().split())
            if quota > 0:
                return max(1, min(cores, math.floor(quota / period)))
    return cores


def usable_memory_bytes(cgroup: Path = _CGROUP) -> int:
    """Return the smaller of the machine's memory and the container's limit."""
    import psutil

    limits = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # cgroup v2, then v1
        with contextlib.suppress(OSError, ValueError):
            limits.append(int((cgroup / name).read_text()))
    return min(limits)


def peak_memory_bytes() -> int:
    """Return this process's peak resident memory. psutil has that figure only on Windows."""
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
