"""From the line that ssh delivered to a command's exit status."""

import inspect
import io
from functools import cache

from rich.console import Console

from box_guest.protocol import text
from hopd.core.concurrency import until
from hopd.core.errors import HopdError, UsageError
from hopd.doors import rendering, usage
from hopd.doors.cli import (  # noqa: F401  They register their commands.
    account,
    asks,
    attempts,
    batches,
    boxes,
    copies,
    delegation,
    home,
    images,
    network,
    people,
    programs,
    runs,
    secrets,
    sessions,
    sleep,
    spending,
    trash,
    web,
)
from hopd.doors.cli.caller import PROGRAM, Context, Terminal, app
from hopd.doors.cli.free_text import TextCommand, check_count_of_options
from hopd.doors.words import split_words
from hopd.fleet.accounts.audit import subject_of
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.base.names import CONTROL_LOGIN
from hopd.fleet.fleet import Fleet

INTERRUPTED = 130
_MOST_WORDS = 2500
_READ_ONLY = (
    "ls",
    "ps",
    "show",
    "log",
    "trace",
    "digest",
    "version",
    "asks",
    "wait",
    "diff",
    "images",
    "drivers",
    "whoami",
    "surfaces",
    "audit",
    "mcp",
    "usage",
    "output",
)
_REPLIES = ("answer", "continue", "session send")
_ALIASES = {"ls": "ps", "--version": "version"}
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
        tokens, notices = _tokens(text.well_formed(line))
        async with until(terminal.interrupted):
            status = await _run(caller := Context(fleet, who, terminal), tokens)
            for notice in notices:
                caller.tell(notice)
    except HopdError as error:
        if error.next_command:
            error.hint = error.next_command.worded(Context(fleet, who, terminal).address.ssh(CONTROL_LOGIN))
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
    tokens = [_ALIASES.get(tokens[0], tokens[0]), *tokens[1:]]
    _check_size(tokens)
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


def _check_size(tokens: list[str]) -> None:
    check_count_of_options(sum(token.startswith("-") for token in tokens))
    if len(tokens) > _MOST_WORDS:
        raise UsageError(f"a command may have {_MOST_WORDS:,} words", "choose boxes with --label, or name fewer")


def _tokens(line: str) -> tuple[list[str], list[str]]:
    """Where a command ends in a `text` parameter, the rest of the line becomes one token, and so does a check.

    Also returns notices.
    """
    words = split_words(line)
    values = [word.value for word in words]
    chain, apps, _ = app.parse_commands(values)
    command = apps[-1].default_command
    parameters = inspect.signature(command).parameters if command else {}
    if "text" not in parameters and "check" not in parameters:
        return values, []
    before_the_text = list(parameters).index("text") if "text" in parameters else None
    rest = TextCommand(line, words[len(chain) :], _options_of(chain), before_the_text, " ".join(chain) in _REPLIES)
    return [*chain, *rest.tokens()], rest.notices


@cache
def _options_of(chain: tuple[str, ...]) -> dict[str, bool]:
    """Whether each takes a value."""
    arguments = app.parse_commands(chain)[1][-1].assemble_argument_collection(default_parameter=app.default_parameter)
    return {name: not it.is_flag() for it in arguments if it.parse for name in it.names if name.startswith("-")}


def overview() -> str:
    return _INTRODUCTION + usage.listing(app) + _CLOSING
