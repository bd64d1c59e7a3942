"""The `search` section of a spec, and its space: a tree whose leaves are constants, ranges and choices."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from steptrain.spec.fields import Count
from steptrain.spec.monitor import TRAIN_LOSS, Ranking
from steptrain.spec.validation import SchemaError, Strict, field_error, parse, problem

KeyPath = tuple[str, ...]

MAX_TRIALS = 10_000
MAX_CONCURRENT_TRIALS = 100

_MAX_DIMENSIONS = 200
_KEYS = {
    "const": {"val"},
    "categorical": {"vals"},
    "int": {"minval", "maxval", "count"},
    "double": {"minval", "maxval", "count"},
    "log": {"minval", "maxval", "count", "base"},
}
_Bound = Annotated[float, Field(ge=-1e15, le=1e15)]
_Rungs = Annotated[Count, Field(le=30)]


class Dimension(Strict):
    """One hyperparameter. A coordinate in it is the index of a choice, the exponent of a `log`, or the number."""

    type: Literal["const", "categorical", "int", "double", "log"]
    val: Any = None
    vals: Annotated[list[Any], Field(max_length=10_000)] = []
    minval: _Bound = 0
    maxval: _Bound = 0
    base: Annotated[float, Field(gt=0)] = 10
    count: Count | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key in sorted(self.model_fields_set - {"type"} - _KEYS[self.type]):
            raise problem(key, f"does not apply to the type {self.type}")
        for key in sorted(_KEYS[self.type] - {"count", "base"} - self.model_fields_set, reverse=True):
            raise problem(key, f"is required for the type {self.type}")
        if self.type == "categorical" and not self.vals:
            raise problem("vals", "is empty, so there is nothing to choose from")
        if not self.is_range:
            return self
        if self.minval > self.maxval:
            raise problem("minval", f"the range is reversed: {self.minval:g} is above maxval, {self.maxval:g}")
        if self.minval == self.maxval and self.type != "int":
            raise problem("minval", "the range is empty, since maxval is the same. Write the value by itself")
        for key, bound in {"minval": self.minval, "maxval": self.maxval}.items():
            if self.type == "int" and bound != int(bound):
                raise problem(key, f"must be a whole number, not {bound:g}")
            if self.type == "log" and abs(bound * math.log10(self.base)) > 300:
                raise problem(key, f"is an exponent, and {self.base:g} to the power of {bound:g} is out of range")
        return self

    @property
    def is_range(self) -> bool:
        return self.type in {"int", "double", "log"}

    @property
    def choices(self) -> list[Any]:
        return [self.val] if self.type == "const" else self.vals

    def value(self, coordinate: float) -> Any:
        if not self.is_range:
            return self.choices[int(coordinate)]
        if self.type == "int":
            return int(coordinate)
        # The last digits of a power differ between math libraries.
        return float(f"{self.base**coordinate if self.type == 'log' else coordinate:.12g}")

    def drawn(self, uniform: float) -> float:
        """Map a number in [0, 1) to a coordinate."""
        if not self.is_range:
            return math.floor(uniform * len(self.choices))
        if self.type == "int":
            return min(self.maxval, self.minval + math.floor(uniform * (self.maxval - self.minval + 1)))
        return self.minval + uniform * (self.maxval - self.minval)

    @property
    def grid_size(self) -> int | None:
        if not self.is_range:
            return len(self.choices)
        return min(self.count, int(self.maxval - self.minval) + 1) if self.count and self.type == "int" else self.count

    def on_grid(self, index: int) -> float:
        if not self.is_range:
            return index
        width, gaps = self.maxval - self.minval, (self.grid_size or 1) - 1
        place = self.minval + (index * width / gaps if gaps else width / 2)
        return math.copysign(math.floor(abs(place) + 0.5), place) if self.type == "int" else place

    def extremes(self) -> list[float]:
        return [self.minval, self.maxval] if self.is_range else list(range(len(self.choices)))


class Space:
    """The dimensions of a search, in the order written. A point has one coordinate for each."""

    def __init__(self, tree: dict[str, Any], field: str = "search.space") -> None:
        self._field = field
        self.dimensions = dict(self._leaves(tree, ()))
        if len(self.dimensions) > _MAX_DIMENSIONS:
            raise field_error(field, f"a space may have at most {_MAX_DIMENSIONS} keys")

    def field(self, path: KeyPath) -> str:
        return ".".join((self._field, *path))

    def values(self, point: Sequence[float]) -> dict[str, Any]:
        """The tree, with a value in place of each dimension."""
        tree: dict[str, Any] = {}
        for (path, dimension), coordinate in zip(self.dimensions.items(), point, strict=True):
            branch = tree
            for key in path[:-1]:
                branch = branch.setdefault(key, {})
            branch[path[-1]] = dimension.value(coordinate)
        return tree

    def drawn(self, seed: int, number: int) -> list[float]:
        """Draw a point. Each coordinate depends only on the seed, the trial's number and the dimension's key."""
        return [dimension.drawn(uniform(seed, number, path)) for path, dimension in self.dimensions.items()]

    def grid_size(self) -> int:
        for path, dimension in self.dimensions.items():
            if dimension.grid_size is None:
                raise field_error(f"{self.field(path)}.count", "is required in a grid, to say how many values to try")
        return math.prod(dimension.grid_size or 1 for dimension in self.dimensions.values())

    def on_grid(self, index: int) -> list[float]:
        """Return a point of the grid. The last key varies fastest."""
        point = []
        for dimension in reversed(self.dimensions.values()):
            index, place = divmod(index, dimension.grid_size or 1)
            point.append(dimension.on_grid(place))
        return point[::-1]

    def warnings(self) -> Iterator[str]:
        """Warn of `log` bounds that look like values rather than exponents."""
        for path, each in self.dimensions.items():
            if each.type == "log" and 0 < each.minval < 0.1 and each.maxval <= 1:
                low, high = (math.log(bound, each.base if each.base != 1 else 10) for bound in each.extremes())
                yield (
                    f"The bounds of {'.'.join(path)} are exponents, so it goes from {each.value(each.minval):.4g} to "
                    f"{each.value(each.maxval):.4g}. For {each.minval:g} to {each.maxval:g}, write minval: {low:.3g} "
                    f"and maxval: {high:.3g}."
                )

    def _leaves(self, tree: dict[str, Any], above: KeyPath) -> Iterator[tuple[KeyPath, Dimension]]:
        for key, node in tree.items():
            path = (*above, key)
            if not isinstance(node, dict) or not node:
                yield path, Dimension(type="const", val=node)
            elif isinstance(node.get("type"), str) or node.keys() & {"minval", "maxval", "vals"}:
                try:
                    yield path, parse(Dimension, node, "")
                except SchemaError as error:
                    raise field_error(f"{self.field(path)}.{error.field}", error.reason) from None
            else:
                yield from self._leaves(node, path)


def uniform(*key: object) -> float:
    """Hash the key to a number in [0, 1), the same in every version of Python."""
    return (int.from_bytes(hashlib.sha256(ascii(key).encode()).digest()[:8]) >> 11) / 2**53


class SearchSpec(Ranking):
    searcher: Literal["single", "grid", "random", "adaptive_asha", "tpe"] = "random"
    space: dict[str, Any]
    max_trials: Count | None = None
    max_concurrent_trials: Annotated[Count, Field(le=MAX_CONCURRENT_TRIALS)] | None = None
    keep_best: Count | None = None
    divisor: Annotated[float, Field(gt=1, le=100)] = 4
    max_rungs: _Rungs = 5
    brackets: Literal["aggressive", "standard", "conservative"] = "standard"
    bracket_rungs: Annotated[list[_Rungs], Field(max_length=30)] = []

    @field_validator("max_trials")
    @classmethod
    def _not_too_many(cls, value: int | None) -> int | None:
        if value is not None and value > MAX_TRIALS:
            raise ValueError(f"a search may have at most {MAX_TRIALS:,} trials, not {value:,}")
        return value

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        foreign = set() if self.searcher == "adaptive_asha" else {"divisor", "max_rungs", "brackets", "bracket_rungs"}
        if self.searcher in {"single", "grid"}:
            foreign.add("max_trials")
        elif self.max_trials is None:
            raise problem("max_trials", f"is required for the {self.searcher} searcher")
        self._refuse_changes_to(foreign, f"does not apply to the {self.searcher} searcher")
        if self.metric == TRAIN_LOSS:
            raise problem("metric", "trials are ranked on validation data. Choose a metric such as loss or accuracy")
        if len(self.bracket_rungs) > (self.max_trials or 0):
            raise problem("bracket_rungs", "there are more brackets than trials")
        return self

    @property
    def trial_count(self) -> int:
        return Space(self.space).grid_size() if self.searcher == "grid" else self.max_trials or 1

    @property
    def wave_size(self) -> int:
        """How many trials run at once. TPE learns only between waves, so its default is small."""
        return self.max_concurrent_trials or (4 if self.searcher == "tpe" else 16)
