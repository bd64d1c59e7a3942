"""Finding damaged and missing records of runs, and rebuilding those that follow from others."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from steptrain.control.findings import Finding
from steptrain.data.names import plural
from steptrain.errors import DamagedError, NewerFormatError
from steptrain.runs import catalog, lifecycle
from steptrain.runs.catalog import IndexEntry, RunRecord
from steptrain.runs.records import RunFolder, in_parallel
from steptrain.search import trial_runs
from steptrain.search.board import newest_board, next_board, save_board
from steptrain.search.trial_runs import TrialRun
from steptrain.store import Store

_MAX_SHOWN = 10

_found = partial(Finding, check="runs")


class _Fault(NamedTuple):
    what: str
    fix: Callable[[], object] | None = None


def check_runs(store: Store, *, repair: bool = False) -> Finding:
    """Check the records that say which runs exist and what state they are in. Checkpoints and metrics are not read."""
    entries = catalog.index(store)
    faults = [fault for some in in_parallel(partial(_examine, store, repair), entries) for fault in some]
    if not faults:
        return _found(status="ok", detail=f"The ids and states of {plural(len(entries), 'run')} are in order.")
    shown = [f"{'Repaired: ' if repair and fault.fix else ''}{fault.what}." for fault in faults[:_MAX_SHOWN]]
    detail = " ".join([*shown, *([f"And {len(faults) - _MAX_SHOWN:,} more."] if len(faults) > _MAX_SHOWN else [])])
    if not repair and any(fault.fix for fault in faults):
        return _found(status="warning", detail=detail, remedy="Once no restore is under way: steptrain doctor --repair")
    if all(fault.fix for fault in faults):
        return _found(status="ok", detail=detail)
    return _found(status="warning", detail=detail, remedy="What cannot be rebuilt can be put back from a copy.")


def rename_namesakes(store: Store, record: RunRecord) -> None:
    """Call before freeing an id, which would otherwise fall to a run that had lost it."""
    for entry in catalog.namesakes(store, record):
        at_work = catalog.has_worked(RunFolder(store, entry.nonce)) and catalog.removal_began(store, entry) is None
        if at_work and (rename := _without_id(store, entry).fix):
            rename()


def _examine(store: Store, repair: bool, entry: IndexEntry) -> list[_Fault]:
    faults = []
    try:
        for fault in _faults(store, entry):
            if repair and fault.fix:
                fault.fix()
            faults.append(fault)
        if repair and (record := catalog.listed(store, entry)):
            catalog.restore(store, record)  # gives a run of the first release its second copy
    except (DamagedError, NewerFormatError) as error:
        faults.append(_Fault(f"run {entry.name}: {error.message}"))
    return faults


def _faults(store: Store, entry: IndexEntry) -> Iterator[_Fault]:
    run = RunFolder(store, entry.nonce)
    if catalog.removal_began(store, entry) is not None:
        return
    if (record := catalog.listed(store, entry)) is None:
        if catalog.holds_work(run) and (entry.is_abandoned or catalog.has_worked(run)):
            yield _without_id(store, entry)
        return
    if record.damage is not None or not catalog.is_indexed(store, record):
        yield _Fault(
            f"run {record.id}: {record.damage or f'{entry.key} is missing'}", partial(catalog.restore, store, record)
        )
    transition = lifecycle.checked(run, record.spec)
    if transition and transition.error and not lifecycle.is_stored(run, transition):
        yield _Fault(f"run {record.id}: {transition.error.message}")
    if record.spec.search is None:
        return
    if transition and transition.state == "completed" and not newest_board(run).is_decided:
        yield _Fault(f"search {record.id}: its last list of trials is lost", partial(_decide_again, store, record))
    for trial in trial_runs.all_trials(store, record):
        if (found := catalog.find(store, trial.id)) and found.damage is not None:
            yield _Fault(f"trial {trial.id}: {found.damage}", partial(catalog.restore, store, found))


def _without_id(store: Store, entry: IndexEntry) -> _Fault:
    """A run whose id has gone to another, as when an older copy of the store is copied over it."""
    if (record := catalog.indexed(store, entry, entry.name)) is None:
        return _Fault(f"runs/{entry.nonce}/ holds checkpoints, but no record says of which run")
    renamed = record.model_copy(update={"id": f"{record.id[:80]}-{entry.nonce[:6]}"})

    def rename() -> None:
        run = RunFolder(store, entry.nonce)
        if transition := lifecycle.current(run):  # whether it is to train on is for its owner to say
            lifecycle.end(run, transition.generation, "paused", cause="pause")
        catalog.restore(store, renamed)
        catalog.publish(store, renamed)
        store.delete(entry.key)
        for trial in trial_runs.all_trials(store, renamed):
            if found := catalog.find(store, trial.id):
                catalog.restore(store, found)

    return _Fault(f"run {record.id} of {record.created_at[:10]} has lost its id, and takes the id {renamed.id}", rename)


def _decide_again(store: Store, search: RunRecord) -> None:
    run = RunFolder(store, search.nonce)
    while not (board := newest_board(run)).is_decided:
        trials = {trial.number: TrialRun(store, search, trial.number) for trial in board.running}
        read = {
            trial.number: lifecycle.read_rung(trials[trial.number].folder, len(trial.metrics))
            for trial in board.running
        }
        reports = {number: report for number, report in read.items() if report is not None}
        if len(reports) < len(trials):
            raise DamagedError("its last list of trials is lost, and so is a report that it follows from")
        save_board(
            run, next_board(search.spec, board, reports, {n: trial.spent_seconds() for n, trial in trials.items()})
        )
