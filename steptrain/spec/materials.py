"""The sections of a spec that say what is trained, and on what."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError, field_validator, model_validator

from steptrain.errors import InputError
from steptrain.spec.entry import split_entry
from steptrain.spec.networks import NATURAL_SIDES, NETWORK_ARGS
from steptrain.spec.section import Location, Section, Text, as_list
from steptrain.spec.validation import Count, Index, Positive, Strict, parse, problem, suggestion

BUILTIN_DATA = ("mnist", "mnist-sample", "fashion-mnist", "cifar10")
MAX_IMAGE_SIDE = 2048

_NOTEBOOK_HINT = "A class in a notebook cell cannot travel: put it in a file, with %%writefile"


def _listed(value: object) -> object:
    return value if isinstance(value, list) else [value]


class ModelSpec(Section):
    short_for = "name"

    name: Location = "cnn"
    args: dict[str, Any] = {}
    weights: Location | None = None
    freeze: Annotated[list[Text], Field(max_length=1000), BeforeValidator(as_list)] = []

    @field_validator("name")
    @classmethod
    def _known(cls, name: str) -> str:
        if name in NATURAL_SIDES or split_entry(name):
            return name
        if ":" in name or name.lower().endswith(".py"):
            raise ValueError(f"name your own model as FILE.py:CLASS, such as net.py:Net. {_NOTEBOOK_HINT}")
        hint = suggestion(name, list(NATURAL_SIDES))
        if hint.startswith("Choose"):
            hint = f"Choose from {', '.join(NETWORK_ARGS)}, torchvision's names such as resnet18, or net.py:Net."
        raise ValueError(f'"{name[:60]}" is unknown. {hint}')

    @model_validator(mode="after")
    def _check_args(self) -> Self:
        try:
            self.network_args()
        except InputError as error:
            message = error.message.splitlines()[0].removeprefix(f"{error.field}: ")
            raise problem(f"args.{error.field}" if error.field else "args", message) from None
        return self

    def network_args(self) -> dict[str, Any]:
        if self.name not in NETWORK_ARGS:
            return self.args
        return parse(NETWORK_ARGS[self.name], self.args, "args").model_dump(exclude_none=True)

    @property
    def natural_size(self) -> tuple[int, int] | None:
        side = NATURAL_SIDES.get(self.name)
        return (side, side) if side else None


class RecipeSpec(Section):
    short_for = "name"

    name: Location
    args: dict[str, Any] = {}

    @field_validator("name")
    @classmethod
    def _in_a_file(cls, name: str) -> str:
        if not split_entry(name):
            raise ValueError(f"name a recipe as FILE.py:CLASS, such as train.py:MyRecipe. {_NOTEBOOK_HINT}")
        return name


class NormalizeSpec(Strict):
    """What is left out comes from the pretrained weights, else from the training data."""

    mean: Annotated[list[float], Field(min_length=1), BeforeValidator(_listed)] | None = None
    std: Annotated[list[Positive], Field(min_length=1), BeforeValidator(_listed)] | None = None


class AugmentSpec(Strict):
    flip: bool = False
    crop: bool = False
    padding: Annotated[Count, Field(le=MAX_IMAGE_SIDE)] | None = None
    """How far `crop` may shift an image, in pixels. By default an eighth of its shorter side."""

    @model_validator(mode="before")
    @classmethod
    def _by_name(cls, value: object) -> object:
        names = as_list(value)
        listed = isinstance(names, list) and all(isinstance(name, str) for name in names)
        return dict.fromkeys(names, True) if isinstance(names, list) and listed else value


class DataSpec(Section):
    short_for = "source"

    source: Location | None = "mnist"
    image_size: (
        Annotated[
            list[Annotated[Count, Field(le=MAX_IMAGE_SIDE)]],
            Field(min_length=1, max_length=2),
            BeforeValidator(_listed),
        ]
        | None
    ) = None
    validation: float | str | None = None
    test: float | str | None = None
    label_column: Text | None = None
    encoding: Text | None = None
    normalize: NormalizeSpec | None = None
    augment: AugmentSpec | None = None
    drop_last: bool = False
    skip_bad: bool = False
    loader_workers: Annotated[Index, Field(le=64)] = 0

    @field_validator("validation", "test", mode="before")
    @classmethod
    def _share_or_path(cls, value: object) -> object:
        if value is None or (isinstance(value, float) and 0 < value < 1):
            return value
        try:
            return TypeAdapter(Location).validate_python(value, strict=True)
        except ValidationError:
            raise ValueError("must be a share between 0 and 1, such as 0.1, or a path") from None

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        if name is not None:
            try:
                "a,1\n".encode(name)
            except (LookupError, ValueError):
                raise ValueError(
                    f'"{name[:60]}" is not a text encoding. Use a name such as utf-8, cp1252, gbk or shift_jis'
                ) from None
        return name

    @field_validator("normalize", mode="before")
    @classmethod
    def _normalize_switch(cls, value: object) -> object:
        return ({} if value else None) if isinstance(value, bool) else value

    @field_validator("augment", mode="before")
    @classmethod
    def _augment_switch(cls, value: object) -> object:
        return (["flip", "crop"] if value else None) if isinstance(value, bool) else value

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.source is None:
            unused = {"image_size", "label_column", "encoding", "normalize", "augment", "skip_bad"}
            self._refuse_changes_to(unused, "does not apply to data that a recipe builds")
        elif self.is_builtin:
            self._refuse_changes_to({"test", "label_column", "encoding"}, f"does not apply to {self.source}")
        for key in ("validation", "test"):
            if isinstance(getattr(self, key), str) and (self.source is None or self.is_builtin):
                raise problem(key, "can be a path only when data.source is one. Give a share, such as 0.1")
        if isinstance(self.validation, float) and isinstance(self.test, float) and self.validation + self.test >= 1:
            raise problem("test", "together with data.validation, this leaves nothing to train on")
        return self

    @property
    def is_builtin(self) -> bool:
        return self.source in BUILTIN_DATA

    @property
    def size(self) -> tuple[int, int] | None:
        return (self.image_size[0], self.image_size[-1]) if self.image_size else None
