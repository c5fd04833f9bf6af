"""The `box-guest` command. It imports as little as it can, since imports cost seconds under emulation."""

import sys

from box_guest.protocol.failure import CommandError

HELP = """\
usage: box-guest COMMAND [OPTIONS]

  agent TASK        Run this image's coding agent on a task, and narrate it
  ask QUESTION      Ask the box's owner, wait, and print the answer
  status STATUS     Set what the owner sees in ps
  browse URL        Open a page in Chromium, and print its text
  surface NAME      Publish HTML for the owner to see, and print its URL
  session start     Start a conversation that the owner can go on with
  service add NAME  Keep a process running, across restarts of the box
  fleet COMMAND     Run boxes of this box's own, if it was made with --spawn
  info              Show this box's name, image, workspace and limits

Add --help to a command for its options.
"""
_COMMANDS = ("agent", "ask", "status", "browse", "surface", "session", "service", "fleet", "info")
_INTERNAL_COMMANDS = (
    *("folder", "files", "launch", "set_up", "home", "ask_hook", "lfs_transfer", "first_push", "image"),
    *("sidecars", "by_hand", "note_step"),
)


def main() -> int:
    name, *words = sys.argv[1:] or ["help"]
    if name in ("help", "--help", "-h"):
        if not words:
            sys.stdout.write(HELP)
            return 0
        name = words[0]
        words = ["--help"]
    try:
        if name not in _COMMANDS + _INTERNAL_COMMANDS:
            raise CommandError.unknown("command", name, _COMMANDS)
        command = __import__(f"box_guest.commands.{name}", fromlist=["run"])
        if words in (["--help"], ["-h"]):
            sys.stdout.write(command.__doc__ or "")
            return 0
        status: int = command.run(words)
    except CommandError as error:
        from box_guest.protocol.text import line

        sys.stderr.write(f"box-guest: {line(str(error))}\n")
        # `ask` uses exit status 1 for "no", so its failures exit 2, except for a timeout.
        return 2 if name == "ask" and error.exit_status != 124 else error.exit_status
    except KeyboardInterrupt:
        return 130
    return status
