"""Garbage collection, a page at a time: first runs, then the uploads that only they needed."""

import asyncio
from typing import Annotated

import azure.durable_functions as df
from pydantic import Field

from steptrain.control.collected import Tally
from steptrain.control.garbage import Collector
from steptrain.errors import DamagedError, InputError, NewerFormatError
from steptrain.runs import catalog
from steptrain.runs.records import RunFolder
from steptrain.search.control import all_trials
from steptrain.spec.validation import Strict
from triggers.control import remove_run
from triggers.web import Call, route

blueprint = df.Blueprint()

_PAGE_RUNS = 20


class GarbageBody(Strict):
    older_than_days: Annotated[float, Field(ge=0, le=1e6)] = 30
    dry_run: bool = False
    cursor: str | None = None


class GarbagePage(Tally):
    next: str | None


@route(blueprint, "POST", "gc")
async def collect_garbage(call: Call, body: GarbageBody) -> GarbagePage:
    """Remove old runs, and the uploads that nothing needs

    Post again with `next` as the `cursor` until it is null, and add up the pages.
    """
    collector = Collector(call.settings.store, body.older_than_days * 86400, body.dry_run)
    following: str | None
    match (body.cursor or "runs").split(".", 1):
        case ["runs", *position]:
            tally, cursor = await _collect_runs(call, collector, next(iter(position), None))
            following = f"runs.{cursor}" if cursor else "uploads"
        case ["uploads"]:
            tally, done = await asyncio.to_thread(collector.clear_uploads)
            following = "states" if done else "uploads"
        case ["states"]:
            tally, done = await asyncio.to_thread(collector.clear_states)
            following = "holds" if done else "states"
        case ["holds"]:
            tally, done = Tally(), await asyncio.to_thread(collector.clear_holds)
            following = None if done else "holds"
        case _:
            raise InputError("cursor is not one that this route returned; start again without it", field="cursor")
    return GarbagePage(**dict(tally), next=following)


async def _collect_runs(call: Call, collector: Collector, cursor: str | None) -> tuple[Tally, str | None]:
    page = await asyncio.to_thread(collector.store.page, "index/", _PAGE_RUNS, cursor)
    tallies = await asyncio.gather(*(_collect_run(call, collector, key) for key in page.keys))
    return sum(tallies, Tally()), page.cursor


async def _collect_run(call: Call, collector: Collector, index_key: str) -> Tally:
    record = await asyncio.to_thread(catalog.listed, collector.store, index_key)
    if record is None:
        return Tally()
    run = RunFolder(collector.store, record.nonce)
    try:
        if not await asyncio.to_thread(collector.is_expired, run):
            return await asyncio.to_thread(collector.clear_leftovers, run)
        trials = await asyncio.to_thread(all_trials, collector.store, record)
        size_bytes = await asyncio.to_thread(sum, map(collector.run_bytes, [run, *(each.folder for each in trials)]))
        if not collector.dry_run:
            await remove_run(call, record)
    except (DamagedError, NewerFormatError) as error:
        return Tally(warnings=[f"Run {record.id} was left alone: {error.message}"])
    return Tally(runs=[record.id], freed_bytes=size_bytes)
