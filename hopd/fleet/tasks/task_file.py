"""The TOML files of `apply`, `schedule` and `project set`."""

import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from hopd.api.batches import MAX_FILE
from hopd.api.fields import Text
from hopd.api.projects import ProjectOptions
from hopd.api.tasks import MAX_TASKS, BatchOptions, TaskKey, TaskOptions
from hopd.core.errors import HopdError, UsageError, suggest
from hopd.fleet.base.exact_text import exact_text
from hopd.fleet.projects.definitions import FindProject
from hopd.fleet.tasks.task_options import BatchLimits, DelegationRequest, request_of
from hopd.store.task_records import Plan

_LONGEST_NAME = 40
_BATCH_KEYS = tuple(BatchOptions.model_fields)
_KEYS_OF_PAIRS = ("env", "label", "labels")
# tomllib's memory grows with the square of a key's parts.
_MOST_KEY_PARTS = 16
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_KEY = re.compile(rf"(?m)^[ \t]*+\[{{0,2}}+{_KEY_PART}(?:\.{_KEY_PART}){{{_MOST_KEY_PARTS},}}+[=\]]")
_ODD_SPACES = str.maketrans("\u00a0\u2007\u2009\u202f\u3000", " " * 5, "\u200b\u2060\ufeff")
Model = TypeVar("Model", bound=BaseModel)


class _WrittenNumber(float):
    """Remembers how it was written, since 3.10 in a variable or a label is not 3.1."""

    def __init__(self, text: str) -> None:
        self.text = text


class _File(BatchOptions):
    defaults: dict[str, Any] = {}
    task: list[dict[str, Any]] = []


class _Task(TaskOptions):
    key: TaskKey
    task: Text


@dataclass(frozen=True)
class TaskFile:
    requests: list[DelegationRequest]
    limits: BatchLimits

    def stamped(self, schedule: str, stamp: str) -> list[DelegationRequest]:
        """Returns the requests with the stamp added to each key and name, for one run of that schedule."""

        def stamped_name(request: DelegationRequest) -> str | None:
            stem = request.name or request.name_if_free
            # The stem is cut to leave room for the stamp, and for a copy's number.
            return stem and f"{stem[: _LONGEST_NAME - len(stamp) - 5]}-{stamp}"

        keys = {request.key for request in self.requests}

        def stamped_plan(request: DelegationRequest) -> Plan:
            after = request.plan.after
            return request.plan.model_copy(update={"after": f"{after}-{stamp}"}) if after in keys else request.plan

        return [
            replace(
                request,
                key=f"{request.key}-{stamp}",
                plan=stamped_plan(request),
                schedule=schedule,
                key_in_schedule=request.key,
                name=None,
                name_if_free=stamped_name(request),
            )
            for request in self.requests
        ]


@contextmanager
def naming(where: str) -> Iterator[None]:
    """Says which of many tasks an error is about."""
    try:
        yield
    except HopdError as error:
        if where:
            error.message = f"{where}: {error.message}"
        raise


def read_project_file(data: bytes) -> dict[str, Any]:
    """Returns the file's keys, once it is sure that `ProjectOptions` accepts them."""
    keys = _parse(data, "project's file")
    if keys.keys() == {"defaults"} and isinstance(keys["defaults"], dict):
        keys = keys["defaults"]  # The head of a task file serves as it is.
    if not keys:
        raise UsageError("the project's file is empty", "send it on stdin, as in: project set app < app.toml")
    _validated(ProjectOptions, keys, "the project's file")
    return keys


def read_task_file(data: bytes, find_project: FindProject) -> TaskFile:
    document = _parse(data, "task file")
    defaults = document.get("defaults")
    if isinstance(defaults, dict):
        document = {key: defaults.pop(key) for key in _BATCH_KEYS if key in defaults} | document
    file = _validated(_File, document, "the file")
    if not 0 < len(file.task) <= MAX_TASKS:
        raise UsageError(
            f"a file has 1 to {MAX_TASKS:,} tasks", 'start each with [[task]], and give it key = "…" and task = "…"'
        )
    shared = _validated(TaskOptions, file.defaults, "[defaults]")
    requests: dict[str, DelegationRequest] = {}
    for number, fields in enumerate(file.task, 1):
        where = f"task {number}"
        if "key" in fields:
            where += f" ({fields['key']!r:.60})"
        task = _validated(_Task, fields, where)
        if task.key in requests:
            raise UsageError(f"{where}: an earlier task has that key", "give each its own")
        with naming(where):
            request = request_of(task.over(shared), task.task, find_project)
        requests[task.key] = replace(request.with_key(task.key), where=where)
    limits = BatchLimits.parse(file, find_project(shared.project) if shared.project else None)
    return TaskFile(_each_after_its_first(requests), limits)


def _each_after_its_first(requests: dict[str, DelegationRequest]) -> list[DelegationRequest]:
    """Returns the requests in the file's order, except that each follows the one that its `after` names."""
    needs = {key: [request.plan.after] for key, request in requests.items() if request.plan.after in requests}
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        cycle = " after ".join(f"{key:.40}" for key in error.args[1][::-1][:10])
        raise UsageError(f"the tasks wait for each other: {cycle}", "remove one of their after keys") from None
    ordered: dict[str, DelegationRequest] = {}
    for key in requests:
        chain: list[str] = []
        link: str | None = key
        while link is not None and link in requests and link not in ordered:
            chain.append(link)
            link = requests[link].plan.after
        ordered |= {name: requests[name] for name in reversed(chain)}
    return list(ordered.values())


def _parse(data: bytes, kind: str) -> dict[str, Any]:
    if len(data) > MAX_FILE:
        raise UsageError(f"a {kind} is at most 1 MiB", "split it")
    text = _as_toml(exact_text(data, f"the {kind}"))
    if deep := _DEEP_KEY.search(text):
        line = text.count("\n", 0, deep.start()) + 1
        raise UsageError(f"line {line} of the {kind} has a key of over {_MOST_KEY_PARTS} parts", "shorten it")
    try:
        return tomllib.loads(text, parse_float=_WrittenNumber)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"the {kind} is not valid TOML: {error}", _likely_cause(text)) from None


def _as_toml(text: str) -> str:
    """Undoes what an old editor or a chat leaves around a file. TOML allows neither, so no valid file is changed."""
    text = re.sub(r"\r(?!\n)", "\n", text)
    if fenced := re.fullmatch(r"(\s*)```\w*[ \t\r]*(\n.*\n)[ \t]*```\s*", text, re.DOTALL):
        return fenced[1] + fenced[2]  # Each line keeps its number.
    return text


def _likely_cause(text: str) -> str:
    """Returns the hint for a file that does not parse."""
    try:
        tomllib.loads(text.translate(_ODD_SPACES))
    except (ValueError, RecursionError):
        return 'write text in straight quotes, as in task = "…", or in triple quotes if it has several lines'
    return "there is a no-break or invisible space there, as from a web page; type that space again"


def _validated(kind: type[Model], fields: dict[str, Any], where: str) -> Model:
    for name in _KEYS_OF_PAIRS:
        pairs = fields.get(name)
        if isinstance(pairs, dict):
            pairs |= {key: value.text for key, value in pairs.items() if isinstance(value, _WrittenNumber)}
    try:
        return kind.model_validate(fields, strict=True)
    except ValidationError as failure:
        errors = failure.errors()
    # A mistyped key is reported first, since it is also why the key that was meant is missing.
    error = next((error for error in errors if error["type"] == "extra_forbidden"), errors[0])
    key = str(error["loc"][0])[:60]
    if error["type"] == "extra_forbidden":
        if key in _BATCH_KEYS:
            hint = "put it at the top of the file"
        elif kind is ProjectOptions:
            hint = suggest(key, kind.model_fields, "its keys are the options of delegate, with _ for -")
        else:
            hint = suggest(key, kind.model_fields, "options of delegate go under [defaults] or [[task]], with _ for -")
        raise UsageError(f"{where}: there is no key {key!r}", hint)
    if error["type"] == "missing":
        raise UsageError(f"{where} has no {key}", f'add {key} = "…"')
    hint = "start each task with [[task]], in double brackets" if kind is _File and key == "task" else "correct it"
    raise UsageError(f"{where}: {key}: {error['msg'].lower()}", hint)
