"""Looking after the host: its health check, and garbage collection."""

import asyncio
from typing import Annotated

import azure.durable_functions as df
from pydantic import Field

import steptrain
from steptrain.control import doctor
from steptrain.control.findings import Finding, Health
from steptrain.control.garbage import Collected, Collector
from steptrain.errors import DamagedError, InputError, NewerFormatError
from steptrain.runs import catalog
from steptrain.runs.records import RunFolder
from steptrain.search.trial_runs import all_trials
from steptrain.spec.validation import Strict
from triggers.control import remove_run
from triggers.web import Call, route

blueprint = df.Blueprint()

_HISTORY_SECONDS = 60


_PAGE_RUNS = 20


@route(blueprint, "GET", "health")
async def check_health(call: Call) -> Health:
    """Check the host's task hub, store, torch, limits and executors

    The answer is 200 whatever they find. It loads torch in a new process, so it takes seconds.
    """
    hub, findings = await asyncio.gather(_check_hub(call), asyncio.to_thread(doctor.examine, call.settings))
    hidden = [doctor.without_values(finding, call.settings) for finding in findings]
    return Health(version=steptrain.__version__, findings=[hub, *hidden])


async def _check_hub(call: Call) -> Finding:
    try:
        await asyncio.wait_for(call.durable.get_status("steptrain-doctor"), _HISTORY_SECONDS)
    except Exception:  # the SDK has no types for its errors, and their text may hold the hub's key
        return Finding(
            check="hub",
            status="broken",
            detail="Durable's task hub cannot be read.",
            remedy="See the host's log. An identity needs the roles Storage Queue and Table Data Contributor.",
        )
    return Finding(check="hub", status="ok", detail="Durable's task hub answers.")


class GarbageBody(Strict):
    older_than_days: Annotated[float, Field(ge=0, le=1e6)] = 30
    dry_run: bool = False
    cursor: str | None = None


class GarbagePage(Collected):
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
            collected, cursor = await _collect_runs(call, collector, next(iter(position), None))
            following = f"runs.{cursor}" if cursor else "uploads"
        case ["uploads"]:
            collected, done = await asyncio.to_thread(collector.clear_uploads)
            following = "states" if done else "uploads"
        case ["states"]:
            collected, done = await asyncio.to_thread(collector.clear_states)
            following = "holds" if done else "states"
        case ["holds"]:
            collected, done = Collected(), await asyncio.to_thread(collector.clear_holds)
            following = None if done else "holds"
        case _:
            raise InputError("cursor is not one that this route returned; start again without it", field="cursor")
    return GarbagePage(**dict(collected), next=following)


async def _collect_runs(call: Call, collector: Collector, cursor: str | None) -> tuple[Collected, str | None]:
    page = await asyncio.to_thread(collector.store.page, "index/", _PAGE_RUNS, cursor)
    parts = await asyncio.gather(*(_collect_run(call, collector, key) for key in page.keys))
    return sum(parts, Collected()), page.cursor


async def _collect_run(call: Call, collector: Collector, index_key: str) -> Collected:
    record = await asyncio.to_thread(catalog.listed, collector.store, index_key)
    if record is None:
        return Collected()
    run = RunFolder(collector.store, record.nonce)
    try:
        if not await asyncio.to_thread(collector.is_expired, run):
            return await asyncio.to_thread(collector.clear_leftovers, run)
        trials = await asyncio.to_thread(all_trials, collector.store, record)
        size_bytes = await asyncio.to_thread(sum, map(collector.run_bytes, [run, *(each.folder for each in trials)]))
        if not collector.dry_run:
            await remove_run(call, record)
    except (DamagedError, NewerFormatError) as error:
        return Collected(warnings=[f"Run {record.id} was left alone: {error.message}"])
    return Collected(runs=[record.id], freed_bytes=size_bytes)
