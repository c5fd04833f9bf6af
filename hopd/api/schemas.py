"""The JSON Schema of a request, as one door offers it."""

from typing import Any, Literal

from pydantic.json_schema import GenerateJsonSchema

from hopd.api.fields import Door, Request
from hopd.api.parameters import parameters_of


class WithoutFieldTitles(GenerateJsonSchema):
    """A field's title would only repeat its name, and a model pays for every word of a tool's schema."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def schema_of(
    request: type[Request], door: Door, mode: Literal["validation", "serialization"] = "validation"
) -> dict[str, Any]:
    """Returns an object schema with the fields that the door offers, under its names for them.

    In the mode "serialization" each field has only its one plain type, which is what a URL's query can hold.
    """
    whole = request.model_json_schema(by_alias=False, schema_generator=WithoutFieldTitles, mode=mode)
    parameters = parameters_of(request, door)
    schema: dict[str, Any] = {"type": "object", "additionalProperties": False}
    schema["properties"] = {field.name_in(door): whole["properties"][field.field_name] for field in parameters}
    if required := [field.name_in(door) for field in parameters if field.is_required]:
        schema["required"] = required
    if "$defs" in whole:
        schema["$defs"] = whole["$defs"]
    return schema
