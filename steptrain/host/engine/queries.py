"""Everything the host reads from its database."""

import json
from dataclasses import dataclass, fields
from sqlite3 import Connection
from typing import Any

from steptrain.host.engine.history import Episode, HistoryEvent, Instance, Scheduled, Status, TaskKind, Turn

_INSTANCE_COLUMNS = [column.name for column in fields(Instance)]
_SELECT_INSTANCES = f"SELECT {', '.join(_INSTANCE_COLUMNS)} FROM instances"


@dataclass(frozen=True)
class Filter:
    created_from: float | None = None
    created_to: float | None = None
    statuses: frozenset[Status] = frozenset()
    id_prefix: str = ""


@dataclass(frozen=True)
class QueuedActivity:
    task_id: int
    instance_id: str
    name: str
    input: str


@dataclass(frozen=True)
class QueuedTimer:
    task_id: int
    fire_at: float


def find_instance(db: Connection, instance_id: str) -> Instance | None:
    row = db.execute(f"{_SELECT_INSTANCES} WHERE id = ?", (instance_id,)).fetchone()
    return None if row is None else _instance(row)


def list_instances(db: Connection, selection: Filter, after_id: str, count: int) -> list[Instance]:
    """List instances in order of id, as Azure lists them."""
    condition, values = _condition(selection)
    query = f"{_SELECT_INSTANCES} WHERE {condition} AND id > ? ORDER BY id LIMIT ?"
    return [_instance(row) for row in db.execute(query, (*values, after_id, count))]


def matching_ids(db: Connection, selection: Filter) -> list[str]:
    condition, values = _condition(selection)
    return [instance_id for (instance_id,) in db.execute(f"SELECT id FROM instances WHERE {condition}", values)]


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
    if row is None or (instance := find_instance(db, row[1])) is None:
        return None
    return Turn(row[0], instance, read_episodes(db, instance.id), HistoryEvent.load(row[2]))


def next_activity(db: Connection, after_task_id: int) -> QueuedActivity | None:
    row = db.execute(
        "SELECT id, instance_id, name, input FROM tasks WHERE kind = ? AND fire_at IS NULL AND id > ? "
        "ORDER BY id LIMIT 1",
        (TaskKind.ACTIVITY, after_task_id),
    ).fetchone()
    return None if row is None else QueuedActivity(*row)


def next_timer(db: Connection) -> QueuedTimer | None:
    row = db.execute(
        "SELECT id, fire_at FROM tasks WHERE kind = ? ORDER BY fire_at, id LIMIT 1", (TaskKind.TIMER,)
    ).fetchone()
    return None if row is None else QueuedTimer(*row)


def has_work(db: Connection) -> bool:
    (found,) = db.execute(
        "SELECT EXISTS (SELECT 1 FROM instances WHERE status IN (?, ?)) OR EXISTS (SELECT 1 FROM tasks WHERE kind = ?)",
        (Status.PENDING, Status.RUNNING, TaskKind.ACTIVITY),
    ).fetchone()
    return bool(found)


def _instance(row: tuple[Any, ...]) -> Instance:
    values = dict(zip(_INSTANCE_COLUMNS, row, strict=True))
    return Instance(status=Status(values.pop("status")), **values)


def _scheduled(text: str) -> tuple[Scheduled, ...]:
    return tuple(Scheduled(number, TaskKind(kind), name) for number, kind, name in json.loads(text))


def _condition(selection: Filter) -> tuple[str, list[object]]:
    clauses = ["substr(id, 1, ?) = ?"]
    values: list[object] = [len(selection.id_prefix), selection.id_prefix]
    if selection.created_from is not None:
        clauses.append("created_at >= ?")
        values.append(selection.created_from)
    if selection.created_to is not None:
        clauses.append("created_at <= ?")
        values.append(selection.created_to)
    if selection.statuses:
        clauses.append(f"status IN ({', '.join('?' * len(selection.statuses))})")
        values += selection.statuses
    return " AND ".join(clauses), values
