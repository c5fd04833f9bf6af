"""Copies a guest's RAM so that the guest has to stand still only briefly."""

import errno
import mmap
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

Span = tuple[int, int]
"""A range of bytes: the offset of its start, and the offset just past its end."""
_PIECE = 256 * 1024
_THREADS = min(8, os.cpu_count() or 1)


def data_spans(file: int) -> Iterator[Span]:
    """Yields the spans of a file that hold data. It skips the holes, which are most of an idle guest's RAM."""
    end = 0
    while True:
        try:
            start = os.lseek(file, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        # A running guest may have freed the page since it was found.
        end = max(start + mmap.PAGESIZE, os.lseek(file, start, os.SEEK_HOLE))
        yield start, end


def _outside(spans: Iterable[Span], known: list[Span]) -> Iterator[Span]:
    """Yields the parts of `spans` that are in none of `known`. Both must be sorted."""
    index = 0
    for start, end in spans:
        while start < end:
            while index < len(known) and known[index][1] <= start:
                index += 1
            next_start, next_end = known[index] if index < len(known) else (end, end)
            if start < next_start:
                yield start, min(end, next_start)
            start = next_end


def copy_spans(source: int, target: int, spans: Iterable[Span]) -> None:
    for start, end in spans:
        os.lseek(target, start, os.SEEK_SET)
        while start < end:
            sent = os.sendfile(target, source, start, end - start)
            if not sent:
                raise OSError(errno.EIO, "the VM's memory has become shorter")
            start += sent


def pieces_of(spans: Iterable[Span]) -> list[Span]:
    """Cuts the spans into pieces of at most _PIECE bytes."""
    return [(offset, min(end, offset + _PIECE)) for start, end in spans for offset in range(start, end, _PIECE)]


class Pages(Protocol):
    """The pages of a running guest that may differ from what a new copy holds."""

    def spans(self) -> list[Span]: ...

    def read_into(self, buffer: bytearray, start: int) -> int: ...

    def copy(self, target: int, spans: Iterable[Span]) -> None: ...


@dataclass
class SparseFile:
    """The `Pages` of a RAM that is a file, which are all of its pages outside the holes."""

    file: int
    size: int

    def spans(self) -> list[Span]:
        return [(start, min(end, self.size)) for start, end in data_spans(self.file) if start < self.size]

    def read_into(self, buffer: bytearray, start: int) -> int:
        return os.preadv(self.file, [buffer], start)

    def copy(self, target: int, spans: Iterable[Span]) -> None:
        copy_spans(self.file, target, spans)


class RamCopy:
    """Copies a guest's RAM to a file, in two steps.

    First `start` copies everything while the guest runs. Once the guest is stopped, `catch_up` writes what differs.

    Differences are found by comparing, which is some ten times quicker than copying. QEMU does not give out its own
    record of changed pages, and Linux's (soft-dirty bits) is missing from some kernels and is lost by swapping.
    """

    def __init__(self, ram: Pages, target: int, size: int, beneath: int | None = None) -> None:
        """`beneath` is a file that has the rest of the RAM, if that is not zeros."""
        os.ftruncate(target, size)
        self._ram = ram
        self._target = target
        self._beneath = beneath
        self._copied: list[Span] = []
        # Only our own file is mapped: QEMU could shorten the other, and a read of that mapping would kill the daemon.
        self._mapping = mmap.mmap(target, size, access=mmap.ACCESS_READ)

    def close(self) -> None:
        self._mapping.close()

    def start(self) -> None:
        if self._beneath is not None:
            copy_spans(self._beneath, self._target, data_spans(self._beneath))
        self._copied = self._ram.spans()
        self._ram.copy(self._target, self._copied)

    def catch_up(self) -> None:
        """Copies the pages that have changed or appeared since they were last copied.

        If the guest is stopped, this makes the copy exact. If it still runs, this leaves less to do once it is stopped.
        """
        pieces = pieces_of(self._copied)
        with ThreadPoolExecutor(_THREADS) as pool:
            shares = pool.map(self._changed, (pieces[first::_THREADS] for first in range(_THREADS)))
            changed = [piece for share in shares for piece in share]
        added = list(_outside(self._ram.spans(), self._copied))
        self._ram.copy(self._target, [*changed, *added])
        self._copied = sorted([*self._copied, *added])

    def _changed(self, pieces: list[Span]) -> list[Span]:
        """Returns the pieces in which the RAM differs from the copy."""
        changed = []
        buffer = bytearray(_PIECE)
        with memoryview(self._mapping) as copy:
            for start, end in pieces:
                current = buffer if end - start == _PIECE else bytearray(end - start)
                bytes_read = self._ram.read_into(current, start)
                if bytes_read != len(current) or current != copy[start:end]:
                    changed.append((start, end))
        return changed
