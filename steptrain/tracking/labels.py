"""A spec as MLflow's parameters and tags, and users' names in a form that MLflow accepts."""

import functools
import json
import posixpath
import re
from collections.abc import Iterator

from steptrain.runs.catalog import RunRecord
from steptrain.runs.lifecycle import Transition
from steptrain.runs.records import sha256
from steptrain.spec import Spec

# The strictest limits of any server: those on names apply on Windows, and those on values in older releases.
_MAX_NAME = 250
_MAX_VALUE = 500
_REFUSED = re.compile(r"[^\w./ -]")
_RESERVED = ("mlflow.", "steptrain.")


@functools.lru_cache(maxsize=4096)
def accepted(name: str) -> str:
    """Return the name if MLflow accepts it, else a sanitized one with a hash that keeps different names apart."""
    is_plain_path = posixpath.normpath(name) == name and name != "." and not name.startswith(("..", "/"))
    if is_plain_path and len(name) <= _MAX_NAME and not _REFUSED.search(name):
        return name
    parts = (part.strip(".") for part in _REFUSED.sub("_", name).split("/"))
    sanitized = "/".join(filter(None, parts))[: _MAX_NAME - 7]
    return f"{sanitized}_{sha256(name.encode(errors='backslashreplace'))[:6]}"


def parameters(spec: Spec) -> dict[str, str]:
    document = spec.model_dump(mode="json", exclude={"version", "name", "tags", "tracking"})
    return {accepted(key): _text(value) for key, value in _leaves("", document)}


def tags(record: RunRecord, transition: Transition) -> dict[str, str]:
    users = {f"tags.{key}" if key.startswith(_RESERVED) else key: value for key, value in transition.spec.tags.items()}
    ours = {
        "mlflow.user": record.owner,
        "steptrain.id": record.id,
        "steptrain.name": transition.spec.run_name,
        "steptrain.status": transition.state,
        "steptrain.forked_from": record.parent and record.parent.id,
        "steptrain.error": transition.error and transition.error.message,
        "steptrain.weights_sha256": transition.result and transition.result.weights_sha256,
        "steptrain.best_trial": transition.result and transition.result.best_trial,
    }
    return {accepted(key): _text(value) for key, value in (users | ours).items() if value is not None}


def _leaves(prefix: str, section: dict[str, object]) -> Iterator[tuple[str, object]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _leaves(f"{prefix}{key}.", value)
        elif value is not None and value != []:
            yield prefix + key, value


def _text(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.replace("\0", "?").encode(errors="replace").decode()[:_MAX_VALUE]  # PostgreSQL takes no NUL
