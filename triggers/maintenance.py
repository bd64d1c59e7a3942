"""Looking after the host: its health check, and garbage collection."""

import asyncio
from typing import Annotated

import azure.durable_functions as df
from pydantic import Field

import steptrain
from steptrain.control import doctor
from steptrain.control.findings import Finding, Health
from steptrain.control.garbage import Collected, Collector
from steptrain.errors import DamagedError, InputError, NewerFormatError, UnavailableError
from steptrain.runs import catalog
from steptrain.runs.catalog import IndexEntry
from steptrain.spec.validation import Strict
from triggers.control import remove_run
from triggers.hub import HubError, exists, look_up
from triggers.web import ApiRequest, in_own_thread, route

blueprint = df.Blueprint()

_HISTORY_SECONDS = 60
# No run's id has a dot.
_NO_INSTANCE = "steptrain.doctor"
_PAGE_RUNS = 20


@route(blueprint, "GET", "health")
async def check_health(request: ApiRequest) -> Health:
    """Check the host's task hub, store, runs, torch, limits and executors

    The answer is 200 whatever they find. It loads torch in a new process, so it takes seconds.
    """
    return await _health(request, repair=False)


@route(blueprint, "POST", "repair")
async def repair_runs(request: ApiRequest) -> Health:
    """Rebuild the lost records that follow from others, and check the host's health"""
    return await _health(request, repair=True)


async def _health(request: ApiRequest, *, repair: bool) -> Health:
    examination = in_own_thread(doctor.examine, request.settings, repair=repair)
    hub, findings = await asyncio.gather(_check_hub(request), examination)
    hidden = [doctor.without_values(finding, request.settings) for finding in findings]
    return Health(version=steptrain.__version__, findings=[hub, *hidden])


async def _check_hub(request: ApiRequest) -> Finding:
    try:
        async with asyncio.timeout(_HISTORY_SECONDS):
            await look_up(request.durable, _NO_INSTANCE)
            await exists(request.durable, _NO_INSTANCE)
    except (HubError, TimeoutError):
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
async def collect_garbage(request: ApiRequest, body: GarbageBody) -> GarbagePage:
    """Remove old runs, and the uploads that nothing needs

    Post again with `next` as the `cursor` until it is null, and add up the pages.
    """
    collector = Collector(request.store, body.older_than_days * 86400, body.dry_run)
    following: str | None  # runs come first, so that the uploads which only they needed go too
    match (body.cursor or "runs").split(".", 1):
        case ["runs", *position]:
            entries, cursor = await asyncio.to_thread(
                catalog.page, request.store, _PAGE_RUNS, next(iter(position), None)
            )
            tasks = [asyncio.ensure_future(_collect_run(request, collector, entry)) for entry in entries]
            await asyncio.gather(*tasks, return_exceptions=True)  # so that none goes on after the answer
            parts = [task.result() for task in tasks]
            collected, following = sum(parts, Collected()), f"runs.{cursor}" if cursor else "uploads"
        case ["uploads"]:
            collected, done = await in_own_thread(collector.clear_uploads)
            following = "states" if done else "uploads"
        case ["states"]:
            collected, done = await in_own_thread(collector.clear_states)
            following = "features" if done else "states"
        case ["features"]:
            collected, done = await in_own_thread(collector.clear_features)
            following = "holds" if done else "features"
        case ["holds"]:
            collected, done = Collected(), await in_own_thread(collector.clear_holds)
            following = None if done else "holds"
        case _:
            raise InputError("cursor is not one that this route returned; start again without it", field="cursor")
    return GarbagePage(**dict(collected), next=following)


async def _collect_run(request: ApiRequest, collector: Collector, entry: IndexEntry) -> Collected:
    record = None
    try:
        if (record := await asyncio.to_thread(catalog.listed, request.store, entry)) is None:
            return await in_own_thread(collector.collect_unlisted, entry)
        collected = await in_own_thread(collector.collect_run, record)
        if collected.runs and not collector.dry_run:
            try:
                await remove_run(request, record)
            except UnavailableError:  # the run stays, and may be resumed
                await asyncio.to_thread(catalog.unmark_if_claimed, request.store, record)
                raise
    except (DamagedError, NewerFormatError) as error:
        return Collected(warnings=[f"Run {record.id if record else entry.name} was left alone: {error.message}"])
    return collected
