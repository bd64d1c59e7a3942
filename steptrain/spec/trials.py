"""Deriving trials' specs from a search's, and rejecting a space that would give invalid ones."""

from functools import reduce
from itertools import islice
from operator import getitem
from typing import Any

from steptrain.errors import InputError
from steptrain.spec.changes import merge, nested
from steptrain.spec.document import field_error
from steptrain.spec.schema import Spec
from steptrain.spec.space import MAX_TRIALS, Space, uniform
from steptrain.spec.validation import parse

# Trials share their uploads, and are all measured alike.
_SHARED = (
    *("version", "search", "determined", "code", "files", "requirements", "secrets", "tracking"),
    *("limits.compute_hours", "model.weights", "data.source", "data.validation", "data.test"),
)
_PACKED = ("data.image_size", "data.label_column", "data.encoding", "data.skip_bad")
_SPACE = "search.space"
_PROBED_VALUES = 20
_MAX_PROBES = 400


def trial_spec(spec: Spec, number: int, hyperparameters: dict[str, Any]) -> Spec:
    """Build the spec of one trial. Raises InputError if the values are incompatible."""
    search = spec.searching
    base = spec.model_dump(mode="json", exclude={"search"})
    base["name"] = spec.run_name
    base["limits"]["compute_hours"] = None  # the search divides this limit among its trials
    base["resources"]["threads"] = spec.resources.threads or 1
    base["monitor"] = base["monitor"] or {"metric": search.metric, "mode": search.mode}
    if spec.monitor is not None and spec.data.validation is None:
        base["data"]["validation"] = spec.validation_fraction
    if spec.determined is not None:  # in Determined, each trial has its own seed
        base["seed"], base["determined"]["notes"] = int(uniform(spec.seed, number) * 2**31), []
        changes = {"recipe": {"args": hyperparameters}}
    else:
        changes = reduce(merge, (nested(key.split("."), value) for key, value in hyperparameters.items()), {})
    return parse(Spec, merge(base, changes), "the trial's spec")


def first_trial_spec(spec: Spec) -> Spec:
    space = Space(spec.searching.space)
    point = space.on_grid(0) if spec.searching.searcher == "grid" else space.drawn(spec.seed, 1)
    return trial_spec(spec, 1, space.values(point))


def check_search(spec: Spec) -> None:
    search = spec.searching
    space = Space(search.space)
    if search.trial_count > MAX_TRIALS:
        count = f"{search.trial_count:,}" if search.trial_count < 10**15 else "far more"
        raise field_error(_SPACE, f"a search may have at most {MAX_TRIALS:,} trials, and this grid has {count}")
    if not spec.space_sets_keys:  # only the recipe knows what its hyperparameters mean
        return
    if not space.dimensions:
        raise field_error(_SPACE, "is empty. Name the keys to vary, such as optimizer.lr")
    _check_keys(spec, space)
    first = [dimension.extremes()[0] for dimension in space.dimensions.values()]
    probes = (
        [*first[:index], coordinate, *first[index + 1 :]]
        for index, dimension in enumerate(space.dimensions.values())
        for coordinate in dimension.extremes()[1 if index else 0 : _PROBED_VALUES]  # `first` is probed only once
    )
    for point in islice(probes, _MAX_PROBES):
        _probe(spec, space.values(point))


def _check_keys(spec: Spec, space: Space) -> None:
    seen: list[str] = []
    for path in space.dimensions:
        key = ".".join(path)
        twin = next((other for other in seen if f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.")), None)
        if twin is not None:
            raise field_error(space.field(path), f"the space sets {twin} already")
        seen.append(key)


def _probe(spec: Spec, hyperparameters: dict[str, Any]) -> None:
    try:
        trial = trial_spec(spec, 1, hyperparameters)
    except InputError as error:
        raise field_error(_SPACE, error.message.splitlines()[0]) from None
    packed = () if spec.data.source is None or spec.data.is_builtin else _PACKED
    lengths = ("epochs", "batches") if spec.searching.searcher == "adaptive_asha" else ()
    base, varied = trial_spec(spec, 1, {}).to_json(), trial.to_json()
    for key in (*_SHARED, *packed, *lengths):
        if reduce(getitem, key.split("."), base) != reduce(getitem, key.split("."), varied):
            raise field_error(_SPACE, f"{key} must be the same in all trials of this search")
    if trial.entries and not spec.entries:
        field = next(iter(trial.entries))
        message = f"to vary {field} over your own code, also name one of its values in the spec itself"
        raise field_error(_SPACE, f"{message}, so that the code is uploaded")
