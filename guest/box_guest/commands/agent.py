"""usage: box-guest agent [OPTIONS] TASK

Runs this image's agent in the current folder, and narrates its work. The run
carries on if you disconnect. Ctrl-C stops it. A TASK of - is read from stdin.

  --cwd DIR       Work in DIR instead
  --out FILE      Also write the final result to FILE
  --tools LIST    Only these tools, joined by commas; or set HOPBOX_AGENT_TOOLS
  --trust-repo    Also run the repository's hooks and .mcp.json servers
  --stream-json   Print the agent's own events instead of a narration
  --agent-cli A   claude-code, codex or opencode, in place of the image's agent
  --model M       A model's name or alias
  --endpoint NAME A model server that the owner has stored
  --effort E      low, medium, high, xhigh or max
"""

import _signal  # type: ignore[import-not-found]  # `signal` would import enum.
import os
import sys

from box_guest.commands.calls import call, show
from box_guest.protocol.failure import CommandError
from box_guest.protocol.run_options import AGENT_OPTIONS, empty_task, parse
from box_guest.protocol.text import decode
from box_guest.protocol.tools import split_tools

MAX_TASK = 1024 * 1024


def run(words: list[str]) -> int:
    parsed = parse(words, AGENT_OPTIONS)
    option_values = parsed.options
    try:
        folder = os.getcwd()
    except OSError:
        raise CommandError("the current folder no longer exists", "cd to one that does") from None
    out = _writable(option_values["--out"]) if "--out" in option_values else None
    folder = os.path.realpath(os.path.join(folder, os.path.expanduser(option_values.get("--cwd", "."))))
    if not os.path.isdir(folder):
        raise CommandError(f"there is no folder {folder}", "correct --cwd")
    tools = option_values.get("--tools", os.environ.get("HOPBOX_AGENT_TOOLS") or None)
    request = {
        # The key lets the daemon tell a repeat of this call, after a lost link, from a second run.
        "key": os.urandom(12).hex(),
        "tools": None if tools is None else split_tools(tools),
        "out": out,
        "task": read_task(" ".join(words[parsed.start : parsed.end])),
        "model": option_values.get("--model"),
        "agent_cli": option_values.get("--agent-cli"),
        "endpoint": option_values.get("--endpoint"),
        "effort": option_values.get("--effort"),
        "cwd": folder,
        "env": {**os.environ, "PWD": folder},
        "trust_repo": "--trust-repo" in option_values,
    }

    # Ctrl-C is held back until there is a run to stop.
    _signal.pthread_sigmask(_signal.SIG_BLOCK, [_signal.SIGINT])
    started = call("agent.start", **request)

    def stop(*_: object) -> None:
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
        call("agent.stop", run=started["run"])

    _signal.signal(_signal.SIGINT, stop)
    _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [_signal.SIGINT])
    notices = started["notice"]
    if parsed.notice:
        notices += f"box-guest: {parsed.notice}\n"
    show(2, notices)
    ended = call("agent.follow", run=started["run"], raw="--stream-json" in option_values)
    return int(ended["exit_code"])


def read_task(task: str) -> str:
    """Returns the task's text, which is read from stdin if `task` is "-". Raises CommandError if it is empty."""
    if task == "-":
        data = sys.stdin.buffer.read(MAX_TASK + 1)
        if len(data) > MAX_TASK:
            raise CommandError("the task is over 1 MiB", "put the material in a file, and name the file in the task")
        task = decode(data)
    if not task.strip():
        raise empty_task()
    return task


def _writable(path: str) -> str:
    """Returns the absolute path for --out. It is checked at the start, so as not to fail after hours of work."""
    full = os.path.abspath(os.path.expanduser(path))
    if full.startswith(("/dev/", "/proc/")) and full != os.devnull:
        raise CommandError("--out needs a file, since the run outlives this command", "name one, such as result.txt")
    nearest = full
    while not os.path.exists(nearest):
        nearest = os.path.dirname(nearest)
    # If the path exists, it must not be a folder. If it does not, its nearest existing ancestor must be one.
    is_a_folder = os.path.isdir(nearest)
    is_the_right_kind = not is_a_folder if nearest == full else is_a_folder
    if not (is_the_right_kind and os.access(nearest, os.W_OK)):
        raise CommandError(f"cannot write the file {full}", "give --out a file in a folder that you can write to")
    return full
