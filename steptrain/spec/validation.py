"""Strict parsing of users' documents into pydantic models, with errors written for the person who typed them."""

import difflib
import json
import math
from collections.abc import Iterator
from typing import Any, ClassVar, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from steptrain.errors import InputError, TooLargeError

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 32
MAX_VALUES = 100_000

# The Durable SDK calls the named class when it decodes an object with these keys.
_RESERVED_KEYS = frozenset({"__class__", "__module__", "__data__"})

_MAX_PROBLEMS = 10


class MalformedJsonError(InputError):
    """The text is not JSON. Valid JSON that breaks a limit raises a plain InputError."""


def field_error(field: str, problem: str) -> InputError:
    """Build the error for one key, with the key's dotted path in both the message and `field`."""
    return InputError(f"{field}: {problem}", field=field)


def parse_json(data: bytes) -> object:
    """Parse JSON in UTF-8, -16 or -32, with or without a byte order mark."""
    if len(data) > MAX_BYTES:
        raise TooLargeError(f"the document has {len(data):,} bytes; the limit is 1 MiB")
    try:
        value: object = json.loads(data, object_pairs_hook=_without_duplicates)
    except json.JSONDecodeError as error:
        raise MalformedJsonError(f"malformed JSON at line {error.lineno}, column {error.colno}: {error.msg}") from None
    except UnicodeDecodeError as error:
        raise MalformedJsonError(f"malformed JSON: byte {error.start} is not valid {error.encoding}") from None
    except ValueError:
        raise MalformedJsonError("malformed JSON: a number has too many digits") from None
    except RecursionError:
        raise InputError(f"the document is nested deeper than {MAX_DEPTH} levels") from None
    check_document(value)
    return value


def check_document(value: object) -> None:
    """Reject values that JSON cannot represent, or that are too deep or too large. Safe on cyclic values."""
    pending: list[tuple[object, tuple[str, ...]]] = [(value, ())]
    seen = 0
    while pending:
        node, path = pending.pop()
        if isinstance(node, dict | list | tuple):
            if len(path) >= MAX_DEPTH:
                raise _error_at(path[:1], f"nested deeper than {MAX_DEPTH} levels")
            seen += len(node)
            if seen > MAX_VALUES:
                raise TooLargeError(f"the document holds more than {MAX_VALUES:,} values")
            if isinstance(node, dict):
                for key in node:
                    _check_key(key, path)
            children = node.items() if isinstance(node, dict) else enumerate(node)
            pending.extend((child, (*path, str(key))) for key, child in children)
        elif isinstance(node, str):
            _check_text(node, path)
        elif isinstance(node, float):
            if not math.isfinite(node):
                raise _error_at(path, f"must be a finite number, not {json.dumps(node)}")
        elif isinstance(node, int):
            if node.bit_length() > 64:
                raise _error_at(path, "the number is too large")
        elif node is not None:
            raise _error_at(path, f"a {type(node).__name__} cannot be written as JSON")


def _check_key(key: object, path: tuple[str, ...]) -> None:
    if not isinstance(key, str):
        raise _error_at(path, f"the key {key!r} must be text")
    _check_text(key, path)
    if key in _RESERVED_KEYS:
        raise _error_at((*path, key), "this key is reserved")


def _check_text(text: str, path: tuple[str, ...]) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        shown = text[max(0, error.start - 200) : error.end + 100].encode(errors="backslashreplace").decode()
        cure = "If it is a path, rename the folder or file whose name is not UTF-8"
        raise _error_at(path, f"{shown} is not valid Unicode. {cure}") from None


def _error_at(path: tuple[str, ...], problem: str) -> InputError:
    field = ".".join(path)[:200]
    return InputError(f"{field or 'the document'}: {problem}", field=field or None)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            _check_text(key, ())
            raise _error_at((key,), "the key is given twice")
        result[key] = value
    return result


class Strict(BaseModel):
    """Input from outside: no unknown keys, and no text or boolean taken for a number."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, allow_inf_nan=False)

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


class Section(Strict):
    short_for: ClassVar[str | None] = None
    """The key that a plain string is short for: `model: cnn` is `model: {name: cnn}`."""

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: object) -> object:
        if value is None:  # a YAML heading whose lines are all commented out
            return {}
        return {cls.short_for: value} if cls.short_for and isinstance(value, str) else value

    def _refuse_changes_to(self, keys: set[str], reason: str) -> None:
        for key in sorted(keys):
            if getattr(self, key) != type(self).model_fields[key].default:
                raise problem(key, reason)


def problem(key: str, message: str) -> PydanticCustomError:
    """Build the error with which a model validator blames one key."""
    return PydanticCustomError("problem", "{message}", {"key": key, "message": message})


class SchemaError(InputError):
    """A value does not fit its model."""

    reason = ""
    """What is wrong with `field`, for a caller that names the field in its own way."""
    fields: tuple[str, ...] = ()
    """Every field that the message names."""


Model = TypeVar("Model", bound=Strict)


def parse(model: type[Model], value: object, what: str) -> Model:
    """Validate `value`, or raise a SchemaError that lists its problems and names the first one's field."""
    check_document(value)
    try:
        # Through JSON, so that tuples from Python callers count as lists.
        return model.model_validate(json.loads(json.dumps(value)))
    except ValidationError as error:
        problems = [_explain(model, details) for details in error.errors()[:_MAX_PROBLEMS]]
        lines = [f"{field or what}: {message}" for field, message in problems]
        if error.error_count() > len(problems):
            lines.append(f"({error.error_count() - len(problems)} more problems)")
        invalid = SchemaError("\n".join(lines), field=problems[0][0] or None)
        invalid.reason, invalid.fields = problems[0][1], tuple(field for field, _ in problems)
        raise invalid from None


def suggestion(word: str, choices: list[str], otherwise: str | None = None) -> str:
    """Suggest the closest of `choices`. If none is close, return `otherwise`, or list them all."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    if near := difflib.get_close_matches(word[:100].lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[near[0]]}?"
    return otherwise or f"Choose from {', '.join(filter(None, choices))}."


def _explain(model: type[BaseModel], details: ErrorDetails) -> tuple[str, str]:
    path = [str(part)[:100] for part in details["loc"]]
    kind, given, context = details["type"], details["input"], details.get("ctx", {})
    if kind == "problem":
        return ".".join([*path, context["key"]]), context["message"]
    if kind == "extra_forbidden":
        message = f"unknown key. {_near_key(model, path)}"
    elif kind == "missing":
        message = "is required"
    elif kind in {"model_type", "dict_type"}:
        message = f"must be a mapping of keys to values, not {_shown(given)}"
    elif kind == "literal_error" and isinstance(given, str) and "'" in context["expected"]:
        message = f"{_shown(given)} is unknown. {suggestion(given, context['expected'].split(chr(39))[1::2])}"
    elif kind == "value_error":
        message = str(context["error"])
    else:
        expected = details["msg"].replace("Input should", "must", 1).replace("a valid ", "of type ", 1)
        message = f"{expected[0].lower()}{expected[1:]}, not {_shown(given)}"
    return ".".join(path), message


def _shown(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _near_key(model: type[BaseModel], path: list[str]) -> str:
    """Suggest a similar key of the same section, or the section that this key belongs in."""
    known = list(_key_paths(model))
    key = {"learning_rate": "lr", "num_epochs": "epochs", "max_epochs": "epochs"}.get(path[-1], path[-1])
    neighbours = [other[-1] for other in known if other[:-1] == path[:-1]]
    elsewhere = sorted((other for other in known if other[-1] == key), key=len)
    if elsewhere and key not in neighbours:
        return f"Did you mean {'.'.join(elsewhere[0])}?"
    return suggestion(key, neighbours) if neighbours else "None is expected here."


def _key_paths(annotation: object) -> Iterator[list[str]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield [name]
            yield from ([name, *rest] for rest in _key_paths(field.annotation))
    else:
        for member in get_args(annotation):
            yield from _key_paths(member)
