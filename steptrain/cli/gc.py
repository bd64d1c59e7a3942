"""The command that frees space in the store."""

import contextlib
from typing import Annotated

import typer
from rich.filesize import decimal

from steptrain.cli.options import AsJson, Host, Key
from steptrain.cli.output import output
from steptrain.client.connection import Call, Connection
from steptrain.client.remote import choose_remote
from steptrain.control.collected import Tally
from steptrain.embedded.launcher import Launcher, NoHomeError
from steptrain.errors import InputError

_ANSWER_SECONDS = 240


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
    connection = Connection(choose_remote(host, key) or Launcher())
    tally, cursor = Tally(), None
    with contextlib.suppress(NoHomeError):
        while True:
            body = {"older_than_days": older_than, "dry_run": dry_run, "cursor": cursor}
            page = connection.send(Call("POST", "gc", ("runs", "next"), body=body, answer_seconds=_ANSWER_SECONDS))
            tally += Tally.model_validate(page)
            if (cursor := page["next"]) is None:
                break
    for warning in tally.warnings:
        output.warn(warning)
    output.result({"dry_run": dry_run} | tally.model_dump(), *_summary(tally, dry_run=dry_run))


def _summary(tally: Tally, *, dry_run: bool) -> list[str]:
    counts = {
        "run": len(tally.runs),
        "uploaded chunk": tally.chunks,
        "old state": tally.states,
        "leftover file": tally.leftovers,
    }
    things = ", ".join(f"{count:,} {noun}{'s' * (count != 1)}" for noun, count in counts.items() if count)
    verb = "Would remove" if dry_run else "Removed"
    lines = [f"{verb} {things}: {decimal(tally.freed_bytes)}." if things else "There is nothing to remove."]
    lines += (f"  run {run_id}" for run_id in tally.runs)
    if tally.recent_chunks:
        lines.append(
            f"Uploads that no run needs are kept for a day after their last use ({tally.recent_chunks:,} chunks)."
        )
    return lines
