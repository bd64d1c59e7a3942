"""The holes that batches leave in the heap do not add up."""

import platform
import subprocess
import sys

import pytest

from steptrain.executors import step_process

# Each freed block has an untouched one behind it, and is too small for the next.
BATCHES = """
import numpy, psutil
from steptrain.system import heap
heap._INTERVAL_SECONDS = 0
trimmer, kept, before = heap.Trimmer(), [], psutil.Process().memory_info().rss
for number in range(20):
    trimmer.between_batches()
    block = b"x" * (2**24 + 2**16 * number)
    kept.append(numpy.empty(len(block) + 2**15, "uint8"))
    del block
print(psutil.Process().memory_info().rss - before)
"""


def growth(program):
    environ = step_process.environment({"NUMPY_MADVISE_HUGEPAGE": "0", "PYTHONPATH": ":".join(sys.path)})
    return int(subprocess.check_output([sys.executable, "-c", program], env=environ))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is trimmed")
def test_a_process_does_not_grow_by_a_block_with_each_batch():
    assert growth(BATCHES) < 200 * 2**20 < growth(BATCHES.replace("trimmer.between_batches()", "pass"))
