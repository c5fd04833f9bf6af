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
    """Returns the path of the file that a piece changes, as text to show."""
    return _unquoted(_name_in(piece)).decode(errors="replace").removeprefix("b/")


def _name_in(piece: bytes) -> bytes:
    """Returns the name of a piece's file as git wrote it: after b/, and perhaps in quotes.

    Both halves of the piece's first line name the same file, since renames are not looked for.
    """
    names = piece[:40_000].partition(b"\n")[0]
    return names[len(names) // 2 + 1 :]


def _unquoted(name: bytes) -> bytes:
    if re.fullmatch(rb'"([^\\]|\\[abtnvfr"\\]|\\[0-3][0-7]{2})*"', name):  # Git quotes as C does.
        return codecs.escape_decode(name[1:-1])[0]
    return name


def listing_of(patch: bytes) -> str:
    """Returns the paths that a patch changes, one on each line, for a program to read.

    A path that no line of UTF-8 can hold stays quoted as git quotes it. So does one that would pass for a quoted path.
    """
    lines = []
    for name in dict.fromkeys(map(_name_in, pieces_of(patch))):
        exact = _unquoted(name).removeprefix(b"b/")
        path = exact.decode(errors="replace")
        if path.encode() != exact or path.startswith('"') or "\n" in path or "\r" in path:
            path = name.replace(b"b/", b"", 1).decode(errors="replace")
        lines.append(f"{path}\n")
    return "".join(lines)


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
