"""Deriving one spec from another: merging changes, what may change in a run, and the specs of a search's trials."""

import json
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import islice
from operator import getitem
from typing import Any, get_args

from steptrain.errors import InputError
from steptrain.spec.materials import ModelSpec, is_reference
from steptrain.spec.schema import PLACEMENT, Spec
from steptrain.spec.space import MAX_TRIALS, Space, uniform
from steptrain.spec.validation import field_error, parse

_SHORT_FOR = {
    key: short_for
    for key, field in Spec.model_fields.items()
    for section in get_args(field.annotation) or [field.annotation]
    if (short_for := getattr(section, "short_for", None))
}

# The keys that label, split, limit or report a run, and have no effect on what a batch computes.
_NEUTRAL = {"name", "tags", "epochs", "batches", "step", "checkpoint", "limits", "tracking"}

# Trials share their uploads, and are all measured alike.
_SHARED = (
    *("version", "search", "determined", "code", "files", "requirements", "secrets", "tracking"),
    *("limits.compute_hours", "model.weights", "data.source", "data.validation", "data.test"),
)
_PACKED = ("data.image_size", "data.label_column", "data.encoding", "data.skip_bad")
_SPACE = "search.space"
_PROBED_VALUES = 20
_MAX_PROBES = 400
_MAX_SHOWN = 80


def merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Apply `changes` to `base`, section by section. Neither is validated or modified."""
    if "epochs" in changes and base.get("batches"):  # a new length replaces the old, whatever its unit
        base = base | {"batches": None}
    return _merge(_long_form(base), _long_form(changes))


def nested(path: Sequence[str], value: Any) -> Any:
    """Build the change that sets one key: ("optimizer", "lr") gives {"optimizer": {"lr": value}}."""
    for key in reversed(path):
        value = {key: value}
    return value


def leaves(tree: dict[str, Any], above: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value under its dotted key. An empty section counts as a value."""
    for key, value in tree.items():
        yield from leaves(value, f"{above}{key}.") if isinstance(value, dict) and value else [(above + key, value)]


def in_effect(spec: dict[str, Any]) -> dict[str, Any]:
    """Unset the defaults that a stored spec has and its run ignores: a recipe's model, and epochs beside batches."""
    model = spec["model"]
    if spec.get("recipe") and ModelSpec.model_construct(name=model["name"], args=model["args"]).is_default:
        spec = spec | {"model": model | {"name": None}}
    return spec | {"epochs": None} if spec.get("batches") else spec


def differences(*trees: dict[str, Any]) -> dict[str, list[Any]]:
    """For each dotted key in which the trees differ, its value in each. That is None where it is unset or empty."""
    flat = [{key: value for key, value in leaves(tree) if value not in (None, [], {})} for tree in trees]
    values = {key: [each.get(key) for each in flat] for key in dict.fromkeys(key for each in flat for key in each)}
    return {key: found for key, found in values.items() if any(value != found[0] for value in found)}


def changes_between(old: Spec, new: Spec) -> dict[str, list[Any]]:
    return differences(in_effect(old.to_json()), in_effect(new.to_json()))


def describe_changes(old: Spec, new: Spec) -> str:
    """Such as "optimizer.lr from 0.001 to 0.0003, epochs from 2 to 4". Empty if nothing differs."""
    changes = changes_between(old, new).items()
    return ", ".join(f"{key} from {shown_value(before)} to {shown_value(after)}" for key, (before, after) in changes)


def shown_value(value: object) -> str:
    """A value of a spec, kept short."""
    if value is None:
        return "unset"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if is_reference(text):
        return text[: len("sha256:") + 12]
    return text if len(text) <= _MAX_SHOWN else f"{text[: _MAX_SHOWN - 3]}..."


def _long_form(spec: dict[str, Any]) -> dict[str, Any]:
    long = {
        key: {_SHORT_FOR[key]: value} if key in _SHORT_FOR and isinstance(value, str) else value
        for key, value in spec.items()
    }
    match long.get("recipe"):
        case {"datamodule": str(name)}:
            long["recipe"] = long["recipe"] | {"datamodule": {"name": name}}
    return long


def _merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        old = merged.get(key)
        merged[key] = _merge(old, value) if isinstance(old, dict) and isinstance(value, dict) else value
    return merged


def check_continuable(old: Spec, new: Spec) -> None:
    """Reject a change that is incompatible with a checkpoint made under `old`."""

    def fixed(spec: Spec) -> dict[str, object]:
        # The name and args of users' own models say nothing about shapes, so loading the weights is their check.
        own = "model.name" in spec.entries
        sizes = {key: value for key, value in spec.model.network_args().items() if key != "dropout"}
        return {
            "model.name": "your own model" if own else spec.model.name,
            "model.args": None if own else sizes,
            "model.weights": spec.model.weights,
            "data.source": spec.data.source,
            "data.image_size": spec.data.size,
            "data.normalize": spec.data.normalize,
            "data.test": spec.data.test,
            "data.validation": spec.validation_fraction if spec.data.is_builtin else spec.data.validation,
        }

    before = fixed(old)
    for field, value in fixed(new).items():
        if value != before[field]:
            change = f"cannot change from {before[field]} to {value}"
            raise field_error(field, f"{change} once there is a checkpoint. Start a new run instead")


def stretches_schedule(old: Spec, new: Spec) -> bool:
    return not same_length(old, new) and new.schedule is not None and new.schedule.has_fixed_length


def trains_alike(old: Spec, new: Spec) -> bool:
    """True if `new` would repeat, bit for bit, the batches that were trained under `old`."""
    neutral: dict[str, Any] = dict.fromkeys(_NEUTRAL, True) | {"resources": PLACEMENT}
    same = old.model_dump(exclude=neutral) == new.model_dump(exclude=neutral)
    same &= old.resources.processes == new.resources.processes
    # A recipe's own schedule may depend on the run's length too.
    return same and not stretches_schedule(old, new) and (new.recipe is None or same_length(old, new))


def same_length(old: Spec, new: Spec) -> bool:
    return (old.length, old.length_unit) == (new.length, new.length_unit)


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
    return parse(Spec, merge(base, trial_changes(spec, hyperparameters)), "the trial's spec")


def trial_changes(spec: Spec, hyperparameters: dict[str, Any]) -> dict[str, Any]:
    """The part of a spec that a trial's hyperparameters set."""
    if not spec.space_sets_keys:
        return {"recipe": {"args": hyperparameters}}
    return reduce(merge, (nested(key.split("."), value) for key, value in hyperparameters.items()), {})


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
