"""Creating, stopping and restarting runs. These only write the store; reconcile acts on it."""

from collections.abc import Callable
from typing import Any

from steptrain.control import admission
from steptrain.errors import ConflictError, InputError
from steptrain.runs import budget, catalog, checkpoints, continuation, heartbeat, lifecycle, logs
from steptrain.runs.catalog import Parent, RunRecord
from steptrain.runs.ids import MAX_SEARCH_ID
from steptrain.runs.lifecycle import Transition
from steptrain.runs.records import RunFolder
from steptrain.settings import Settings
from steptrain.spec import Spec
from steptrain.spec.changes import trains_alike


def create(
    settings: Settings,
    run_id: str,
    spec: Spec,
    owner: str | None,
    parent: Parent | None = None,
    furnish: Callable[[RunFolder], list[str]] = lambda _run: [],
) -> RunRecord:
    """Create the run, or return the one that was created under this id from this spec.

    `furnish` writes the checkpoints that it starts with, and returns their ids, newest first.
    """
    admission.admit(spec, settings)
    if spec.search is not None and len(run_id) > MAX_SEARCH_ID:
        raise InputError(f"id: a search's may have {MAX_SEARCH_ID} characters, as its trials' add to it", field="id")
    store = settings.store
    while (existing := catalog.find(store, run_id)) is None:
        record = catalog.draft(store, run_id, spec, owner, parent)
        run = RunFolder(store, record.nonce)
        lifecycle.append(run, lifecycle.first_transition(spec, furnish(run)))
        if catalog.publish(store, record):
            return record
        catalog.remove(store, record)
    if existing.spec != spec or existing.search or (existing.parent and existing.parent.id) != (parent and parent.id):
        raise ConflictError(f"run {run_id} exists with another spec. Choose another id, or delete that run", field="id")
    return existing


def open_run(settings: Settings, record: RunRecord) -> tuple[RunFolder, Transition]:
    run = RunFolder(settings.store, record.nonce)
    now = lifecycle.current(run)
    if now is None:
        raise catalog.no_such_run(record.id)
    return run, now


def _settled(settings: Settings, record: RunRecord) -> tuple[RunFolder, Transition]:
    run, now = open_run(settings, record)
    while now.state == "restarting":
        heartbeat.wait_for_step(run)
        begin_generation(run, now)
        run, now = open_run(settings, record)
    return run, now


def pause(settings: Settings, record: RunRecord, cause: str) -> None:
    while True:
        run, now = _settled(settings, record)
        if now.state not in {"running", "paused"}:
            raise ConflictError(f"run {record.id} cannot be paused: its status is {now.state}")
        if now.state == "paused" or lifecycle.append(run, now.then("paused", cause=cause)):
            return


def cancel(settings: Settings, record: RunRecord) -> None:
    while True:
        run, now = open_run(settings, record)
        if now.state == "completed":
            raise ConflictError(f"run {record.id} cannot be cancelled: its status is completed")
        if now.state == "cancelled" or lifecycle.append(run, now.then("cancelled", cause="cancel")):
            return


def resume(settings: Settings, record: RunRecord, changes: dict[str, Any], epochs: int | None = None) -> None:
    """Go on from the newest checkpoint, under a new generation. With `epochs`, this is an extension."""
    while True:
        run, now = _settled(settings, record)
        if now.state == "cancelled":
            raise ConflictError(f"run {record.id} is cancelled. Fork it to go on from one of its checkpoints")
        if now.state == "completed" and epochs is None:
            raise ConflictError(f"run {record.id} is completed. Extend it to train more epochs")
        spec = continuation.changed_spec(now.spec, changes | ({"epochs": epochs} if epochs else {}))
        if now.state == "running" and spec == now.spec:
            return
        present = now.result.total_epochs if now.result else 0 if now.spec.batches else now.spec.epochs
        if epochs is not None and epochs <= present:
            raise InputError(f"epochs: give the new total, above the present {present}", field="epochs")
        if now.cause == "compute_limit":  # until the step has stopped, its last heartbeat is under the limit
            heartbeat.wait_for_step(run)
        newest, beat = checkpoints.newest_manifest(run, now), heartbeat.read(run)
        if newest is not None:
            continuation.check(now.spec, spec, newest.standing)
            continuation.check_patience(now, spec, newest.standing)
        if beat is not None and beat.alive and beat.standing.position.batch:  # it is about to commit this
            continuation.check(now.spec, spec, beat.standing)
        admission.admit(spec, settings)
        if budget.spent_seconds(newest, beat) >= budget.limit_seconds(spec, settings):
            raise ConflictError(budget.exhausted_message(spec, settings), field="limits.compute_hours")
        if lifecycle.append(run, now.then("restarting", next_spec=spec, cause="pause")):
            _settled(settings, record)
            return


def begin_generation(run: RunFolder, restarting: Transition) -> None:
    """Claim the next generation, and record the checkpoints that it builds on."""
    old, new = restarting.spec, restarting.next_spec or restarting.spec
    inherited = checkpoints.counted_ids(run, restarting)
    try:
        if newest := checkpoints.newest_manifest(run, restarting):
            continuation.check(old, new, newest.standing)
    except InputError as error:  # the step went further before it stopped
        logs.warn(run, f"The run is paused, and its spec is unchanged: {error.message}.")
        lifecycle.append(run, restarting.then("paused", cause="pause"))
        return
    generation = restarting.then(
        "running",
        generation=restarting.generation + 1,
        spec=new,
        inherited=inherited,
        anchor=inherited[0] if inherited and not trains_alike(old, new) else restarting.anchor,
    )
    if lifecycle.append(run, generation):
        if inherited:
            continuation.warn_of_changes(run, old, new, checkpoints.parse_id(inherited[0])[0].batch)
        elif old.code != new.code:
            logs.write(run, [logs.line("info", f"The run starts again with new code, {new.code}.")])
