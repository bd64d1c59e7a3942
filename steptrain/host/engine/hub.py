"""The database as the event loop uses it: reads at once, writes on a thread, and word of every change."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from sqlite3 import Connection
from typing import Concatenate, ParamSpec, TypeVar

from steptrain.host.engine import queries
from steptrain.host.engine.database import Database
from steptrain.host.idleness import Idleness

P = ParamSpec("P")
T = TypeVar("T")


class Hub:
    def __init__(self, database: Database, idleness: Idleness) -> None:
        self._database = database
        self._idleness = idleness
        self._loop = asyncio.get_running_loop()
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="host-database")
        self._changed = asyncio.Event()
        idleness.set_has_work(self.read(queries.has_work))

    def read(self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        with self._database.reading() as db:
            return query(db, *args, **kwargs)

    async def write(self, change: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        def commit() -> T:
            with self._database.writing() as db:
                result = change(db, *args, **kwargs)
                has_work = queries.has_work(db)
            self._idleness.set_has_work(has_work)
            self._loop.call_soon_threadsafe(self._announce)
            return result

        return await self._loop.run_in_executor(self._writer, commit)

    async def changed(self, timeout_seconds: float | None = None) -> None:
        """Wait for the next write. None is missed if nothing was awaited since the caller's last read."""
        try:
            async with asyncio.timeout(timeout_seconds):
                await self._changed.wait()
        except TimeoutError:
            return

    def close(self) -> None:
        self._writer.shutdown(cancel_futures=True)

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()
