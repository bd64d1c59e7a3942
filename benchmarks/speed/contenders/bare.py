"""Our loop, tuned as in a step process, with no host, orchestration, store or checkpoint.

python -m benchmarks.speed.contenders.bare cnn|lenet5|mlp
"""

import gc
import json
import os
import sys
from pathlib import Path


def main() -> None:
    gc.disable()
    from steptrain.settings import Settings
    from steptrain.spec import parse_spec
    from steptrain.steps.attempt import StepContext
    from steptrain.store import FolderStore
    from steptrain.training import codec
    from steptrain.training.cursor import Scoring
    from steptrain.training.loop import Loop
    from steptrain.training.runtime import Runtime

    gc.freeze()
    gc.enable()
    context = StepContext(Settings(FolderStore(Path("unused")), Path(os.environ["STEPTRAIN_DATA_DIR"])))
    loop = Loop(Runtime(context), parse_spec({"model": sys.argv[1]}))
    while not loop.finished:
        loop.advance()
    test, scoring = loop.learner.splits["test"], Scoring()
    while scoring.samples < len(test):
        scoring = loop.learner.score_batch(test, scoring)
    result = scoring.means() | {"weights_sha256": codec.weights_sha256(loop.learner.model.state_dict())}
    print(json.dumps(result), flush=True)
    os._exit(0)  # a step process does not wait for the interpreter's teardown either


if __name__ == "__main__":
    main()
