"""A saved diff, file by file, with numbered lines. A page gets its first lines, and asks for the others."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from hopd.core.errors import NotFoundError
from hopd.fleet.saves.patch_files import path_of, pieces_of

_LINES_AT_ONCE = 600
_FILES_OPEN = 20
_MOST_FILES = 1000
_LONGEST_LINE = 1000
_KINDS = {"+": "added", "-": "removed", " ": "same", "@": "place"}
_HUNK = re.compile(r"@@ -(\d{1,10})\S* \+(\d{1,10})")


class Line(NamedTuple):
    kind: str
    """One of "added", "removed" and "same", or "place" for a hunk's header or any other line that is not the file's."""
    number: int | None
    """The line's number in the new file or, for a removed line, in the old one."""
    text: str


@dataclass
class FileChange:
    path: str
    added: int
    removed: int
    note: str
    """What else happened to the file, such as "new file" or "binary"."""
    length: int
    """How many lines the file's diff has in all."""
    lines: list[Line]
    next: int
    """Where in the file's diff the lines that follow `lines` start."""


def _lines(body: bytes) -> Iterator[Line]:
    old_number = new_number = 0
    for match in re.finditer(rb"\n([^\n]+)", body):
        text = match[1][: 4 * _LONGEST_LINE].decode(errors="replace").removesuffix("\r")
        kind = _KINDS.get(text[:1], "place")
        if hunk := _HUNK.match(text):
            old_number, new_number = int(hunk[1]), int(hunk[2])
        if len(text) > _LONGEST_LINE:
            text = text[:_LONGEST_LINE] + " …"
        if kind == "place":
            yield Line(kind, None, text)
        else:
            yield Line(kind, old_number if kind == "removed" else new_number, text)
        if kind in ("removed", "same"):
            old_number += 1
        if kind in ("added", "same"):
            new_number += 1


def _change(piece: bytes, start: int, count: int) -> FileChange:
    """Describes one file's piece of a patch, with `count` of its lines from `start` on."""
    head, marker, rest = piece.partition(b"\n@@")
    body = marker + rest
    notes = re.findall(rb"\n(new file|deleted file|new mode \d+|GIT binary)", head)
    return FileChange(
        path=path_of(piece)[:_LONGEST_LINE],
        added=body.count(b"\n+"),
        removed=body.count(b"\n-"),
        note=b", ".join(notes[:3]).decode().replace("GIT ", ""),
        length=body.rstrip(b"\n").count(b"\n"),
        lines=list(islice(_lines(body), start, start + count)),
        next=start + count,
    )


def split_patch(patch: bytes) -> tuple[list[FileChange], int]:
    """Returns the patch's files, and how many were left out. Only the first few come with any of their lines."""
    pieces = pieces_of(patch)
    files: list[FileChange] = []
    room = _LINES_AT_ONCE
    for piece in pieces[:_MOST_FILES]:
        file = _change(piece, 0, room if len(files) < _FILES_OPEN else 0)
        files.append(file)
        room -= len(file.lines)
    return files, len(pieces) - len(files)


def file_in(patch: bytes, number: int, start: int) -> FileChange:
    """Returns one file of the patch, with its lines from `start` on. `number` counts the files from 0."""
    pieces = pieces_of(patch)
    if not 0 <= number < len(pieces):
        raise NotFoundError("that file is not among the changes")
    return _change(pieces[number], start, _LINES_AT_ONCE)
