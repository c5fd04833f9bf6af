"""The files of a saved patch."""

import codecs
import re
from typing import NamedTuple


class PatchedFile(NamedTuple):
    path: str
    added: int
    removed: int
    is_binary: bool


def pieces_of(patch: bytes) -> list[bytes]:
    """Splits a patch into one piece for each file. A piece begins just after its `diff --git`."""
    return (b"\n" + patch).split(b"\ndiff --git ")[1:]


def path_of(piece: bytes) -> str:
    """Returns the path of the file that a piece changes.

    Both halves of the piece's first line name the same file, since renames are not looked for.
    """
    names = piece[:20_000].partition(b"\n")[0]
    name = names[len(names) // 2 + 1 :]
    if re.fullmatch(rb'"([^\\]|\\[abtnvfr"\\]|\\[0-3][0-7]{2})*"', name):  # Git quotes as C does.
        name = codecs.escape_decode(name[1:-1])[0]
    return name.decode(errors="replace").removeprefix("b/")


def files_of(patch: bytes) -> list[PatchedFile]:
    """Returns the files that a patch changes. A file that has become a link has two pieces, and counts once."""
    files: dict[str, PatchedFile] = {}
    for piece in pieces_of(patch):
        head, _, body = piece.partition(b"\n@@")
        path = path_of(piece)
        so_far = files.get(path) or PatchedFile(path, 0, 0, is_binary=b"\nGIT binary patch" in head)
        files[path] = so_far._replace(
            added=so_far.added + body.count(b"\n+"), removed=so_far.removed + body.count(b"\n-")
        )
    return list(files.values())
