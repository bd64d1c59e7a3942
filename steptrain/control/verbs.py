"""Creating, forking, stopping and restarting runs. These only write the store, and reconcile acts on it."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from steptrain.control import admission, history
from steptrain.errors import ConflictError, DamagedError, InputError, NotFoundError
from steptrain.runs import catalog, checkpoints, heartbeat, lifecycle, logs
from steptrain.runs.catalog import MAX_SEARCH_ID, IndexEntry, Parent, RunRecord
from steptrain.runs.checkpoints import Checkpoint, Manifest
from steptrain.runs.heartbeat import Heartbeat
from steptrain.runs.lifecycle import Transition
from steptrain.runs.records import RunFolder, in_parallel, timestamp
from steptrain.search import trial_runs
from steptrain.settings import Settings
from steptrain.spec import Spec
from steptrain.spec.changes import trains_alike
from steptrain.spec.validation import field_error
from steptrain.steps import generations, limits
from steptrain.uploads import frozen
from steptrain.uploads.chunks import hold

# Longer than an HTTP function may take, so whoever marked a run for removal this long ago has died.
REMOVAL_SECONDS = 300
_REMOVAL_WAIT_SECONDS = 20


@dataclass(frozen=True)
class Origin:
    """What a fork starts from."""

    parent: Parent
    named_as: str
    spec: Spec
    """The one that trained the checkpoint."""
    seed_checkpoints: Callable[[RunFolder], list[str]]
    """Writes the checkpoints that the fork starts with, and returns their ids, newest first."""


def create(settings: Settings, run_id: str, spec: Spec, owner: str | None, origin: Origin | None = None) -> RunRecord:
    """Create the run, or return the one that was created under this id from this spec."""
    admission.admit(spec, settings)
    if spec.search is not None and len(run_id) > MAX_SEARCH_ID:
        raise field_error("id", f"a search's may have {MAX_SEARCH_ID} characters, as its trials' add to it")
    store, parent = settings.store, origin.parent if origin else None
    while (existing := catalog.find(store, run_id)) is None:
        record = catalog.draft(store, run_id, spec, owner, parent, origin.named_as if origin else None)
        run = RunFolder(store, record.nonce)
        first = lifecycle.first_transition(spec, origin.seed_checkpoints(run) if origin else [])
        earlier = origin.spec if origin and origin.spec != spec else None
        lifecycle.append(run, first.model_copy(update={"earlier_spec": earlier}))
        if catalog.publish(store, record):
            return record
        catalog.remove(store, record)
    if existing.spec != spec or existing.search or (existing.parent and existing.parent.id) != (parent and parent.id):
        raise ConflictError(f"run {run_id} exists with another spec. Choose another id, or delete that run", field="id")
    return existing


def open_run(settings: Settings, record: RunRecord, at_work: int | None = None) -> tuple[RunFolder, Transition]:
    run = RunFolder(settings.store, record.nonce)
    transition = lifecycle.checked(run, record.spec, at_work)
    if transition is None:
        raise catalog.no_such_run(record.id)
    return run, transition


def _settled(settings: Settings, record: RunRecord) -> tuple[RunFolder, Transition]:
    run, transition = open_run(settings, record)
    while transition.state == "restarting":
        heartbeat.wait_for_step(run)
        begin_generation(run, transition)
        run, transition = open_run(settings, record)
    return run, transition


def pause(settings: Settings, record: RunRecord, cause: str) -> None:
    while True:
        run, transition = _settled(settings, record)
        if transition.state not in {"running", "paused"}:
            raise ConflictError(f"run {record.id} cannot be paused: its status is {transition.state}")
        if transition.state == "paused" or lifecycle.append(run, transition.then("paused", cause=cause)):
            return


def cancel(settings: Settings, record: RunRecord) -> None:
    while True:
        run, transition = open_run(settings, record)
        if transition.state == "completed":
            raise ConflictError(f"run {record.id} cannot be cancelled: its status is completed")
        if transition.state == "cancelled" or lifecycle.append(run, transition.then("cancelled", cause="cancel")):
            return


def resume(
    settings: Settings,
    record: RunRecord,
    changes: dict[str, Any],
    epochs: int | None = None,
    *,
    take_over: bool = False,
) -> None:
    """Continue from the newest checkpoint, under a new generation. With `epochs`, this is an extension.

    To `take_over` a run from another host, a running one gets a new generation too, so that its steps there stop.
    """
    while True:
        run, transition = _settled(settings, record)
        if transition.state == "cancelled":
            raise ConflictError(f"run {record.id} is cancelled. Fork it to go on from one of its checkpoints")
        if transition.state == "completed" and epochs is None:
            raise ConflictError(f"run {record.id} is completed. Extend it to train more epochs")
        spec = generations.changed_spec(transition.spec, changes | ({"epochs": epochs} if epochs else {}))
        if transition.state == "running" and spec == transition.spec and not take_over:
            return
        planned = 0 if transition.spec.batches else transition.spec.epochs
        present = transition.result.total_epochs if transition.result else planned
        if epochs is not None and epochs <= present:
            raise field_error("epochs", f"give the new total, above the present {present}")
        if transition.cause == "compute_limit":  # until the step has stopped, its last heartbeat is under the limit
            heartbeat.wait_for_step(run)
        newest, beat = checkpoints.newest_manifest(run, transition), heartbeat.read(run)
        if newest is not None:
            generations.check_continuation(transition.spec, spec, newest.standing)
            generations.check_patience(transition, spec, newest.standing)
        if beat is not None and beat.alive and beat.standing.position.batch:  # it is about to commit this
            generations.check_continuation(transition.spec, spec, beat.standing)
        admission.admit(spec, settings)
        if limits.spent_seconds(newest, beat) >= limits.limit_seconds(spec, settings):
            raise ConflictError(limits.exhausted_message(spec, settings), field="limits.compute_hours")
        _outlast_removal(settings, record)
        if lifecycle.append(run, transition.then("restarting", next_spec=spec, cause="pause")):
            _outlast_removal(settings, record)
            for trial in trial_runs.open_trials(settings.store, record) if take_over and spec.search else ():
                trial.halt("paused")
            _settled(settings, record)
            return


def _outlast_removal(settings: Settings, record: RunRecord) -> None:
    """Raise if garbage collection has taken the run, which was found expired just before it was resumed.

    Garbage collection marks a run and then reads its state, and a resume writes the state and then looks for the
    mark. So one of them sees the other.
    """
    store, deadline = settings.store, time.monotonic() + _REMOVAL_WAIT_SECONDS
    while (began := catalog.removal_began(store, IndexEntry.of(record))) and began > time.time() - REMOVAL_SECONDS:
        if time.monotonic() > deadline:
            raise ConflictError(f"run {record.id} is being removed by `steptrain gc` or `steptrain delete`")
        time.sleep(0.1)
    if not catalog.owns_id(run := RunFolder(store, record.nonce), record.id):
        if not run.names("checkpoints"):
            run.clear()  # the transition that was written too late
        raise catalog.no_such_run(record.id)


def begin_generation(run: RunFolder, restarting: Transition) -> None:
    """Claim the next generation, and record the checkpoints that it builds on."""
    old, new = restarting.spec, restarting.next_spec or restarting.spec
    inherited = checkpoints.counted_ids(run, restarting)
    try:
        if newest := checkpoints.newest_manifest(run, restarting):
            generations.check_continuation(old, new, newest.standing)
    except InputError as error:  # the step went further before it stopped
        logs.warn(run, f"The run is paused, and its spec is unchanged: {error.message}.")
        lifecycle.append(run, restarting.then("paused", cause="pause"))
        return
    anchor = inherited[0] if inherited and not trains_alike(old, new) else restarting.anchor
    begun = {"generation": restarting.generation + 1, "spec": new, "inherited": inherited, "anchor": anchor}
    running = restarting.then("running", **begun)
    start = history.start_of(running)
    earlier = history.spec_of_newest(restarting, start)
    if lifecycle.append(run, running.model_copy(update={"earlier_spec": None if earlier == new else earlier})):
        history.log_changes(run, old, new, start.batch)
        if inherited:
            generations.warn_of_changes(run, old, new, start.batch)
        elif old.code != new.code:
            logs.write(run, [logs.line("info", f"The run starts again with new code, {new.code}.")])


def fork(
    settings: Settings, source: RunRecord, which: str, changes: dict[str, Any], run_id: str, owner: str | None
) -> RunRecord:
    """Start a run from a checkpoint. It copies or shares all that it builds on, so it does not need its parent."""
    parent, transition = open_run(settings, source)
    spec = generations.changed_spec(transition.spec, changes)
    existing = catalog.find(settings.store, run_id)
    origin = existing.parent if existing and existing.spec == spec else None
    if existing and origin and origin.id == source.id and _is_repeated(existing, which):
        return existing  # a repeated request: the parent may have trained on since, and pruned the checkpoint
    # Read now, since a parent that trains soon prunes it. The list lets it go before the next one is read.
    loaded = [choose_checkpoint(parent, transition, which)]
    base = loaded[0].manifest
    books, standing = base.books, base.standing
    generations.check_continuation(transition.spec, spec, standing)
    generations.check_patience(transition, spec, standing)
    earlier = history.spec_of(parent, transition, base.id)

    def seed_checkpoints(run: RunFolder) -> list[str]:
        def copy(key: str) -> None:
            if (data := settings.store.read(key)) is not None:
                settings.store.write(run.prefix + key.removeprefix(parent.prefix), data)

        segments = {*books.metrics.segments, *books.steps.segments, *books.files.segments}
        files = {checkpoints.file_key(parent, row["sha256"]) for row in books.files.read(parent)[0]}
        in_parallel(copy, [*(parent.key(f"segments/{segment}") for segment in segments), *files])
        copies = [_copy(loaded.pop() if loaded else choose_checkpoint(parent, transition, base.id), source, run)]
        kept = {checkpoints.parse_id(name)[0]: name for name in checkpoints.counted_ids(parent, transition)}
        for position in {score.position for score in standing.best} & kept.keys() - {standing.position}:
            with contextlib.suppress(DamagedError):
                if best := checkpoints.load(parent, kept[position]):
                    copies.append(_copy(best, source, run))
                del best
        history.log_changes(run, earlier, spec, standing.position.batch)
        generations.warn_of_changes(run, earlier, spec, standing.position.batch)
        return copies

    lineage = Parent(id=source.id, checkpoint=base.id)
    record = create(settings, run_id, spec, owner, Origin(lineage, which, earlier, seed_checkpoints))
    if record.parent != lineage and not _is_repeated(record, which):
        raise ConflictError(f"run {run_id} exists, forked from another checkpoint. Choose another id", field="id")
    return record


def _is_repeated(fork: RunRecord, which: str) -> bool:
    """A repeated fork of "latest" or "best" may find a newer checkpoint, and is still the same request."""
    names = [fork.forked_as] if fork.forked_as else ["latest", "best"]  # the first release did not record it
    return fork.parent is not None and which in (*names, fork.parent.checkpoint)


def _copy(checkpoint: Checkpoint, source: RunRecord, run: RunFolder) -> str:
    original = checkpoint.manifest
    name = checkpoints.new_id(0, original.standing.position)
    note = f"A copy of checkpoint {original.id} of run {source.id}."
    books = original.books.model_copy(update={"compute_seconds": 0.0})
    changes = {"id": name, "created_at": timestamp(), "kind": "fork", "cause": None, "note": note, "books": books}
    if original.frozen is not None:
        hold(run.store, set(original.frozen.chunks))
        if absent := frozen.absent(run.store, original.frozen):
            raise DamagedError(f"checkpoint {original.id} is damaged ({frozen.LostChunkError(absent[0])})")
    checkpoints.commit(run, Checkpoint(original.model_copy(update=changes), checkpoint.model, checkpoint.optimizer))
    return name


def lost_checkpoint(transition: Transition, newest: Manifest | None, beat: Heartbeat | None) -> str | None:
    """Say so if `newest` is not the last checkpoint that a stopped run committed. Read the heartbeat first."""
    stopped = transition.state not in {"running", "restarting"}
    if not (stopped and beat and beat.checkpoint and checkpoints.lineage([beat.checkpoint], transition)):
        return None
    if newest is not None and newest.standing.position >= checkpoints.parse_id(beat.checkpoint)[0]:
        return None
    return f"Checkpoint {beat.checkpoint} is missing or damaged"


def find_checkpoint(run: RunFolder, transition: Transition, which: str) -> Manifest:
    """Find the manifest of "latest", "best" or the checkpoint with that id."""
    beat = heartbeat.read(run)
    found, hint = list(checkpoints.manifests(run, transition)), "`steptrain checkpoints` lists those that are kept"
    if which in {"latest", "best"} and (lost := lost_checkpoint(transition, next(iter(found), None), beat)):
        raise DamagedError(f"{lost}. Put it back, or name an earlier one: {hint}")
    if found and found[0].emptied:
        found, hint = [], "Its search keeps only the checkpoints of its best trials: see search.keep_best"
    elif which == "best":
        best = found[0].standing.best[:1] if found else []
        found = [manifest for manifest in found if best and manifest.standing.position == best[0].position]
        hint = "A run has a best checkpoint once an epoch has been scored: set data.validation or monitor"
        if best:
            hint = f"The best was after epoch {best[0].epoch}, and was not kept: see checkpoint.keep_best"
    elif which != "latest":
        found = [manifest for manifest in found if manifest.id == which]
    if not found:
        raise NotFoundError(f"checkpoint: the run has none for {which[:60]!r}. {hint}", field="checkpoint")
    return found[0]


def choose_checkpoint(run: RunFolder, transition: Transition, which: str) -> Checkpoint:
    while True:  # again if it is pruned between the two reads
        name = find_checkpoint(run, transition, which).id
        try:
            if checkpoint := checkpoints.load(run, name):
                return checkpoint
        except DamagedError as error:
            raise DamagedError(f"checkpoint {name} is damaged ({error}). Name an earlier one") from None
