"""The types of a spec's fields, and the looser forms that they accept."""

from typing import Annotated

from pydantic import BeforeValidator, Field, StringConstraints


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
