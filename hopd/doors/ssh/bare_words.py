"""Keeps an agent's task away from the shell.

`ssh box box-guest agent "don't touch foo(); ask"` arrives without its quotes. So a task of bare words is quoted again
here. A task that arrives quoted, or as `-`, was written for the shell, and the line is left alone.
"""

import re
import shlex
from dataclasses import dataclass

from box_guest.protocol import options, run_options
from hopd.doors.words import QUOTED, split_words, text_of

_COMMAND = re.compile(r"\s*box-guest[ \t]+(agent|session[ \t]+start)(?=\s|\Z)")
# Matches a task that was written for the shell: one that starts with "$( or $', or else is `-`, quoted words or a word
# with escaped spaces, followed by the end of the command, a redirection or an option.
_FOR_THE_SHELL = re.compile(
    rf"""(?:
        "\$\( | \$'
        | (?: - | {QUOTED}(?:[ \t]+{QUOTED})* | [^\s\\]+(?:\\.[^\s\\]*)*?\\[ ](?:\\.|[^\s\\])* )
          (?: [ \t]*(?:\Z|[\n;&|<>]) | [ \t]+(?:\d[<>]|{"|".join(run_options.AGENT_OPTIONS)}) )
    )""",
    re.VERBOSE | re.DOTALL,
)
_CHOICES = ("--agent-cli", "--endpoint", "--model")
_EXPANDABLE = re.compile(r"[\w~$./=-]+")


@dataclass(frozen=True)
class AgentLine:
    """A `box-guest agent` or `box-guest session start` command line that is safe to hand to the box's shell."""

    command: str
    choices: dict[str, str] | None
    """The line's agent_cli, endpoint and model. It is None if the line starts no run, or if only the shell can tell."""
    notice: str = ""
    """A remark for the user on how the line was read."""


def protect_task(line: str) -> AgentLine | None:
    """Quotes the task of a command that starts an agent. Returns None for any other command.

    Raises CommandError for a line that `box-guest` would refuse.
    """
    head = _COMMAND.match(line)
    if head is None:
        return None
    arguments = line[head.end() :]
    needs_task = head[1] == "agent"
    readers = run_options.AGENT_OPTIONS if needs_task else run_options.SESSION_OPTIONS
    words = split_words(arguments)
    values = [word.value for word in words]
    task_start = options.text_start(values, readers)

    asks_for_help = values[:1] in (["--help"], ["-h"]) and values[1:2] in ([], ["|"])
    if asks_for_help:
        return AgentLine(line, None)
    choices: dict[str, str] | None = None if any(value.startswith(_CHOICES) for value in values) else {}
    if task_start == len(words):
        if needs_task:
            raise run_options.empty_task()
        return AgentLine(line, choices)
    if _FOR_THE_SHELL.match(arguments, words[task_start].start):
        return AgentLine(line, choices)

    parsed = run_options.parse(values, readers)
    chosen = {name[2:].replace("-", "_"): value for name, value in parsed.options.items() if name in _CHOICES}
    choices = None if any("$" in value for value in chosen.values()) else chosen
    option_words = []
    for name, value in parsed.options.items():
        if readers[name] is options.switch:
            option_words.append(name)
        else:
            # A simple value is left unquoted, so that `--out $HOME/result.txt` still expands.
            option_words += [name, value if _EXPANDABLE.fullmatch(value) else shlex.quote(value)]
    task = shlex.quote(text_of(arguments, words[parsed.start : parsed.end]))
    return AgentLine(" ".join([head[0], *option_words, "--", task]), choices, notice=parsed.notice)
