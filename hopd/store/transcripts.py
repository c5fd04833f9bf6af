"""A run's output on disk: lines, numbered from 0, of which the newest are kept up to a cap.

    000000000000.jsonl   a segment, named for the number of its first line
    mark                 how far the segments are complete, and how much of the box's output that covers

Lines are only ever appended, and room is made by deleting the oldest segment. The mark is written after the lines, so
a daemon killed between the two drops the extra lines and is sent them again.
"""

import os
import struct
from bisect import bisect_right
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from hopd.system.files import make_folder, sync

_SEGMENTS_PER_CAP = 16
_MARK = struct.Struct("!QQQQ?")


class _Mark(NamedTuple):
    next: int = 0
    """The number that the next line will get."""
    segment: int = 0
    """The newest segment, given by the number of its first line."""
    segment_size: int = 0
    """The number of bytes of that segment that are complete."""
    offset: int = 0
    """The offset in the box's output to go on from."""
    mid_line: bool = False
    """Whether that offset is inside a line that was cut short."""


@dataclass(frozen=True)
class Page:
    first: int
    """The number of the first line in `lines`."""
    lines: list[str]
    next: int
    """The number of the line to read from next."""
    truncated: bool
    """Whether the run's first lines have been deleted to make room."""


def _segment_path(folder: Path, first: int) -> Path:
    return folder / f"{first:012}.jsonl"


def _segments(folder: Path) -> list[int]:
    """Returns the number of each segment's first line, in order."""
    return sorted(int(path.stem) for path in folder.glob("*.jsonl"))


def _read_mark(folder: Path) -> _Mark:
    try:
        return _Mark(*_MARK.unpack((folder / "mark").read_bytes()))
    except (FileNotFoundError, struct.error):
        return _Mark()


def count_lines(folder: Path) -> int:
    return _read_mark(folder).next


def last_written(folder: Path) -> int:
    """Returns when the transcript was last written, in nanoseconds since 1970, or 0 if it never was."""
    try:
        return (folder / "mark").stat().st_mtime_ns
    except FileNotFoundError:
        return 0


def read_page(folder: Path, start: int = 0) -> Page:
    """Returns the lines from number `start` onwards, as far as they are still kept."""
    mark = _read_mark(folder)
    segments = [first for first in _segments(folder) if first < mark.next]
    oldest_kept = segments[0] if segments else mark.next
    first = max(start, oldest_kept)
    lines: list[str] = []
    if first < mark.next:
        for segment in segments[bisect_right(segments, first) - 1 :]:
            segment_lines = _segment_path(folder, segment).read_bytes().decode(errors="replace").split("\n")[:-1]
            lines += segment_lines[max(0, first - segment) : mark.next - segment]
    next_line = first + len(lines) if lines else min(first, mark.next)
    return Page(first, lines, next_line, truncated=oldest_kept > 0)


class TranscriptWriter:
    def __init__(self, folder: Path, cap: int) -> None:
        """Opens a transcript of at most `cap` bytes, and drops any lines that were written after its mark."""
        make_folder(folder)
        self._folder = folder
        self._cap = cap
        self._mark = _read_mark(folder)
        self._sizes: dict[int, int] = {}
        for first in _segments(folder):
            path = _segment_path(folder, first)
            if first >= self._mark.next:
                path.unlink()
                continue
            if first == self._mark.segment and path.stat().st_size > self._mark.segment_size:
                os.truncate(path, self._mark.segment_size)
            self._sizes[first] = path.stat().st_size

    @property
    def position(self) -> tuple[int, bool]:
        """The offset in the box's output to go on from, and whether it is inside a line that was cut short."""
        return self._mark.offset, self._mark.mid_line

    def append(self, lines: bytes, offset: int, mid_line: bool = False) -> None:
        """Appends lines, and records the new position. The lines must be whole, and none longer than the cap."""
        next_line = self._mark.next
        segment = self._mark.segment
        segment_cap = self._cap // _SEGMENTS_PER_CAP
        start = 0
        while start < len(lines):
            room = max(0, segment_cap - self._sizes.get(segment, 0))
            end = lines.rfind(b"\n", start, start + room) + 1
            if not end:  # No whole line fits, so begin a new segment.
                segment = next_line
                end = lines.rfind(b"\n", start, start + segment_cap) + 1
            if not end:  # The line is longer than a segment, and gets one to itself.
                end = lines.index(b"\n", start) + 1
            with open(_segment_path(self._folder, segment), "ab") as file:
                file.write(lines[start:end])
            self._sizes[segment] = self._sizes.get(segment, 0) + end - start
            next_line += lines.count(b"\n", start, end)
            start = end

        self._mark = _Mark(next_line, segment, self._sizes.get(segment, 0), offset, mid_line)
        descriptor = os.open(self._folder / "mark", os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            os.pwrite(descriptor, _MARK.pack(*self._mark), 0)
        finally:
            os.close(descriptor)
        while len(self._sizes) > 1 and sum(self._sizes.values()) > self._cap:
            oldest = next(iter(self._sizes))
            _segment_path(self._folder, oldest).unlink()
            del self._sizes[oldest]


def sync_transcript(folder: Path) -> None:
    with suppress(FileNotFoundError):
        for path in (*folder.rglob("*"), folder, folder.parent):
            sync(path)
