"""The `changes` file: runs of pages that are written over a saved memory when it is loaded.

Each run is its start and end (8 bytes each, big-endian), and then its bytes. An empty run ends the file. A sparse
file would not do, since a page of zeros may be a change, and file systems and copying tools turn those into holes.
"""

import os
import struct
from pathlib import Path

from hopd.drivers.qemu.ram_copy import Pages, pieces_of

_RUN = struct.Struct("!QQ")


def write_changes(path: Path, pages: Pages) -> None:
    with open(path, "xb") as file:
        for start, end in pieces_of(pages.spans()):
            data = bytearray(end - start)
            pages.read_into(data, start)
            file.writelines((_RUN.pack(start, end), data))
        file.write(_RUN.pack(0, 0))


def apply_changes(path: Path, ram: int, size: int) -> None:
    """Writes the changes in `path` to `ram`, the descriptor of a file of `size` bytes.

    Raises ValueError if the changes file is damaged.
    """
    with open(path, "rb") as file:
        while len(header := file.read(_RUN.size)) == _RUN.size:
            start, end = _RUN.unpack(header)
            if (start, end) == (0, 0):
                return
            if not start < end <= size:
                break
            write_at(ram, file.read(end - start), start)
    raise ValueError(f"{path.name} is cut short or out of order")


def write_at(file: int, data: bytes | bytearray, start: int) -> None:
    """Writes all of `data` at the offset `start`, however many system calls that takes."""
    rest = memoryview(data)
    while rest:
        written = os.pwrite(file, rest, start)
        start += written
        rest = rest[written:]
