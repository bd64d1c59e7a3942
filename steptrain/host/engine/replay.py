"""One turn of an orchestration: replay it up to its next event and decide what follows. Writes nothing."""

import json
import logging
import time
from dataclasses import dataclass

import azure.functions as func

from steptrain.errors import ConflictError, SteptrainError, TooLargeError
from steptrain.host import limits
from steptrain.host.app import App
from steptrain.host.engine.history import Episode, Status, TaskKind, Turn
from steptrain.host.engine.protocol import CallAction, ContinueAsNew, Reply, parse_reply, replay_request, reply_within
from steptrain.host.engine.schedule import Task, schedule
from steptrain.host.invoker import Invoker

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Finish:
    status: Status
    output: str | None


@dataclass(frozen=True)
class Decision:
    episode: Episode
    custom_status: str | None
    start: tuple[Task, ...] = ()
    cancel: tuple[int, ...] = ()
    ending: Finish | ContinueAsNew | None = None


async def replay(turn: Turn, app: App, invoker: Invoker) -> Decision:
    """Any error fails this one instance. If it were raised, the turn would block all turns queued behind it."""
    now = time.time()
    try:
        request = func.OrchestrationContext(replay_request(turn, now))
        try:
            text = await invoker.call(app.orchestrator(turn.instance.name), request)
        except Exception as error:
            if (text := reply_within(error)) is None:
                raise
            cause = invoker.traceback(error.__cause__ or error)
            logger.error("Orchestration %s raised:\n%s", turn.instance.id, cause)
        return _decide(turn, parse_reply(text), app, now)
    except Exception as error:
        explained = isinstance(error, SteptrainError)
        logger.error("Orchestration %s failed: %s", turn.instance.id, error if explained else invoker.traceback(error))
        ending = _failure(turn, str(error) or type(error).__name__)
        return Decision(Episode(now, turn.event, 0, ()), turn.instance.custom_status, ending=ending)


def _decide(turn: Turn, reply: Reply, app: App, now: float) -> Decision:
    try:
        tasks = schedule(turn.episodes, turn.event, reply.actions, now)
    except ConflictError as mismatch:
        if reply.error is None:
            raise
        raise ConflictError(f"{mismatch}. Replay raised: {reply.error}") from None
    for task in tasks.start:
        _check(task, app)
    return Decision(
        episode=Episode(now, turn.event, len(reply.actions), tuple(task.scheduled for task in tasks.start)),
        custom_status=None if reply.custom_status is None else limits.check_custom_status(reply.custom_status),
        start=tasks.start,
        cancel=tasks.cancel,
        ending=_ending(turn, reply) if tasks.settled else None,
    )


def _check(task: Task, app: App) -> None:
    if task.number >= limits.MAX_TASKS_PER_EXECUTION:
        raise TooLargeError(f"more than {limits.MAX_TASKS_PER_EXECUTION:,} tasks: use continue_as_new")
    if not isinstance(call := task.action, CallAction):
        return
    limits.check_payload(call.input, f"the input of {call.name}")
    if call.kind is TaskKind.ACTIVITY:
        app.activity(call.name)
        return
    app.orchestrator(call.name)
    if call.instance_id is not None:
        limits.check_instance_id(call.instance_id)
    if call.version is not None:
        limits.check_version(call.version)


def _ending(turn: Turn, reply: Reply) -> Finish | ContinueAsNew | None:
    if reply.error is not None:
        return _failure(turn, reply.error)
    for action in reply.actions:
        if isinstance(action, ContinueAsNew):
            limits.check_payload(action.input, "the input of continue_as_new")
            return action
    if reply.done:
        return Finish(Status.COMPLETED, limits.check_payload(json.dumps(reply.output), "the output"))
    return None


def _failure(turn: Turn, message: str) -> Finish:
    text = f"Orchestrator function '{turn.instance.name}' failed: {limits.shorten(message)}"
    return Finish(Status.FAILED, json.dumps(text))
