"""The actions of `box-guest folder` for a run's steps, its conversation and its attachments."""

import json
import os
import sys

from box_guest.commands.folder_io import reply

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _steps(run: str | None) -> None:
    """Replies with the records of the run's steps. With no run, it replies with one record, of the work as it is."""
    from box_guest.protocol.step_records import encode
    from box_guest.saving import steps

    reply({}, encode(steps.records_of_the_run(run) if run else steps.record_of_the_present()))


def _go_back(cwd: str, label: str) -> None:
    """Reads a save's description, the size of a pack, that pack, and then records of steps."""
    from box_guest.protocol.step_records import decode
    from box_guest.saving.going_back import go_back

    stdin = sys.stdin.buffer
    description = json.loads(stdin.readline())
    pack = stdin.read(int(stdin.readline()))
    go_back(cwd, label, description, pack, decode(stdin.read()))
    reply({})


def _conversation(patterns: list[str]) -> None:
    """Replies with a tar of the files that match, as a save has it."""
    import glob

    from box_guest.saving.tars import make_tar

    home = os.path.expanduser("~")
    reply({}, make_tar(home, [path for pattern in patterns for path in glob.glob(pattern, root_dir=home)]))


def _unpack() -> None:
    from box_guest.saving.restoring import unpack

    unpack(sys.stdin.buffer.read(), os.path.expanduser("~"))
    reply({})


def _missing(sizes: dict[str, int]) -> None:
    """Replies with those of the paths that are not files of the given size."""
    paths = [path for path, size in sizes.items() if not (os.path.isfile(path) and os.path.getsize(path) == size)]
    reply({"paths": paths})


ACTIONS: "dict[str, Any]" = {
    "steps": _steps,
    "go-back": _go_back,
    "conversation": _conversation,
    "unpack": _unpack,
    "missing": _missing,
}
