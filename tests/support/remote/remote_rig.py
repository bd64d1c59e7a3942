"""A run on a make-believe job service inside the test's process. All else is real: supervision, jobs and store."""

import contextlib
import io
import json
import os
import time
from types import SimpleNamespace
from unittest import mock

from steptrain.executors import dispatch
from steptrain.executors.ray import backend
from steptrain.executors.remote import supervision, work
from steptrain.executors.remote.backend import Backend, JobStatus
from steptrain.spec import merge
from steptrain.spec.validation import parse
from steptrain.steps import tickets
from steptrain.steps.payloads import EvaluateRequest, TrainRequest
from steptrain.training.work import entry
from tests.support.rig import Killed, Rig, Tiny
from tests.support.search_rig import SearchRig


class Service(Backend):
    """A job waits until the orchestrator sleeps on a timer. Then `on_timer` acts, by default running all that wait."""

    title, poll_seconds = "the service", 1

    def __init__(self, monkeypatch):
        self.jobs, self.states, self.printed, self.stopped = {}, {}, {}, []
        self.recipe, self.fault, self.on_timer, self.skew = Tiny, None, self.run_all, 0
        began = time.time()
        clock = SimpleNamespace(time=lambda: began + self.skew)
        monkeypatch.setattr(backend, "from_settings", lambda _settings: self)
        monkeypatch.setattr(supervision, "time", clock)
        monkeypatch.setattr(tickets, "time", clock)

    def check(self, resources):
        pass

    def submit(self, submission):
        if self.status(submission.name).phase == "absent":
            self.jobs[submission.name], self.states[submission.name] = submission, "live"

    def status(self, name):
        if self.fault:
            raise self.fault
        return JobStatus(self.states.get(name, "absent"), "Queued")

    def stop(self, name):
        if self.status(name).phase == "live":
            self.stopped.append(name)
            self.states[name] = "ended"

    def output(self, name):
        return self.printed.get(name, "")

    @property
    def live(self):
        return [name for name, state in self.states.items() if state == "live"]

    def run_all(self, **environ):
        for name in self.live:
            self.run(name, **environ)
            self.states[name] = "ended"

    def run(self, name, **environ):
        def execute(context, request, warm, execute=entry.execute):
            warm.runtime.default_recipe = self.recipe
            return execute(context, request, warm)

        with (
            mock.patch.dict(os.environ, {**self.jobs[name].environment, **environ}),
            mock.patch.object(entry, "execute", execute),
            contextlib.redirect_stderr(io.StringIO()) as printed,
            contextlib.suppress(Killed, SystemExit),
        ):
            work.work(0)
        self.printed[name] = printed.getvalue()


class RemoteRig(Rig):
    def __init__(self, store, service, changes=None, **options):
        self.service = service
        super().__init__(store, merge({"resources": {"executor": "ray"}}, changes or {}), **options)

    def deliver(self, name, payload, store=None):
        kind = {"TrainActivity": TrainRequest, "EvaluateActivity": EvaluateRequest}.get(name)
        if kind is None or not self.now.spec.resources.is_remote:
            return super().deliver(name, payload, store)
        with mock.patch.object(dispatch, "current_settings", lambda: self.settings):
            return json.loads(json.dumps(dispatch.dispatch(parse(kind, payload, "payload"))))

    def _serve(self, name, payload, store):
        if name == "timer":
            self.service.on_timer()
        return super()._serve(name, payload, store)


class RemoteSearchRig(RemoteRig, SearchRig):
    pass
