"""Holds the fake GitHub's requests and replies to GitHub's own OpenAPI description."""

import json
from functools import cache

from jsonschema import Draft4Validator, FormatChecker, ValidationError

from tests.support.programs import project_from_npm

_PLAIN_VALUES = {"string": "filler", "integer": 0, "number": 0, "boolean": False, "array": []}
_FORMATTED_VALUES = {"date-time": "2020-01-01T00:00:00Z", "uri": "https://github.test/", "email": "me@github.test"}


@cache
def github_description():
    project = project_from_npm("@octokit/openapi", "24.0.0")
    text = (project / "node_modules/@octokit/openapi/generated/api.github.com.json").read_text()
    return Description(json.loads(text, object_hook=_with_null_spelt_out))


def _with_null_spelt_out(schema):
    """OpenAPI 3.0's `nullable` is not a part of JSON Schema."""
    if schema.get("nullable") is True:
        return {"anyOf": [{"type": "null"}, schema | {"nullable": False}]}
    return schema


class Description:
    def __init__(self, document):
        self._document = document
        self._validator = Draft4Validator(document, format_checker=FormatChecker())

    def _resolved(self, part):
        while "$ref" in part:
            _, *names = part["$ref"].split("/")
            part = self._document
            for name in names:
                part = part[name]
        return part

    def _operation(self, route):
        method, path = route.split()
        return self._document["paths"][path][method.lower()]

    def _validate(self, value, schema):
        self._validator.evolve(schema=schema).validate(value)

    def check_request(self, route, request):
        """Unlike the description, this also refuses a parameter or a field that GitHub would ignore."""
        operation = self._operation(route)
        parameters = [self._resolved(parameter) for parameter in operation.get("parameters", [])]
        schemas = {parameter["name"]: parameter["schema"] for parameter in parameters if parameter["in"] == "query"}
        for name, value in request.url.params.items():
            assert name in schemas, f"{route} has no parameter {name}"
            self._validate(int(value) if schemas[name].get("type") == "integer" else value, schemas[name])
        if request.content:
            schema = operation["requestBody"]["content"][request.headers["Content-Type"]]["schema"]
            fields = json.loads(request.content)
            self._validate(fields, schema)
            assert fields.keys() <= schema["properties"].keys(), f"{route} lacks one of {list(fields)}"

    def checked_reply(self, route, status, body):
        """Returns the body with made-up values for the required fields that it lacks, once that has been validated."""
        responses = self._operation(route)["responses"]
        assert str(status) in responses, f"{route} does not answer {status}"
        content = self._resolved(responses[str(status)]).get("content")
        if content is None:
            return body
        schema = content["application/json"]["schema"]
        whole = self._completed(body, schema)
        self._validate(whole, schema)
        return whole

    def _completed(self, value, schema):
        """Raises AssertionError if the value has a field that GitHub does not send."""
        schema = self._resolved(schema)
        if not isinstance(value, dict | list):
            return value
        if choices := schema.get("anyOf") or schema.get("oneOf"):
            return self._completed_as_one_of(value, choices)
        if isinstance(value, list):
            return [self._completed(item, schema["items"]) for item in value]
        properties = schema.get("properties", {})
        assert value.keys() <= properties.keys(), f"GitHub does not send {value.keys() - properties.keys()}"
        filler = {name: self._filler(properties[name]) for name in schema.get("required", []) if name not in value}
        return filler | {name: self._completed(item, properties[name]) for name, item in value.items()}

    def _completed_as_one_of(self, value, choices):
        problems = []
        for choice in choices:
            try:
                whole = self._completed(value, choice)
                self._validate(whole, choice)
                return whole
            except (AssertionError, ValidationError) as problem:
                problems.append(str(problem)[:300])
        raise AssertionError(problems)

    def _filler(self, schema):
        schema = self._resolved(schema)
        if choices := schema.get("anyOf") or schema.get("oneOf"):
            return self._filler(choices[0])
        if "enum" in schema:
            return schema["enum"][0]
        kind = schema.get("type", "object")
        if kind == "null":
            return None
        if kind == "object":
            return self._completed({}, schema)
        return _FORMATTED_VALUES.get(schema.get("format"), _PLAIN_VALUES[kind])
