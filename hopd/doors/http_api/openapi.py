"""The OpenAPI description of the HTTP API."""

from typing import Any

from pydantic import TypeAdapter

from hopd.api.fields import Door, Failure
from hopd.api.schemas import WithoutFieldTitles, schema_of
from hopd.api.table import SECTIONS
from hopd.doors.http_api.routes import (
    IDEMPOTENCY_HEADER,
    LONGEST_IDEMPOTENCY_KEY,
    NOTICE_HEADER,
    PREFIX,
    ROUTES,
    Route,
)

Schema = dict[str, Any]

_INTRODUCTION = f"""\
Send a token from `token new` as a bearer token. It keeps its limits here.

A duration is a number of seconds, or text such as 10m or 1h30m. A list in a query is given by repeating its name.
A reply may have {NOTICE_HEADER} headers, with remarks for a person to read."""
_FAILURES = {
    "400": "The request is wrong.",
    "401": "The token is missing or revoked.",
    "403": "The token's limits do not allow this.",
    "404": "There is no such thing, or it is out of the token's reach.",
    "409": "The request was refused, as for a name that is taken or a quota.",
    "422": "The work was tried, and failed.",
    "503": "The daemon cannot do this just now.",
    "504": "The wait ran out.",
}
_SECTION_OF = {operation.name: title for title, operations in SECTIONS.items() for operation in operations}


def describe(public_url: str, version: str) -> Schema:
    reply_types = {route.operation.name: route.operation.reply for route in ROUTES} | {"failure": Failure}
    replies, definitions = TypeAdapter.json_schemas(
        [(name, "serialization", TypeAdapter(reply)) for name, reply in reply_types.items()],
        ref_template="#/components/schemas/{model}",
        schema_generator=WithoutFieldTitles,
    )
    schemas = definitions["$defs"]
    paths: dict[str, Schema] = {}
    for route in ROUTES:
        if route.takes_json and route.parameters:
            schemas[_name_of_body(route)] = _body(route)
        methods = paths.setdefault(PREFIX + route.path, {})
        methods[route.method.lower()] = _describe_route(route, replies[route.operation.name, "serialization"])
    failure = {"application/json": {"schema": replies["failure", "serialization"]}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "hopd", "version": version, "description": _INTRODUCTION},
        "servers": [{"url": public_url}],
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": schemas,
            "responses": {status: {"description": text, "content": failure} for status, text in _FAILURES.items()},
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _id_of(route: Route) -> str:
    name = route.operation.name.replace(" ", "_")
    return f"{name}_many" if route.is_for_many else name


def _name_of_body(route: Route) -> str:
    return _id_of(route).title().replace("_", "") + "Request"


def _describe_route(route: Route, reply: Schema) -> Schema:
    operation = route.operation
    description: Schema = {
        "operationId": _id_of(route),
        "tags": [_SECTION_OF[operation.name]],
        "summary": operation.help,
        "parameters": _parameters(route),
        "responses": {
            "200": _success(route, reply),
            **{status: {"$ref": f"#/components/responses/{status}"} for status in _FAILURES},
        },
    }
    if operation.takes_a_tar:
        description["requestBody"] = {
            "description": "A tar, which may be compressed.",
            "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
        }
    elif route.takes_json and route.parameters:
        description["requestBody"] = {
            "required": any(field.is_required for field in route.parameters),
            "content": {"application/json": {"schema": {"$ref": f"#/components/schemas/{_name_of_body(route)}"}}},
        }
    return description


def _success(route: Route, reply: Schema) -> Schema:
    stream = {"text/event-stream": {"schema": reply}}
    if route.operation.always_streams:
        return {"description": "Server-sent events. The data of each is this JSON.", "content": stream}
    whole = {"application/json": {"schema": reply}}
    if route.can_follow:
        return {"description": "With `follow`, server-sent events that each have this JSON.", "content": whole | stream}
    return {"description": "The operation succeeded.", "content": whole}


def _parameters(route: Route) -> list[Schema]:
    fields = schema_of(route.operation.request, Door.HTTP, "serialization")["properties"]
    parameters = []
    for key in route.in_path:
        schema = _without_null(fields[key])
        if schema["type"] == "array":  # A path names only one box.
            schema = schema["items"]
        parameters.append({"name": key, "in": "path", "required": True, "schema": schema})
    if not route.takes_json:
        for field in route.parameters:
            schema = _without_null(fields[field.key])
            parameters.append(
                {
                    "name": field.key,
                    "in": "query",
                    "required": field.is_required,
                    "description": field.help,
                    "schema": schema,
                }
            )
    if route.takes_an_idempotency_key:
        parameters.append(
            {
                "name": IDEMPOTENCY_HEADER,
                "in": "header",
                "description": "The same request under the same key makes nothing, and gives the boxes that it made.",
                "schema": {"type": "string", "minLength": 1, "maxLength": LONGEST_IDEMPOTENCY_KEY},
            }
        )
    return parameters


def _without_null(field: Schema) -> Schema:
    """Returns the type of an optional field alone, since a URL has no way to say null."""
    schema = {name: value for name, value in field.items() if name not in ("default", "description")}
    if "anyOf" not in schema:
        return schema
    choices = [choice for choice in schema["anyOf"] if choice.get("type") != "null"]
    return choices[0] if len(choices) == 1 else {"anyOf": choices}


def _body(route: Route) -> Schema:
    schema = schema_of(route.operation.request, Door.HTTP)
    for key in route.in_path:
        del schema["properties"][key]
    schema.pop("required", None)
    if required := [field.key for field in route.parameters if field.is_required]:
        schema["required"] = required
    return schema
