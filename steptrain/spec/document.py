"""Limits on any JSON or YAML document that a user supplies, checked before it is validated."""

import json
import math
from typing import Any

from steptrain.errors import InputError, TooLargeError

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 32
MAX_VALUES = 100_000

# The Durable SDK calls the named class when it decodes an object with these keys.
_RESERVED_KEYS = frozenset({"__class__", "__module__", "__data__"})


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
    except UnicodeEncodeError:
        raise _error_at(path, "the text is not valid Unicode") from None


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
