"""Runs as the dashboard draws them: summaries, curves and timelines."""

import asyncio
from typing import Annotated

import azure.durable_functions as df
from pydantic import Field

from steptrain.control import verbs
from steptrain.errors import DamagedError, NewerFormatError, NotFoundError
from steptrain.runs import catalog
from steptrain.runs.records import RunFolder
from steptrain.spec.validation import Strict
from steptrain.views import curves, overview, timeline
from steptrain.views.summaries import Selection, Summary, SummaryPage
from steptrain.views.trial_curves import TrialCurves, trial_curves
from triggers.reconcile import reconciled_view
from triggers.web import Call, route

blueprint = df.Blueprint()

_Points = Annotated[int, Field(ge=4, le=10_000)]


class CurvesQuery(Strict):
    cursor: Annotated[int, Field(ge=0, le=10**12, description="`cursor` from an earlier answer.")] = 0
    points: _Points = 600


class TrialCurvesQuery(Strict):
    trials: Annotated[
        str, Field(pattern=r"^[0-9]{1,5}(,[0-9]{1,5}){0,199}$", description="Up to 200, with commas between.")
    ]
    points: _Points = 50


class TimelineQuery(Strict):
    cursor: str | None = Field(default=None, description="`cursor` from an earlier answer, for newer events only.")
    before: str | None = Field(default=None, description="`earlier` from an earlier answer, for older events.")


@route(blueprint, "GET", "summaries")
async def list_summaries(call: Call, query: Selection) -> SummaryPage:
    """Filter, sort and page over the summaries of all runs"""
    entries = (await asyncio.to_thread(overview.read, call.settings)).values()
    runs = {entry.summary.id: entry.summary for entry in entries}
    unsure = {entry.summary.id for entry in entries if entry.live}

    async def look_again(some: list[Summary]) -> None:
        ids = [run.id for run in some if run.id in unsure][: query.limit]
        unsure.difference_update(ids)
        runs.update({run.id: run for run in await asyncio.gather(*(_summary(call, each) for each in ids)) if run})

    if query.sort in {"status", "progress", "best"}:  # the oldest, since steps are served in order
        await look_again(sorted(filter(query.matches, runs.values()), key=lambda run: run.created_at))
    page = query.page_of(list(runs.values()))
    await look_again(page.runs)
    shown = query.ordered([runs[run.id] for run in page.runs])
    return page.model_copy(update={"runs": shown})


async def _summary(call: Call, run_id: str) -> Summary | None:
    try:
        record = await asyncio.to_thread(catalog.get, call.settings.store, run_id)
        view = await reconciled_view(call, record)
        _, now = await asyncio.to_thread(verbs.open_run, call.settings, record)
        return await asyncio.to_thread(overview.summary_of, call.settings, record, view, now)
    except (DamagedError, NewerFormatError, NotFoundError):
        return None


@route(blueprint, "GET", "runs/{id}/curves")
async def get_curves(call: Call, query: CurvesQuery) -> curves.Curves:
    """Get a run's curves, thinned, or what is new of them"""
    run, now = await asyncio.to_thread(verbs.open_run, call.settings, await call.subject(needed=False))
    return await asyncio.to_thread(curves.read, run, now, query.cursor, query.points)


@route(blueprint, "GET", "runs/{id}/trial-curves")
async def get_trial_curves(call: Call, query: TrialCurvesQuery) -> TrialCurves:
    """Get the validation curves of a search's trials"""
    record = await call.record()
    numbers = sorted({int(number) for number in query.trials.split(",")})
    return await asyncio.to_thread(trial_curves, call.settings.store, record, numbers, query.points)


@route(blueprint, "GET", "runs/{id}/timeline")
async def get_timeline(call: Call, query: TimelineQuery) -> timeline.Timeline:
    """Get a run's attempts, retries, pauses and resumes"""
    run = RunFolder(call.settings.store, (await call.record()).nonce)
    return await asyncio.to_thread(timeline.read, run, query.cursor, query.before)
