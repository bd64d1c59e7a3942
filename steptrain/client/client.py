"""The Python API: a Client starts and finds runs, and a Run follows and controls one."""

import builtins
import contextlib
import copy
import itertools
import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, cast

from steptrain.client import comparison, results
from steptrain.client.connection import ApiCall, Connection, Json, Poller, connect
from steptrain.client.display import ProgressLine
from steptrain.client.remote import Remote
from steptrain.client.source import GivenSpec, SpecSource
from steptrain.embedded.launcher import Need, NoHomeError
from steptrain.errors import NotFoundError, UnavailableError
from steptrain.runs.catalog import check_run_id, new_run_id
from steptrain.spec.validation import check_document, field_error

if TYPE_CHECKING:
    from steptrain.training.inference.trained import Module

VERIFIED_BATCHES = 12

_PAGE_SIZE = 200  # the most that the API gives
_MOST_FETCHED_SINGLY = 50
_STOPPED = ("completed", "failed", "cancelled", "paused")
_RUN_KEYS = ("id", "status", "spec", "progress")
# A control call may wait for a checkpoint, and on Azure for a termination too.
_CONTROL_SECONDS = 120

T = TypeVar("T")
GivenPath = str | os.PathLike[str]
Changes = Mapping[str, Any] | SpecSource | None


class Client:
    """Starts and finds runs on one host.

    The host is `host`, else STEPTRAIN_HOST, else the one saved by `steptrain login`. With none of those, or
    with "embedded", it is the embedded host, which is started in the background when a call needs it.
    """

    def __init__(self, host: str | None = None, key: str | None = None) -> None:
        self._connection = connect(host, key)

    def __repr__(self) -> str:
        target = self._connection.target
        return f"<steptrain.Client {target.url if isinstance(target, Remote) else target.home.path}>"

    def start(self, spec: GivenSpec = None, id: str | None = None) -> "Run":
        """Upload what a spec or a spec file names, start a run, and return without waiting for it.

        Repeating a start with the same id and spec returns the existing run, with `existed` set.
        """
        return start_run(self._connection, SpecSource.of(spec), new_run_id() if id is None else check_run_id(id))

    def upload(self, spec: GivenSpec) -> Json:
        """Upload the code, files, weights and data that a spec names, and return it with references instead."""
        return SpecSource.of(spec).upload(self._connection)

    def verify(self, spec: GivenSpec = None, batches: int = VERIFIED_BATCHES) -> Json:
        """Check on this machine that a spec's code resumes exactly. No run is made, and no host is called.

        Returns `exact`, and if that is false, the first `batch` that differs and its likeliest `cause`.
        """
        from steptrain.client.verification import verify  # loads the executor

        return verify(SpecSource.of(spec), batches)

    def get(self, id: str) -> "Run":
        return fetch_run(self._connection, id)

    def list(
        self,
        limit: int | None = None,
        *,
        filter: str | None = None,
        name: str | None = None,
        status: str | None = None,
        owner: str | None = None,
        tag: str | None = None,
        sort: str | None = None,
        order: str | None = None,
    ) -> builtins.list["Run"]:
        """List all runs, or the first `limit`, newest first. The other arguments act as in the dashboard.

        `filter` is part of an id, name, owner or tag, and `tag` is "key" or "key=value". `sort` is "created", "name",
        "status", "progress" or "best". `order` is "asc" or "desc", by default "asc" only for names and statuses.
        """
        if limit is not None and limit < 1:
            raise field_error("limit", f"must be 1 or more, not {limit}")
        order = order or ("asc" if sort in ("name", "status") else None)
        query = {"q": filter, "name": name, "status": status, "owner": owner, "tag": tag, "sort": sort, "order": order}
        with contextlib.suppress(NoHomeError):
            if not any(query.values()):
                return [*self._newest(limit)]
            return self._with_ids([*itertools.islice(self._selected_ids(query), limit)])
        return []

    def compare(self, *ids: str) -> Json:
        """Give the `settings` in which these runs differ and their `results`, each with one value for each run."""
        return comparison.compare([self.get(id).to_json() for id in dict.fromkeys(ids)])

    def _newest(self, limit: int | None = None) -> Iterator["Run"]:
        left, cursor = limit or sys.maxsize, None
        while left > 0:
            query = {"limit": min(_PAGE_SIZE, left), "cursor": cursor}
            page = self._connection.send(ApiCall("GET", "runs", ("runs", "next"), query))
            yield from (Run(self._connection, run) for run in page["runs"])
            left, cursor = left - len(page["runs"]), page["next"]
            if cursor is None:
                return

    def _selected_ids(self, query: Json) -> Iterator[str]:
        for offset in itertools.count(0, _PAGE_SIZE):
            window = {"limit": _PAGE_SIZE, "offset": offset}
            page = self._connection.send(ApiCall("GET", "summaries", ("runs", "total"), query | window))
            yield from (run["id"] for run in page["runs"])
            if offset + _PAGE_SIZE >= page["total"]:
                return

    def _with_ids(self, ids: builtins.list[str]) -> builtins.list["Run"]:
        """Fetch these runs one by one, or from the whole list if they are many. Any deleted meanwhile is left out."""
        if len(ids) > _MOST_FETCHED_SINGLY:
            found = {run.id: run for run in self._newest()}
            return [found[id] for id in ids if id in found]
        runs = []
        for id in ids:
            with contextlib.suppress(NotFoundError):
                runs.append(self.get(id))
        return runs


def start_run(connection: Connection, source: SpecSource, run_id: str) -> "Run":
    call = ApiCall("POST", "runs", ("id",), {"id": run_id}, source.upload(connection), Need.NEW_RUN, patient=True)
    with _starting(run_id):
        answer = connection.send(call)
        run = fetch_run(connection, run_id, patient=True)
    run.existed = answer.get("existed", False)
    return run


@contextlib.contextmanager
def _starting(run_id: str) -> Iterator[None]:
    """Name the run if the host is given up on, since a call whose answer was lost may have started it."""
    try:
        yield
    except UnavailableError as error:
        raise UnavailableError(
            f"{error.message}\nRun {run_id} may have started. Repeat this with the id {run_id} (--id, or id= in "
            "Python): that finds the run or starts it, and never makes a second."
        ) from None


def fetch_run(connection: Connection, run_id: str, *, patient: bool = False) -> "Run":
    return Run(connection, connection.send(ApiCall("GET", f"runs/{check_run_id(run_id)}", _RUN_KEYS, patient=patient)))


def control_call(verb: str, run_id: str, body: Json | None = None) -> ApiCall:
    return ApiCall("POST", f"runs/{run_id}/{verb}", _RUN_KEYS, body=body, timeout_seconds=_CONTROL_SECONDS)


class _Key(Generic[T]):
    """An attribute that reads the run object's key of the same name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, run: "Run | None", owner: type) -> T:
        return cast(T, self if run is None else run._json.get(self._name))


class Run:
    """A run as of the last call about it. Reading an attribute never calls the host; `refresh` does."""

    id = _Key[str]()
    name = _Key[str]()
    status = _Key[str]()
    spec = _Key[Json]()
    progress = _Key[Json]()
    steps = _Key[list[Json]]()
    result = _Key[Json | None]()
    error = _Key[Json | None]()
    warnings = _Key[list[str]]()
    exactness = _Key[Json | None]()
    created_at = _Key[str]()
    owner = _Key[str | None]()
    parent = _Key[Json | None]()
    search = _Key[str | None]()
    trials = _Key[list[Json] | None]()

    def __init__(self, connection: Connection, run_object: Json) -> None:
        self._connection = connection
        self._json = run_object
        self.existed: bool = run_object.pop("existed", False)
        """True if the `start` or `fork` that gave this object found the run there already."""

    def __repr__(self) -> str:
        return f"<steptrain.Run {self.id} {self.name!r} {self.status}>"

    def to_json(self) -> Json:
        """Return the whole run object, as the HTTP API gives it."""
        return copy.deepcopy(self._json)

    def refresh(self) -> Self:
        return self._update()

    def wait(self, timeout: float | None = None, *, progress: bool = False) -> Self:
        """Return once the run is completed, failed, cancelled or paused. `status` says which.

        Raises TimeoutError after `timeout` seconds. Neither that nor an interrupt stops the run.
        """
        poller = Poller(self._connection, timeout)
        with ProgressLine() as line:
            while True:
                self._update(poller=poller)
                if progress:
                    line.show(self._json)
                if self.status in _STOPPED:
                    return self
                if poller.expired:
                    raise TimeoutError(f"Run {self.id} is still {self.status} after {timeout:g} s.")
                poller.sleep()

    def pause(self) -> Self:
        """Stop training at the next batch, and keep a checkpoint of it."""
        return self._update(control_call("pause", self.id))

    def resume(self, changes: Changes = None) -> Self:
        """Continue a paused or failed run. `changes` is merged into its spec, and its paths are uploaded."""
        return self._update(self._training_call("resume", changes))

    def extend(self, epochs: int, changes: Changes = None) -> Self:
        """Train further, to a total of `epochs`."""
        return self._update(self._training_call("extend", changes, epochs=epochs))

    def fork(self, changes: Changes = None, *, checkpoint: str = "latest", id: str | None = None) -> "Run":
        """Start a new run from one of this run's checkpoints: "latest", "best" or a checkpoint's id."""
        id = new_run_id() if id is None else check_run_id(id)
        call = self._training_call("fork", changes, new_id=id, checkpoint=checkpoint)
        with _starting(id):
            return Run(self._connection, self._connection.send(replace(call, patient=True)))

    def cancel(self) -> Self:
        """End the run permanently. Its records are kept."""
        return self._update(control_call("cancel", self.id))

    def delete(self) -> None:
        """Remove the run with its checkpoints, metrics and logs."""
        self._connection.send(ApiCall("DELETE", f"runs/{self.id}", ("deleted",), timeout_seconds=_CONTROL_SECONDS))

    def metrics(self) -> list[Json]:
        return results.metric_rows(self._connection, self.id)

    def checkpoints(self) -> list[Json]:
        """List the checkpoints that are kept, newest first."""
        return self._records("checkpoints")

    def logs(self) -> list[Json]:
        """Return the log so far, as `time`, `level` and `message`."""
        return list(self._logs_after(None, self._connection.send))

    def follow_logs(self) -> Iterator[Json]:
        """Yield the log from its start, then each new line, until `wait` would return."""
        poller = Poller(self._connection)
        cursor = None
        while True:
            # The status is read first, so that no line written before the end is missed.
            self._update(poller=poller)
            cursor = yield from self._logs_after(cursor, poller.send)
            if self.status in _STOPPED:
                return
            poller.sleep()

    def export(self, path: str | os.PathLike[str], *, checkpoint: str = "latest", format: str | None = None) -> Path:
        """Write the model as "safetensors", "pt" or "onnx", by default as the suffix says, and return its path.

        Class names and preprocessing go beside it in PATH.json, as does whatever the recipe's `export` writes.
        The formats "csv" and "tensorboard" hold the metrics instead. For "tensorboard", `path` is a folder.
        Any other folder, such as "adapter/", gets only what the recipe's `export` writes.
        """
        written = results.export(self._connection, self.id, path, checkpoint, format)["files"]
        is_folder = format == "tensorboard" or results.names_folder(path, format)
        return Path(path).expanduser().absolute() if is_folder else Path(written[0])

    def predict(self, paths: GivenPath | Iterable[GivenPath], *, checkpoint: str = "latest") -> list[Json]:
        """Return what the recipe's `predict` yields for these files, or else `input`, `label` and `confidence`."""
        given = [paths] if isinstance(paths, str | os.PathLike) else paths
        return list(results.predict(self._connection, self.id, [Path(path).expanduser() for path in given], checkpoint))

    def evaluate(
        self, data: GivenPath | None = None, *, files: Mapping[str, GivenPath] | None = None, checkpoint: str = "latest"
    ) -> Json:
        """Score a checkpoint on this machine, without making a run.

        `data` is new labelled data, and `files` replaces some of a recipe's files. By default it is the run's own.
        """
        return results.evaluate(self._connection, self.id, checkpoint, data, files or {})

    def track(self) -> Json:
        """Have the host send this run's missing data to MLflow. Returns `mlflow_run_id` and `experiment_id`."""
        call = ApiCall("POST", f"runs/{self.id}/track", ("mlflow_run_id",), {}, None, Need.TRAINING, _CONTROL_SECONDS)
        return self._connection.send(call)

    def load_model(self, checkpoint: str = "latest") -> "Module":
        """Load the model, in evaluation mode on the CPU. This imports torch, and the run's own code."""
        return results.fetch_trained(self._connection, self.id, checkpoint)[1].load_model()

    def _update(self, call: ApiCall | None = None, poller: Poller | None = None) -> Self:
        """Send a call that answers with the run. By default, it only reads it."""
        self._json = (poller or self._connection).send(call or ApiCall("GET", f"runs/{self.id}", _RUN_KEYS))
        return self

    def _records(self, kind: str) -> list[Json]:
        return list(self._connection.send(ApiCall("GET", f"runs/{self.id}/{kind}", (kind,)))[kind])

    def _logs_after(self, cursor: str | None, send: Callable[[ApiCall], Json]) -> Generator[Json, None, str | None]:
        """Yield the log's lines after `cursor`, and return the cursor at their end."""
        more = True
        while more:
            page = send(ApiCall("GET", f"runs/{self.id}/logs", ("logs", "cursor", "more"), {"cursor": cursor}))
            yield from page["logs"]
            cursor, more = page["cursor"], page["more"]
        return cursor

    def _training_call(self, verb: str, changes: Changes, new_id: str | None = None, **body: object) -> ApiCall:
        check_document(body)
        source = changes if isinstance(changes, SpecSource) else SpecSource.of(changes)
        if source.given:
            body["spec"] = source.upload_as_changes(self._connection, self.spec)
        return replace(control_call(verb, self.id, body), query={"id": new_id}, need=Need.TRAINING)
