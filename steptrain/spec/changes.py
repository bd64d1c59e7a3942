"""Changing a spec: merging partial specs, and what may change once training has begun."""

from collections.abc import Sequence
from typing import Any, get_args

from steptrain.spec.document import field_error
from steptrain.spec.schema import PLACEMENT, Spec

_SHORT_FOR = {
    key: short_for
    for key, field in Spec.model_fields.items()
    for section in get_args(field.annotation) or [field.annotation]
    if (short_for := getattr(section, "short_for", None))
}

# The keys that label, split, limit or report a run, and have no effect on what a batch computes.
_NEUTRAL = {"name", "tags", "epochs", "batches", "step", "checkpoint", "limits", "tracking"}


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


def _long_form(spec: dict[str, Any]) -> dict[str, Any]:
    return {
        key: {_SHORT_FOR[key]: value} if key in _SHORT_FOR and isinstance(value, str) else value
        for key, value in spec.items()
    }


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
    return not _same_length(old, new) and new.schedule is not None and new.schedule.has_fixed_length


def trains_alike(old: Spec, new: Spec) -> bool:
    """True if `new` would repeat, bit for bit, the batches that were trained under `old`."""
    neutral: dict[str, Any] = dict.fromkeys(_NEUTRAL, True) | {"resources": PLACEMENT}
    same = old.model_dump(exclude=neutral) == new.model_dump(exclude=neutral)
    same &= old.resources.processes == new.resources.processes
    # A recipe's own schedule may depend on the run's length too.
    return same and not stretches_schedule(old, new) and (new.recipe is None or _same_length(old, new))


def _same_length(old: Spec, new: Spec) -> bool:
    return (old.length, old.length_unit) == (new.length, new.length_unit)
