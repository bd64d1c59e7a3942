"""Every change that the host makes to its database. The caller wraps each in one transaction."""

import json
import time
import uuid
from dataclasses import astuple, dataclass, replace
from sqlite3 import Connection

from steptrain.errors import ConflictError, NotFoundError
from steptrain.host.engine import queries
from steptrain.host.engine.history import EventKind, HistoryEvent, Instance, Status, TaskKind, Turn
from steptrain.host.engine.protocol import ContinueAsNew, Timer
from steptrain.host.engine.replay import Decision, Finish
from steptrain.host.engine.schedule import Task


class FinishedError(ConflictError):
    """The instance has ended, so it can no longer be signalled."""

    http_status = 410


@dataclass(frozen=True)
class NewInstance:
    instance_id: str
    name: str
    input: str | None
    version: str | None
    parent_id: str | None = None
    parent_task_id: int | None = None


def start(db: Connection, new: NewInstance) -> None:
    """Create an instance. As on Azure, a finished one with that id is replaced."""
    existing = queries.find_instance(db, new.instance_id)
    if existing is not None and existing.status.is_live:
        raise ConflictError(f"an instance with id {new.instance_id!r} already exists and is {existing.status}")
    now = time.time()
    db.execute("DELETE FROM instances WHERE id = ?", (new.instance_id,))
    db.execute(
        "INSERT INTO instances (id, name, input, version, parent_id, parent_task_id, "
        "execution_id, status, created_at, updated_at) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        (*astuple(new), uuid.uuid4().hex, Status.PENDING, now, now),
    )
    _post(db, new.instance_id, HistoryEvent(EventKind.STARTED, now, name=new.name))


def raise_event(db: Connection, instance_id: str, name: str, payload: str | None) -> None:
    _live(db, instance_id)
    _post(db, instance_id, HistoryEvent(EventKind.RAISED, time.time(), name=name, payload=payload))


def terminate(db: Connection, instance_id: str, reason: str | None) -> None:
    _finish(db, _live(db, instance_id), Finish(Status.TERMINATED, json.dumps(reason)))


def suspend(db: Connection, instance_id: str) -> None:
    if _live(db, instance_id).status is Status.SUSPENDED:
        raise ConflictError(f"instance {instance_id!r} is suspended already")
    _set_status(db, instance_id, Status.SUSPENDED)


def resume(db: Connection, instance_id: str) -> None:
    if _live(db, instance_id).status is not Status.SUSPENDED:
        raise ConflictError(f"instance {instance_id!r} is not suspended")
    _set_status(db, instance_id, Status.RUNNING)


def purge(db: Connection, instance_ids: list[str]) -> int:
    """Delete instances, live ones too, and return how many there were."""
    count = 0
    for instance_id in instance_ids:
        if (instance := queries.find_instance(db, instance_id)) is not None:
            _notify_parent(db, instance, Finish(Status.TERMINATED, json.dumps("it was purged")))
            count += db.execute("DELETE FROM instances WHERE id = ?", (instance_id,)).rowcount
    return count


def end_task(db: Connection, task_id: int, outcome: HistoryEvent) -> None:
    """Post a task's outcome to its orchestration, unless the execution that started it is gone."""
    row = db.execute("SELECT instance_id, number FROM tasks WHERE id = ?", (task_id,)).fetchone()
    if row is not None:
        db.execute("DELETE FROM tasks WHERE id = ?", (task_id,))
        _post(db, row[0], replace(outcome, number=row[1]))


def commit_turn(db: Connection, turn: Turn, decision: Decision) -> None:
    """Apply a turn, unless its instance was suspended, terminated or purged while it was replayed."""
    instance = queries.find_instance(db, turn.instance.id)
    if instance is None or instance.status is Status.SUSPENDED:
        return
    if not db.execute("DELETE FROM inbox WHERE id = ?", (turn.message_id,)).rowcount:
        return
    episode = decision.episode
    scheduled = json.dumps([astuple(task) for task in episode.scheduled])
    db.execute(
        "INSERT INTO episodes (instance_id, position, at, event, action_count, scheduled) VALUES (?, ?, ?, ?, ?, ?)",
        (instance.id, len(turn.episodes), episode.at, episode.event.dump(), episode.action_count, scheduled),
    )
    db.execute(
        "UPDATE instances SET status = ?, custom_status = ?, updated_at = ? WHERE id = ?",
        (Status.RUNNING, decision.custom_status, episode.at, instance.id),
    )
    for number in decision.cancel:
        db.execute("DELETE FROM tasks WHERE instance_id = ? AND number = ?", (instance.id, number))
    for task in decision.start:
        _start_task(db, instance, task)
    if isinstance(decision.ending, Finish):
        _finish(db, instance, decision.ending)
    elif isinstance(decision.ending, ContinueAsNew):
        _continue_as_new(db, instance, decision.ending)


def _start_task(db: Connection, instance: Instance, task: Task) -> None:
    action = task.action
    fire_at, payload = (action.fire_at, None) if isinstance(action, Timer) else (None, action.input)
    task_id = db.execute(
        "INSERT INTO tasks (instance_id, number, kind, name, fire_at, input) VALUES (?, ?, ?, ?, ?, ?)",
        (instance.id, *astuple(task.scheduled), fire_at, payload),
    ).lastrowid
    if isinstance(action, Timer) or action.kind is not TaskKind.CHILD:
        return
    assert task_id is not None
    child_id = action.instance_id or f"{instance.execution_id}:{task.number}"
    try:
        start(db, NewInstance(child_id, action.name, _as_input(action.input), action.version, instance.id, task_id))
    except ConflictError as error:
        end_task(db, task_id, HistoryEvent(EventKind.CHILD_FAILED, time.time(), reason=error.message))


def _continue_as_new(db: Connection, instance: Instance, action: ContinueAsNew) -> None:
    rows = db.execute("SELECT event FROM inbox WHERE instance_id = ? ORDER BY id", (instance.id,))
    undelivered = [HistoryEvent.load(text) for (text,) in rows]
    _drop_work(db, instance.id)
    db.execute("DELETE FROM episodes WHERE instance_id = ?", (instance.id,))
    db.execute(
        "UPDATE instances SET execution_id = ?, input = ? WHERE id = ?",
        (uuid.uuid4().hex, _as_input(action.input), instance.id),
    )
    _post(db, instance.id, HistoryEvent(EventKind.STARTED, time.time(), name=instance.name))
    for event in undelivered:
        if event.kind is EventKind.RAISED:
            _post(db, instance.id, event)


def _finish(db: Connection, instance: Instance, finish: Finish) -> None:
    _drop_work(db, instance.id)
    _set_status(db, instance.id, finish.status)
    db.execute("UPDATE instances SET output = ? WHERE id = ?", (finish.output, instance.id))
    _notify_parent(db, instance, finish)


def _notify_parent(db: Connection, child: Instance, finish: Finish) -> None:
    if child.parent_task_id is None:
        return
    if finish.status is Status.COMPLETED:
        outcome = HistoryEvent(EventKind.CHILD_COMPLETED, time.time(), payload=finish.output)
    else:
        reason = json.loads(finish.output or "null")
        if finish.status is Status.TERMINATED:
            reason = f"Sub-orchestration {child.id!r} was terminated: {reason or 'no reason given'}"
        outcome = HistoryEvent(EventKind.CHILD_FAILED, time.time(), reason=reason)
    end_task(db, child.parent_task_id, outcome)


def _as_input(text: str) -> str:
    # The SDK's get_input() parses `input` once more, so a payload travels as a string that holds JSON.
    return json.dumps(text)


def _live(db: Connection, instance_id: str) -> Instance:
    if (instance := queries.find_instance(db, instance_id)) is None:
        raise NotFoundError(f"there is no instance {instance_id!r}")
    if not instance.status.is_live:
        raise FinishedError(f"instance {instance_id!r} is {instance.status}")
    return instance


def _post(db: Connection, instance_id: str, event: HistoryEvent) -> None:
    db.execute("INSERT INTO inbox (instance_id, event) VALUES (?, ?)", (instance_id, event.dump()))


def _set_status(db: Connection, instance_id: str, status: Status) -> None:
    db.execute("UPDATE instances SET status = ?, updated_at = ? WHERE id = ?", (status, time.time(), instance_id))


def _drop_work(db: Connection, instance_id: str) -> None:
    db.execute("DELETE FROM inbox WHERE instance_id = ?", (instance_id,))
    db.execute("DELETE FROM tasks WHERE instance_id = ?", (instance_id,))
