"""The commands that start or continue a run and follow it, and `run --dry-run`."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Annotated

import typer
from rich.filesize import decimal
from rich.text import Text

from steptrain.cli import formatting
from steptrain.cli.options import AsJson, Assignments, Detach, Host, Key, NewId, RunId
from steptrain.cli.output import FAILED, INTERRUPTED, output
from steptrain.client import Run
from steptrain.client.client import VERIFIED_BATCHES, control_call, fetch_run, start_run
from steptrain.client.connection import ApiCall, Connection, Json, Poller
from steptrain.client.display import LIVE, duration, facts
from steptrain.client.remote import Remote, choose_remote
from steptrain.client.source import SpecSource
from steptrain.data.names import plural
from steptrain.embedded.launcher import Launcher, Need
from steptrain.embedded.serving import Terminated
from steptrain.errors import ConflictError, InputError, NotFoundError, SteptrainError
from steptrain.runs.catalog import check_run_id, new_run_id
from steptrain.search.searchers import forecast, search_warnings
from steptrain.spec import parse_spec

_MAX_ENDINGS = 30


class _TimedOutError(SteptrainError):
    code = "timeout"


def run(
    spec: Annotated[
        str | None,
        typer.Argument(metavar="SPEC", help="A spec or a Determined config; - for stdin. Default: a CNN on MNIST."),
    ] = None,
    assignments: Assignments = None,
    id: NewId = None,
    detach: Detach = False,
    dry: Annotated[
        bool, typer.Option("--dry-run", help="Only try a few batches, and estimate time, memory and checkpoint size.")
    ] = False,
    host: Host = None,
    key: Key = None,
    as_json: AsJson = False,
) -> int:
    """Train a model, and follow it to the end."""
    source = SpecSource.of(spec, assignments or [])
    if dry:
        return _dry_run(source, host, key)
    id = new_run_id() if id is None else id
    return _train(id, lambda connection: start_run(connection, source, id), host, key, detach=detach)


def verify(
    spec: Annotated[str | None, typer.Argument(metavar="SPEC", help="As for `run`.")] = None,
    assignments: Assignments = None,
    batches: Annotated[int, typer.Option(metavar="N", help="How many batches to train.")] = VERIFIED_BATCHES,
    as_json: AsJson = False,
) -> int:
    """Check that your code resumes exactly: train a few batches here, uncut and cut, and compare."""
    from steptrain.client import verification  # loads the executor

    verdict = verification.verify(SpecSource.of(spec, assignments or []), batches)
    output.print(*verdict["notes"], stderr=True)
    output.warn(*verdict["warnings"])
    output.result(verdict, formatting.verdict(verdict))
    return 0 if verdict["exact"] else FAILED


def wait(
    id: RunId,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Give up after this long. The run continues.")
    ] = None,
    host: Host = None,
    key: Key = None,
    as_json: AsJson = False,
) -> int:
    """Follow a run until it ends or is paused."""
    if timeout is not None and not timeout >= 0:
        raise InputError(f"--timeout: must be 0 or more seconds, not {timeout:g}", field="timeout")
    return _train(id, lambda connection: fetch_run(connection, id), host, key, timeout=timeout)


def resume(
    id: RunId,
    assignments: Assignments = None,
    code: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Use the current code in this project folder.")
    ] = None,
    detach: Detach = False,
    host: Host = None,
    key: Key = None,
    as_json: AsJson = False,
) -> int:
    """Continue a paused or failed run, or one whose step is lost."""
    changes = SpecSource.of(None if code is None else {"code": code}, assignments or [])
    return _train(id, lambda connection: fetch_run(connection, id).resume(changes), host, key, detach=detach)


def extend(
    id: RunId,
    epochs: Annotated[int, typer.Option(metavar="TOTAL", help="The new total, counting the epochs done.")],
    assignments: Assignments = None,
    detach: Detach = False,
    host: Host = None,
    key: Key = None,
    as_json: AsJson = False,
) -> int:
    """Train a run for more epochs."""
    changes = SpecSource.of(None, assignments or [])
    return _train(id, lambda connection: fetch_run(connection, id).extend(epochs, changes), host, key, detach=detach)


def fork(
    parent: RunId,
    checkpoint: Annotated[str, typer.Option(metavar="latest|best|ID", help="The checkpoint to start from.")] = "latest",
    assignments: Assignments = None,
    id: NewId = None,
    detach: Detach = False,
    host: Host = None,
    key: Key = None,
    as_json: AsJson = False,
) -> int:
    """Start a new run from a checkpoint of another."""
    changes = SpecSource.of(None, assignments or [])
    id = new_run_id() if id is None else id

    def begin(connection: Connection) -> Run:
        return fetch_run(connection, parent, patient=True).fork(changes, checkpoint=checkpoint, id=id)

    return _train(id, begin, host, key, detach=detach)


def _train(
    run_id: str,
    begin: Callable[[Connection], Run],
    host: str | None,
    key: str | None,
    *,
    detach: bool = False,
    timeout: float | None = None,
) -> int:
    """Call `begin`, follow the run that it returns, and give the exit code."""
    check_run_id(run_id)
    # Only a second Ctrl-C gets as far as `_connection`. Like SIGTERM, it asks for everything to end.
    with _connection(host, key, foreground=not detach, stop_all_on=(Terminated, KeyboardInterrupt)) as connection:
        # The commands that are suggested must reach the same host.
        run_args = run_id if host is None else f"{run_id} --host {getattr(connection.target, 'url', host)}"
        run = None
        try:
            run = begin(connection)
            if run.existed:
                output.warn(f"{formatting.title(run)} exists already, so no new one was started.")
            if run.status in LIVE and (url := _lasting_url(connection.target)):
                output.note(f"Dashboard: {url}/api/dashboard#/runs/{run.id}")
            return _report_detached(run, run_args) if detach else _follow(run, run_args, timeout)
        except KeyboardInterrupt:
            return _interrupt(connection, run_id, run_args, following=run is not None)


@contextlib.contextmanager
def _connection(
    host: str | None, key: str | None, *, foreground: bool, stop_all_on: tuple[type[BaseException], ...]
) -> Iterator[Connection]:
    """Connect for training. A host in this process hands its runs to a background one, except on `stop_all_on`."""
    target = choose_remote(host, key) or Launcher(foreground=foreground, least_need=Need.TRAINING)
    try:
        yield Connection(target)
    finally:
        if isinstance(target, Launcher):
            target.close(hand_over=not isinstance(sys.exception(), stop_all_on))


def _lasting_url(target: Remote | Launcher) -> str | None:
    """Return the host's URL, or None for an embedded host that ends with its work: that link would soon be dead."""
    if isinstance(target, Remote):
        return target.url
    return target.host.address.url if target.host and target.host.address.lasting else None


def _report_detached(run: Run, run_args: str) -> int:
    output.warn(*run.warnings)
    output.note(f"{formatting.title(run)} is {run.status}. Follow it with: steptrain wait {run_args}")
    output.result(run.to_json(), run.id)
    return 0


def _follow(run: Run, run_args: str, timeout: float | None) -> int:
    if run.status in LIVE:
        output.note(f"{formatting.title(run)}: {formatting.outline(run)}")
    try:
        run.wait(timeout, progress=True)
    except TimeoutError as error:
        raise _TimedOutError(str(error)) from None
    _summarize(run, run_args)
    return 0 if run.status == "completed" else FAILED


def _interrupt(connection: Connection, run_id: str, run_args: str, *, following: bool) -> int:
    target = connection.target
    if isinstance(target, Remote):
        words = "Stopped following. The run continues" if following else "Stopped. If the run has started, it continues"
        output.note(f"{words}; to end it: steptrain cancel {run_args}")
    elif target.host is not None:
        if following:
            output.note("Pausing at the next batch...")
        with contextlib.suppress(NotFoundError):  # the interrupt came before the run was made
            try:
                run = Run(connection, connection.send(control_call("pause", run_id, {"cause": "interrupt"})))
            except ConflictError:  # the run ended at the same moment
                run = fetch_run(connection, run_id)
            _summarize(run, run_args)
    return INTERRUPTED


def _summarize(run: Run, run_args: str) -> None:
    # Cause and advice go to stderr, where they are seen even if stdout is kept in a file.
    if run.status == "completed":
        output.result(run.to_json(), *formatting.trials(run), *formatting.summary(run))
    else:
        output.print(*formatting.trials(run), *formatting.summary(run), *formatting.advice(run, run_args), stderr=True)
        output.result(run.to_json())


def _dry_run(source: SpecSource, host: str | None, key: str | None) -> int:
    """Have the host train a few batches, and print what the whole run would take."""
    spec = parse_spec(source.anchored)
    plan = {"plan": forecast(spec).model_dump()} if spec.search else {}
    output.warn(*spec.notes)
    if spec.search:
        output.warn(*search_warnings(spec))
        output.print(*_describe_plan(plan["plan"]))
    with _connection(host, key, foreground=True, stop_all_on=(Terminated,)) as connection:
        answer = _request_estimate(connection, source)
    if answer["printed"]:
        output.note(answer["printed"].rstrip())
    if error := answer["error"]:
        if error.get("traceback"):
            output.note(error["traceback"].rstrip())
        output.result({"error": error | {"field": None}} | plan)
        raise SteptrainError(f"the dry run failed: {error['message']}")
    estimate = answer["estimate"]
    output.warn(*estimate["warnings"])
    if not plan:
        output.result(estimate, *_describe_estimate(estimate))
        return 0
    # Only the first trial in a process pays for starting it.
    seconds = estimate["batches"] * estimate["batch_seconds"] * plan["plan"]["total_work"] / spec.length
    total = Text(f"At that pace, all trials together would train for about {duration(max(1, seconds))} on one core.")
    lines = _describe_estimate(estimate, " of the first trial, for its full length")
    output.result(estimate | plan | {"search_seconds": round(seconds, 3)}, *lines, total)
    return 0


def _request_estimate(connection: Connection, source: SpecSource) -> Json:
    document, id = source.upload(connection), new_run_id()
    answer = connection.send(
        ApiCall("POST", "estimates", ("status",), {"id": id}, document, Need.NEW_RUN, patient=True)
    )
    output.note("Dry run: training a few batches on the host...")
    poller = Poller(connection)
    try:
        while answer["status"] == "running":
            poller.sleep()
            answer = poller.send(ApiCall("GET", f"estimates/{id}", ("status", "estimate", "error", "printed")))
    finally:
        with contextlib.suppress(SteptrainError):  # at worst, a few lines of history stay
            connection.send_once(ApiCall("DELETE", f"estimates/{id}", ("deleted",), timeout_seconds=10))
    return answer


def _describe_plan(plan: Json) -> list[Text]:
    unit, total, whole = plan["unit"], plan["total_work"], plan["work_without_stopping"]
    rows = [
        (plural(each["trials"], "trial"), f"ending at {each['length']:,} of the {unit}")
        for each in plan["endings"][-_MAX_ENDINGS:]
    ]
    saving = f", {total / whole:.0%} of the {whole:,} without stopping" if total < whole else ""
    rows.append(("total work", f"{total:,} {unit}{saving}"))
    head = f"{plan['searcher']} search of {plan['trials']:,} trials, up to {plan['concurrent_trials']} at a time:"
    return [Text(head), *facts(rows)]


def _describe_estimate(estimate: Json, subject: str = "") -> list[Text]:
    memory, gpu_memory = estimate["peak_memory_bytes"], estimate["peak_gpu_memory_bytes"]
    rows = [
        ("total time", f"about {duration(max(1, estimate['total_seconds']))}"),
        ("peak memory", decimal(memory) if memory else "unknown"),
        *([("peak GPU memory", decimal(gpu_memory))] if gpu_memory else []),
        ("checkpoint size", decimal(estimate["checkpoint_bytes"])),
        *([("frozen weights", f"{decimal(frozen)}, stored once")] if (frozen := estimate.get("frozen_bytes")) else []),
        ("batches", f"{estimate['batches']:,}, at {1000 * estimate['batch_seconds']:,.1f} ms each"),
        ("steps", f"{estimate['steps']:,}"),
        ("device", f"{estimate['device']} (threads: {estimate['threads']})"),
    ]
    origin = f"{estimate['batches_tried']:,} batches{subject}"
    return [Text(f"Estimated from {origin}. No run was made."), *facts(rows)]
