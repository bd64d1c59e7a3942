"""A whole search inside the test's process. A test chooses the order in which a wave's trials run."""

import json
from dataclasses import replace

from orchestrators.search import search
from orchestrators.training import train_run
from steptrain.runs import catalog
from steptrain.search import trial_runs
from steptrain.search.director import direct
from steptrain.spec.validation import parse
from steptrain.steps.generations import first_plan
from steptrain.steps.payloads import RunRef, SearchRequest
from tests.support.rig import Context, Rig


class SearchContext(Context):
    def call_sub_orchestrator(self, name, plan, instance_id):
        assert (name, instance_id) == ("TrainingOrchestrator", plan["run"]["id"])
        return json.loads(json.dumps(plan))

    def task_all(self, calls):
        return "wave", calls


class SearchRig(Rig):
    order = staticmethod(list)

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.waves = []

    def drive(self, store=None):
        ref = RunRef(id=self.record.id, nonce=self.record.nonce, generation=self.now.generation)
        return self.orchestrate(search, first_plan(self.run, self.now, ref), store, SearchContext)

    def deliver(self, name, payload, store=None):
        if name != "SearchActivity":
            return super().deliver(name, payload, store)
        settings = replace(self.settings, store=store or self.settings.store)
        return json.loads(json.dumps(direct(settings, parse(SearchRequest, payload, "payload")).to_json()))

    def _serve(self, name, payload, store):
        if name != "wave":
            return super()._serve(name, payload, store)
        self.waves.append([plan["run"]["id"] for plan in payload])
        outputs = {plan["run"]["id"]: self.orchestrate(train_run, plan, store) for plan in self.order(payload)}
        return [outputs[run_id] for run_id in self.waves[-1]]

    def pause(self):
        super().pause()
        trial_runs.settle_trials(self.settings.store, self.record)

    def trial(self, number):
        record = catalog.get(self.settings.store, f"{self.record.id}-t{number}")
        return Rig(self.settings.store, recipe=self.recipe, record=record)

    def table(self):
        return [trial.model_dump(exclude={"id"}) for trial in self.view().trials]

    def outcome(self):
        assert self.now.state == "completed", self.failure or self.now
        result = self.now.result
        return self.table(), result.best_trial.rpartition("-")[2], result.model_copy(update={"best_trial": None})
