"""A run whose orchestration is in the test's process, and whose steps are on real local workers."""

import json
from pathlib import Path
from unittest import mock

from steptrain.executors import dispatch
from steptrain.spec import merge
from steptrain.spec.validation import parse
from steptrain.steps.payloads import EvaluateRequest, TrainRequest
from tests.support import team_recipes
from tests.support.rig import Rig
from tests.support.search_rig import SearchRig
from tests.support.shelf import Shelf


class TeamRig(Rig):
    def __init__(self, store, executor, workers, recipe=None, changes=None, **args):
        self.executor, spec = executor, {"resources": {"workers": workers}}
        if recipe is not None:
            code = Shelf(store).bundle({"recipes.py": Path(team_recipes.__file__).read_bytes()})
            spec |= {"code": code, "recipe": {"name": f"recipes.py:{recipe}", "args": args}}
        super().__init__(store, merge(spec, changes or {}), allow_code=True)

    def deliver(self, name, payload, store=None):
        kind = {"TrainActivity": TrainRequest, "EvaluateActivity": EvaluateRequest}.get(name)
        if kind is None:
            return super().deliver(name, payload, store)
        with mock.patch.multiple(dispatch, current_settings=lambda: self.settings, _executor=self.executor):
            return json.loads(json.dumps(dispatch.dispatch(parse(kind, payload, "payload"))))

    def step(self):
        """Deliver one step that would train to the end."""
        ref = {"id": self.record.id, "nonce": self.record.nonce, "generation": self.now.generation}
        return self.deliver("TrainActivity", {"run": ref, "target": {"epoch": self.now.spec.epochs}})


class TeamSearchRig(TeamRig, SearchRig):
    pass
