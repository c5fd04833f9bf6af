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
_FOR_THE_SHELL = re.compile(
    rf"""(?:
        "\$\( | \$'
        | (?: - | {QUOTED}(?:[ \t]+{QUOTED})* | [^\s\\]+(?:\\.[^\s\\]*)*?\\[ ](?:\\.|[^\s\\])* )
          (?: [ \t]*(?:\Z|[\n;&|<>]) | [ \t]+(?:\d[<>]|{"|".join(run_options.AGENT_OPTIONS)}) )
    )""",
    re.VERBOSE | re.DOTALL,
)
_EXPANDABLE = re.compile(r"[\w~$./=-]+")


@dataclass(frozen=True)
class AgentLine:
    command: str
    starts_run: bool = True
    notice: str = ""


def protect_task(line: str) -> AgentLine | None:
    """None for any other command. Raises CommandError for what `box-guest agent` would refuse."""
    head = _COMMAND.match(line)
    if head is None:
        return None
    line = line[head.end() :]
    needs_task = head[1] == "agent"
    readers = run_options.AGENT_OPTIONS if needs_task else run_options.SESSION_OPTIONS
    words = split_words(line)
    values = [word.value for word in words]
    start = options.text_start(values, readers)
    if values[:1] in (["--help"], ["-h"]) and values[1:2] in ([], ["|"]):
        return AgentLine(head[0] + line, starts_run=False)
    if start == len(words) and needs_task:
        raise run_options.empty_task()
    if start == len(words) or _FOR_THE_SHELL.match(line, words[start].start):
        return AgentLine(head[0] + line)

    parsed = run_options.parse(values, readers)
    kept = []
    for name, value in parsed.options.items():
        if readers[name] is options.switch:
            kept.append(name)
        else:
            # `--out $HOME/result.txt` still expands.
            kept += [name, value if _EXPANDABLE.fullmatch(value) else shlex.quote(value)]
    task = shlex.quote(text_of(line, words[parsed.start : parsed.end]))
    return AgentLine(" ".join([head[0], *kept, "--", task]), notice=parsed.notice)
