"""Checks what a door has received against an operation's request, and says what is wrong in that door's words."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from hopd.api.fields import KIB, MIB, Door, Request
from hopd.api.parameters import Parameter, parameters_of
from hopd.core.errors import HopdError, OptionError, UsageError, suggest
from hopd.core.limits import json_excess

MAX_REQUEST = 8 * MIB
"""The most bytes of JSON in one request. A text of 1 MiB fits even if each character is escaped."""
_MOST_KEYS_NAMED = 12

AnyRequest = TypeVar("AnyRequest", bound=Request)


def read_json(data: bytes) -> dict[str, Any]:
    """Returns the JSON object that a program has sent."""
    if len(data) > MAX_REQUEST:
        raise UsageError(f"a request is at most {MAX_REQUEST // MIB} MiB", "send less")
    if excess := json_excess(data):
        raise UsageError(f"the request was refused: {excess}", "send less")
    try:
        values = json.loads(data)
    except ValueError as error:
        raise UsageError(f"the request is not JSON: {error}", 'send an object in UTF-8, as {"task": "…"}') from None
    if not isinstance(values, dict):
        raise UsageError("the request is not a JSON object", 'put its fields in braces, as {"task": "…"}')
    return values


def read_request(kind: type[AnyRequest], values: Mapping[str, Any], door: Door, *, strict: bool = False) -> AnyRequest:
    """Returns the request that the values make. Unless `strict`, a number or a switch may be given as text."""
    parameters = parameters_of(kind, door)
    by_name = {name: parameter for parameter in parameters for name in (parameter.key, parameter.field_name)}
    for name in values:
        if name not in by_name:
            raise _unknown_field(name, parameters, door)
    try:
        return kind.model_validate(values, strict=strict)
    except ValidationError as failure:
        error = failure.errors(include_input=False)[0]
    parameter = by_name[str(error["loc"][0])]
    refusal = OptionError(parameter.key, *_in_words(error, parameter))
    word_for(door, refusal, parameter)
    raise refusal


def word_for(door: Door, error: HopdError, at_fault: Parameter) -> None:
    """Has the error call the field at fault what that door calls it."""
    if isinstance(error, OptionError):
        error.rename(at_fault.name_in(door))
    if door in (Door.MCP, Door.SDK):
        error.field = at_fault.field_name


def _unknown_field(name: str, parameters: list[Parameter], door: Door) -> UsageError:
    names = [parameter.name_in(door) for parameter in parameters]
    if not names:
        otherwise = "this operation takes none"
    elif len(names) <= _MOST_KEYS_NAMED:
        otherwise = f"the fields are {', '.join(names)}"
    else:
        otherwise = "see the operation's description"
    return UsageError(f"there is no field {name[:60]!r}", suggest(name, names, otherwise), field=name[:60])


def _in_words(error: ErrorDetails, parameter: Parameter) -> tuple[str, str]:
    """Returns the rest of a sentence that starts with the parameter's name, and a hint."""
    limits = error.get("ctx", {})
    match error["type"]:
        case "missing":
            return "is missing", f"add it: {parameter.help}"
        case "extra_forbidden":
            return f"is given twice, as {parameter.key} and as {parameter.field_name}", "give one of them"
        case "string_too_long":
            return f"is over {_length_in_words(limits['max_length'])}", "shorten it, or put the material in a file"
        case "too_long":
            return f"may be given {limits['max_length']:,} times", "give fewer"
        case "greater_than_equal":
            return f"must be at least {limits['ge']:,}", "correct it"
        case "less_than_equal":
            return f"must be at most {limits['le']:,}", "correct it"
        case "int_parsing" | "int_type" | "int_from_float":
            return "must be a whole number", "correct it"
        case "value_error":
            return f"is wrong: {limits['error']}", "correct it"
    return f"is wrong: {error['msg'][0].lower()}{error['msg'][1:]}", "correct it"


def _length_in_words(length: int) -> str:
    for unit, size in (("MiB", MIB), ("KiB", KIB)):
        if length % size == 0:
            return f"{length // size} {unit}"
    return f"{length:,} characters"
