"""Works out from an orchestrator's actions and its history which tasks should be running.

The SDK numbers a task when it is yielded, or when a failure calls for a retry, and never reports the number.
Azure's extension starts an action only when the one before has finished, which for a failed `task_all` is
after the SDK has moved on. A turn delivers exactly one event and history records how many actions followed
it, so the SDK's numbering can be reconstructed exactly.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from steptrain.errors import ConflictError
from steptrain.host.engine.history import Episode, EventKind, HistoryEvent, Scheduled, TaskKind
from steptrain.host.engine.protocol import Action, CallAction, Compound, Timer, Wait


@dataclass(frozen=True)
class Task:
    number: int
    action: CallAction | Timer

    @property
    def scheduled(self) -> Scheduled:
        if isinstance(self.action, Timer):
            return Scheduled(self.number, TaskKind.TIMER, "")
        return Scheduled(self.number, self.action.kind, self.action.name)


@dataclass(frozen=True)
class Schedule:
    start: tuple[Task, ...]
    cancel: tuple[int, ...]
    # Every action has finished and no task is open. Only then may the orchestration end.
    settled: bool


def schedule(episodes: Sequence[Episode], event: HistoryEvent, actions: Sequence[Action], now: float) -> Schedule:
    """Decide which tasks to start and cancel, given the history, the new event and the SDK's list of actions."""
    execution = _Execution()
    for episode in episodes:
        execution.deliver(episode.event, episode.at)
        execution.extend(actions[len(execution.entries) : episode.action_count])
    execution.deliver(event, now)
    execution.extend(actions[len(execution.entries) :])

    recorded = {task.number: task for episode in episodes for task in episode.scheduled}
    for number, task in recorded.items():
        asked = execution.tasks[number].scheduled if number < len(execution.tasks) else None
        if asked is None or (asked.kind, asked.name.lower()) != (task.kind, task.name.lower()):
            raise ConflictError(
                f"non-deterministic orchestrator: task {number} was {task} in history, but replay asks for "
                f"{asked or 'nothing'}. Its code changed, or it reads a clock, randomness or I/O"
            )
    open_tasks = [execution.tasks[number] for number, node in execution.open.items() if node.started and not node.done]
    return Schedule(
        start=tuple(task for task in open_tasks if task.number not in recorded),
        cancel=tuple(number for number, node in execution.open.items() if node.done and number in recorded),
        settled=not open_tasks and all(entry.finished for entry in execution.entries),
    )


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
    def __init__(self) -> None:
        self.entries: list[_Node] = []
        self.tasks: list[Task] = []  # by number
        self.open: dict[int, _Node] = {}
        self._started_entries = 0
        self._waiting: defaultdict[str, list[_Node]] = defaultdict(list)
        self._early_events: Counter[str] = Counter()

    def deliver(self, event: HistoryEvent, at: float) -> None:
        if event.kind is EventKind.RAISED:
            if waiting := self._waiting[event.name.lower()]:
                waiting.pop().done = True
            else:
                self._early_events[event.name.lower()] += 1
            return
        if (node := self.open.pop(event.number, None)) is None:
            return
        call = node.action
        if not isinstance(call, CallAction) or call.retry is None:
            node.done = True
        elif event.kind.is_failure:
            # The SDK waits for a timer after the last failure too, before it raises.
            node.failures += 1
            delay = call.retry.interval_seconds if node.failures < call.retry.attempts else 0
            self._number(node, Timer(at + delay))
        elif event.kind is EventKind.TIMER_FIRED and node.failures < call.retry.attempts:
            self._number(node, call)
        else:
            node.done = True

    def extend(self, actions: Sequence[Action]) -> None:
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
        elif not isinstance(action, Wait):
            node.done = True
        return node

    def _number(self, node: _Node, action: CallAction | Timer) -> None:
        self.open[len(self.tasks)] = node
        self.tasks.append(Task(len(self.tasks), action))

    def _start(self, leaf: _Node) -> None:
        leaf.started = True
        if isinstance(leaf.action, Wait):
            name = leaf.action.name.lower()
            if self._early_events[name]:
                self._early_events[name] -= 1
                leaf.done = True
            else:
                self._waiting[name].append(leaf)
