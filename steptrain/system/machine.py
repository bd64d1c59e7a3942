"""The cores and the memory that this process may use, within a container's limits."""

import contextlib
import math
import os
import sys
from pathlib import Path


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The smaller of the scheduler's affinity and the container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, then v1
        with contextlib.suppress(OSError, ValueError):
            quota, period = (int(word) for name in files for word in (cgroup / name).read_text().split())
            if quota > 0:
                return max(1, min(cores, math.floor(quota / period)))
    return cores


def usable_memory_bytes(cgroup: Path = Path("/sys/fs/cgroup")) -> int | None:
    """The smaller of the machine's memory and the container's limit. None where neither can be read."""
    limits = []
    with contextlib.suppress(AttributeError, OSError, ValueError):  # Windows has no sysconf
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # cgroup v2, then v1
        with contextlib.suppress(OSError, ValueError):
            limits.append(int((cgroup / name).read_text()))
    return min(limits, default=None)


def peak_memory_bytes() -> int | None:
    """The most that this process has had resident."""
    if sys.platform == "win32":
        import ctypes

        # PROCESS_MEMORY_COUNTERS on 64 bits: two 32-bit fields, then eight sizes, of which the peak is the first.
        counters, this_process = (ctypes.c_uint64 * 9)(), ctypes.c_void_p(-1)
        known = ctypes.windll.kernel32.K32GetProcessMemoryInfo(this_process, counters, ctypes.sizeof(counters))
        return int(counters[1]) if known else None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
