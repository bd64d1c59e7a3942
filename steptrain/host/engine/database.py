"""The SQLite file: its schema, its one writer and its one reader."""

import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path

import filelock

from steptrain.errors import ConflictError, DamagedError, NewerFormatError, UnavailableError

SCHEMA_VERSION = 1

# AUTOINCREMENT ids are never used twice. A late result therefore finds no task to end, whatever has
# become of its instance id since.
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
    """Two connections, so that a read never waits for a write to reach the disk. Each serves one thread."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with ExitStack() as stack:
                path.parent.mkdir(parents=True, exist_ok=True)
                # A second host would run every activity a second time.
                stack.enter_context(filelock.FileLock(f"{path}-lock", timeout=0, thread_local=False))
                self._writer = stack.enter_context(closing(self._connect()))
                self._prepare()
                self._reader = stack.enter_context(closing(self._connect()))
                self._resources = stack.pop_all()
        except filelock.Timeout as error:
            raise ConflictError(f"{path} is in use by another host") from error
        except (OSError, sqlite3.OperationalError) as error:
            raise UnavailableError(f"the database {path} cannot be opened: {error}") from error
        except sqlite3.Error as error:
            raise DamagedError(f"the database {path} is damaged ({error}); move it away to start afresh") from error

    def reading(self) -> AbstractContextManager[sqlite3.Connection]:
        """One consistent view. Raises UnavailableError if SQLite fails."""
        return self._transaction(self._reader, "BEGIN")

    def writing(self) -> AbstractContextManager[sqlite3.Connection]:
        """One transaction, on disk when the block ends. Raises UnavailableError if SQLite fails."""
        return self._transaction(self._writer, "BEGIN IMMEDIATE")

    def close(self) -> None:
        self._resources.close()

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(self._path, timeout=1, isolation_level=None, check_same_thread=False)

    def _prepare(self) -> None:
        (version,) = self._writer.execute("PRAGMA user_version").fetchone()
        if version > SCHEMA_VERSION:
            raise NewerFormatError(
                f"the database {self._path} has format {version}, and this release reads up to "
                f"{SCHEMA_VERSION}: upgrade steptrain"
            )
        if version < 1 and self._writer.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise DamagedError(f"the database {self._path} belongs to another program")
        self._writer.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON;"
            "PRAGMA wal_autocheckpoint = 256; PRAGMA journal_size_limit = 2097152;"
        )
        if version < 1:
            self._writer.executescript(f"BEGIN; {_SCHEMA} PRAGMA user_version = {SCHEMA_VERSION}; COMMIT;")

    @contextmanager
    def _transaction(self, connection: sqlite3.Connection, begin: str) -> Iterator[sqlite3.Connection]:
        try:
            try:
                connection.execute(begin)
                yield connection
                connection.execute("COMMIT")
            finally:
                if connection.in_transaction:
                    connection.execute("ROLLBACK")
        except sqlite3.Error as error:
            raise UnavailableError(f"the database {self._path} cannot be used: {error}") from error
