"""Strict parsing into pydantic models, with errors written for the person who typed the input."""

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
    """People write 1e3 for a thousand."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Index = Annotated[int, Field(ge=0, le=2**53), BeforeValidator(_whole)]
Count = Annotated[int, Field(gt=0, le=10**9), BeforeValidator(_whole)]
Positive = Annotated[float, Field(gt=0, le=1e12)]
NonNegative = Annotated[float, Field(ge=0, le=1e12)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Fraction = Annotated[float, Field(gt=0, lt=1)]


class Strict(BaseModel):
    """Input from outside: no unknown keys, and no text or boolean taken for a number."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, allow_inf_nan=False)

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


def problem(key: str, message: str) -> PydanticCustomError:
    """The error for a validator that looks at several keys to raise against one of them."""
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


def suggestion(word: str, choices: list[str]) -> str:
    spelt = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(word[:100].lower(), spelt, n=1)
    return f"Did you mean {spelt[near[0]]}?" if near else f"Choose from {', '.join(choices)}."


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
    """Suggest a misspelt neighbour, or the same key in the section where it belongs."""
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


def _as_text(value: object) -> object:
    """`name: 2024` means the text."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


Text = Annotated[str, StringConstraints(max_length=1000), BeforeValidator(_as_text)]
Location = Annotated[str, StringConstraints(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
"""A local path, or after the upload a reference."""


def as_list(value: object) -> object:
    """One item may be written without its brackets."""
    return [] if value is None else [value] if isinstance(value, str) else value


class Section(Strict):
    short_for: ClassVar[str | None] = None
    """The key that a bare word stands for: `model: cnn` is `model: {name: cnn}`."""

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
