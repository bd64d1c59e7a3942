"""The JSON Schema in openapi.json. It includes the short forms of a spec, which pydantic alone does not know."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from steptrain.spec.fields import Location, Positive, Text
from steptrain.spec.materials import BUILTIN_DATA, MAX_IMAGE_SIDE, NETWORK_ARGS, DataSpec, ModelSpec, NormalizeSpec
from steptrain.spec.schema import Spec
from steptrain.spec.validation import Section

_Augmentation = Literal["flip", "crop"]

# The other forms that a field's `before` validators accept. A Section's short form needs no entry.
_OTHER_FORMS: dict[tuple[type, str], Any] = {
    (Spec, "tags"): None,
    (Spec, "files"): Location | list[Location] | None,
    (Spec, "requirements"): Text | None,
    (Spec, "secrets"): Text | None,
    (Spec, "early_stopping"): bool,
    (ModelSpec, "freeze"): Text | None,
    (DataSpec, "image_size"): Annotated[int, Field(gt=0, le=MAX_IMAGE_SIDE)],
    (DataSpec, "normalize"): bool,
    (DataSpec, "augment"): bool | _Augmentation | list[_Augmentation],
    (NormalizeSpec, "mean"): float,
    (NormalizeSpec, "std"): Positive,
}
_EXAMPLES = {(Spec, "model"): [*NETWORK_ARGS, "resnet18"], (Spec, "data"): [*BUILTIN_DATA]}
_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}


class SchemaGenerator(GenerateJsonSchema):
    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        described, model = super().model_schema(schema), schema["cls"]
        if self.mode != "validation":
            return described
        for name, full in described.get("properties", {}).items():
            forms = [*_short_forms(model.model_fields[name].annotation)]
            if (model, name) in _OTHER_FORMS:
                forms.append(_OTHER_FORMS[model, name])
            if forms:
                notes = {key: full.pop(key) for key in ("title", "description", "default") if key in full}
                notes |= {"examples": _EXAMPLES[model, name]} if (model, name) in _EXAMPLES else {}
                others = [TypeAdapter(form).json_schema(schema_generator=SchemaGenerator) for form in forms]
                described["properties"][name] = self.get_flattened_anyof([full, *others]) | notes
        return described

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        """Rename bounds such as `le`, which pydantic leaves untranslated in Annotated[Count, Field(le=9)]."""
        described = super().generate_inner(schema)
        for ours, standard in _BOUNDS.items():
            if ours in described:
                described[standard] = described.pop(ours)
        return described

    def field_is_required(self, field: Any, total: bool) -> bool:
        """An answer has every key, also those with defaults."""
        return self.mode == "serialization" or super().field_is_required(field, total)

    def tuple_schema(self, schema: Any) -> JsonSchemaValue:
        """Describe a tuple as a list of fixed length, since many tools cannot read prefixItems."""
        described = super().tuple_schema(schema)
        if members := described.pop("prefixItems", None):
            described["items"] = self.get_flattened_anyof(members)
        return described

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _short_forms(annotation: object) -> Iterator[Any]:
    for kind in get_args(annotation) or [annotation]:
        if isinstance(kind, type) and issubclass(kind, Section):
            if kind.short_for:
                yield kind.model_fields[kind.short_for].rebuild_annotation()
            yield None
