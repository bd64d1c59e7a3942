"""One step of a run in a process of its own, and that process's peak memory. A second call restores the first's state.

python -m benchmarks.speed.contenders.step_memory SPEC_AS_JSON LAST_BATCH
"""

import json
import os
import sys
from pathlib import Path

from steptrain.control import verbs
from steptrain.runs import catalog
from steptrain.settings import Settings
from steptrain.spec import parse_spec
from steptrain.steps.attempt import StepContext
from steptrain.steps.payloads import RunRef, Target, TrainRequest, TrainResult
from steptrain.store import FolderStore
from steptrain.training.runtime import Runtime
from steptrain.training.work.entry import execute
from steptrain.training.work.warm import Warm


def main() -> None:
    settings = Settings(FolderStore(Path("store").absolute()), Path(os.environ["STEPTRAIN_DATA_DIR"]))
    spec = parse_spec(json.loads(sys.argv[1]))
    record = catalog.find(settings.store, "memory") or verbs.create(settings, "memory", spec, None)
    run = RunRef(id=record.id, nonce=record.nonce, generation=verbs.open_run(settings, record)[1].generation)
    context = StepContext(settings)
    request = TrainRequest(run=run, target=Target(epoch=spec.epochs, batch=int(sys.argv[2])))
    result = execute(context, request, Warm(Runtime(context)))
    assert isinstance(result, TrainResult) and result.model_state and result.optimizer_state, result
    # Not getrusage, which starts from the parent's peak.
    peak_bytes = 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    print(json.dumps({"peak": peak_bytes, "checkpoint": result.model_state.size + result.optimizer_state.size}))


if __name__ == "__main__":
    main()
