"""Writes the SDK's types for keyword options from the table of operations. `make format` runs it."""

import textwrap
from pathlib import Path

from hopd.api import account, batches, boxes, copies, endpoints, forges, runs, tasks
from hopd.api.fields import Door
from hopd.api.parameters import parameters_of
from hopd.api.schemas import schema_of

MODULE = Path(__file__).parents[2] / "hopd/client/_options.py"
_HEADING = '''"""The keyword options of the SDK's calls. Durations are in seconds, or text such as 10m.

`make format` writes this file from `hopd.api`, so that the SDK has its types without importing pydantic.
"""

from collections.abc import Mapping, Sequence
from typing import TypedDict
'''
_CLASSES = {
    "BoxOptions": (boxes.NewBox, "What a new box is made with."),
    "DelegateOptions": (tasks.Delegate, "How a task is run."),
    "AttemptOptions": (
        tasks.AttemptOptions,
        "What a follow-up or a retry may change. A `timeout` of 0 lifts the limit.",
    ),
    "PushOptions": (tasks.Push, "How a task's work is pushed."),
    "MergeOptions": (tasks.Merge, "How tasks' branches are combined."),
    "SessionOptions": (runs.StartSession, "How a session's agent is started."),
    "ScheduleOptions": (batches.SetSchedule, "When a schedule's file is applied."),
    "SecretOptions": (account.SetSecret, "Where a secret is used."),
    "ForgeOptions": (forges.SetForge, "What kind of forge a token is for, and where it is used."),
    "EndpointOptions": (endpoints.SetEndpoint, "What a model server speaks, and where it is used."),
    "PullOptions": (copies.PullImage, "What a pulled image is for."),
    "BuildOptions": (copies.BuildImage, "What an image is built from, and what it is for."),
}
_SET_BY_THE_SDK = {"announce", "each"}
_SIMPLE_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "object": "Mapping[str, str]"}


def _types_of(schema):
    if "anyOf" in schema:
        return [name for choice in schema["anyOf"] for name in _types_of(choice)]
    if schema["type"] == "array":
        return [f"Sequence[{' | '.join(_types_of(schema['items']))}]"]
    return [] if schema["type"] == "null" else [_SIMPLE_TYPES[schema["type"]]]


def _docstring(text):
    if len(text) <= 110:
        return f'    """{text}"""\n'
    return '    """' + textwrap.fill(text, 110, subsequent_indent="    ") + '\n    """\n'


def _class(name, request, summary):
    schemas = schema_of(request, Door.SDK)["properties"]
    text = f"\n\nclass {name}(TypedDict, total=False):\n{_docstring(summary)}\n"
    for field in parameters_of(request, Door.SDK):
        chooses_boxes = field.field_name == "labels" and request in (tasks.Push, tasks.Merge)
        is_set_by_the_sdk = field.field_name in _SET_BY_THE_SDK or (request is tasks.Merge and field.key == "name")
        if not (field.argument or field.is_always_on_stdin or chooses_boxes or is_set_by_the_sdk):
            types = ["bytes"] if field.field_name == "attachment" else _types_of(schemas[field.field_name])
            text += f"    {field.field_name}: {' | '.join(types)} | None\n"
            text += _docstring(field.help)
    return text


def render():
    return _HEADING + "".join(_class(name, request, summary) for name, (request, summary) in _CLASSES.items())


if __name__ == "__main__":
    MODULE.write_text(render())
