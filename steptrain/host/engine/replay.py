"""One turn of an orchestration: replays it up to its next event, and decides what follows. Writes nothing."""

import json
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import azure.functions as func

from steptrain.errors import ConflictError, SteptrainError, TooLargeError
from steptrain.host import limits
from steptrain.host.app import App, Invoker
from steptrain.host.engine import protocol
from steptrain.host.engine.history import Episode, EventKind, HistoryEvent, Scheduled, Status, TaskKind, Turn
from steptrain.host.engine.protocol import Action, CallAction, Compound, ContinueAsNew, EventWait, Reply, Timer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Finish:
    status: Status
    output: str | None


@dataclass(frozen=True)
class Decision:
    episode: Episode
    custom_status: str | None
    start: tuple[CallAction | Timer, ...] = ()  # in the order of episode.scheduled
    cancel: tuple[int, ...] = ()
    ending: Finish | ContinueAsNew | None = None


async def replay(turn: Turn, app: App, invoker: Invoker) -> Decision:
    """Replay one turn. An error fails the instance and is not raised, since that would block all later turns."""
    now = time.time()
    try:
        request = func.OrchestrationContext(protocol.replay_request(turn, now))
        try:
            text = await invoker.call(app.orchestrator(turn.instance.name), request)
        except Exception as error:
            _, marker, text = str(error).rpartition(protocol.FAILURE_MARKER)
            if not marker:
                raise
            cause = invoker.traceback(error.__cause__ or error)
            logger.error("Orchestration %s raised:\n%s", turn.instance.id, cause)
        return _decide(turn, protocol.parse_reply(text), app, now)
    except Exception as error:
        explained = isinstance(error, SteptrainError)
        logger.error("Orchestration %s failed: %s", turn.instance.id, error if explained else invoker.traceback(error))
        ending = _failure(turn, str(error) or type(error).__name__)
        return Decision(Episode(now, turn.event, 0), turn.instance.custom_status, ending=ending)


def _decide(turn: Turn, reply: Reply, app: App, now: float) -> Decision:
    episode = Episode(now, turn.event, len(reply.actions))
    execution = _Execution([*turn.episodes, episode], reply.actions)
    recorded = {task.number: task for earlier in turn.episodes for task in earlier.scheduled}
    for number, task in recorded.items():
        asked = execution.scheduled(number) if number < len(execution.tasks) else None
        if asked is None or (asked.kind, asked.name.lower()) != (task.kind, task.name.lower()):
            raised = "" if reply.error is None else f". Replay raised: {reply.error}"
            raise ConflictError(
                f"non-deterministic orchestrator: task {number} was {task} in history, but replay asks for "
                f"{asked or 'nothing'}. Its code changed, or it reads a clock, randomness or I/O{raised}"
            )
    running = [number for number, node in execution.open.items() if node.started and not node.done]
    new = [number for number in running if number not in recorded]
    for number in new:
        _check(number, execution.tasks[number], app)
    may_end = not running and all(entry.finished for entry in execution.entries)
    return Decision(
        episode=replace(episode, scheduled=tuple(map(execution.scheduled, new))),
        custom_status=None if reply.custom_status is None else limits.check_custom_status(reply.custom_status),
        start=tuple(execution.tasks[number] for number in new),
        cancel=tuple(number for number, node in execution.open.items() if node.done and number in recorded),
        ending=_ending(turn, reply) if may_end else None,
    )


def _check(number: int, call: CallAction | Timer, app: App) -> None:
    if number >= limits.MAX_TASKS_PER_EXECUTION:
        raise TooLargeError(f"more than {limits.MAX_TASKS_PER_EXECUTION:,} tasks: use continue_as_new")
    if isinstance(call, Timer):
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


@dataclass
class _Node:
    action: Action
    children: list["_Node"] = field(default_factory=list)
    started: bool = False
    done: bool = False
    failures: int = 0

    @property
    def finished(self) -> bool:
        if not isinstance(self.action, Compound):
            return self.done
        finished = (child.finished for child in self.children)
        return all(finished) if self.action.needs_all else any(finished)

    def leaves(self) -> Iterator["_Node"]:
        if isinstance(self.action, Compound):
            for child in self.children:
                yield from child.leaves()
        else:
            yield self


class _Execution:
    """The tasks of one execution, worked out from its history and the SDK's list of actions.

    The SDK numbers a task when it is yielded, or when a failure calls for a retry, and never reports the number.
    Azure's extension starts an action only when the one before has finished, which for a failed `task_all` is
    after the SDK has moved on. A turn delivers exactly one event and history records how many actions followed
    it, so the SDK's numbering can be reconstructed exactly.
    """

    def __init__(self, episodes: Sequence[Episode], actions: Sequence[Action]) -> None:
        self.entries: list[_Node] = []
        self.tasks: list[CallAction | Timer] = []  # by number
        self.open: dict[int, _Node] = {}
        self._started_entries = 0
        self._waiting: defaultdict[str, list[_Node]] = defaultdict(list)
        self._early_events: Counter[str] = Counter()
        for episode in episodes:
            self._deliver(episode.event, episode.at)
            self._extend(actions[len(self.entries) : episode.action_count])

    def scheduled(self, number: int) -> Scheduled:
        return Scheduled(number, self.tasks[number].kind, self.tasks[number].name)

    def _deliver(self, event: HistoryEvent, at: float) -> None:
        if event.kind is EventKind.RAISED:
            if waiting := self._waiting[event.name.lower()]:
                waiting.pop().done = True
            else:
                self._early_events[event.name.lower()] += 1
            return
        if (node := self.open.pop(event.number, None)) is None:
            return
        call = node.action
        if not isinstance(call, CallAction) or call.attempts is None:
            node.done = True
        elif event.kind.is_failure:
            # The SDK waits for a timer after the last failure too, before it raises.
            node.failures += 1
            delay = call.retry_seconds if node.failures < call.attempts else 0
            self._number(node, Timer(at + delay))
        elif event.kind is EventKind.TIMER_FIRED and node.failures < call.attempts:
            self._number(node, call)
        else:
            node.done = True

    def _extend(self, actions: Sequence[Action]) -> None:
        self.entries += [self._node(action) for action in actions]
        while self._started_entries < len(self.entries):
            if self._started_entries and not self.entries[self._started_entries - 1].finished:
                break
            for leaf in self.entries[self._started_entries].leaves():
                self._start(leaf)
            self._started_entries += 1

    def _node(self, action: Action) -> _Node:
        node = _Node(action)
        if isinstance(action, Compound):
            node.children = [self._node(child) for child in action.children]
        elif isinstance(action, CallAction | Timer):
            node.done = isinstance(action, Timer) and action.cancelled
            self._number(node, action)
        elif not isinstance(action, EventWait):
            node.done = True
        return node

    def _number(self, node: _Node, action: CallAction | Timer) -> None:
        self.open[len(self.tasks)] = node
        self.tasks.append(action)

    def _start(self, leaf: _Node) -> None:
        leaf.started = True
        if isinstance(leaf.action, EventWait):
            name = leaf.action.name.lower()
            if self._early_events[name]:
                self._early_events[name] -= 1
                leaf.done = True
            else:
                self._waiting[name].append(leaf)
