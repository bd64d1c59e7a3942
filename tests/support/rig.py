"""A whole run inside the test's process: the real orchestrator, steps and store, with no host between them.

That makes a run cost milliseconds, and lets a test fail any batch or any write.
"""

import contextlib
import json
import traceback
import warnings
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime
from unittest import mock

import torch
from torch import nn

from orchestrators.training import train_run
from steptrain.control import verbs
from steptrain.executors import dispatch
from steptrain.runs import catalog, checkpoints, logs
from steptrain.runs.catalog import new_run_id
from steptrain.settings import Settings
from steptrain.spec import merge, parse_spec
from steptrain.spec.validation import parse
from steptrain.steps.attempt import StepContext
from steptrain.steps.generations import first_plan
from steptrain.steps.payloads import EvaluateRequest, RetryRequest, RunRef, TrainRequest
from steptrain.steps.plan import Plan
from steptrain.store import Store
from steptrain.training import codec
from steptrain.training.recipes import imports
from steptrain.training.recipes.recipe import Recipe
from steptrain.training.runtime import Runtime
from steptrain.training.samples.base import TensorSamples
from steptrain.training.work.entry import execute
from steptrain.training.work.warm import Warm
from steptrain.training.work.witnessing import Witnessing
from steptrain.uploads import frozen
from steptrain.views import runs

# Three epochs of five batches.
TINY = {"epochs": 3, "batch_size": 8, "optimizer": "adamw", "resources": {"threads": 1, "device": "cpu"}}


class Killed(BaseException):
    """Stands for SIGKILL: no `except Exception` sees it, so nothing is saved."""


class Tiny(Recipe):
    """Dropout and BatchNorm on a few random points. `after_forward` is where a test makes trouble."""

    samples = 40

    def build_datasets(self):
        generator = torch.Generator().manual_seed(5)
        inputs = torch.randn(self.samples + 90, 6, generator=generator)
        labels = (inputs[:, 0] > 0).long() + (inputs[:, 1] > 0.5).long()
        train = TensorSamples(inputs[: self.samples], labels[: self.samples])
        return {"train": train, "test": TensorSamples(inputs[self.samples :], labels[self.samples :])}

    def build_model(self):
        return nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Dropout(0.3), nn.Linear(12, 3))

    def loss(self, model, batch):
        loss = super().loss(model, batch)
        return self.after_forward(model, loss) if model.training else loss

    def after_forward(self, model, loss):
        return loss


def troubled(trouble, base=Tiny):
    """A recipe that calls `trouble[n](model, loss)` in its nth forward pass, counted over all attempts.

    The batch that a step trains ahead, for its last checkpoint's witness, is not counted.
    """

    class Troubled(base):
        calls = 0

        def after_forward(self, model, loss):
            if any(frame.f_code is Witnessing.look_ahead.__code__ for frame, _ in traceback.walk_stack(None)):
                return loss
            Troubled.calls += 1
            changed = trouble.get(Troubled.calls, lambda *_: None)(model, loss)
            return changed if isinstance(changed, torch.Tensor) else loss

    return Troubled


def raising(error):
    def trouble(*_):
        raise error

    return trouble


class HookedStore(Store):
    """Calls `hook(verb, key)` before each change."""

    def __init__(self, inner, hook):
        self.inner, self.hook = inner, hook

    def read(self, key):
        return self.inner.read(key)

    def read_range(self, key, offset, size):
        return self.inner.read_range(key, offset, size)

    def entries(self, prefix):
        return self.inner.entries(prefix)

    def _page(self, prefix, limit, position):
        return self.inner._page(prefix, limit, position)

    def sweep(self, prefix, older_than):
        self.inner.sweep(prefix, older_than)

    def clear(self, prefix):
        self.inner.clear(prefix)

    def write(self, key, data):
        self.hook("write", key)
        self.inner.write(key, data)

    def create(self, key, data):
        self.hook("create", key)
        return self.inner.create(key, data)

    def delete(self, key):
        self.hook("delete", key)
        self.inner.delete(key)


class CountingStore(HookedStore):
    def __init__(self, inner):
        self.calls = Counter()
        super().__init__(inner, lambda verb, _key: self.calls.update([verb]))

    def read(self, key):
        self.calls["read"] += 1
        return super().read(key)

    def entries(self, prefix):
        self.calls["entries"] += 1
        return super().entries(prefix)

    def read_range(self, key, offset, size):
        self.calls["read"] += 1
        return super().read_range(key, offset, size)

    def _page(self, prefix, limit, position):
        self.calls["page"] += 1
        return super()._page(prefix, limit, position)


class Context:
    """The part of the SDK's context that the orchestrator uses. Everything passes through JSON."""

    current_utc_datetime = datetime(2030, 1, 1, tzinfo=UTC)

    def __init__(self, plan):
        self.plan, self.next_plan, self.status = plan, None, None

    def get_input(self):
        return json.loads(json.dumps(self.plan))

    def set_custom_status(self, status):
        self.status = status

    def call_activity(self, name, payload):
        return name, json.loads(json.dumps(payload, allow_nan=False))

    def create_timer(self, fire_at):
        return "timer", (fire_at - self.current_utc_datetime).total_seconds()

    def continue_as_new(self, plan):
        self.next_plan = plan


def execute_cold(context, request, recipe):
    """As in a new process: nothing is kept from the last activity."""
    with contextlib.closing(Runtime(context, default_recipe=recipe)) as runtime:
        return execute(context, request, Warm(runtime))


class Rig:
    project = None
    warm = None

    def __init__(self, store, changes=None, recipe=Tiny, record=None, run_id=None, **settings):
        self.settings = Settings(store, data_dir=None, **settings)
        self.recipe = recipe
        spec = parse_spec(merge(TINY, changes or {}))
        self.record = record or verbs.create(self.settings, run_id or new_run_id(), spec, None)
        self.calls, self.waits, self.job, self.failure = [], [], None, None

    @property
    def run(self):
        return verbs.open_run(self.settings, self.record)[0]

    @property
    def now(self):
        return verbs.open_run(self.settings, self.record)[1]

    def plan(self):
        ref = RunRef(id=self.record.id, nonce=self.record.nonce, generation=self.now.generation)
        return Plan.from_json(first_plan(self.run, self.now, ref))

    def deliver(self, name, payload, store=None):
        settings = replace(self.settings, store=store or self.settings.store)
        if name == "RetryActivity":
            with mock.patch.object(dispatch, "current_settings", lambda: settings):
                return dispatch.note_retry(parse(RetryRequest, payload, "payload"))
        request = parse(TrainRequest if name == "TrainActivity" else EvaluateRequest, payload, "payload")
        self.job = StepContext(settings)
        self.job.project = self.project or self.record.spec.project
        with warnings.catch_warnings():
            warnings.filterwarnings("error", module="steptrain")
            result = (
                execute(self.job, request, self.warm) if self.warm else execute_cold(self.job, request, self.recipe)
            )
        return json.loads(json.dumps(result.to_json(), allow_nan=False))

    def drive(self, store=None):
        """Run the orchestration to its end and return its output. If it fails, `failure` says why."""
        return self.orchestrate(train_run, self.plan().to_json(), store)

    def orchestrate(self, orchestrator, plan, store, context_type=Context):
        while plan is not None:
            context = context_type(plan)
            orchestration, answer = orchestrator(context), None
            try:
                while True:
                    failed = isinstance(answer, Exception)
                    name, payload = orchestration.throw(answer) if failed else orchestration.send(answer)
                    answer = self._serve(name, payload, store)
            except StopIteration as stop:
                output, plan = stop.value, context.next_plan
            except RuntimeError as error:
                self.failure = str(error)
                return None
        return output

    def _serve(self, name, payload, store):
        if name == "timer":
            return self.waits.append(payload)
        self.calls.append((name, payload))
        assert len(self.calls) < 5000, "the orchestration does not end"
        try:
            return self.deliver(name, payload, store)
        except (Killed, Exception) as error:
            if not isinstance(error, Killed) and name != "RetryActivity":
                raise
            return Exception(f"Activity function '{name}' failed: {error!r}")

    @contextlib.contextmanager
    def staying_warm(self):
        """Let each activity find what the last one has left, as in one step process."""
        imports.forget()  # an earlier test's project, which that test may still hold
        self.warm = Warm(Runtime(StepContext(self.settings), default_recipe=self.recipe))
        try:
            yield
        finally:
            self.warm.runtime.close()
            self.warm = None

    def pause(self):
        """Pause, and have the step at work notice at once rather than at its next heartbeat."""
        verbs.pause(self.settings, self.record, "pause")
        self.job.interruption = "pause"

    def resume(self, changes=None, epochs=None):
        verbs.resume(self.settings, self.record, changes or {}, epochs)

    def fork(self, which="latest", changes=None):
        record = verbs.fork(self.settings, self.record, which, changes or {}, new_run_id(), None)
        fork = Rig(self.settings.store, recipe=self.recipe, record=record, allow_code=self.settings.allow_code)
        fork.project = self.project
        return fork

    def delete(self):
        catalog.remove(self.settings.store, self.record)

    def view(self):
        """Without the warning that these barely trained models get whatever a test does."""
        view = runs.run_view(self.settings, self.record, self.now)
        return view.model_copy(update={"warnings": [each for each in view.warnings if "never predicts" not in each]})

    def metrics(self, kind=None):
        return [row for row in runs.metric_rows(self.run, self.now)[0] if kind in (None, row["kind"])]

    def checkpoints(self):
        return runs.checkpoint_views(self.run, self.now)

    def log(self):
        return "\n".join(line.message for line in logs.read(self.run).logs)

    def newest(self):
        return checkpoints.load(self.run, self.checkpoints()[0].id)

    def model_state(self):
        """The newest, as a download gives it: frozen weights included."""
        newest = self.newest()
        return b"".join([newest.model, *frozen.stream(self.run.store, newest.manifest.frozen)])

    def weights(self):
        return codec.decode(self.model_state())["weights"]

    def outcome(self):
        """All that must be equal between two runs: result, weights, optimizer state and metrics."""
        assert self.now.state == "completed", self.failure or self.now
        return self.now.result, self.newest().manifest.optimizer.sha256, self.metrics()

    def finish(self, store=None):
        self.drive(store)
        return self.outcome()
