"""Choosing a checkpoint, and starting a new run from a copy of it."""

import contextlib
from typing import Any

from steptrain.control import verbs
from steptrain.errors import ConflictError, DamagedError, NotFoundError
from steptrain.runs import checkpoints, continuation
from steptrain.runs.catalog import Parent, RunRecord
from steptrain.runs.checkpoints import Checkpoint
from steptrain.runs.lifecycle import Transition
from steptrain.runs.records import RunFolder, timestamp
from steptrain.settings import Settings


def fork(
    settings: Settings, source: RunRecord, which: str, changes: dict[str, Any], run_id: str, owner: str | None
) -> RunRecord:
    """The fork gets copies of all that it builds on, so that it needs nothing of its parent afterwards."""
    parent, now = verbs.open_run(settings, source)
    spec = continuation.changed_spec(now.spec, changes)
    base = choose_checkpoint(parent, now, which)
    books, standing = base.manifest.books, base.manifest.standing
    continuation.check(now.spec, spec, standing)
    continuation.check_patience(now, spec, standing)

    def furnish(run: RunFolder) -> list[str]:
        for segment in {*books.metrics.segments, *books.steps.segments}:
            if data := settings.store.read(f"{parent.prefix}segments/{segment}.json"):
                settings.store.write(f"{run.prefix}segments/{segment}.json", data)
        copies = [_copy(base, source, run)]
        kept = {checkpoints.parse_id(name)[0]: name for name in checkpoints.counted_ids(parent, now)}
        for position in {score.position for score in standing.best} & kept.keys() - {standing.position}:
            with contextlib.suppress(DamagedError):
                if best := checkpoints.load(parent, kept[position]):
                    copies.append(_copy(best, source, run))
        continuation.warn_of_changes(run, now.spec, spec, standing.position.batch)
        return copies

    lineage = Parent(id=source.id, checkpoint=base.manifest.id)
    record = verbs.create(settings, run_id, spec, owner, lineage, furnish)
    # A repeated fork of "latest" or "best" may find a newer checkpoint, and is still the same request.
    if which == base.manifest.id and record.parent != lineage:
        raise ConflictError(f"run {run_id} exists, forked from another checkpoint. Choose another id", field="id")
    return record


def _copy(checkpoint: Checkpoint, source: RunRecord, run: RunFolder) -> str:
    original = checkpoint.manifest
    manifest = original.model_copy(
        update={
            "id": checkpoints.new_id(0, original.standing.position),
            "created_at": timestamp(),
            "kind": "fork",
            "cause": None,
            "note": f"A copy of checkpoint {original.id} of run {source.id}.",
            "books": original.books.model_copy(update={"compute_seconds": 0.0}),
        }
    )
    checkpoints.commit(run, Checkpoint(manifest, checkpoint.model, checkpoint.optimizer))
    return manifest.id


def find_checkpoint(run: RunFolder, now: Transition, which: str) -> checkpoints.Manifest:
    """The manifest of "latest", "best" or the checkpoint with that id."""
    found, hint = list(checkpoints.manifests(run, now)), "`steptrain checkpoints` lists those that are kept"
    if found and found[0].emptied:
        found, hint = [], "Its search keeps only the checkpoints of its best trials: see search.keep_best"
    elif which == "best":
        best = found[0].standing.best[:1] if found else []
        found = [manifest for manifest in found if best and manifest.standing.position == best[0].position]
        hint = (
            f"The best was after epoch {best[0].epoch}, and was not kept: see checkpoint.keep_best"
            if best
            else "A run has a best checkpoint once an epoch has been scored: set data.validation or monitor"
        )
    elif which != "latest":
        found = [manifest for manifest in found if manifest.id == which]
    if not found:
        raise NotFoundError(f"checkpoint: the run has none for {which[:60]!r}. {hint}", field="checkpoint")
    return found[0]


def choose_checkpoint(run: RunFolder, now: Transition, which: str) -> Checkpoint:
    while True:  # again if it is pruned between the two reads
        name = find_checkpoint(run, now, which).id
        try:
            if checkpoint := checkpoints.load(run, name):
                return checkpoint
        except DamagedError as error:
            raise DamagedError(f"checkpoint {name} is damaged ({error}). Name an earlier one") from None
