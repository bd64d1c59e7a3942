"""Every query and every change on the host's tables. `Database` wraps each in one transaction."""

import json
import time
import uuid
from dataclasses import asdict, astuple, dataclass, replace
from sqlite3 import Connection, Row

from steptrain.errors import ConflictError, NotFoundError
from steptrain.host.engine.history import Episode, EventKind, HistoryEvent, Instance, Scheduled, Status, TaskKind, Turn
from steptrain.host.engine.protocol import CallAction, ContinueAsNew, Timer
from steptrain.host.engine.replay import Decision, Finish


@dataclass(frozen=True)
class Filter:
    created_from: float | None
    created_to: float | None
    statuses: str  # separated by commas, and empty for all
    id_prefix: str


_MATCHES_FILTER = """
    created_at BETWEEN coalesce(:created_from, created_at) AND coalesce(:created_to, created_at)
    AND (:statuses = '' OR instr(:statuses, status)) AND substr(id, 1, length(:id_prefix)) = :id_prefix
"""


def find_instance(db: Connection, instance_id: str) -> Instance | None:
    row = db.execute("SELECT * FROM instances WHERE id = ?", (instance_id,)).fetchone()
    return None if row is None else _instance(row)


def get_instance(db: Connection, instance_id: str) -> Instance:
    if (instance := find_instance(db, instance_id)) is None:
        raise NotFoundError(f"there is no instance {instance_id!r}")
    return instance


def list_instances(db: Connection, selection: Filter, after_id: str, count: int) -> list[Instance]:
    """List instances in order of id, as Azure lists them."""
    query = f"SELECT * FROM instances WHERE {_MATCHES_FILTER} AND id > :after_id ORDER BY id LIMIT :count"
    return [_instance(row) for row in db.execute(query, asdict(selection) | {"after_id": after_id, "count": count})]


def matching_ids(db: Connection, selection: Filter) -> list[str]:
    return [row["id"] for row in db.execute(f"SELECT id FROM instances WHERE {_MATCHES_FILTER}", asdict(selection))]


def read_episodes(db: Connection, instance_id: str) -> tuple[Episode, ...]:
    rows = db.execute(
        "SELECT at, event, action_count, scheduled FROM episodes WHERE instance_id = ? ORDER BY position",
        (instance_id,),
    )
    return tuple(
        Episode(at, HistoryEvent.load(event), action_count, _scheduled(scheduled))
        for at, event, action_count, scheduled in rows
    )


def next_turn(db: Connection) -> Turn | None:
    """Return the turn for the oldest event whose instance is not suspended."""
    # CROSS JOIN makes SQLite walk the inbox, which is short, rather than the instances.
    row = db.execute(
        "SELECT inbox.id, instance_id, event FROM inbox CROSS JOIN instances ON instances.id = instance_id "
        "WHERE status != ? ORDER BY inbox.id LIMIT 1",
        (Status.SUSPENDED,),
    ).fetchone()
    if row is None:
        return None
    message_id, instance_id, event = row
    return Turn(message_id, get_instance(db, instance_id), read_episodes(db, instance_id), HistoryEvent.load(event))


def next_activity(db: Connection, after_task_id: int) -> Row | None:
    query = "SELECT * FROM tasks WHERE kind = ? AND fire_at IS NULL AND id > ? ORDER BY id LIMIT 1"
    return next(db.execute(query, (TaskKind.ACTIVITY, after_task_id)), None)


def next_timer(db: Connection) -> Row | None:
    return next(db.execute("SELECT * FROM tasks WHERE kind = ? ORDER BY fire_at, id LIMIT 1", (TaskKind.TIMER,)), None)


def has_work(db: Connection) -> bool:
    """An instance whose id starts with `background.` counts only while it has an activity open."""
    (found,) = db.execute(
        "SELECT EXISTS (SELECT 1 FROM instances WHERE status IN (?, ?) AND id NOT GLOB 'background.*') "
        "OR EXISTS (SELECT 1 FROM tasks WHERE kind = ?)",
        (Status.PENDING, Status.RUNNING, TaskKind.ACTIVITY),
    ).fetchone()
    return bool(found)


def _instance(row: Row) -> Instance:
    return replace(Instance(**row), status=Status(row["status"]))


def _scheduled(text: str) -> tuple[Scheduled, ...]:
    return tuple(Scheduled(number, TaskKind(kind), name) for number, kind, name in json.loads(text))


_Parent = tuple[str | None, int | None]  # a sub-orchestration's parent instance, and its task there


class FinishedError(ConflictError):
    """The instance has ended, so it can no longer be signalled."""

    http_status = 410


def start(
    db: Connection,
    instance_id: str,
    name: str,
    payload: str | None,
    version: str | None,
    parent: _Parent = (None, None),
) -> None:
    """Create an instance. As on Azure, a finished one with that id is replaced."""
    existing = find_instance(db, instance_id)
    if existing is not None and existing.status.is_live:
        raise ConflictError(f"an instance with id {instance_id!r} already exists and is {existing.status}")
    now = time.time()
    db.execute("DELETE FROM instances WHERE id = ?", (instance_id,))
    db.execute(
        "INSERT INTO instances (id, name, input, version, parent_id, parent_task_id, "
        "execution_id, status, created_at, updated_at) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        (instance_id, name, payload, version, *parent, uuid.uuid4().hex, Status.PENDING, now, now),
    )
    _post(db, instance_id, HistoryEvent(EventKind.STARTED, now, name=name))


def raise_event(db: Connection, instance_id: str, name: str, payload: str | None) -> None:
    live_instance(db, instance_id)
    _post(db, instance_id, HistoryEvent(EventKind.RAISED, time.time(), name=name, payload=payload))


def terminate(db: Connection, instance_id: str, reason: str | None) -> None:
    _finish(db, live_instance(db, instance_id), Finish(Status.TERMINATED, json.dumps(reason)))


def suspend(db: Connection, instance_id: str) -> None:
    if live_instance(db, instance_id).status is Status.SUSPENDED:
        raise ConflictError(f"instance {instance_id!r} is suspended already")
    _set_status(db, instance_id, Status.SUSPENDED)


def resume(db: Connection, instance_id: str) -> None:
    if live_instance(db, instance_id).status is not Status.SUSPENDED:
        raise ConflictError(f"instance {instance_id!r} is not suspended")
    _set_status(db, instance_id, Status.RUNNING)


def purge(db: Connection, instance_ids: list[str]) -> int:
    """Delete instances, live ones too, and return how many there were."""
    count = 0
    for instance_id in instance_ids:
        if (instance := find_instance(db, instance_id)) is not None:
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
    instance = find_instance(db, turn.instance.id)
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
    for task, action in zip(episode.scheduled, decision.start, strict=True):
        _start_task(db, instance, task, action)
    if isinstance(decision.ending, Finish):
        _finish(db, instance, decision.ending)
    elif isinstance(decision.ending, ContinueAsNew):
        _continue_as_new(db, instance, decision.ending)


def _start_task(db: Connection, instance: Instance, task: Scheduled, action: CallAction | Timer) -> None:
    fire_at, payload = (action.fire_at, None) if isinstance(action, Timer) else (None, action.input)
    task_id = db.execute(
        "INSERT INTO tasks (instance_id, number, kind, name, fire_at, input) VALUES (?, ?, ?, ?, ?, ?)",
        (instance.id, *astuple(task), fire_at, payload),
    ).lastrowid
    if isinstance(action, Timer) or action.kind is not TaskKind.CHILD:
        return
    assert task_id is not None
    child_id = action.instance_id or f"{instance.execution_id}:{task.number}"
    try:
        start(db, child_id, action.name, _as_input(action.input), action.version, (instance.id, task_id))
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


def live_instance(db: Connection, instance_id: str) -> Instance:
    instance = get_instance(db, instance_id)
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
