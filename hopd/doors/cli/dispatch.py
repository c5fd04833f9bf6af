"""Takes a control command from the line that ssh delivered to its exit status."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from box_guest.protocol.text import well_formed
from hopd.api.account import ServeMcp
from hopd.api.batches import ReadUsage
from hopd.api.boxes import Making
from hopd.api.copies import BuildImage
from hopd.api.endpoints import EndpointTrial
from hopd.api.fields import Door, Request
from hopd.api.operation import Operation
from hopd.api.tasks import Wait
from hopd.core.concurrency import until
from hopd.core.errors import HopdError, UsageError, suggest
from hopd.doors import rendering
from hopd.doors.cli import help
from hopd.doors.cli.command_line import JSON_FLAG, CommandLine
from hopd.doors.cli.progress import holding_back_progress
from hopd.doors.cli.stdin import read_stdin
from hopd.doors.cli.terminal import Terminal
from hopd.doors.cli.text import Screen
from hopd.doors.cli.text.tasks import exit_status_of_wait
from hopd.doors.mcp.stdio import serve_stdio
from hopd.doors.operations import Call, perform, read_request
from hopd.doors.words import Word, split_words
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.fleet import Fleet

INTERRUPTED = 130
_ALIASES = {"ls": "ps", "--version": "version"}


async def run_control_command(fleet: Fleet, who: Principal, line: str, terminal: Terminal) -> int:
    line = well_formed(line)

    def tell(news: str) -> None:
        terminal.complain(rendering.news_text(news))

    call = Call(fleet, who, Door.CLI, tell=tell, read=terminal.read)
    try:
        async with until(terminal.interrupted):
            return await _run(call, terminal, line)
        return INTERRUPTED
    except HopdError as error:
        if _asks_for_json(line):
            await terminal.print(rendering.as_json({"error": error.as_json()}))
        terminal.complain(rendering.error_text(error))
        return error.exit_status


def _asks_for_json(line: str) -> bool:
    """Tells from a line that may not parse whether its errors are wanted as JSON too."""
    words = line.split()
    before_the_text = words[: words.index("--")] if "--" in words else words
    return JSON_FLAG in before_the_text


async def _run(call: Call, terminal: Terminal, line: str) -> int:
    screen = Screen(call, terminal)
    parsed = parse(line, screen.width)
    if isinstance(parsed, str):
        await terminal.print(parsed)
        return 0
    operation, command_line = parsed
    await read_stdin(call, terminal, operation, command_line.values)
    request = read_request(operation.request, command_line.values, Door.CLI)
    if isinstance(request, ReadUsage) and request.csv and command_line.wants_json:
        raise UsageError("--csv and --json each choose the format", "give one of them")
    if isinstance(request, ServeMcp):
        await _serve_mcp(call, terminal)
        return 0
    # A client that sends a tar cannot have a terminal, so there is no telling whether a person is watching it.
    sends_a_tar = isinstance(request, BuildImage) and request.repo is None
    is_quiet = operation.prints_progress and not terminal.width and not sends_a_tar
    with holding_back_progress(call) if is_quiet else nullcontext(call) as speaking:
        status = await _perform_and_print(Screen(speaking, terminal), request, wants_json=command_line.wants_json)
    for notice in command_line.notices:
        call.tell(notice)
    return status


def parse(line: str, width: int = rendering.USUAL_WIDTH) -> str | tuple[Operation, CommandLine]:
    """Returns the help that the line asks for, or else its operation and its options."""
    words = split_words(line)
    wants_help = bool(words) and words[0].value in ("help", *help.HELP_FLAGS)
    if wants_help:
        words = words[1:]
    if not words or (wants_help and words[0].value == "help"):
        return help.overview()
    operation, rest = _find_command(words)
    if operation is None:
        return help.group_help(words[0].value)
    command_line = CommandLine(operation, line, rest)
    if not wants_help:
        command_line.read()
    if wants_help or command_line.wants_help:
        return help.command_help(operation, width)
    return operation, command_line


def _find_command(words: list[Word]) -> tuple[Operation | None, list[Word]]:
    """Returns the command and the words after its name. There is no command if the line only names a group."""
    first = _ALIASES.get(words[0].value, words[0].value)
    if first in help.COMMANDS and " " not in first:
        return help.COMMANDS[first], words[1:]
    members = [name.partition(" ")[2] for name in help.COMMANDS if name.startswith(f"{first} ")]
    if not members:
        raise _no_such_command("", first, [name.partition(" ")[0] for name in help.COMMANDS])
    if len(words) == 1 or words[1].value in help.HELP_FLAGS:
        return None, []
    if words[1].value not in members:
        raise _no_such_command(f"{first} ", words[1].value, members)
    return help.COMMANDS[f"{first} {words[1].value}"], words[2:]


def _no_such_command(group: str, word: str, choices: list[str]) -> UsageError:
    see_help = f"see {help.PROGRAM} {group}--help"
    if word.startswith("-"):
        return UsageError(f"{word[:60]} must follow a command", see_help)
    return UsageError(f"there is no command {group + word[:60]!r}", suggest(word, choices, see_help))


async def _perform_and_print(screen: Screen, request: Request, *, wants_json: bool) -> int:
    status = 0

    async def send(reply: Any) -> None:
        nonlocal status
        if isinstance(request, Wait):
            status = exit_status_of_wait(reply)
        elif isinstance(reply, EndpointTrial) and not reply.ok:
            status = 1
        if wants_json or isinstance(reply, Making):
            await screen.terminal.print(rendering.as_json(reply))
        else:
            await screen.present(request, reply)

    if wants_json:
        await perform(replace(screen.call, send=send), request)
    else:
        call = replace(screen.call, send=send, advise=screen.call.tell)
        await perform(call, request, replace(screen, call=call).narrator_of(request))
    return status


async def _serve_mcp(call: Call, terminal: Terminal) -> None:
    if terminal.width:
        raise UsageError("mcp is for a program, and needs no terminal", "run ssh without -t")
    await serve_stdio(call.fleet, call.who, terminal.read, terminal.write)
