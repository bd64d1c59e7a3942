"""The commands that inspect, stop or remove runs."""

import contextlib
from typing import Annotated

import typer
from rich.filesize import decimal

from steptrain.cli import formatting
from steptrain.cli.options import AsJson, Host, Key, RunId
from steptrain.cli.output import output
from steptrain.client import Client
from steptrain.client.connection import ApiCall, connect
from steptrain.control.garbage import Collected
from steptrain.data.names import plural
from steptrain.embedded.launcher import NoHomeError
from steptrain.errors import InputError

_GC_SECONDS = 240


def list_runs(
    limit: Annotated[int | None, typer.Option("--limit", "-n", metavar="N", help="Only the first N.")] = None,
    filter: Annotated[str | None, typer.Option(metavar="TEXT", help="Part of an id, name, owner or tag.")] = None,
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="Only runs of this name.")] = None,
    status: Annotated[
        str | None, typer.Option(metavar="WORD", help="running, paused, completed, failed or cancelled.")
    ] = None,
    owner: Annotated[str | None, typer.Option(metavar="NAME", help="Only this owner's runs.")] = None,
    tag: Annotated[str | None, typer.Option(metavar="KEY[=VALUE]", help="Only runs with this tag.")] = None,
    sort: Annotated[str | None, typer.Option(metavar="KEY", help="created, name, status, progress or best.")] = None,
    order: Annotated[
        str | None, typer.Option(metavar="asc|desc", help="Default: asc by name or status, else desc.")
    ] = None,
    host: Host = None,
    key: Key = None,
    as_json: AsJson = False,
) -> None:
    """List runs, newest first, or filter and sort them."""
    filters = {"filter": filter, "name": name, "status": status, "owner": owner, "tag": tag}
    runs = Client(host, key).list(limit, sort=sort, order=order, **filters)
    if not runs and not as_json:
        first = "No runs yet. Start one with: steptrain run --set data=mnist-sample"
        output.note("No run matches." if any(filters.values()) else first)
    output.result([run.to_json() for run in runs], *formatting.run_table(runs))


def show(id: RunId, host: Host = None, key: Key = None, as_json: AsJson = False) -> None:
    """Show a run's status, result and spec."""
    run = Client(host, key).get(id)
    output.result(run.to_json(), *formatting.details(run))


def compare(
    ids: Annotated[list[str], typer.Argument(metavar="ID ID...", help="Two or more runs or trials.")],
    host: Host = None,
    key: Key = None,
    as_json: AsJson = False,
) -> None:
    """Show the settings in which runs differ, and their results, side by side."""
    compared = Client(host, key).compare(*ids)
    output.result(compared, *formatting.comparison(compared))


def logs(
    id: RunId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")] = False,
    host: Host = None,
    key: Key = None,
    as_json: AsJson = False,
) -> None:
    """Print a run's log."""
    run = Client(host, key).get(id)
    if not follow:
        lines = run.logs()
        output.result(lines, *map(formatting.log_line, lines))
        return
    lines = []
    for line in run.follow_logs():
        lines.append(line)
        output.print(formatting.log_line(line))
        if output.stdout_closed:
            break
    output.result(lines)


def checkpoints(id: RunId, host: Host = None, key: Key = None, as_json: AsJson = False) -> None:
    """List a run's checkpoints, newest first."""
    kept = Client(host, key).get(id).checkpoints()
    if not kept and not as_json:
        output.note(f"Run {id} has no checkpoint yet.")
    output.result(kept, *formatting.checkpoint_table(kept))


def pause(id: RunId, host: Host = None, key: Key = None, as_json: AsJson = False) -> None:
    """Stop a run at its next batch, to be resumed later."""
    run = Client(host, key).get(id).pause()
    output.result(run.to_json(), *formatting.summary(run))


def cancel(id: RunId, host: Host = None, key: Key = None, as_json: AsJson = False) -> None:
    """End a run permanently, and keep its records."""
    run = Client(host, key).get(id).cancel()
    output.result(run.to_json(), *formatting.summary(run))


def delete(id: RunId, host: Host = None, key: Key = None, as_json: AsJson = False) -> None:
    """Remove a run with its checkpoints, metrics and logs."""
    run = Client(host, key).get(id)
    run.delete()
    output.result({"id": run.id, "deleted": True}, f"{formatting.title(run)} is deleted.")


def gc(
    older_than: Annotated[
        float, typer.Option(metavar="DAYS", help="Remove the runs that ended longer ago than this.")
    ] = 30,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be removed.")] = False,
    host: Host = None,
    key: Key = None,
    as_json: AsJson = False,
) -> None:
    """Remove old runs, and uploads that no run needs."""
    if not 0 <= older_than <= 1e6:
        raise InputError(f"--older-than: must be 0 or more days, not {older_than:g}", field="older_than")
    connection = connect(host, key)
    collected, cursor = Collected(), None
    with contextlib.suppress(NoHomeError):
        while True:
            body = {"older_than_days": older_than, "dry_run": dry_run, "cursor": cursor}
            page = connection.send(ApiCall("POST", "gc", ("runs", "next"), body=body, timeout_seconds=_GC_SECONDS))
            collected += Collected.model_validate(page)
            if (cursor := page["next"]) is None:
                break
    output.warn(*collected.warnings)
    output.result({"dry_run": dry_run} | collected.model_dump(), *_gc_summary(collected, dry_run=dry_run))


def _gc_summary(collected: Collected, *, dry_run: bool) -> list[str]:
    counts = {
        "run": len(collected.runs),
        "abandoned draft": collected.drafts,
        "uploaded chunk": collected.chunks,
        "old state": collected.states,
        "leftover file": collected.leftovers,
    }
    things = ", ".join(plural(count, noun) for noun, count in counts.items() if count)
    verb = "Would remove" if dry_run else "Removed"
    lines = [f"{verb} {things}: {decimal(collected.freed_bytes)}." if things else "There is nothing to remove."]
    lines += (f"  run {run_id}" for run_id in collected.runs)
    if collected.recent_chunks:
        lines.append(
            f"Uploads that no run needs are kept for a day after their last use ({collected.recent_chunks:,} chunks)."
        )
    return lines
