"""A trial's custom reducers, which gather values over many batches and turn them into metrics."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from steptrain.errors import InputError

Stage = Literal["training", "validation"]
# Kept on each reducer. A checkpoint holds all changes to an object or none, so it is true of what was restored.
_SEEN = "_steptrain_batches_seen"


class MetricReducer(abc.ABC):
    @abc.abstractmethod
    def reset(self) -> None: ...

    @abc.abstractmethod
    def per_slot_reduce(self) -> Any: ...

    @abc.abstractmethod
    def cross_slot_reduce(self, per_slot_metrics: list[Any]) -> Any: ...


class FunctionReducer(MetricReducer):
    """Calls a function with the list of all that `update` was given."""

    def __init__(self, function: Callable[[list[Any]], Any]) -> None:
        self.fn = function
        self.values: list[Any] = []

    def reset(self) -> None:
        self.values = []

    def update(self, value: Any) -> None:
        self.values.append(value)

    def per_slot_reduce(self) -> list[Any]:
        return self.values

    def cross_slot_reduce(self, per_slot_metrics: list[Any]) -> Any:
        return self.fn([value for values in per_slot_metrics for value in values])


class _Wrapped(NamedTuple):
    reducer: MetricReducer
    name: str | None
    stages: Mapping[Stage, bool]


class Reducers:
    """As in Determined, all are reset when either stage begins, and only that stage's are reduced."""

    def __init__(self) -> None:
        self._wrapped: list[_Wrapped] = []
        self._is_built = False

    def wrap(
        self, reducer: Any, name: str | None = None, for_training: bool = True, for_validation: bool = True
    ) -> MetricReducer:
        if self._is_built:
            raise InputError(
                "wrap_reducer is called too late for a checkpoint to hold the reducer. Call it in __init__"
            )
        if not isinstance(reducer, MetricReducer):
            if isinstance(reducer, type) or not callable(reducer):
                raise InputError(f"wrap_reducer takes a function or a MetricReducer object, not {reducer!r:.100}")
            reducer = FunctionReducer(reducer)
        self._wrapped.append(_Wrapped(reducer, name, {"training": for_training, "validation": for_validation}))
        return self._wrapped[-1].reducer

    def loose_roots(self) -> dict[str, object]:
        """The search for loose state does not enter objects of steptrain's, so it is given their attributes."""
        self._is_built = True
        return {
            f"reducers[{place}]": vars(each.reducer) if isinstance(each.reducer, FunctionReducer) else each.reducer
            for place, each in enumerate(self._wrapped)
        }

    def serve(self, stage: Stage) -> bool:
        return any(each.stages[stage] for each in self._wrapped)

    def seen(self, stage: Stage) -> int:
        """The batches of this stage that they all hold since their reset. 0 if they disagree."""
        marks = {getattr(each.reducer, _SEEN, None) for each in self._wrapped}
        mark = marks.pop() if len(marks) == 1 else None
        return mark[1] if mark and mark[0] == stage else 0

    def mark(self, stage: Stage, batches: int) -> None:
        for each in self._wrapped:
            setattr(each.reducer, _SEEN, (stage, batches))

    def reset(self) -> None:
        for each in self._wrapped:
            each.reducer.reset()
        self.mark("training", 0)

    def reduce(self, stage: Stage) -> dict[str, Any]:
        metrics: dict[str, Any] = {}
        for reducer, name, _ in (each for each in self._wrapped if each.stages[stage]):
            value = reducer.cross_slot_reduce([reducer.per_slot_reduce()])
            if isinstance(value, Mapping) != (name is None):
                raise InputError(
                    f"wrap_reducer: the reducer with name={name!r} returned a {type(value).__name__}. "
                    "One with a name returns one metric, and one without returns a dict of them"
                )
            metrics |= value if name is None else {name: value}
        return metrics
