"""Strict parsing of users' documents into pydantic models, with errors written for the person who typed them."""

import difflib
import json
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from steptrain.errors import InputError
from steptrain.spec.document import check_document

_MAX_PROBLEMS = 5


def _whole(value: object) -> object:
    """Accept a float such as 1e3 as an integer."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Index = Annotated[int, Field(ge=0, le=2**53), BeforeValidator(_whole)]
Count = Annotated[int, Field(gt=0, le=10**9), BeforeValidator(_whole)]
Positive = Annotated[float, Field(gt=0, le=1e12)]
NonNegative = Annotated[float, Field(ge=0, le=1e12)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]


def _as_text(value: object) -> object:
    """Accept a number or a boolean as text, as in `name: 2024`."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


Text = Annotated[str, StringConstraints(max_length=1000), BeforeValidator(_as_text)]
Location = Annotated[str, StringConstraints(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
"""A local path, or the reference that replaces it once it is uploaded."""


def as_list(value: object) -> object:
    """Accept a single string, or null, for a list."""
    return [] if value is None else [value] if isinstance(value, str) else value


def wrap_in_list(value: object) -> object:
    """Accept a single number for a list of numbers."""
    return value if isinstance(value, list) else [value]


def switch(on: object) -> BeforeValidator:
    """Accept true for the value `on`, and false for null."""
    return BeforeValidator(lambda value: (on if value else None) if isinstance(value, bool) else value)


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


Model = TypeVar("Model", bound=Strict)


def parse(model: type[Model], value: object, what: str) -> Model:
    """Validate `value`, or raise an InputError that lists its problems and names the first one's field."""
    check_document(value)
    try:
        # Through JSON, so that tuples from Python callers count as lists.
        return model.model_validate(json.loads(json.dumps(value)))
    except ValidationError as error:
        problems = [_explain(model, details) for details in error.errors()[:_MAX_PROBLEMS]]
        lines = [f"{field or what}: {message}" for field, message in problems]
        if error.error_count() > len(problems):
            lines.append(f"({error.error_count() - len(problems)} more problems)")
        raise InputError("\n".join(lines), field=problems[0][0] or None) from None


def suggestion(word: str, choices: list[str], otherwise: str | None = None) -> str:
    """Suggest the closest of `choices`. If none is close, return `otherwise`, or list them all."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    if near := difflib.get_close_matches(word[:100].lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[near[0]]}?"
    return otherwise or f"Choose from {', '.join(choices)}."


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
