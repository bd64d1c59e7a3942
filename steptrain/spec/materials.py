"""The `model`, `recipe` and `data` sections of a spec: what is trained, and on which data."""

import re
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError, field_validator, model_validator

from steptrain.spec.fields import BelowOne, Count, Index, Location, Positive, Text, as_list, switch, wrap_in_list
from steptrain.spec.validation import SchemaError, Section, Strict, parse, problem, suggestion

BUILTIN_DATA = ("mnist", "mnist-sample", "fashion-mnist", "cifar10")
MAX_IMAGE_SIDE = 2048
PRETRAINED = "pretrained"

_NOTEBOOK_HINT = "A class in a notebook cell cannot be uploaded: put it in a file, with %%writefile"
# No colon or further slash, with which timm would read a folder or ask Hugging Face.
_TIMM = re.compile(r"timm/(\w+(?:\.[\w-]+)?)", re.ASCII)
_ENTRY = re.compile(r"(.+\.py):([^\W\d]\w*(?:\.[^\W\d]\w*)*)", re.IGNORECASE)


def split_entry(name: str) -> tuple[str, str] | None:
    """Split `net.py:Net` at its last colon, which keeps a drive letter whole. None for any other name."""
    match = _ENTRY.fullmatch(name)
    return (match[1], match[2]) if match else None


def is_reference(text: object) -> bool:
    """True if this names an upload rather than a local path."""
    return isinstance(text, str) and re.fullmatch(r"sha256:[0-9a-f]{64}", text) is not None


def is_percentage(text: object) -> bool:
    """True for "10%", which means a share and not a path."""
    return isinstance(text, str) and re.fullmatch(r"[0-9]+(?:[.,][0-9]+)? ?%", text) is not None


Widths = Annotated[list[Count], Field(min_length=1, max_length=32), BeforeValidator(wrap_in_list)]
_Side = Annotated[Count, Field(le=MAX_IMAGE_SIDE)]


class DenseArgs(Strict):
    """A built-in network's arguments, checked without importing torch. The defaults are in the network's file."""

    hidden: Widths | None = None
    dropout: BelowOne | None = None


class ConvolutionArgs(DenseArgs):
    channels: Annotated[list[Count], Field(min_length=2, max_length=2)] | None = None


NETWORK_ARGS: dict[str, type[DenseArgs]] = {
    "cifar_net": ConvolutionArgs,
    "cnn": ConvolutionArgs,
    "lenet5": ConvolutionArgs,
    "mlp": DenseArgs,
}


def _family(stem: str, variants: str) -> list[str]:
    return [stem + variant for variant in variants.split()]


TORCHVISION = [
    *_family("", "alexnet googlenet inception_v3 maxvit_t"),
    *_family("convnext_", "tiny small base large"),
    *_family("densenet", "121 161 169 201"),
    *_family("efficientnet_", "b0 b1 b2 b3 b4 b5 b6 b7 v2_s v2_m v2_l"),
    *_family("mnasnet", "0_5 0_75 1_0 1_3"),
    *_family("mobilenet_", "v2 v3_small v3_large"),
    *_family("regnet_x_", "400mf 800mf 1_6gf 3_2gf 8gf 16gf 32gf"),
    *_family("regnet_y_", "400mf 800mf 1_6gf 3_2gf 8gf 16gf 32gf 128gf"),
    *_family("resnet", "18 34 50 101 152"),
    *_family("resnext", "50_32x4d 101_32x8d 101_64x4d"),
    *_family("shufflenet_v2_", "x0_5 x1_0 x1_5 x2_0"),
    *_family("squeezenet1_", "0 1"),
    *_family("swin_", "t s b v2_t v2_s v2_b"),
    *_family("vgg", "11 11_bn 13 13_bn 16 16_bn 19 19_bn"),
    *_family("vit_", "b_16 b_32 l_16 l_32 h_14"),
    *_family("wide_resnet", "50_2 101_2"),
]

# The side, in pixels, that photos are resized to for a network when the spec gives none.
NATURAL_SIDES = {**dict.fromkeys(TORCHVISION, 224), "inception_v3": 299, **dict.fromkeys(NETWORK_ARGS, 32), "cnn": 64}


class ModelSpec(Section):
    short_for = "name"

    name: Location = "cnn"
    args: dict[str, Any] = {}
    weights: Location | None = None
    freeze: Annotated[list[Text], Field(max_length=1000), BeforeValidator(as_list)] = []

    @model_validator(mode="before")
    @classmethod
    def _timm_brings_weights(cls, value: object) -> object:
        given = {"name": value} if isinstance(value, str) else value
        if isinstance(given, dict) and _TIMM.fullmatch(str(given.get("name"))):
            return {"weights": PRETRAINED} | given
        return value

    @field_validator("name")
    @classmethod
    def _known(cls, name: str) -> str:
        if name in NATURAL_SIDES or _TIMM.fullmatch(name) or split_entry(name):
            return name
        if ":" in name or name.lower().endswith(".py"):
            raise ValueError(f"name your own model as FILE.py:CLASS, such as net.py:Net. {_NOTEBOOK_HINT}")
        choices = (
            f"Choose from {', '.join(NETWORK_ARGS)}, torchvision's names such as resnet18, timm/NAME, or net.py:Net."
        )
        raise ValueError(f'"{name[:60]}" is unknown. {suggestion(name, list(NATURAL_SIDES), choices)}')

    @model_validator(mode="after")
    def _check_args(self) -> Self:
        try:
            self.network_args()
        except SchemaError as error:
            raise problem(f"args.{error.field}" if error.field else "args", error.reason) from None
        for key in self.args if self.timm_name else ():
            if key.startswith("pretrained") or key.endswith(("_path", "_dir")):
                raise problem(f"args.{key}", "a step downloads nothing and opens no path. Use model.weights")
        return self

    @property
    def is_default(self) -> bool:
        """A stored spec has this model even where a recipe builds its own."""
        return (self.name, self.args) == (ModelSpec().name, {})

    def network_args(self) -> dict[str, Any]:
        if self.name not in NETWORK_ARGS:
            return self.args
        return parse(NETWORK_ARGS[self.name], self.args, "args").model_dump(exclude_none=True)

    @property
    def timm_name(self) -> str | None:
        """As timm knows it: `resnet18.a1_in1k` for `timm/resnet18.a1_in1k`."""
        return match[1] if (match := _TIMM.fullmatch(self.name)) else None

    @property
    def takes_colour(self) -> bool:
        return self.name in TORCHVISION or self.timm_name is not None

    @property
    def natural_size(self) -> tuple[int, int] | None:
        side = 224 if self.timm_name else NATURAL_SIDES.get(self.name)
        return (side, side) if side else None


class ClassSpec(Section):
    """A class of the user's, and the arguments for it."""

    short_for = "name"

    name: Location
    args: dict[str, Any] = {}

    @field_validator("name")
    @classmethod
    def _in_a_file(cls, name: str) -> str:
        if not split_entry(name):
            raise ValueError(f"name a class as FILE.py:CLASS, such as train.py:MyRecipe. {_NOTEBOOK_HINT}")
        return name


class RecipeSpec(ClassSpec):
    datamodule: ClassSpec | None = None


class NormalizeSpec(Strict):
    """A missing value comes from the pretrained weights, else from the training data."""

    mean: Annotated[list[float], Field(min_length=1), BeforeValidator(wrap_in_list)] | None = None
    std: Annotated[list[Positive], Field(min_length=1), BeforeValidator(wrap_in_list)] | None = None


class AugmentSpec(Strict):
    flip: bool = False
    crop: bool = False
    padding: _Side | None = None
    """How far `crop` may shift an image, in pixels. By default an eighth of its shorter side."""

    @model_validator(mode="before")
    @classmethod
    def _by_name(cls, value: object) -> object:
        names = as_list(value)
        if isinstance(names, list) and all(isinstance(name, str) for name in names):
            return dict.fromkeys(names, True)
        return value


class DataSpec(Section):
    short_for = "source"

    source: Location | None = "mnist"
    image_size: Annotated[list[_Side], Field(min_length=1, max_length=2), BeforeValidator(wrap_in_list)] | None = None
    validation: float | str | None = None
    test: float | str | None = None
    label_column: Text | None = None
    encoding: Text | None = None
    normalize: Annotated[NormalizeSpec | None, switch({})] = None
    augment: Annotated[AugmentSpec | None, switch(["flip", "crop"])] = None
    shuffle: bool = True
    balance: bool = False
    drop_last: bool = False
    skip_bad: bool = False
    loader_workers: Annotated[Index, Field(le=64)] = 0

    @field_validator("validation", "test", mode="before")
    @classmethod
    def _share_or_path(cls, value: object) -> object:
        if value is None or (isinstance(value, float) and 0 < value < 1):
            return value
        if is_percentage(value):
            raise ValueError("must be a share between 0 and 1, with no percent sign: 0.1 for 10%")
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
                hint = "Use a name such as utf-8, cp1252, gbk or shift_jis"
                raise ValueError(f'"{name[:60]}" is not a text encoding. {hint}') from None
        return name

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.source is None:
            unused = {"image_size", "label_column", "encoding", "normalize", "augment", "skip_bad"}
            self._refuse_changes_to(unused, "does not apply to data that a recipe builds")
        elif self.is_builtin:
            self._refuse_changes_to({"test", "label_column", "encoding"}, f"does not apply to {self.source}")
        if self.balance and not self.shuffle:
            raise problem("balance", "draws the samples at random, so it cannot go with shuffle: false")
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
