"""The options of the two commands that start an agent: `box-guest agent` and `box-guest session start`.

The daemon parses them too, to find where the task begins in a command line that ssh has delivered.
"""

from box_guest.protocol import options
from box_guest.protocol.failure import CommandError
from box_guest.protocol.tools import read_tools, refuse_stray_list

AGENT_OPTIONS: "dict[str, options.Reader]" = {
    "--out": options.value,
    "--tools": read_tools,
    "--trust-repo": options.switch,
    "--stream-json": options.switch,
    "--agent-cli": options.value,
    "--model": options.value,
    "--endpoint": options.value,
    "--effort": options.value,
    "--cwd": options.value,
}
SESSION_OPTIONS: "dict[str, options.Reader]" = {
    "--agent-cli": options.value,
    "--model": options.value,
    "--endpoint": options.value,
    "--effort": options.value,
    "--tools": read_tools,
    "--trust-repo": options.switch,
}


def parse(words: list[str], readers: "dict[str, options.Reader]") -> options.Parsed:
    """Separates a command's options from its task. `readers` is AGENT_OPTIONS or SESSION_OPTIONS."""
    parsed = options.parse(words, readers)
    if not parsed.literal:
        refuse_stray_list(words[parsed.start : parsed.end])
    return parsed


def empty_task() -> CommandError:
    return CommandError("the task is empty", "say what to do, as in: box-guest agent fix the failing test")
