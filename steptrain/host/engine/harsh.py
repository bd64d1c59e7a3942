"""The harsh mode's engine: it delivers an activity late, twice or never, and holds results back."""

import asyncio
from functools import partial
from sqlite3 import Row

from steptrain.host.app import App, Invoker
from steptrain.host.engine import tables
from steptrain.host.engine.database import Database
from steptrain.host.engine.dispatcher import Engine, with_retries
from steptrain.host.harshness import Harshness, note
from steptrain.host.idleness import Idleness


class HarshEngine(Engine):
    def __init__(
        self, database: Database, app: App, invoker: Invoker, idleness: Idleness, slots: int, harshness: Harshness
    ) -> None:
        super().__init__(database, app, invoker, idleness, slots)
        self._harshness = harshness

    async def _start_activity(self) -> None:
        # It leaves the database before it has a slot. So, as on Azure, it runs even if its instance ends meanwhile.
        activity, harshness = await self._next_activity(), self._harshness
        subject = f"{activity['name']} of {activity['instance_id']}"
        chance = harshness.chance(subject)
        is_lost, is_late, is_doubled = (chance.random() < p for p in (harshness.lost, harshness.late, harshness.twice))
        hits_the_result, delay = chance.random() < 0.5, harshness.delay(chance)
        if is_lost:
            note("result lost" if hits_the_result else "activity lost", subject)
            if hits_the_result:
                self._spawn(self._deliver(activity, 0, None))
            return
        if is_late:
            note("result late" if hits_the_result else "activity late", subject)
        before, after = (0, 0) if not is_late else (0, delay) if hits_the_result else (delay, 0)
        self._spawn(self._deliver(activity, before, after))
        if is_doubled:
            note("activity twice", subject)
            self._spawn(self._deliver(activity, chance.choice([0, harshness.delay(chance)]), 0))

    async def _deliver(self, activity: Row, before_seconds: float, after_seconds: float | None) -> None:
        """Run an activity between two delays. With None for the second, its result is never stored."""
        with self._idleness.during("activity"):
            await asyncio.sleep(before_seconds)
            async with self._slots:
                outcome = await self._outcome(activity)
            if after_seconds is not None:
                await asyncio.sleep(after_seconds)
                await with_retries(partial(self._database.write, tables.end_task, activity["id"], outcome))
