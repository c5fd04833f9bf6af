"""usage: box-guest agent [OPTIONS] TASK

Runs this image's agent in the current folder, and narrates its work. The run
carries on if you disconnect. Ctrl-C stops it. A TASK of - is read from stdin.

  --cwd DIR       Work in DIR instead
  --out FILE      Also write the final result to FILE
  --tools LIST    Only these tools, joined by commas; or set HOPBOX_AGENT_TOOLS
  --trust-repo    Also run the repository's hooks and .mcp.json servers
  --stream-json   Print the agent's own events instead of a narration
  --model M       A model's name or alias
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
    given = parsed.options
    try:
        folder = os.getcwd()
    except OSError:
        raise CommandError("the current folder no longer exists", "cd to one that does") from None
    out = _writable(given["--out"]) if "--out" in given else None
    folder = os.path.realpath(os.path.join(folder, os.path.expanduser(given.get("--cwd", "."))))
    if not os.path.isdir(folder):
        raise CommandError(f"there is no folder {folder}", "correct --cwd")
    tools = given.get("--tools", os.environ.get("HOPBOX_AGENT_TOOLS") or None)
    request = {
        # Lets the daemon tell a repeat of this call, after a lost link, from a second run.
        "key": os.urandom(12).hex(),
        "tools": None if tools is None else split_tools(tools),
        "out": out,
        "task": read_task(" ".join(words[parsed.start : parsed.end])),
        "model": given.get("--model"),
        "effort": given.get("--effort"),
        "cwd": folder,
        "env": {**os.environ, "PWD": folder},
        "trust_repo": "--trust-repo" in given,
    }

    # Ctrl-C is held back until there is a run to stop.
    _signal.pthread_sigmask(_signal.SIG_BLOCK, [_signal.SIGINT])
    started = call("agent.start", **request)

    def stop(*_: object) -> None:
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
        call("agent.stop", run=started["run"])

    _signal.signal(_signal.SIGINT, stop)
    _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [_signal.SIGINT])
    show(2, started["notice"] + (f"box-guest: {parsed.notice}\n" if parsed.notice else ""))
    return int(call("agent.follow", run=started["run"], raw="--stream-json" in given)["exit_code"])


def read_task(task: str) -> str:
    if task == "-":
        data = sys.stdin.buffer.read(MAX_TASK + 1)
        if len(data) > MAX_TASK:
            raise CommandError("the task is over 1 MiB", "put the material in a file, and name the file in the task")
        task = decode(data)
    if not task.strip():
        raise empty_task()
    return task


def _writable(path: str) -> str:
    """Checks at the start that --out can be written, rather than fail after hours of work."""
    full = os.path.abspath(os.path.expanduser(path))
    if full.startswith(("/dev/", "/proc/")) and full != os.devnull:
        raise CommandError("--out needs a file, since the run outlives this command", "name one, such as result.txt")
    nearest = full
    while not os.path.exists(nearest):
        nearest = os.path.dirname(nearest)
    if os.path.isdir(nearest) == (nearest == full) or not os.access(nearest, os.W_OK):
        raise CommandError(f"cannot write the file {full}", "give --out a file in a folder that you can write to")
    return full
