"""Copies a run from the store to MLflow. This is safe to repeat, to interrupt, and to do from two hosts at once.

No record is kept of what was sent: the server is asked for the last batch of each curve. If two hosts ask at the
same moment, they send identical points, timestamps included, and MLflow's databases keep one of each.
"""

import bisect
import contextlib
import functools
import json
import posixpath
import re
from collections.abc import Callable

from steptrain.errors import DamagedError, NotFoundError, UnavailableError
from steptrain.runs import catalog, checkpoints, lifecycle, logs
from steptrain.runs.catalog import RunRecord
from steptrain.runs.checkpoints import Manifest
from steptrain.runs.lifecycle import Transition
from steptrain.runs.records import Record, RunFolder, sha256, timestamp
from steptrain.search.trial_runs import all_trials
from steptrain.settings import Settings
from steptrain.spec import Spec
from steptrain.spec.changes import leaves
from steptrain.store import Store
from steptrain.tracking.curves import points, with_result
from steptrain.tracking.server import MlflowRun, Server

# MLflow has no paused status. As RUNNING, a run that is never resumed would look active for ever.
_STATUSES = {"completed": "FINISHED", "failed": "FAILED", "cancelled": "KILLED", "paused": "KILLED"}
# The strictest limits of any server: those on names apply on Windows, and those on values in older releases.
_MAX_NAME = 250
_MAX_VALUE = 500
_REFUSED = re.compile(r"[^\w./ -]")
_RESERVED = ("mlflow.", "steptrain.")


class Link(Record):
    mlflow_run_id: str
    experiment_id: str


class Stamp(Record):
    """The timestamp of the metric rows from the index in this record's name up to `end`. Rows have no time."""

    end: int
    at: str


def has_stopped(transition: Transition) -> bool:
    return transition.state not in {"running", "restarting"}


class Mirror:
    """Keeps one MLflow run up to date."""

    def __init__(self, server: Server, store: Store, record: RunRecord) -> None:
        self._server, self._record, self._run = server, record, RunFolder(store, record.nonce)
        self._reported: tuple[int, str, list[str]] | None = None  # transition number, status, newest checkpoint
        self._points_sent: tuple[str, list[str]] | None = None  # MLflow's run id, newest checkpoint
        self.link: Link | None = None

    def update(
        self,
        experiment: str,
        transition: Transition,
        *,
        parent: Link | None = None,
        scored: RunFolder | None = None,
        waiting: bool = False,
    ) -> None:
        """Send what is new. A trial has a `parent` and may be `waiting` at a rung. `scored` is a search's winner."""
        status = "RUNNING" if waiting else _STATUSES.get(transition.state, "RUNNING")
        newest = checkpoints.counted_ids(self._run, transition)[:1]
        if (transition.number, status, newest) == self._reported:
            return
        mlflow_run = self.open(experiment)
        if status == "RUNNING" and mlflow_run.status != "RUNNING":
            self._server.set_status(mlflow_run.id, status, transition.at)
        if transition.result or (mlflow_run.id, newest) != self._points_sent:
            self._send_points(mlflow_run, transition, scored or self._run)
        self._send_labels(mlflow_run, transition, parent)
        if status != "RUNNING":  # last, so that a run that shows as ended has all its points
            self._server.set_status(mlflow_run.id, status, transition.at)
        self._reported, self._points_sent = (transition.number, status, newest), (mlflow_run.id, newest)

    def abandon(self) -> None:
        """Mark a deleted run as killed. Its data stays in MLflow."""
        mlflow_run = self._server.read(self.link.mlflow_run_id) if self.link else None
        if mlflow_run is not None and mlflow_run.status == "RUNNING":
            self._server.set_status(mlflow_run.id, "KILLED", timestamp())

    def open(self, experiment: str) -> MlflowRun:
        """Return the linked MLflow run. If there is none, create it and store the link."""
        run, record, name = self._run, self._record, f"mlflow/{self._server.fingerprint}"
        try:
            self.link = run.read(Link, name)
            if self.link is not None and (mlflow_run := self._server.read(self.link.mlflow_run_id)):
                return mlflow_run
            stale = self.link is not None  # the server has lost its database
        except DamagedError:
            stale = True
        if stale:
            run.store.delete(f"{run.prefix}{name}.json")
        return self._claim(name, self._server.find_or_create(experiment, record.id, run.nonce, record.created_at))

    def _claim(self, name: str, run_id: str) -> MlflowRun:
        if mlflow_run := self._server.read(run_id):
            self.link = Link(mlflow_run_id=run_id, experiment_id=mlflow_run.experiment_id)
            if not self._create(name, self.link):
                self.link = self._run.read(Link, name) or self.link
            if self.link.mlflow_run_id != run_id:  # another host made one at the same moment
                self._server.delete(run_id)
                mlflow_run = self._server.read(self.link.mlflow_run_id)
        if mlflow_run is None:
            raise UnavailableError("the server does not find the run that it has just made")
        return mlflow_run

    def _create(self, name: str, record: Record) -> bool:
        """Write a record, unless the run was deleted while the server was answering."""
        if lifecycle.current(self._run) is None:
            raise catalog.no_such_run(self._record.id)
        return self._run.create(name, record)

    def _send_points(self, mlflow_run: MlflowRun, transition: Transition, scored: RunFolder) -> None:
        scored_transition = transition if scored == self._run else lifecycle.current(scored)
        if scored_transition is None or (newest := checkpoints.newest_manifest(scored, scored_transition)) is None:
            return
        committed = newest.books.metrics if scored == self._run else checkpoints.RowList()
        rows, time_of = committed.read(scored)[0], self._stamp(len(committed), newest)
        result = transition.result.model_dump() if transition.result else None
        missing = [
            (name, point.batch, point.value, time_of(point.row) if point.row < len(rows) else transition.at)
            for point in points(with_result(rows, result, newest.standing.position.batch))
            if point.batch > mlflow_run.last_batches.get(name := accepted_name(point.name), -1)
        ]
        self._server.add_points(mlflow_run.id, missing)

    def _stamp(self, count: int, newest: Manifest) -> Callable[[int], str]:
        """Give rows that have no timestamp their checkpoint's. Return a function from a row's index to its time."""

        @functools.cache
        def read(start: int) -> Stamp:
            with contextlib.suppress(DamagedError):
                if stamp := self._run.read(Stamp, f"stamps/{start:012}"):
                    return stamp
            return Stamp(end=start + 1, at=self._record.created_at)

        starts = [int(name) for name in self._run.names("stamps")]
        while (end := read(starts[-1]).end if starts else 0) < count:
            self._create(f"stamps/{end:012}", Stamp(end=count, at=newest.created_at))
            starts.append(end)
        return lambda row: read(starts[max(0, bisect.bisect(starts, row) - 1)]).at

    def _send_labels(self, mlflow_run: MlflowRun, transition: Transition, parent: Link | None) -> None:
        parameters, tags = _parameters(transition.spec), _tags(self._record, transition)
        if parent is not None:
            tags["mlflow.parentRunId"] = parent.mlflow_run_id
        # A parameter can never change in MLflow, so a tag gives its new value.
        for key, first in mlflow_run.parameters.items():
            tag, value = accepted_name(f"steptrain.now.{key}"), parameters.get(key, "null")
            is_spec_key = key.partition(".")[0] in type(transition.spec).model_fields
            if (is_spec_key and value != first) or tag in mlflow_run.tags:
                tags[tag] = value
        tags = {key: "" for key in ("steptrain.error", "steptrain.weights_sha256") if key in mlflow_run.tags} | tags
        refused = self._server.add_labels(
            mlflow_run.id,
            {key: value for key, value in parameters.items() if key not in mlflow_run.parameters},
            {key: value for key, value in tags.items() if mlflow_run.tags.get(key) != value},
        )
        if refused:
            logs.warn(self._run, f"MLflow refused these parameters or tags: {', '.join(refused)[:300]}.")


class MirrorGroup:
    """The mirror of a run or, for a search, also those of its trials. An update with nothing new sends nothing."""

    def __init__(self, settings: Settings, record: RunRecord) -> None:
        self._settings, self._store, self._record = settings, settings.store, record
        self._server = Server(settings)
        self._mirror = Mirror(self._server, self._store, record)
        self._trials: dict[str, Mirror] = {}
        self._ended: set[tuple[str, int]] = set()
        """Completed trials, each with the number of the search's transition. Only a winner trains again later."""

    def link(self, run_id: str) -> Link | None:
        """Return the link of the run, or of one of its trials."""
        return self._trials.get(run_id, self._mirror).link

    def update(self) -> Transition | None:
        """Return the transition that was reported, or None if the run is deleted."""
        with contextlib.suppress(NotFoundError):
            if transition := lifecycle.current(RunFolder(self._store, self._record.nonce)):
                self._update(transition)
                return transition
        for mirror in [*self._trials.values(), self._mirror]:
            mirror.abandon()
        return None

    def _update(self, transition: Transition) -> None:
        from_spec = transition.spec.tracking.experiment if transition.spec.tracking else None
        experiment = from_spec or self._settings.experiment_name or transition.spec.run_name[:250]
        if transition.spec.search is not None:
            if self._mirror.link is None:
                self._mirror.open(experiment)
            self._update_trials(experiment, transition)
        best = transition.result.best_trial if transition.result else None
        winner = RunFolder(self._store, catalog.get(self._store, best).nonce) if best else None
        self._mirror.update(experiment, transition, scored=winner)

    def _update_trials(self, experiment: str, search: Transition) -> None:
        for trial in all_trials(self._store, self._record):
            if (trial.id, search.number) in self._ended or (transition := lifecycle.current(trial.folder)) is None:
                continue
            if trial.id not in self._trials:
                self._trials[trial.id] = Mirror(self._server, self._store, catalog.get(self._store, trial.id))
            # A trial ends with its search, even if its own state does not show that yet.
            halted = has_stopped(search)
            if halted and transition.state == "running":
                transition = transition.model_copy(update={"state": "paused"})
            waiting = transition.state == "paused" and not halted
            self._trials[trial.id].update(experiment, transition, parent=self._mirror.link, waiting=waiting)
            if transition.state == "completed":
                self._ended.add((trial.id, search.number))


@functools.lru_cache(maxsize=4096)
def accepted_name(name: str) -> str:
    """Return the name if MLflow accepts it, else a sanitized one with a hash that keeps different names apart."""
    is_plain_path = posixpath.normpath(name) == name and name != "." and not name.startswith(("..", "/"))
    if is_plain_path and len(name) <= _MAX_NAME and not _REFUSED.search(name):
        return name
    parts = (part.strip(".") for part in _REFUSED.sub("_", name).split("/"))
    sanitized = "/".join(filter(None, parts))[: _MAX_NAME - 7]
    return f"{sanitized}_{sha256(name.encode(errors='backslashreplace'))[:6]}"


def _parameters(spec: Spec) -> dict[str, str]:
    document = spec.model_dump(mode="json", exclude={"version", "name", "tags", "tracking"})
    if spec.recipe and spec.model.is_default:
        del document["model"]["name"]  # only the default, since the recipe builds its own
    return {accepted_name(key): _text(value) for key, value in leaves(document) if value not in (None, [], {})}


def _tags(record: RunRecord, transition: Transition) -> dict[str, str]:
    users = {f"tags.{key}" if key.startswith(_RESERVED) else key: value for key, value in transition.spec.tags.items()}
    ours = {
        "mlflow.user": record.owner,
        "steptrain.id": record.id,
        "steptrain.name": transition.spec.run_name,
        "steptrain.status": transition.state,
        "steptrain.forked_from": record.parent and record.parent.id,
        "steptrain.error": transition.error and transition.error.message,
        "steptrain.weights_sha256": transition.result and transition.result.weights_sha256,
        "steptrain.best_trial": transition.result and transition.result.best_trial,
    }
    return {accepted_name(key): _text(value) for key, value in (users | ours).items() if value is not None}


def _text(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.replace("\0", "?").encode(errors="replace").decode()[:_MAX_VALUE]  # PostgreSQL takes no NUL
