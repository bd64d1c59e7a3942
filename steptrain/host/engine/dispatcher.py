"""Runs orchestrations. Three loops take work from the database: orchestrator turns, timers and activities.

The database is the only queue, and work leaves it in the transaction that records its outcome. So a restart
needs no recovery code, and a failed write can simply be retried.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from sqlite3 import Row
from typing import Any

import tenacity
from azure.functions.durable_functions import ActivityTriggerConverter
from azure.functions.meta import Datum

from steptrain.errors import SteptrainError
from steptrain.host import limits
from steptrain.host.app import App, Invoker
from steptrain.host.engine import tables
from steptrain.host.engine.database import Database
from steptrain.host.engine.history import EventKind, HistoryEvent
from steptrain.host.engine.replay import replay
from steptrain.host.idleness import Idleness

logger = logging.getLogger(__name__)

# Timers follow the wall clock, which the loop's own clock falls behind while a laptop sleeps.
_LONGEST_TIMER_WAIT_SECONDS = 10.0


class Engine:
    def __init__(self, database: Database, app: App, invoker: Invoker, idleness: Idleness, activity_slots: int) -> None:
        self._database = database
        self._app = app
        self._invoker = invoker
        self._idleness = idleness
        self._slots = asyncio.Semaphore(activity_slots)
        self._last_task_id = 0
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self) -> None:
        for work in (self._take_turn, self._fire_timer, self._start_activity):
            self._spawn(_forever(work))

    async def stop(self) -> None:
        """Abandon all work. Unfinished work stays in the database."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _take_turn(self) -> None:
        if (turn := self._database.read(tables.next_turn)) is None:
            await self._database.changed()
        else:
            await self._database.write(tables.commit_turn, turn, await replay(turn, self._app, self._invoker))

    async def _fire_timer(self) -> None:
        if (timer := self._database.read(tables.next_timer)) is None:
            await self._database.changed()
        elif (seconds_left := timer["fire_at"] - time.time()) > 0:
            await self._database.changed(min(seconds_left, _LONGEST_TIMER_WAIT_SECONDS))
        else:
            await self._database.write(tables.end_task, timer["id"], HistoryEvent(EventKind.TIMER_FIRED, time.time()))

    async def _start_activity(self) -> None:
        # Take the slot first, so that an activity whose instance ends while it waits is never started.
        await self._slots.acquire()
        try:
            activity = await self._next_activity()
        except BaseException:
            self._slots.release()
            raise
        self._spawn(self._run_activity(activity))

    async def _next_activity(self) -> Row:
        while (activity := self._database.read(tables.next_activity, self._last_task_id)) is None:
            await self._database.changed()
        self._last_task_id = activity["id"]
        return activity

    async def _run_activity(self, activity: Row) -> None:
        try:
            with self._idleness.during("activity"):
                outcome = await self._outcome(activity)
                await with_retries(partial(self._database.write, tables.end_task, activity["id"], outcome))
        finally:
            self._slots.release()

    async def _outcome(self, activity: Row) -> HistoryEvent:
        name = activity["name"]
        try:
            argument = ActivityTriggerConverter.decode(Datum(activity["input"], "string"), trigger_metadata={})
            result = await self._invoker.call(self._app.activity(name), argument)
            text = ActivityTriggerConverter.encode(result, expected_type=None).value
            return HistoryEvent(EventKind.TASK_COMPLETED, time.time(), payload=limits.check_payload(text, "its result"))
        except Exception as error:
            details = limits.shorten(self._invoker.traceback(error))
            logger.error("Activity %s of %s failed:\n%s", name, activity["instance_id"], details)
            message = limits.shorten(self._invoker.redact(f"{type(error).__name__}: {error}"))
            reason = f"Activity function '{name}' failed: {message}"
            return HistoryEvent(EventKind.TASK_FAILED, time.time(), reason=reason, details=details)


def _log_retry(attempt: tenacity.RetryCallState) -> None:
    assert attempt.outcome is not None
    error = attempt.outcome.exception()
    unexpected = None if isinstance(error, SteptrainError) else error
    logger.error("%s; trying again in %g s", error, attempt.upcoming_sleep, exc_info=unexpected)


async def with_retries(work: Callable[[], Awaitable[None]]) -> None:
    await tenacity.AsyncRetrying(wait=tenacity.wait_exponential(multiplier=0.05, max=5), before_sleep=_log_retry)(work)


async def _forever(work: Callable[[], Awaitable[None]]) -> None:
    while True:
        await with_retries(work)
