"""usage: box-guest fleet COMMAND...

Runs one of hopd's control commands on this box's own boxes, if it was made with --spawn. `help` lists them.

  box-guest fleet delegate --agent --name docs --fork . "Update the docs"     a dot is this box
  box-guest fleet wait docs
  git pull docs@hopd:app        here ssh, scp and git reach them at the host `hopd`
"""

import os
import time

from box_guest.programs import program_path
from box_guest.protocol import FLEET_SSH_CONFIG
from box_guest.protocol.failure import CommandError

_SSH_FAILED = 255
_RETRY_PAUSE = 2


def run(words: list[str]) -> int:
    if "HOPD_HOST" not in os.environ and not _may_have_boxes():
        raise CommandError(
            "this box may not have boxes of its own", "its owner can make one that may, with --spawn N", 4
        )
    argv = [program_path("ssh"), "-F", FLEET_SSH_CONFIG, "-T", "--", "cli@hopd", _command_line(words)]
    if words[:1] != ["wait"]:
        os.execv(argv[0], argv)
    # A wait may last all night, and so goes on through a restart of the daemon.
    while True:
        pid = os.posix_spawn(argv[0], argv, os.environ)
        _, wait_status = os.waitpid(pid, 0)
        status = os.waitstatus_to_exitcode(wait_status)
        if status != _SSH_FAILED or not _may_have_boxes():
            return status
        time.sleep(_RETRY_PAUSE)


def _may_have_boxes() -> bool:
    """Asks the daemon whether this box may have boxes of its own. If the link is down, this waits for it."""
    from box_guest.commands.calls import call

    return bool(call("fleet")["spawn"])


def _command_line(words: list[str]) -> str:
    """Joins the words into a line that the daemon will split into the same words.

    The quoting is a shell's, so it also suits words that make up a shell command.
    """
    return " ".join(_quoted(word) if _needs_quotes(word) else word for word in words)


def _needs_quotes(word: str) -> bool:
    return not word or not set(word).isdisjoint(" \t\n\r'\"\\")


def _quoted(word: str) -> str:
    return "'" + word.replace("'", "'\\''") + "'"
