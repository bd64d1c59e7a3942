"""Reading spec files, in YAML or JSON, and `--set a.b=c`."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.tag import Tag

from steptrain.errors import InputError, TooLargeError
from steptrain.spec.changes import merge, nested
from steptrain.spec.validation import MAX_BYTES, MAX_DEPTH, MAX_VALUES, MalformedJsonError, check_document, parse_json

_UNTYPED = "?"  # YAML's tag for a plain scalar whose type is not decided yet
_CORE = "tag:yaml.org,2002:"
_ALLOWED_TAGS = {_UNTYPED, *(_CORE + name for name in ("map", "seq", "str", "int", "float", "bool"))}
_DIGITS = "[0-9]+(?:_[0-9]+)*"  # 10_000 is not YAML 1.2, but Python's users write it
# YAML 1.2's core schema. ruamel.yaml's own rules also convert dates, 0b11 and 2024_, which a spec keeps as text.
_TYPES = {
    "null": "|~|null|Null|NULL",
    "bool": "true|True|TRUE|false|False|FALSE",
    "int": f"[-+]?{_DIGITS}|0x[0-9a-fA-F]+|0o[0-7]+",
    "float": rf"[-+]?(?:\.{_DIGITS}|{_DIGITS}(?:\.(?:{_DIGITS})?)?)(?:[eE][-+]?[0-9]+)?"
    r"|[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)",
}


@dataclass
class _LineError(Exception):
    """A problem on one line. The caller knows which file or option that is in, and raises it as `kind`."""

    line: int
    message: str
    kind: type[InputError] = InputError
    duplicate_key: str | None = None


def read_spec_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a file's keys and values, without validating them as a spec. The path "-" is standard input."""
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
    except _LineError as error:
        raise error.kind(f"{name} line {error.line}: {error.message}", field=error.duplicate_key) from None
    except InputError as error:
        raise type(error)(f"{name}: {error.message}", field=error.field) from None


def apply_assignments(document: dict[str, Any], assignments: Iterable[str]) -> dict[str, Any]:
    """Apply each `a.b=c` to `document` in turn. A value is read as it would be in a YAML file."""
    for assignment in assignments:
        field, equals, text = assignment.partition("=")
        field = field.strip()
        # A tag's name may have dots of its own.
        path = tuple(field.split(".", 1 if field.startswith("tags.") else MAX_DEPTH))
        if not equals or not all(path):
            raise InputError(f"--set {assignment[:80]}: expected KEY=VALUE, such as optimizer.lr=0.01")
        check_document({field: text})
        try:
            change = nested(path, _assigned_value(text, path))
        except (_LineError, InputError) as error:
            raise InputError(f"--set {field}: {error.message}", field=field) from None
        check_document(change)
        document = merge(document, change)
    return document


def _assigned_value(text: str, path: tuple[str, ...]) -> object:
    if not _holds_text(path):
        if not text.strip():
            raise InputError("the value is missing. Use null to unset it")
        return _parse_yaml(text, path)
    if text == "null" or text.startswith(("'", '"')):
        with contextlib.suppress(_LineError, InputError):
            return _parse_yaml(text, path)
    return text  # the shell has removed the quotes, so "#", ":" and "[" are literal


def _parse(data: bytes, *, named_json: bool) -> dict[str, Any]:
    if len(data) > MAX_BYTES:
        raise TooLargeError("a spec may have at most 1 MiB")
    text = _decode(data)
    if text.lstrip().startswith(("{", "[")) or (named_json and text.strip()):
        value = _parse_json_or_flow(text, named_json=named_json)
    else:
        value = _parse_yaml(text)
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
        raise _LineError(line, f"this is not {error.encoding} text. Save the file as UTF-8") from None


def _parse_json_or_flow(text: str, *, named_json: bool) -> object:
    """Parse JSON, or else YAML's flow style, which looks like it."""
    try:
        return parse_json(text.encode())
    except InputError as error:
        json_error = error
    try:
        value = _parse_yaml(text.replace("\t", " "))
    except (_LineError, InputError) as error:
        if isinstance(error, _LineError) and error.duplicate_key:
            raise  # YAML's parser knows the line, and JSON's does not
        raise json_error from None
    if named_json or not isinstance(json_error, MalformedJsonError):
        raise json_error
    return value


def _holds_text(path: tuple[str, ...]) -> bool:
    """True where a spec takes any text, so that `1.10` and `007` must stay as they were written."""
    return path == ("name",) or (len(path) == 2 and path[0] == "tags")


class _Resolver(VersionedResolver):
    """Leaves plain scalars untyped, because their type depends on where they are in the spec."""

    processing_version = (1, 2)  # whatever a %YAML line says, so that 010 is never octal

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        return Tag(suffix=_UNTYPED) if kind is ScalarNode and implicit[0] else super().resolve(kind, value, implicit)


def _parse_yaml(text: str, path: tuple[str, ...] = ()) -> object:
    """Parse the value at `path` of a spec."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Resolver, yaml.max_depth = _Resolver, MAX_DEPTH + 1
    yaml.composer.warn_double_anchors = False
    found = None
    try:
        for node in yaml.compose_all(text):
            _check_and_tag(node, path)
            if (value := yaml.constructor.construct_document(node)) is not None:
                if found is not None:
                    raise _LineError(_line(node), "a second document starts here, and a spec is only one")
                found = value
    except MaxDepthExceededError as error:
        raise _LineError(error.problem_mark.line + 1, f"nested deeper than {MAX_DEPTH} levels") from None
    except MarkedYAMLError as error:
        raise _malformed(error, text) from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise _LineError(line, f"U+{error.character:04X} is a control character") from None
    except (ValueError, OverflowError, AssertionError):  # ruamel.yaml asserts that it knows a %YAML version
        raise InputError("malformed YAML: a number or an escape is out of range") from None
    return found


def _malformed(error: MarkedYAMLError, text: str) -> _LineError:
    line, problem = error.problem_mark.line + 1, str(error.problem)
    if "'\\t'" in problem:
        problem = "there is a tab here, and YAML takes only spaces"
    elif error.context_mark and error.context_mark.line + 1 != line:
        problem += f", {error.context} from line {error.context_mark.line + 1}"
    if pasted := re.search(r"(?m)(?:^ *|:)\xa0", text):
        pasted_line = text.count("\n", 0, pasted.end()) + 1
        problem += f". Line {pasted_line} has a no-break space, where YAML needs a plain one"
    return _LineError(line, f"malformed YAML: {problem}")


def _line(node: Node) -> int:
    return int(node.start_mark.line) + 1


def _check_and_tag(root: Node, root_path: tuple[str, ...]) -> None:
    """Apply the limits to a document with its aliases written out, and give each scalar its type."""
    characters, seen = 0, set()
    for values, (node, path) in enumerate(_walk(root, root_path, ()), 1):
        if isinstance(node, ScalarNode):
            characters += len(node.value)
        elif isinstance(node, MappingNode):
            characters += sum(len(key.value) for key, _ in node.value)
        if values > MAX_VALUES or characters > MAX_BYTES:
            raise _LineError(_line(node), f"the spec grows past {MAX_VALUES:,} values or 1 MiB here", TooLargeError)
        if node in seen:  # an alias has the type that its anchor was given
            continue
        seen.add(node)
        if node.tag not in _ALLOWED_TAGS:
            raise _LineError(_line(node), f"the tag {node.tag} is not supported")
        if isinstance(node, ScalarNode) and node.tag != f"{_CORE}str":
            if node.value.endswith(":") and not node.style:  # `[a:]`, which ruamel.yaml would take for text
                raise _LineError(_line(node), f"{node.value[:60]} needs a value, or quotes around it")
            types = ["null"] if _holds_text(path) else _TYPES
            node.tag = _CORE + next((name for name in types if re.fullmatch(_TYPES[name], node.value)), "str")


def _walk(node: Node, path: tuple[str, ...], parents: tuple[Node, ...]) -> Iterator[tuple[Node, tuple[str, ...]]]:
    """Yield each value with its path, following aliases. Keys are checked, and tagged as text, on the way."""
    if node in parents:
        raise _LineError(_line(node), f"*{node.anchor} refers to no earlier &{node.anchor}")
    if len(path) > MAX_DEPTH:
        raise _LineError(_line(node), f"nested deeper than {MAX_DEPTH} levels")
    yield node, path
    children = {str(index): item for index, item in enumerate(node.value)} if isinstance(node, SequenceNode) else {}
    for key, child in node.value if isinstance(node, MappingNode) else ():
        if not isinstance(key, ScalarNode):
            raise _LineError(_line(key), "a key must be text")
        if key.end_mark.index == child.end_mark.index and not key.style:
            key.value = key.value.removesuffix(":")  # ruamel.yaml reads `{a:}` as the key "a:", and YAML as "a"
        if key.value in children:  # ruamel.yaml's own check is skipped in a mapping that has a merge key
            field = ".".join((*path, key.value))[:200]
            raise _LineError(_line(key), f"{field} is given twice", duplicate_key=field)
        key.tag = _CORE + ("merge" if key.value == "<<" and not key.style else "str")
        children[key.value] = child
    for name, child in children.items():
        yield from _walk(child, (*path, name), (*parents, node))
