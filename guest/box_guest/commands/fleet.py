"""usage: box-guest fleet COMMAND...

Runs one of hopd's control commands on this box's own boxes, if it was made with --spawn. `help` lists them.

  box-guest fleet delegate --agent --name docs --fork . "Update the docs"     a dot is this box
  box-guest fleet wait docs
  git pull docs@hopd:app        here ssh, scp and git reach them at the host `hopd`
"""

import os
import time

from box_guest.programs import own
from box_guest.protocol import FLEET_SSH_CONFIG
from box_guest.protocol.failure import CommandError

_SSH_FAILED = 255
_RETRY_PAUSE = 2


def run(words: list[str]) -> int:
    if "HOPD_HOST" not in os.environ and not _may_have_boxes():
        raise CommandError(
            "this box may not have boxes of its own", "its owner can make one that may, with --spawn N", 4
        )
    argv = [own("ssh"), "-F", FLEET_SSH_CONFIG, "-T", "--", "cli@hopd", _command_line(words)]
    if words[:1] != ["wait"]:
        os.execv(argv[0], argv)
    # A wait may last all night, and so goes on through a restart of the daemon.
    while True:
        status = os.waitstatus_to_exitcode(os.waitpid(os.posix_spawn(argv[0], argv, os.environ), 0)[1])
        if status != _SSH_FAILED or not _may_have_boxes():
            return status
        time.sleep(_RETRY_PAUSE)


def _may_have_boxes() -> bool:
    """It waits for the link."""
    from box_guest.commands.calls import call

    return bool(call("fleet")["spawn"])


def _command_line(words: list[str]) -> str:
    """Each word stays one. A shell command of several words is quoted as a shell would need it, which is the same."""
    return " ".join(word if word and not set(word) & set(" \t\n\r'\"\\") else _quoted(word) for word in words)


def _quoted(word: str) -> str:
    return "'" + word.replace("'", "'\\''") + "'"
