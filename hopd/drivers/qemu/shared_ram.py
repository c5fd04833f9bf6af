"""RAM that copies of one saved memory share, page by page, until they write to it.

The saved memory is put in a memfd, which each QEMU maps privately. It is sealed, because QEMU 7.2 opens the file for
writing and punches a hole wherever its guest frees a page. So a VM that shares can neither harm the others, nor give
freed pages back to the host. That is why a small memory, or one with a single copy, is not shared.
"""

import errno
import mmap
import os
import re
import weakref
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import anyio
from anyio.to_thread import run_sync

from hopd.drivers.qemu.changed_pages import write_at, write_changes
from hopd.drivers.qemu.folder import CHANGES, MEMORY, delete_devices
from hopd.drivers.qemu.monitor import MAX_STATE_SIZE, Monitor
from hopd.drivers.qemu.ram import Ram, misplaced_memory_error, reserve
from hopd.drivers.qemu.ram_copy import RamCopy, Span, copy_spans, data_spans, pieces_of
from hopd.system.files import sync
from hopd.system.linux import seal, sealable_memfd

_SHARE_FROM = 512 << 20
_MEMFD_NAME = "hopd-saved-memory"
_DEVICES_PATH = "/ram/devices"
# These flags are in the top byte of a page's entry in /proc/PID/pagemap.
_PRESENT = 0x80
_SWAPPED = 0x40
_OF_A_FILE = 0x20


def _is_private(flags: int) -> bool:
    """Returns whether a page with these flags is the process's own, rather than the mapped file's."""
    return bool(flags & (_PRESENT | _SWAPPED)) and not flags & _OF_A_FILE


# This table is for bytes.translate. It turns an entry's top byte into b"1" if the page is private, and else into b"0".
_PRIVATE_MARKS = b"".join(b"1" if _is_private(flags) else b"0" for flags in range(256))


class Origin:
    """One saved memory. It lasts as long as a machine that was restored from it refers to it."""

    def __init__(self) -> None:
        self.has_copies = False
        """Whether more than one box has this memory, so that sharing it pays."""
        self.memfd: int | None = None
        self._lock = anyio.Lock()

    async def sealed(self, memory: Path) -> int:
        """Returns a sealed memfd that holds this memory. The first call fills it from the file `memory`."""
        async with self._lock:
            if self.memfd is None:
                self.memfd = await run_sync(_sealed_copy, memory)
                weakref.finalize(self, os.close, self.memfd)
            return self.memfd


class Origins:
    """The origins that are in use, each found by the identity of its memory file."""

    def __init__(self) -> None:
        self._known: weakref.WeakValueDictionary[tuple[int, ...], Origin] = weakref.WeakValueDictionary()

    def of(self, folder: Path) -> Origin | None:
        """Returns the origin of a box that is about to be restored, or None if its memory is not worth sharing."""
        memory_stat = (folder / MEMORY).stat()
        if memory_stat.st_blocks * 512 < _SHARE_FROM or (folder / CHANGES).exists():
            return None
        key = (memory_stat.st_dev, memory_stat.st_ino, memory_stat.st_mtime_ns)
        # Two of the file's hard links are the snapshot's and this box's.
        has_copies = key in self._known or memory_stat.st_nlink > 2
        origin = self._known.setdefault(key, Origin())
        origin.has_copies = has_copies
        return origin


def _sealed_copy(memory: Path) -> int:
    memfd = sealable_memfd(_MEMFD_NAME)
    try:
        with open(memory, "rb") as saved:
            os.ftruncate(memfd, os.fstat(saved.fileno()).st_size)
            copy_spans(saved.fileno(), memfd, data_spans(saved.fileno()))
        seal(memfd)
    except OSError:
        os.close(memfd)
        raise
    return memfd


@dataclass
class PrivatePages:
    """The pages that a process has written in its private mapping of a file."""

    memory: int
    """The descriptor of the process's /proc/PID/mem."""
    pagemap: int
    """The descriptor of the process's /proc/PID/pagemap, which has 8 bytes for each page."""
    address: int
    """Where the mapping starts in the process's address space."""
    size: int

    def spans(self) -> list[Span]:
        page = mmap.PAGESIZE
        length = self.size // page * 8
        entries = os.pread(self.pagemap, length, self.address // page * 8)
        if len(entries) != length:
            raise OSError(errno.EIO, "the VM's memory has gone")
        top_bytes = entries[7::8]
        marks = top_bytes.translate(_PRIVATE_MARKS)
        return [(run.start() * page, run.end() * page) for run in re.finditer(b"1+", marks)]

    def read_into(self, buffer: bytearray, start: int) -> int:
        if os.preadv(self.memory, [buffer], self.address + start) != len(buffer):
            raise OSError(errno.EIO, "the VM's memory has gone")
        return len(buffer)

    def copy(self, target: int, spans: Iterable[Span]) -> None:
        for start, end in pieces_of(spans):
            data = bytearray(end - start)
            self.read_into(data, start)
            write_at(target, data, start)


@contextmanager
def private_pages(pid: int, size: int) -> Iterator[PrivatePages]:
    """Yields the pages that a QEMU has written over the saved memory that it shares.

    Raises PermissionError on a host that lets no process read another's memory.
    """
    process = Path(f"/proc/{pid}")
    with open(process / "mem", "rb", 0) as memory, open(process / "pagemap", "rb", 0) as pagemap:
        pattern = rf"^(\w+)-\w+ rw-p 0+ .* /memfd:{_MEMFD_NAME}"
        mapping = re.search(pattern.encode(), (process / "maps").read_bytes(), re.MULTILINE)
        if not mapping:
            raise misplaced_memory_error()
        address = int(mapping[1], 16)
        yield PrivatePages(memory.fileno(), pagemap.fileno(), address, size)


class SharedRam(Ram):
    """The RAM of a VM that shares a saved memory with other copies.

    The folder's `memory` stays what the VM was restored from, so that a suspend has only the changes to write.
    """

    def load(self) -> None:
        """Checks, before the guest runs, that its RAM could be saved again. A shared RAM needs no filling."""
        with private_pages(self._pid, self._size):
            pass

    async def save_devices(self, monitor: Monitor) -> bytes:
        def read() -> bytes:
            with self._open_qemu_file(_DEVICES_PATH, os.O_RDONLY) as file:
                return os.read(file, MAX_STATE_SIZE)

        await monitor.dump_devices(_DEVICES_PATH)
        return await run_sync(read)

    @contextmanager
    def copying_to(self, folder: Path) -> Iterator[RamCopy]:
        with private_pages(self._pid, self._size) as pages, open(folder / MEMORY, "x+b") as saved:
            with open(self._folder / MEMORY, "rb") as origin:
                copy = RamCopy(pages, saved.fileno(), self._size, beneath=origin.fileno())
                with closing(copy):
                    yield copy

    def save(self) -> None:
        self.drop_saved()
        with private_pages(self._pid, self._size) as pages:
            write_changes(self._folder / CHANGES, pages)
        for name in (CHANGES, MEMORY):  # A fork's memory is not made durable when it is copied.
            sync(self._folder / name)

    def drop_saved(self) -> None:
        delete_devices(self._folder)
        (self._folder / CHANGES).unlink(missing_ok=True)

    def reserve_disk(self) -> None:
        """Reserves as much disk space as the changes file would need now.

        QEMU's own pages are counted too, since telling them from the guest's would take a scan each time.
        """
        with suppress(OSError):
            status = Path(f"/proc/{self._pid}/status").read_bytes()
            kibibytes = re.findall(rb"^(?:RssAnon|VmSwap):\s+(\d+)", status, re.MULTILINE)
            reserve(self._folder / CHANGES, sum(map(int, kibibytes)) * 1024)
