"""`steptrain run --dry-run`: the host trains a few batches, and says what the whole run would take."""

import contextlib
import sys

from rich.filesize import decimal
from rich.text import Text

from steptrain.cli.output import FAILED, output
from steptrain.client.connection import Call, Connection, Json
from steptrain.client.display.columns import facts
from steptrain.client.display.text import duration
from steptrain.client.remote import choose_remote
from steptrain.client.source import SpecSource
from steptrain.client.watch import Watch
from steptrain.embedded.launcher import Launcher, Need
from steptrain.embedded.serving import Terminated
from steptrain.errors import SteptrainError
from steptrain.runs.ids import new_run_id
from steptrain.search.plan import doubts, plan_of
from steptrain.spec import parse_spec

_MAX_ENDINGS = 30


def dry_run(source: SpecSource, host: str | None, key: str | None) -> int:
    spec = parse_spec(source.anchored)
    plan = {"plan": plan_of(spec).model_dump()} if spec.search else {}
    for note in spec.determined.notes if spec.determined else []:
        output.warn(note)
    if spec.search:
        for doubt in doubts(spec):
            output.warn(doubt)
        output.print(*_describe_plan(plan["plan"]))
    target = choose_remote(host, key) or Launcher(foreground=True, least_need=Need.TRAINING)
    try:
        answer = _ask(Connection(target), source)
    finally:
        if isinstance(target, Launcher):  # the host may have taken up other runs, which only SIGTERM should halt
            target.close(hand_over=not isinstance(sys.exception(), Terminated))
    if answer["printed"]:
        output.note(answer["printed"].rstrip())
    if error := answer["error"]:
        if error.get("traceback"):
            output.note(error["traceback"].rstrip())
        output.result({"error": error | {"field": None}} | plan)
        output.fail(SteptrainError(f"the dry run failed: {error['message']}"))
        return FAILED
    for warning in answer["estimate"]["warnings"]:
        output.warn(warning)
    estimate = answer["estimate"]
    if not plan:
        output.result(estimate, *_describe(estimate))
        return 0
    # Only the first trial in a process pays for starting it.
    seconds = estimate["batches"] * estimate["batch_seconds"] * plan["plan"]["total_work"] / spec.length
    total = Text(f"At that pace, all trials together would train for about {duration(max(1, seconds))} on one core.")
    lines = _describe(estimate, " of the first trial, for its full length")
    output.result(estimate | plan | {"search_seconds": round(seconds, 3)}, *lines, total)
    return 0


def _ask(connection: Connection, source: SpecSource) -> Json:
    document, id = source.upload(connection), new_run_id()
    answer = connection.send(Call("POST", "estimates", ("status",), {"id": id}, document, Need.NEW_RUN))
    output.note("Dry run: training a few batches on the host...")
    watch = Watch(connection)
    try:
        while answer["status"] == "running":
            watch.rest()
            answer = watch.ask(Call("GET", f"estimates/{id}", ("status", "estimate", "error", "printed")))
    except KeyboardInterrupt:
        _forget(connection, id)
        raise
    _forget(connection, id)
    return answer


def _forget(connection: Connection, id: str) -> None:
    with contextlib.suppress(SteptrainError):  # all that would stay is a few lines of history
        connection.send_once(Call("DELETE", f"estimates/{id}", ("deleted",), answer_seconds=10))


def _describe_plan(plan: Json) -> list[Text]:
    unit, total, whole = plan["unit"], plan["total_work"], plan["work_without_stopping"]
    rows = [
        (f"{each['trials']:,} trial{'s' * (each['trials'] != 1)}", f"ending at {each['length']:,} of the {unit}")
        for each in plan["endings"][-_MAX_ENDINGS:]
    ]
    saving = f", {total / whole:.0%} of the {whole:,} without stopping" if total < whole else ""
    rows.append(("total work", f"{total:,} {unit}{saving}"))
    head = f"{plan['searcher']} search of {plan['trials']:,} trials, up to {plan['concurrent_trials']} at a time:"
    return [Text(head), *facts(rows)]


def _describe(estimate: Json, subject: str = "") -> list[Text]:
    memory, gpu_memory = estimate["peak_memory_bytes"], estimate["peak_gpu_memory_bytes"]
    rows = [
        ("total time", f"about {duration(max(1, estimate['total_seconds']))}"),
        ("peak memory", decimal(memory) if memory else "unknown"),
        *([("peak GPU memory", decimal(gpu_memory))] if gpu_memory else []),
        ("checkpoint size", decimal(estimate["checkpoint_bytes"])),
        ("batches", f"{estimate['batches']:,}, at {1000 * estimate['batch_seconds']:,.1f} ms each"),
        ("steps", f"{estimate['steps']:,}"),
        ("device", f"{estimate['device']} (threads: {estimate['threads']})"),
    ]
    origin = f"{estimate['batches_tried']:,} batches{subject}"
    return [Text(f"Estimated from {origin}. No run was made."), *facts(rows)]
