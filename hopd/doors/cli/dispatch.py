"""From the line that ssh delivered to a command's exit status."""

import inspect
import io
from functools import cache

from rich.console import Console

from box_guest import text
from hopd.doors import rendering, usage
from hopd.doors.cli import (  # noqa: F401  They register their commands.
    account,
    asks,
    boxes,
    copies,
    delegation,
    network,
    people,
    programs,
    runs,
    secrets,
    sessions,
    sleep,
    web,
)
from hopd.doors.cli.caller import PROGRAM, Context, Terminal, app
from hopd.doors.words import Word, split_words, text_of
from hopd.errors import HopdError, UsageError
from hopd.fleet.accounts.audit import subject_of
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.fleet import Fleet
from hopd.tasks import until

INTERRUPTED = 130
_READ_ONLY = (
    "ls",
    "ps",
    "show",
    "log",
    "asks",
    "wait",
    "diff",
    "images",
    "drivers",
    "whoami",
    "surfaces",
    "audit",
    "mcp",
)
_INTRODUCTION = """\
usage: ssh cli@HOST COMMAND [--json]
       ssh NAME[.WORKSPACE][:IMAGE[:SIZE]]@HOST [COMMAND]  (makes the box)

"""
_CLOSING = """
To start an agent:  ssh fixer:claude-code@HOST box-guest agent "fix the tests"
For a command's options:  ssh cli@HOST help COMMAND
"""


async def run_control_command(fleet: Fleet, who: Principal, line: str, terminal: Terminal) -> int:
    tokens, status = line.split(), INTERRUPTED
    try:
        tokens = _tokens(text.well_formed(line))
        async with until(terminal.interrupted):
            status = await _run(Context(fleet, who, terminal), tokens)
    except HopdError as error:
        if "--json" in tokens[: [*tokens, "--"].index("--")]:
            await terminal.print(rendering.as_json({"error": error.as_json()}))
        terminal.complain(rendering.error_text(error))
        return error.exit_status
    return status


async def _run(caller: Context, tokens: list[str]) -> int:
    if tokens in ([], ["help"], ["help", "help"], ["--help"], ["-h"]):
        await caller.terminal.print(overview())
        return 0
    if tokens[0] == "help":
        tokens = [*tokens[1:], "--help"]
    printed = io.StringIO()
    console = Console(file=printed, width=caller.width, color_system=None)
    command, arguments, injected = usage.parse(app, tokens, console, PROGRAM)
    if "caller" not in injected:
        command(*arguments.args, **arguments.kwargs)
        await caller.terminal.print(printed.getvalue())
        return 0
    chain = app.parse_commands(tokens)[0]
    caller.subject.extend(subject_of(arguments.arguments))
    read_only = chain[-1] in _READ_ONLY
    async with caller.fleet.audit.recording(caller.who, "ssh", " ".join(chain), caller.subject, read_only=read_only):
        return await command(*arguments.args, **arguments.kwargs, caller=caller) or 0


def _tokens(line: str) -> list[str]:
    """Where a command ends in a `text` parameter, the rest of the line becomes one token."""
    words = split_words(line)
    values = [word.value for word in words]
    chain, apps, _ = app.parse_commands(values)
    command = apps[-1].default_command
    parameters = inspect.signature(command).parameters if command else {}
    if "text" not in parameters:
        return values
    options, positions, rest = _before_text(
        _options_of(chain), line, words[len(chain) :], list(parameters).index("text")
    )
    return [*chain, *options, "--", *positions, *([text_of(line, rest)] if rest else [])]


@cache
def _options_of(chain: tuple[str, ...]) -> dict[str, bool]:
    """Whether each takes a value."""
    arguments = app.parse_commands(chain)[1][-1].assemble_argument_collection()
    return {name: not it.is_flag() for it in arguments for name in it.names}


def _before_text(
    takes_value: dict[str, bool], line: str, words: list[Word], wanted: int
) -> tuple[list[str], list[str], list[Word]]:
    options: list[str] = []
    positions: list[str] = []
    at = 0
    while at < len(words):
        value = words[at].value
        name = value.partition("=")[0]
        # A near miss is passed on as an option, to be refused rather than taken for the start of the text.
        mistyped = name.startswith("--") and " " not in name and text.nearest(name, takes_value, 0.75)
        is_option = value[:1] == "-" and (name in takes_value or len(positions) < wanted or mistyped)
        if value == "--" and len(positions) == wanted:
            return options, positions, words[at + 1 :]
        if value == "--check" and value in takes_value:
            if "--" not in (later := [word.value for word in words[at + 1 :]]):
                raise UsageError("cannot tell where --check ends and the task begins", "put -- before the task")
            size = next(
                count for count, word in enumerate(later) if word == "--" or (word in takes_value and word[:2] == "--")
            )
            options.append(f"--check={text_of(line, words[at + 1 : at + 1 + size])}")
            at += 1 + size
        elif is_option:
            size = 1 + takes_value.get(value, False)
            options += [word.value for word in words[at : at + size] if word.value != "--"]
            at += size
        elif len(positions) < wanted:
            positions.append(value)
            at += 1
        else:
            break
    return options, positions, words[at:]


def overview() -> str:
    return _INTRODUCTION + usage.listing(app) + _CLOSING
