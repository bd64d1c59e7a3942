"""The SQLite file: its schema, and the event loop's reads and writes."""

import asyncio
import sqlite3
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from pathlib import Path
from sqlite3 import Connection
from typing import Concatenate, ParamSpec, TypeVar

import filelock

from steptrain.errors import ConflictError, DamagedError, NewerFormatError, SteptrainError, UnavailableError
from steptrain.host.engine import tables
from steptrain.host.idleness import Idleness

P = ParamSpec("P")
T = TypeVar("T")

SCHEMA_VERSION = 1

# AUTOINCREMENT ids are never used twice, so a late result matches no task even if its instance id was reused.
_SCHEMA = """
CREATE TABLE instances (
    id TEXT PRIMARY KEY,
    execution_id TEXT NOT NULL,
    name TEXT NOT NULL,
    version TEXT,
    status TEXT NOT NULL,
    input TEXT,
    custom_status TEXT,
    output TEXT,
    created_at REAL NOT NULL,
    updated_at REAL NOT NULL,
    parent_id TEXT,
    parent_task_id INTEGER
);
CREATE INDEX instances_by_status ON instances (status);

CREATE TABLE episodes (
    instance_id TEXT NOT NULL REFERENCES instances ON DELETE CASCADE,
    position INTEGER NOT NULL,
    at REAL NOT NULL,
    event TEXT NOT NULL,
    action_count INTEGER NOT NULL,
    scheduled TEXT NOT NULL,
    PRIMARY KEY (instance_id, position)
);

CREATE TABLE inbox (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    instance_id TEXT NOT NULL REFERENCES instances ON DELETE CASCADE,
    event TEXT NOT NULL
);
CREATE INDEX inbox_by_instance ON inbox (instance_id);

CREATE TABLE tasks (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    instance_id TEXT NOT NULL REFERENCES instances ON DELETE CASCADE,
    number INTEGER NOT NULL,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    fire_at REAL,
    input TEXT
);
CREATE INDEX tasks_by_instance ON tasks (instance_id, number);
CREATE INDEX tasks_by_kind ON tasks (kind, fire_at);
"""


class Database:
    """Reads run on the event loop and writes on a thread. If SQLite fails, both raise a SteptrainError.

    Each has its own connection, so that a read never waits for a write to reach the disk.
    """

    def __init__(self, path: Path, idleness: Idleness) -> None:
        self._path = path
        self._idleness = idleness
        self._loop = asyncio.get_running_loop()
        self._write_thread = ThreadPoolExecutor(1, thread_name_prefix="host-database")
        self._changed = asyncio.Event()
        try:
            with ExitStack() as stack:
                path.parent.mkdir(parents=True, exist_ok=True)
                # A second host would run every activity a second time.
                stack.enter_context(filelock.FileLock(f"{path}-lock", timeout=0, thread_local=False))
                self._writer = stack.enter_context(closing(self._connect()))
                self._prepare()
                self._reader = stack.enter_context(closing(self._connect()))
                idleness.set_has_work(self.read(tables.has_work))
                self._resources = stack.pop_all()
        except filelock.Timeout as error:
            raise ConflictError(f"{path} is in use by another host") from error
        except (OSError, sqlite3.Error) as error:
            raise self._explain(error) from error

    def read(self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run `query` on one consistent snapshot."""
        with self._transaction(self._reader, "BEGIN") as db:
            return query(db, *args, **kwargs)

    async def write(self, change: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run `change` in one transaction, which is on disk when this returns."""

        def commit() -> T:
            with self._writing() as db:
                result = change(db, *args, **kwargs)
                has_work = tables.has_work(db)
            self._idleness.set_has_work(has_work)
            self._loop.call_soon_threadsafe(self._wake_waiters)
            return result

        return await self._loop.run_in_executor(self._write_thread, commit)

    async def changed(self, timeout_seconds: float | None = None) -> None:
        """Wait for the next write. None is missed if the caller has awaited nothing since its last read."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                await self._changed.wait()

    def close(self) -> None:
        self._write_thread.shutdown(cancel_futures=True)
        self._resources.close()

    def _wake_waiters(self) -> None:
        self._changed.set()
        self._changed.clear()

    def _writing(self) -> AbstractContextManager[Connection]:
        return self._transaction(self._writer, "BEGIN IMMEDIATE")

    def _connect(self) -> Connection:
        connection = sqlite3.connect(self._path, timeout=1, isolation_level=None, check_same_thread=False)
        connection.row_factory = sqlite3.Row
        return connection

    def _prepare(self) -> None:
        (version,) = self._writer.execute("PRAGMA user_version").fetchone()
        if version > SCHEMA_VERSION:
            raise NewerFormatError(
                f"the database {self._path} has format {version}, and this release reads up to "
                f"{SCHEMA_VERSION}: upgrade steptrain"
            )
        if version < 1 and self._writer.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise DamagedError(f"the database {self._path} belongs to another program. Move it away")
        # Damage that is met only later would hold up all orchestrations, with no message but in the log.
        check_file(self._path)
        self._writer.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON;"
            "PRAGMA wal_autocheckpoint = 256; PRAGMA journal_size_limit = 2097152;"
        )
        if version < 1:
            self._writer.executescript(f"BEGIN; {_SCHEMA} PRAGMA user_version = {SCHEMA_VERSION}; COMMIT;")

    @contextmanager
    def _transaction(self, connection: Connection, begin: str) -> Iterator[Connection]:
        try:
            try:
                connection.execute(begin)
                yield connection
                connection.execute("COMMIT")
            finally:
                if connection.in_transaction:
                    connection.execute("ROLLBACK")
        except sqlite3.Error as error:
            raise self._explain(error) from error

    def _explain(self, error: OSError | sqlite3.Error) -> SteptrainError:
        if type(error) is sqlite3.DatabaseError:  # other faults have a subclass
            return _damaged(self._path, str(error))
        return UnavailableError(f"the database {self._path} cannot be used: {error}")


def check_file(path: Path) -> None:
    """Raise DamagedError if a host would refuse this database as damaged."""
    try:
        with closing(sqlite3.connect(path)) as connection:
            if connection.execute("PRAGMA integrity_check(1)").fetchone()[0] != "ok":
                raise _damaged(path, "it fails SQLite's integrity check")
    except sqlite3.DatabaseError as error:
        if type(error) is sqlite3.DatabaseError:
            raise _damaged(path, str(error)) from None


def _damaged(path: Path, cause: str) -> DamagedError:
    return DamagedError(
        f"the database {path} is damaged: {cause}. It holds only orchestration history, so no run is lost. "
        f"With the host stopped, delete {path.name} and any {path.name}-wal and {path.name}-shm, then try again"
    )
