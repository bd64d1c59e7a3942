"""Reads a Determined experiment config as a spec. docs/determined.md maps each key."""

import ast
import contextlib
import math
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from steptrain.client.connection import Json
from steptrain.spec import Spec, merge
from steptrain.spec.files import apply_assignments
from steptrain.spec.monitor import MonitorSpec, stem
from steptrain.spec.schema import ResourcesSpec
from steptrain.spec.space import MAX_CONCURRENT_TRIALS, MAX_TRIALS, Space
from steptrain.spec.validation import field_error

_DEFAULT_EPOCHS = 5
_UNITS = ("batches", "records", "epochs")
_DEFAULT_BATCH_SIZE = 64
# The keys that a trial can read. The rest can hold credentials, and stays on this machine.
_SHOWN_TO_THE_TRIAL = ("name", "data", "searcher", "resources", "optimizations", "records_per_epoch")
_SEARCHERS = ("single", "random", "grid", "adaptive_asha", "tpe")
_OLDER_SEARCHERS = ("async_halving", "sync_halving", "adaptive", "adaptive_simple", "asha")
_MODES = ("aggressive", "standard", "conservative")
_DIRECTIONS = ("min", "max")
_SPELLINGS = {"min": "minval", "max": "maxval", "values": "vals", "value": "val"}
_MODULE_AND_CLASS = re.compile(r"([\w./-]+?)(?:\.py)?:([\w.]+)")
_KINDS = {int: "a whole number", str: "text", bool: "true or false", dict: "a mapping", list: "a list"}


class _Config:
    """A Determined config that records which keys were read, and which values had to be guessed."""

    def __init__(self, document: Json) -> None:
        self.document = document
        self.notes: list[str] = []
        self._read: set[str] = set()

    def take(self, key: str, kind: type | None = None, default: Any = None) -> Any:
        """Return the value of a dotted key, and mark the key as read."""
        self._read.add(key)
        value: Any = self.document
        parts = key.split(".")
        for depth, part in enumerate(parts):
            if not isinstance(value, dict):
                section = ".".join(parts[:depth])
                raise field_error(section, f"must be a mapping of keys to values, not {str(value)[:60]!r}")
            if (value := value.get(part)) is None:
                return default
        if kind is int and isinstance(value, float) and value.is_integer():
            value = int(value)
        if kind is not None and type(value) is not kind:
            raise field_error(key, f"must be {_KINDS[kind]}, not {str(value)[:60]!r}")
        return value

    def count(self, key: str, default: int | None = None, least: int = 1) -> Any:
        value = self.take(key, int, default)
        if value is not None and value < least:
            raise field_error(key, f"must be {least} or more, not {value}")
        return value

    def unread(self) -> Iterator[str]:
        def walk(node: Json, above: str) -> Iterator[str]:
            for name, value in node.items():
                key = above + name
                if any(read.startswith(f"{key}.") for read in self._read) and isinstance(value, dict):
                    yield from walk(value, f"{key}.")
                elif key not in self._read and value is not None:
                    yield key

        return walk(self.document, "")


def is_config(document: Json) -> bool:
    return not document.keys().isdisjoint({"entrypoint", "searcher", "hyperparameters"})


def translate(document: Json, folder: Path, assignments: list[str]) -> tuple[Json, list[str]]:
    """Return the spec, and the assignments that set the spec's keys. The others are applied to the config."""
    ours = [each for each in assignments if _sets_a_spec_key(each)]
    config = _Config(apply_assignments(document, (each for each in assignments if each not in ours)))
    seed = config.count("reproducibility.experiment_seed", 0, least=0)
    slots = config.count("resources.slots_per_trial", 1, least=0)
    tree = _read_space(config)
    space, search = Space(tree), _read_search(config, tree, slots)
    values = space.values(space.drawn(seed, 1))
    varying = {path[0] for path, dimension in space.dimensions.items() if dimension.type != "const"}
    constants = {name: value for name, value in values.items() if name not in varying}
    if search is None and (drawn := [f"{name}: {values[name]}" for name in values if name not in constants]):
        config.notes += [f"A single trial draws its values at random: {', '.join(drawn)[:800]}.", *space.warnings()]
    batch_size = _batch_size(config, values)
    length, (metric, monitor) = _training_length(config, constants, batch_size), _read_ranking(config)
    spec: Json = {
        "name": config.take("name"),
        "tags": _tags(config),
        "recipe": {"name": _find_trial(config, folder), "args": constants if search else values},
        length.unit: length.amount,
        "seed": seed,
        "monitor": monitor,
        "search": search and search | monitor,
        "limits": {"failures": min(config.count("max_restarts", 5, least=0) + 1, 1000)},
        "resources": {"device": "auto" if slots else "cpu"},
    }
    if slots > 1:
        config.notes.append(
            f"slots_per_trial is {slots}. A trial runs on one device here, with the whole global batch."
        )
    spec = merge(merge(spec, _periods(config, batch_size)), _retention(config, searching=search is not None))
    aggregation = config.count("optimizations.aggregation_frequency", 1)
    config.take("data")
    if unread := list(config.unread()):
        config.notes.append(f"These keys mean nothing here, and are ignored: {', '.join(unread)[:900]}.")
    spec["determined"] = {
        "metric": metric,
        "aggregation_frequency": aggregation,
        "config": {key: config.document[key] for key in _SHOWN_TO_THE_TRIAL if key in config.document},
        "notes": [note[:1000] for note in config.notes[-100:]],
    }
    return spec, ours


def _sets_a_spec_key(assignment: str) -> bool:
    key, _, rest = assignment.partition("=")[0].strip().partition(".")
    return rest in ResourcesSpec.model_fields if key == "resources" else key in Spec.model_fields and key != "data"


def _batch_size(config: _Config, values: Json) -> int:
    """Return the batch size that converts lengths in records. A trial's actual one comes from its loader."""
    name = next((name for name in ("global_batch_size", "batch_size") if name in values), None)
    if name != "global_batch_size":
        instead = "the hyperparameter batch_size" if name else _DEFAULT_BATCH_SIZE
        config.notes.append(f"There is no hyperparameter global_batch_size. A trial that asks for it gets {instead}.")
    size = values[name] if name else _DEFAULT_BATCH_SIZE
    if type(size) not in (int, float) or size < 1:
        raise field_error(f"hyperparameters.{name}", f"must be a whole number above 0, not {str(size)[:60]!r}")
    return int(size)


def _tags(config: _Config) -> Json:
    labels = dict.fromkeys(map(str, config.take("labels", list, [])), "")
    return labels | ({"description": str(text)[:1000]} if (text := config.take("description")) else {})


def _periods(config: _Config, batch_size: int) -> Json:
    """Translate the validation and checkpoint periods. Each epoch is validated anyway, and each step saved."""
    changes: Json = {}
    if (period := _length_at(config, "min_validation_period", batch_size)) and period.unit == "batches":
        changes["monitor"] = {"every_batches": period.amount}
    if period := _length_at(config, "min_checkpoint_period", batch_size):
        section, key = ("checkpoint", "every_batches") if period.unit == "batches" else ("step", "epochs")
        changes[section] = {key: period.amount}
    return changes


def _retention(config: _Config, *, searching: bool) -> Json:
    overall, best, latest = (
        config.count(f"checkpoint_storage.save_{key}", default, least=0)
        for key, default in (("experiment_best", 0), ("trial_best", 1), ("trial_latest", 1))
    )
    keep_best = best if searching else max(best, overall)
    changes: Json = {"checkpoint": {"keep_last": max(1, latest), "keep_best": keep_best}}
    if searching and not best and not latest:
        changes["search"] = {"keep_best": max(1, overall)}
    return changes


def _read_space(config: _Config) -> Json:
    def normalized(node: Any, key: str) -> Any:
        if not isinstance(node, dict):
            return node
        if not isinstance(node.get("type"), str):
            return {name: normalized(child, f"{key}.{name}") for name, child in node.items()}
        fields = {
            _SPELLINGS.get(name, name): value for name, value in node.items() if value is not None or name == "val"
        }
        fields["type"] = "double" if fields["type"] == "float" else fields["type"]
        if renamed := [name for name in fields if name not in node or fields[name] != node[name]]:
            config.notes.append(f"{key} is read with {', '.join(f'{name}: {fields[name]}' for name in renamed)[:200]}.")
        if fields["type"] == "log" and "base" not in fields:
            config.notes.append(f"{key} has no base, and 10 is taken.")
        return fields

    given = config.take("hyperparameters", dict, {})
    tree = {name: normalized(node, f"hyperparameters.{name}") for name, node in given.items()}
    Space(tree, "hyperparameters")  # validates, with Determined's key names in any error
    return tree


def _read_ranking(config: _Config) -> tuple[str, Json]:
    """Return the metric's name in the config, and the spec's `monitor`."""
    if (metric := config.take("searcher.metric", str)) is None:
        config.notes.append("searcher.metric is not given, and the validation loss is taken.")
        metric = "loss"
    if not 0 < len(metric) <= 100:
        raise field_error("searcher.metric", "must have 1 to 100 characters")
    smaller, mode = config.take("searcher.smaller_is_better", bool), config.take("searcher.mode", str)
    if mode not in (None, *_DIRECTIONS, *_MODES):
        raise field_error("searcher.mode", f"{mode[:60]} is unknown. Choose from {', '.join(_MODES)}")
    if smaller is None and mode in _DIRECTIONS:
        smaller = mode == "min"
        config.notes.append(f"searcher.mode: {mode} is taken as smaller_is_better: {str(smaller).lower()}.")
    if smaller is None:
        smaller = MonitorSpec(metric=stem(metric)).sign == 1
        if not smaller:
            config.notes.append(f"searcher.smaller_is_better is not given, and a larger {metric} is taken as better.")
    return metric, {"metric": stem(metric), "mode": "min" if smaller else "max"}


def _read_search(config: _Config, space: Json, slots: int) -> Json | None:
    """Return the spec's `search`, or None for a single trial, which is an ordinary run."""
    for key in ("source_trial_id", "source_checkpoint_uuid"):
        if config.take(f"searcher.{key}") is not None:
            raise field_error(f"searcher.{key}", "a warm start is not supported. Use `steptrain fork` on a run")
    name = _searcher_name(config)
    if name == "single":
        return None
    search: Json = {"searcher": name, "space": space}
    if name != "grid":
        if (trials := config.count("searcher.max_trials")) is None:
            raise field_error("searcher.max_trials", f"is required for the {name} searcher")
        if trials > MAX_TRIALS:
            raise field_error("searcher.max_trials", f"a search may have at most {MAX_TRIALS:,} trials, not {trials:,}")
        search["max_trials"] = trials
    elif Space(space, "hyperparameters").grid_size() > MAX_TRIALS:
        raise field_error("hyperparameters", f"a search may have at most {MAX_TRIALS:,} trials, and this grid has more")
    concurrent = config.count("searcher.max_concurrent_trials", 16, least=0) or MAX_CONCURRENT_TRIALS
    if most_slots := config.count("resources.max_slots", least=0):
        concurrent = min(concurrent, max(1, most_slots // max(1, slots)))
    search["max_concurrent_trials"] = min(concurrent, MAX_CONCURRENT_TRIALS)
    if name == "adaptive_asha":
        keys = ("divisor", "max_rungs", "bracket_rungs")
        search |= {key: value for key in keys if (value := config.take(f"searcher.{key}")) is not None}
        if (mode := config.take("searcher.mode")) in _MODES:
            search["brackets"] = mode
        if rungs := config.count("searcher.num_rungs"):
            search["bracket_rungs"] = [rungs]
    return search


def _searcher_name(config: _Config) -> str:
    name = config.take("searcher.name", str)
    if name in _SEARCHERS:
        return str(name)
    if name is not None and name not in _OLDER_SEARCHERS:
        raise field_error("searcher.name", f"{name[:60]} is not supported. Choose from {', '.join(_SEARCHERS)}")
    guess = "adaptive_asha" if name else "random" if config.take("searcher.max_trials") else "single"
    config.notes.append(f"searcher.name is {name or 'not given'}, and {guess} is taken.")
    return guess


class _Length(NamedTuple):
    unit: Literal["batches", "epochs"]
    amount: int


def _length_at(config: _Config, key: str, batch_size: int) -> _Length | None:
    """Read a length in batches, records or epochs. None if the key is absent or 0."""
    given = config.take(key)
    if not isinstance(given, dict):
        if amount := config.count(key, least=0):
            config.notes.append(f"{key} has no unit, and is taken as {amount} batches.")
        return _Length("batches", amount) if amount else None
    if len(given) != 1 or (unit := next(iter(given))) not in _UNITS:
        raise field_error(key, "give one of batches, records and epochs, as in {batches: 1000}")
    return _converted(config, unit, config.count(f"{key}.{unit}", least=0), batch_size)


def _training_length(config: _Config, hyperparameters: Json, batch_size: int) -> _Length:
    stated, most = _length_at(config, "searcher.max_length", batch_size), config.count("searcher.max_time")
    metric = config.take("searcher.time_metric", str, "").lower()
    if stated is None and most is not None:
        unit = "epochs" if "epoch" in metric else "records" if re.search("record|sample", metric) else "batches"
        if unit != metric:
            config.notes.append(f"searcher.max_time is taken as {most} {unit}.")
        stated = _converted(config, unit, most, batch_size)
    if stated is not None:
        return stated
    if flag := re.search(r"--(epochs|batches)[ =]([1-9]\d{0,8})\b", " ".join(_entrypoint_words(config))):
        guess, origin = _Length("epochs" if flag[1] == "epochs" else "batches", int(flag[2])), ", as in the entrypoint"
    else:
        named = ((name, hyperparameters.get(name)) for name in ("epochs", "num_epochs", "max_epochs", "n_epochs"))
        name, epochs = next(((name, n) for name, n in named if type(n) is int and n > 0), (None, _DEFAULT_EPOCHS))
        guess, origin = _Length("epochs", epochs), f", as in the hyperparameter {name}" if name else ""
    config.notes.append(
        f"The config gives no training length, so it is {guess.amount} {guess.unit}{origin}. Set searcher.max_length."
    )
    return guess


def _converted(config: _Config, unit: str, amount: int | None, batch_size: int) -> _Length | None:
    if not amount:
        return None
    if unit == "records":
        config.notes.append(f"{amount} records are taken as {math.ceil(amount / batch_size)} batches of {batch_size}.")
        return _Length("batches", math.ceil(amount / batch_size))
    return _Length("epochs" if unit == "epochs" else "batches", amount)


def _entrypoint_words(config: _Config) -> list[str]:
    given = config.take("entrypoint", default="")
    return [*map(str, given)] if isinstance(given, list) else str(given).split()


def _find_trial(config: _Config, folder: Path) -> str:
    """Find the trial class, as FILE.py:CLASS. A script's own `main` is not run, since steptrain has the loop."""
    words = _entrypoint_words(config)
    for word in words:
        if named := _MODULE_AND_CLASS.fullmatch(word.removeprefix("--trial=")):
            module = named[1].strip("./").replace(".", "/")
            is_package = (folder / module / "__init__.py").is_file()
            return f"{module}/__init__.py:{named[2]}" if is_package else f"{module}.py:{named[2]}"
    scripts = [folder / word for word in words if word.endswith(".py")]
    for script in scripts:
        if not script.is_file():
            raise field_error("entrypoint", f"there is no {script.name} beside the config")
    found = _trials_in(scripts, folder) or _trials_in(sorted(folder.glob("*.py")), folder)
    if len(found) != 1:
        which = (
            f"it could be any of {', '.join(found[:5])}" if found else "no PyTorchTrial is defined beside the config"
        )
        raise field_error("entrypoint", f"{which}. Name the class as MODULE:CLASS. Core API scripts are not supported")
    given = f"a command ({' '.join(words)[:100]}), which is not run" if words else "not given"
    config.notes.append(f"The entrypoint is {given}. The trial {found[0]} is trained.")
    return found[0]


def _trials_in(files: list[Path], folder: Path) -> list[str]:
    found = []
    for file in files:
        with contextlib.suppress(OSError, SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            for node in ast.parse(file.read_bytes()).body:
                if isinstance(node, ast.ClassDef) and any(ast.unparse(b).endswith("PyTorchTrial") for b in node.bases):
                    found.append(f"{file.relative_to(folder).as_posix()}:{node.name}")
    return found
