"""The default run in this process, with a stopwatch around all that exactness adds to it.

python -m benchmarks.speed.contenders.checks cnn|own.py:Cnn
"""

import gc
import json
import os
import sys
import time
from pathlib import Path

from steptrain.settings import Settings
from steptrain.spec import Spec, merge
from steptrain.store import FolderStore
from steptrain.training import conditions
from steptrain.training.learner.learner import Learner
from steptrain.training.loose.tracker import LooseState
from steptrain.training.recipes import assembly, imports
from steptrain.training.recipes.recipe import Recipe
from steptrain.training.witness import Recorder
from steptrain.training.work.step import Step
from steptrain.training.work.witnessing import Witnessing
from tests.support.rig import Rig
from tests.support.shelf import Shelf

TIMED = {
    Witnessing: ["__init__", "after_commit", "after_batch", "look_ahead"],
    Recorder: ["before_forward", "after_update", "after_validation_batch"],
    Learner: ["_fingerprint_tables", "_track_loose_state"],
    LooseState: ["capture", "restore"],
    Step: ["_report_loose_state"],
    assembly: ["reach_loose_state"],
    conditions: ["environment"],
    imports: ["begin"],
}


class Stopwatch:
    seconds, running = 0.0, False

    def around(self, function):
        def timed(*arguments, **options):
            if self.running:
                return function(*arguments, **options)
            self.running, began = True, time.perf_counter()
            try:
                return function(*arguments, **options)
            finally:
                self.running, self.seconds = False, self.seconds + time.perf_counter() - began

        return timed


def main() -> None:
    gc.freeze()  # as a step process does
    watch, store = Stopwatch(), FolderStore(Path("store").absolute())
    for owner, names in TIMED.items():
        for name in names:
            setattr(owner, name, watch.around(getattr(owner, name)))
    code = Shelf(store).bundle({"own.py": Path("own.py").read_bytes()}) if ":" in sys.argv[1] else None
    rig = Rig(store, merge(Spec().to_json(), {"model": sys.argv[1], "code": code}), Recipe, allow_code=True)
    rig.settings = Settings(store, Path(os.environ["STEPTRAIN_DATA_DIR"]), allow_code=True)
    rig.project, began = rig.now.spec.project, time.perf_counter()
    rig.finish()
    assert rig.view().exactness.status == "verified"
    print(json.dumps({"seconds": time.perf_counter() - began, "checks_seconds": watch.seconds}))


if __name__ == "__main__":
    main()
