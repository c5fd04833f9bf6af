"""A saved diff, file by file, with numbered lines. A page gets its first lines, and asks for the others."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from hopd.core.errors import NotFoundError
from hopd.fleet.saves.patch_files import path_of, pieces_of

_LINES_AT_ONCE, _FILES_OPEN, _MOST_FILES = 600, 20, 1000
_LONGEST_LINE = 1000
_KINDS = {"+": "added", "-": "removed", " ": "same", "@": "place"}
_HUNK = re.compile(r"@@ -(\d{1,10})\S* \+(\d{1,10})")


class Line(NamedTuple):
    kind: str
    number: int | None
    """In the new file, or for a removed line in the old."""
    text: str


@dataclass
class FileChange:
    path: str
    added: int
    removed: int
    note: str
    length: int
    lines: list[Line]
    next: int
    """Where the lines that are not given start."""


def _lines(body: bytes) -> Iterator[Line]:
    old = new = 0
    for found in re.finditer(rb"\n([^\n]+)", body):
        text = found[1][: 4 * _LONGEST_LINE].decode(errors="replace").removesuffix("\r")
        kind = _KINDS.get(text[:1], "place")
        if hunk := _HUNK.match(text):
            old, new = int(hunk[1]), int(hunk[2])
        number = None if kind == "place" else old if kind == "removed" else new
        yield Line(kind, number, text[:_LONGEST_LINE] + " …" * (len(text) > _LONGEST_LINE))
        old, new = old + (kind in ("removed", "same")), new + (kind in ("added", "same"))


def _change(piece: bytes, start: int, count: int) -> FileChange:
    head, marker, rest = piece.partition(b"\n@@")
    body, notes = marker + rest, re.findall(rb"\n(new file|deleted file|new mode \d+|GIT binary)", head)
    note, length = b", ".join(notes[:3]).decode().replace("GIT ", ""), body.rstrip(b"\n").count(b"\n")
    lines = list(islice(_lines(body), start, start + count))
    return FileChange(
        path_of(piece)[:_LONGEST_LINE], body.count(b"\n+"), body.count(b"\n-"), note, length, lines, start + count
    )


def split_patch(patch: bytes) -> tuple[list[FileChange], int]:
    """Also returns how many files were left out."""
    pieces, files, room = pieces_of(patch), list[FileChange](), _LINES_AT_ONCE
    for piece in pieces[:_MOST_FILES]:
        files.append(_change(piece, 0, room if len(files) < _FILES_OPEN else 0))
        room -= len(files[-1].lines)
    return files, len(pieces) - len(files)


def file_in(patch: bytes, number: int, start: int) -> FileChange:
    """`number` counts the patch's files from 0."""
    for piece in pieces_of(patch)[number : number + 1]:
        return _change(piece, start, _LINES_AT_ONCE)
    raise NotFoundError("that file is not among the changes")
