"""From a search's spec to those of its trials, and refusing a space that could only give bad ones."""

from itertools import islice
from typing import Any

from steptrain.errors import InputError
from steptrain.spec.changes import merge
from steptrain.spec.schema import Spec
from steptrain.spec.space import MAX_TRIALS, Space, uniform
from steptrain.spec.validation import parse

# Trials share their uploads, and are all measured alike.
_SHARED = (
    *("version", "search", "determined", "code", "files", "requirements", "secrets", "tracking"),
    *("limits.compute_hours", "model.weights", "data.source", "data.validation", "data.test"),
)
_PACKED = ("data.image_size", "data.label_column", "data.encoding", "data.skip_bad")
_PROBED_VALUES = 20
_MAX_PROBES = 400


def trial_spec(spec: Spec, number: int, hyperparameters: dict[str, Any]) -> Spec:
    """Raises InputError if the values do not go together."""
    search = spec.search
    assert search is not None
    base = spec.model_dump(mode="json", exclude={"search"})
    base["name"] = spec.run_name
    base["limits"]["compute_hours"] = None  # the search hands out shares of it
    base["resources"]["threads"] = spec.resources.threads or 1
    base["monitor"] = base["monitor"] or {"metric": search.metric, "mode": search.mode}
    if spec.monitor is not None and spec.data.validation is None:
        base["data"]["validation"] = spec.validation_fraction
    if spec.determined is not None:  # where each trial has a seed of its own
        base["seed"], base["determined"]["notes"] = int(uniform(spec.seed, number) * 2**31), []
        hyperparameters = {"recipe": {"args": hyperparameters}}
    else:
        hyperparameters = _undotted(hyperparameters)
    return parse(Spec, merge(base, hyperparameters), "the trial's spec")


def first_trial_spec(spec: Spec) -> Spec:
    assert spec.search is not None
    space = Space(spec.search.space)
    point = space.on_grid(0) if spec.search.searcher == "grid" else space.drawn(spec.seed, 1)
    return trial_spec(spec, 1, space.values(point))


def check_search(spec: Spec) -> None:
    search = spec.search
    assert search is not None
    space = Space(search.space)
    if search.trial_count > MAX_TRIALS:
        count = f"{search.trial_count:,}" if search.trial_count < 10**15 else "far more"
        message = f"a search may have at most {MAX_TRIALS:,} trials, and this grid has {count}"
        raise InputError(f"search.space: {message}", field="search.space")
    if spec.determined is not None:  # only the trial knows what its hyperparameters mean
        return
    if not space.dimensions:
        raise InputError("search.space: is empty. Name the keys to vary, such as optimizer.lr", field="search.space")
    _check_keys(spec, space)
    first = [dimension.extremes()[0] for dimension in space.dimensions.values()]
    probes = (
        [*first[:index], coordinate, *first[index + 1 :]]
        for index, dimension in enumerate(space.dimensions.values())
        for coordinate in dimension.extremes()[index > 0 : _PROBED_VALUES]
    )
    for point in islice(probes, _MAX_PROBES):
        _probe(spec, space.values(point))


def _check_keys(spec: Spec, space: Space) -> None:
    seen: list[str] = []
    for path in space.dimensions:
        key = ".".join(path)
        twin = next((other for other in seen if f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.")), None)
        if twin is not None:
            raise InputError(f"{space.field(path)}: the space sets {twin} already", field=space.field(path))
        seen.append(key)


def _probe(spec: Spec, hyperparameters: dict[str, Any]) -> None:
    assert spec.search is not None
    try:
        trial = trial_spec(spec, 1, hyperparameters)
    except InputError as error:
        raise InputError(f"search.space: {error.message.splitlines()[0]}", field="search.space") from None
    packed = () if spec.data.source is None or spec.data.is_builtin else _PACKED
    lengths = ("epochs", "batches") if spec.search.searcher == "adaptive_asha" else ()
    base, varied = trial_spec(spec, 1, {}).to_json(), trial.to_json()
    for key in (*_SHARED, *packed, *lengths):
        if _at(base, key) != _at(varied, key):
            raise InputError(f"search.space: {key} must be the same in all trials of this search", field="search.space")
    if trial.entries and not spec.entries:
        field = next(iter(trial.entries))
        message = f"to vary {field} over your own code, also name one of its values in the spec itself"
        raise InputError(f"search.space: {message}, so that the code is uploaded", field="search.space")


def _at(document: Any, key: str) -> Any:
    for part in key.split("."):
        document = document[part]
    return document


def _undotted(values: dict[str, Any]) -> dict[str, Any]:
    """`optimizer.lr: 0.1` is `optimizer: {lr: 0.1}`."""
    document: dict[str, Any] = {}
    for key, value in values.items():
        for part in reversed(key.split(".")):
            value = {part: value}
        document = merge(document, value)
    return document
