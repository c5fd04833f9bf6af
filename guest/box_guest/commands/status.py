"""usage: box-guest status STATUS [MESSAGE]

Sets what the box's owner sees in ps. STATUS is working, needs-you, done, failed or idle. A run that ends with
failed as its status has failed, and MESSAGE is the reason.
"""

from box_guest.commands.calls import call
from box_guest.protocol.failure import CommandError

STATUSES = ("working", "needs-you", "done", "failed", "idle")


def run(words: list[str]) -> int:
    if not words:
        raise CommandError("a status is needed", f"use {', '.join(STATUSES)}")
    status = words[0].lower().replace("_", "-")
    if status not in STATUSES:
        raise CommandError.unknown("status", words[0], STATUSES)
    call("status", status=status, message=" ".join(words[1:]))
    return 0
