"""usage: box-guest info [--json]

Shows this box's name, image, workspace and limits, and box-guest's version.
"""

from box_guest.commands.calls import call
from box_guest.protocol.failure import CommandError


def run(words: list[str]) -> int:
    for word in words:
        if word != "--json":
            raise CommandError.unknown("option", word, ["--json"])
    call("info", as_json=bool(words))
    return 0
