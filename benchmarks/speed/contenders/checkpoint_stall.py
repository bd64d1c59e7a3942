"""How long a checkpoint of a ResNet-50 with Adam holds training up, beside a copy of the same tensors in memory.

python -m benchmarks.speed.contenders.checkpoint_stall REPEATS
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.speed.race import spread
from steptrain.control import verbs
from steptrain.settings import Settings
from steptrain.spec import parse_spec
from steptrain.steps.attempt import Attempt, StepContext
from steptrain.store import FolderStore
from steptrain.training.loop import Loop
from steptrain.training.runtime import Runtime
from steptrain.training.work.committer import Committer

SPEC = {"model": "resnet50", "data": {"source": "mnist-sample", "image_size": 64}, "batch_size": 16}


def milliseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - start)


def main() -> None:
    settings, spec = Settings(FolderStore(Path("store").absolute()), Path("data")), parse_spec(SPEC)
    context, record = StepContext(settings), verbs.create(settings, "stall", spec, None)
    attempt = Attempt(context, record.id, *verbs.open_run(settings, record))
    loop = Loop(Runtime(context), spec)
    commits = Committer(attempt, loop, None)
    loop.advance()
    moments = [tensor for state in loop.learner.optimizers.all[0].state.values() for tensor in state.values()]
    tensors = [*loop.learner.model.state_dict().values(), *moments]
    copies, stalls, losses = [], [], []
    for _ in range(int(sys.argv[1]) + 2):
        batch = statistics.median(milliseconds(loop.advance) for _ in range(5))
        copies.append(milliseconds(lambda: [tensor.clone() for tensor in tensors]))
        stalls.append(milliseconds(lambda: commits.begin("periodic")))
        losses.append(0.0)
        while commits.busy():
            losses[-1] += milliseconds(loop.advance) - batch
    figures = {
        "megabytes": round(sum(tensor.nbytes for tensor in tensors) / 1e6),
        "copy_ms": spread(copies, 0),
        "held_up_ms": spread(stalls, 0),
        "ratio": round(statistics.median(stalls) / statistics.median(copies), 2),
        "lost_to_the_writer_ms": spread(losses, 0),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
