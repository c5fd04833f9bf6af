"""Reads the parts of a request that a control command takes on stdin."""

from typing import Any

from hopd.api.account import SetSecret
from hopd.api.batches import MAX_FILE, Apply, SetSchedule
from hopd.api.fields import MIB, Door
from hopd.api.operation import Operation
from hopd.api.parameters import Parameter, parameters_of
from hopd.api.people import AddUser
from hopd.api.runs import SendTurn
from hopd.api.tasks import Delegate
from hopd.core.errors import UsageError
from hopd.doors.cli.terminal import Terminal
from hopd.doors.operations import Call
from hopd.fleet.accounts.principal import Action
from hopd.fleet.accounts.secret_service import check_secret_name
from hopd.fleet.base.exact_text import exact_text

# A text of 1 MiB takes up to four times that in UTF-32.
_MOST_TEXT_BYTES = 5 * MIB


async def read_stdin(call: Call, terminal: Terminal, operation: Operation, values: dict[str, Any]) -> None:
    """Adds what is on stdin to the values of the command line."""
    await _refuse_early(call, terminal, operation, values)
    parameters = parameters_of(operation.request, Door.CLI)
    has_its_task_there = operation.request is Delegate and values.get("task", "-") == "-"
    readers = [parameter for parameter in parameters if _is_on_stdin(parameter, values)]
    if len({parameter.key for parameter in readers} | ({"task"} if has_its_task_there else set())) > 1:
        hint = "write the text on the command line, and send one file with each command"
        raise UsageError("only one thing in a command can be read from stdin", hint)
    for parameter in readers:
        if parameter.from_stdin:
            if parameter.from_stdin.with_option and terminal.width:
                raise UsageError(f"{parameter.from_stdin.what} comes on stdin", "run ssh without -t, and add < FILE")
            what = values["name"] if operation.request is SetSecret else parameter.from_stdin.what
            values[parameter.key] = await terminal.read_input(what, parameter.from_stdin.limit)
        elif parameter.argument and operation.request is not Delegate:
            values[parameter.key] = await _read_text(terminal, parameter.argument.from_stdin_as)
    if operation.request is Delegate:
        values["task"] = await _read_task(terminal, values)


def _is_on_stdin(parameter: Parameter, values: dict[str, Any]) -> bool:
    if parameter.from_stdin:
        return parameter.is_always_on_stdin or values.get(parameter.from_stdin.with_option, False) is not False
    return bool(parameter.argument and parameter.argument.from_stdin_as) and values.get(parameter.key) == "-"


async def _refuse_early(call: Call, terminal: Terminal, operation: Operation, values: dict[str, Any]) -> None:
    """Raises what can be known already, so that nobody types or pastes something only to be refused."""
    request = operation.request
    if request is SetSecret:
        check_secret_name(values["name"])
    elif request is AddUser:
        call.who.require(Action.ADMINISTER)
    elif request is SendTurn and values["text"] == "-":
        await call.fleet.sessions.find(call.who, values["session"])
    elif request in (Apply, SetSchedule) and terminal.width:
        raise UsageError("the task file comes on stdin", "run ssh without -t, and add < tasks.toml")
    elif operation.takes_a_tar and terminal.width and not values.get("repo"):
        raise UsageError(f"{operation.name} reads a tar, which a terminal would garble", "run ssh without -t")


async def _read_text(terminal: Terminal, what: str, limit: int = _MOST_TEXT_BYTES) -> str:
    data = await terminal.read_input(what, limit)
    if len(data) > limit:
        raise UsageError(f"there is too much text for {what}", "keep it under 1 MiB")
    return exact_text(data, what)


async def _read_task(terminal: Terminal, values: dict[str, Any]) -> str:
    task: str = values.get("task", "-")
    if values.get("each"):
        if task != "-":
            raise UsageError("--each reads its tasks from stdin, and takes no other", "give each task a line there")
        return await _read_text(terminal, "the tasks", MAX_FILE)
    if task != "-":
        return task
    task = await _read_text(terminal, "the task")
    # A script may have been saved on Windows, and bash would take each CR for part of a word.
    return task if values.get("agent") else task.replace("\r\n", "\n")
