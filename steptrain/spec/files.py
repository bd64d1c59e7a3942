"""Spec files, in YAML or JSON, and `--set a.b=c`."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from steptrain.errors import InputError, TooLargeError
from steptrain.spec.changes import merge
from steptrain.spec.document import MAX_BYTES, MAX_DEPTH, MAX_VALUES, check_document, parse_json


def read_spec_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The file's keys and values, not yet validated as a spec. The path "-" is standard input."""
    name = "standard input" if path == "-" else os.fspath(path)
    try:
        if path == "-":
            data = sys.stdin.buffer.read(MAX_BYTES + 1)
        else:
            with Path(path).expanduser().open("rb") as file:
                data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or error
        hint = f". Did you mean --set {name}?" if "=" in name else ""
        raise InputError(f"{name}: {reason}{hint}") from None
    try:
        return _parse(data, named_json=name.lower().endswith(".json"))
    except InputError as error:
        joint = " " if error.message.startswith("line ") else ": "
        raise type(error)(f"{name}{joint}{error.message}", field=error.field) from None


def apply_assignments(document: dict[str, Any], assignments: Iterable[str]) -> dict[str, Any]:
    """Lay each `a.b=c` over `document` in turn. A value reads as it would in a YAML file."""
    for assignment in assignments:
        field, equals, text = assignment.partition("=")
        field = field.strip()
        # A tag's name may have dots of its own.
        path = tuple(field.split(".", 1 if field.startswith("tags.") else MAX_DEPTH))
        if not equals or not all(path):
            raise InputError(f"--set {assignment[:80]}: expected KEY=VALUE, such as optimizer.lr=0.01")
        try:
            change: Any = _assigned_value(text, path)
        except InputError as error:
            problem = error.message.partition(": ")[2] if error.message.startswith("line ") else error.message
            raise InputError(f"--set {field}: {problem}", field=field) from None
        for key in reversed(path):
            change = {key: change}
        check_document(change)
        document = merge(document, change)
    return document


def _assigned_value(text: str, path: tuple[str, ...]) -> object:
    if not holds_text(path):
        if not text.strip():
            raise InputError("the value is missing. Use null to unset it")
        return parse_yaml(text, path)
    if text == "null" or text.startswith(("'", '"')):
        with contextlib.suppress(InputError):
            return parse_yaml(text, path)
    return text  # the shell has taken the quotes, so "#", ":" and "[" are meant as they are


def _parse(data: bytes, *, named_json: bool) -> dict[str, Any]:
    if len(data) > MAX_BYTES:
        raise TooLargeError("a spec may have at most 1 MiB")
    text = _decode(data)
    if text.lstrip().startswith(("{", "[")) or (named_json and text.strip()):
        value = _parse_json_or_flow(text, named_json=named_json)
    else:
        value = parse_yaml(text)
    if value is None:
        return {}
    if not isinstance(value, dict):
        found = "a list" if isinstance(value, list) else repr(value)[:60]
        raise InputError(f"expected keys with values, such as `epochs: 5`, but found {found}")
    check_document(value)
    return value


def _decode(data: bytes) -> str:
    encoding = json.detect_encoding(data)  # YAML tells UTF-8, -16 and -32 apart by the same rules
    try:
        return data.decode(encoding).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"line {line}: this is not {error.encoding} text. Save the file as UTF-8") from None


def _parse_json_or_flow(text: str, *, named_json: bool) -> object:
    """JSON, or YAML's flow style, which looks like it."""
    try:
        return parse_json(text.encode())
    except InputError as error:
        json_error = error
    try:
        value = parse_yaml(text.replace("\t", " "))
    except DuplicateKeyError:
        raise  # YAML's parser knows the line, and JSON's does not
    except InputError:
        raise json_error from None
    if named_json or not json_error.message.startswith("malformed"):
        raise json_error
    return value


_NULLS = ("", "~", "null", "Null", "NULL")
_TEXT_TAG = "tag:yaml.org,2002:str"
_HARMLESS_TAGS = (None, *(f"tag:yaml.org,2002:{name}" for name in ("map", "seq", "int", "float", "bool")))
_DIGITS = "[0-9]+(?:_[0-9]+)*"  # 10_000 is not YAML 1.2, but Python's users write it
_SCALARS: list[tuple[str, Callable[[str], object]]] = [
    ("true|True|TRUE|false|False|FALSE", lambda text: text.lower() == "true"),
    (f"[-+]?{_DIGITS}", int),
    ("0x[0-9a-fA-F]+|0o[0-7]+", lambda text: int(text, 0)),
    (rf"[-+]?(?:\.{_DIGITS}|{_DIGITS}(?:\.(?:{_DIGITS})?)?)(?:[eE][-+]?[0-9]+)?", float),
    (r"[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)", lambda text: float(text.replace(".", ""))),
]


class DuplicateKeyError(InputError):
    """One mapping has the same key twice."""


def holds_text(path: tuple[str, ...]) -> bool:
    """Where a spec takes any text, so that `1.10` and `007` must stay as they were written."""
    return path == ("name",) or (len(path) == 2 and path[0] == "tags")


def parse_yaml(text: str, path: tuple[str, ...] = ()) -> object:
    """Parse the value at `path` of a spec. An error's message starts with "line N: "."""
    try:
        return _Builder(yaml.parse(text, yaml.SafeLoader)).document(path)
    except yaml.MarkedYAMLError as error:
        raise _malformed(error, text) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(f"line {line}: U+{error.character:04X} is a control character") from None
    except (ValueError, OverflowError):
        raise InputError("malformed YAML: a number or an escape is out of range") from None


def _malformed(error: yaml.MarkedYAMLError, text: str) -> InputError:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    problem = str(error.problem)
    if "'\\t'" in problem:
        problem = "there is a tab here, and YAML takes only spaces"
    elif error.context_mark and error.context_mark.line + 1 != line:
        problem += f", {error.context} from line {error.context_mark.line + 1}"
    if pasted := re.search(r"(?m)(?:^ *|:)\xa0", text):
        pasted_line = text.count("\n", 0, pasted.end()) + 1
        problem += f". Line {pasted_line} has a no-break space, where YAML needs a plain one"
    return InputError(f"line {line}: malformed YAML: {problem}")


def _at(event: yaml.Event, problem: str) -> str:
    return f"line {event.start_mark.line + 1 if event.start_mark else 1}: {problem}"


class _Builder:
    def __init__(self, events: Iterator[yaml.Event]) -> None:
        self._events = events
        self._anchors: dict[str | None, tuple[object, int, int]] = {}
        # Sizes as they will be in JSON, where each alias is written out in full.
        self._values = 0
        self._characters = 0

    def document(self, path: tuple[str, ...]) -> object:
        found = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                value = self._node(event, path)
                if found is not None and value is not None:
                    raise InputError(_at(event, "a second document starts here, and a spec is only one"))
                found = found if value is None else value
        return found

    def _node(self, event: yaml.Event, path: tuple[str, ...]) -> object:
        assert isinstance(event, yaml.NodeEvent)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise InputError(_at(event, f"*{event.anchor} refers to no earlier &{event.anchor}"))
            value, values, characters = self._anchors[event.anchor]
            self._grow(event, values, characters)
            return value
        values, characters = self._values, self._characters
        self._grow(event, 1, len(getattr(event, "value", "")))
        if (tag := getattr(event, "tag", None)) not in (*_HARMLESS_TAGS, _TEXT_TAG):
            raise InputError(_at(event, f"the tag {tag} is not supported"))
        if isinstance(event, yaml.ScalarEvent):
            value = _scalar(event, path)
        elif len(path) >= MAX_DEPTH:
            raise InputError(_at(event, f"nested deeper than {MAX_DEPTH} levels"), field=path[0])
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._node(item, (*path, str(index))) for index, item in enumerate(self._children())]
        else:
            value = self._mapping(path)
        self._anchors[event.anchor] = (value, self._values - values, self._characters - characters)
        return value

    def _children(self) -> Iterator[yaml.Event]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, path: tuple[str, ...]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        for event in self._children():
            if not isinstance(event, yaml.ScalarEvent):
                raise InputError(_at(event, "a key must be text"))
            key, field = event.value, ".".join((*path, event.value))[:200]
            self._grow(event, 0, len(key))
            if key in mapping:
                raise DuplicateKeyError(_at(event, f"{field} is given twice"), field=field)
            value = self._node(next(self._events), (*path, key))
            if key != "<<" or event.style:
                mapping[key] = value
                continue
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, dict):
                    raise InputError(_at(event, "<< takes keys with values, or a list of such"))
                inherited = source | inherited
        return inherited | mapping

    def _grow(self, event: yaml.Event, values: int, characters: int) -> None:
        self._values += values
        self._characters += characters
        if self._values > MAX_VALUES or self._characters > MAX_BYTES:
            raise TooLargeError(_at(event, f"the spec grows past {MAX_VALUES:,} values or 1 MiB here"))


def _scalar(event: yaml.ScalarEvent, path: tuple[str, ...]) -> object:
    text = event.value
    if event.tag == _TEXT_TAG or (event.style and event.tag is None):
        return text
    if text in _NULLS:
        return None
    if not holds_text(path):
        for pattern, convert in _SCALARS:
            if re.fullmatch(pattern, text):
                return convert(text)
    return text
