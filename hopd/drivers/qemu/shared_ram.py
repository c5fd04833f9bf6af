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
from hopd.drivers.qemu.ram import Ram, misplaced, reserve
from hopd.drivers.qemu.ram_copy import RamCopy, Span, copy_spans, data_spans, pieces_of
from hopd.system.files import sync
from hopd.system.linux import seal, sealable_memfd

_SHARE_FROM = 512 << 20
_MEMFD_NAME = "hopd-saved-memory"
_DEVICES_PATH = "/ram/devices"
# The top byte of an entry of /proc/PID/pagemap, to b"1" if its page is the process's own.
_PRESENT, _SWAPPED, _OF_A_FILE = 0x80, 0x40, 0x20
_IS_PRIVATE = bytes(b"01"[bool(top & (_PRESENT | _SWAPPED)) and not top & _OF_A_FILE] for top in range(256))


class Origin:
    """One saved memory. It lasts as long as a machine that was restored from it refers to it."""

    def __init__(self) -> None:
        self.has_copies = False
        self.memfd: int | None = None
        self._lock = anyio.Lock()

    async def sealed(self, memory: Path) -> int:
        async with self._lock:
            if self.memfd is None:
                self.memfd = await run_sync(_sealed_copy, memory)
                weakref.finalize(self, os.close, self.memfd)
            return self.memfd


class Origins:
    def __init__(self) -> None:
        self._known: weakref.WeakValueDictionary[tuple[int, ...], Origin] = weakref.WeakValueDictionary()

    def of(self, folder: Path) -> Origin | None:
        """The origin of a box that is about to be restored, or None if its memory is not worth sharing."""
        found = (folder / MEMORY).stat()
        if found.st_blocks * 512 < _SHARE_FROM or (folder / CHANGES).exists():
            return None
        key = (found.st_dev, found.st_ino, found.st_mtime_ns)
        # Two of the links are the snapshot's and this box's.
        has_copies = key in self._known or found.st_nlink > 2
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
    pagemap: int
    address: int
    size: int

    def spans(self) -> list[Span]:
        page = mmap.PAGESIZE
        entries = os.pread(self.pagemap, self.size // page * 8, self.address // page * 8)
        if len(entries) != self.size // page * 8:
            raise OSError(errno.EIO, "the VM's memory has gone")
        return [(it.start() * page, it.end() * page) for it in re.finditer(b"1+", entries[7::8].translate(_IS_PRIVATE))]

    def read_into(self, buffer: bytearray, start: int) -> int:
        if os.preadv(self.memory, [buffer], self.address + start) != len(buffer):
            raise OSError(errno.EIO, "the VM's memory has gone")
        return len(buffer)

    def copy(self, target: int, spans: Iterable[Span]) -> None:
        for start, end in pieces_of(spans):
            self.read_into(data := bytearray(end - start), start)
            write_at(target, data, start)


@contextmanager
def private_pages(pid: int, size: int) -> Iterator[PrivatePages]:
    """Raises PermissionError on a host that lets no process read another's memory."""
    process = Path(f"/proc/{pid}")
    with open(process / "mem", "rb", 0) as memory, open(process / "pagemap", "rb", 0) as pagemap:
        mapping = rf"^(\w+)-\w+ rw-p 0+ .* /memfd:{_MEMFD_NAME}"
        if not (found := re.search(mapping.encode(), (process / "maps").read_bytes(), re.MULTILINE)):
            raise misplaced()
        yield PrivatePages(memory.fileno(), pagemap.fileno(), int(found[1], 16), size)


class SharedRam(Ram):
    """The folder's `memory` stays what the VM was restored from, so that a suspend has only the changes to write."""

    def load(self) -> None:
        """There is nothing to fill. This finds out, before the guest runs, whether it could be saved again."""
        with private_pages(self._pid, self._size):
            pass

    async def save_devices(self, monitor: Monitor) -> bytes:
        def read() -> bytes:
            with self._open_in_sandbox(_DEVICES_PATH, os.O_RDONLY) as file:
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
        """QEMU's own pages are counted too, since telling them from the guest's would take a scan each time."""
        with suppress(OSError):
            status = Path(f"/proc/{self._pid}/status").read_bytes()
            kibibytes = re.findall(rb"^(?:RssAnon|VmSwap):\s+(\d+)", status, re.MULTILINE)
            reserve(self._folder / CHANGES, sum(map(int, kibibytes)) * 1024)
