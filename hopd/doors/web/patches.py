"""A saved diff, file by file, with numbered lines. A page gets its first lines, and asks for the others."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Literal, NamedTuple

from hopd.core.errors import NotFoundError
from hopd.fleet.saves.patch_files import path_of, pieces_of

_LINES_AT_ONCE = 600
_FILES_OPEN = 20
MOST_FILES = 1000
_LONGEST_LINE = 1000
_KINDS = {"+": "added", "-": "removed", " ": "same", "@": "place"}
_HUNK = re.compile(r"@@ -(\d{1,10})\S* \+(\d{1,10})")
_BLOBS = re.compile(rb"\nindex ([0-9a-f]{7})[0-9a-f]*\.\.([0-9a-f]{7})")
_MODE = re.compile(rb"\nnew mode (\d{1,6})")


@dataclass(frozen=True)
class FileDiff:
    """One file's part of a patch."""

    path: str
    body: bytes = b""
    """The hunks, each line of them after a newline."""
    fate: Literal["new file", "deleted file", ""] = ""
    is_binary: bool = False
    new_mode: str = ""
    old_blob: bytes = b""
    new_blob: bytes = b""
    renamed_from: str = ""
    remark: str = ""

    @property
    def note(self) -> str:
        """What else happened to the file, such as "new file" or "binary"."""
        notes = [
            self.fate,
            self.renamed_from and f"renamed from {self.renamed_from}",
            self.new_mode and f"new mode {self.new_mode}",
            "binary" if self.is_binary else "",
            self.remark,
        ]
        return ", ".join(filter(None, notes))


def files_in(patch: bytes) -> list[FileDiff]:
    return [_file_of(piece) for piece in pieces_of(patch)]


def _file_of(piece: bytes) -> FileDiff:
    head, marker, rest = piece.partition(b"\n@@")
    head, is_binary, _ = head.partition(b"\nGIT binary")
    blobs = _BLOBS.search(head)
    mode = _MODE.search(head)
    return FileDiff(
        path=path_of(piece)[:_LONGEST_LINE],
        body=(marker + rest).rstrip(b"\n"),
        fate="new file" if b"\nnew file" in head else "deleted file" if b"\ndeleted file" in head else "",
        is_binary=bool(is_binary),
        new_mode=mode[1].decode() if mode else "",
        old_blob=blobs[1] if blobs else b"",
        new_blob=blobs[2] if blobs else b"",
    )


class Line(NamedTuple):
    kind: str
    """One of "added", "removed" and "same", or "place" for a hunk's header or any other line that is not the file's."""
    number: int | None
    """The line's number in the new file or, for a removed line, in the old one."""
    text: str


@dataclass
class FileChange:
    """A file as a page shows it, with some of its lines."""

    path: str
    added: int
    removed: int
    note: str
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


def _change(file: FileDiff, start: int, count: int) -> FileChange:
    return FileChange(
        path=file.path,
        added=file.body.count(b"\n+"),
        removed=file.body.count(b"\n-"),
        note=file.note,
        length=file.body.count(b"\n"),
        lines=list(islice(_lines(file.body), start, start + count)),
        next=start + count,
    )


def first_lines_of(files: list[FileDiff]) -> list[FileChange]:
    """Returns as many of the files as a page lists. Only the first few come with any of their lines."""
    changes: list[FileChange] = []
    room = _LINES_AT_ONCE
    for file in files[:MOST_FILES]:
        change = _change(file, 0, room if len(changes) < _FILES_OPEN else 0)
        changes.append(change)
        room -= len(change.lines)
    return changes


def more_lines_of(files: list[FileDiff], number: int, path: str, start: int) -> FileChange:
    """Returns one file's lines from `start` on. `number` counts from 0, and `path` guards against a stale one."""
    if not 0 <= number < len(files) or path not in ("", files[number].path):
        raise NotFoundError("that file is not among the changes")
    return _change(files[number], start, _LINES_AT_ONCE)
