"""A running guest's RAM.

It is a file, so that hopd can copy it without QEMU's help. That file is on a tmpfs of the VM's own, because Linux
would write a file on disk back twice a minute for as long as the guest kept changing it.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from hopd.drivers.protocol import DriverError
from hopd.drivers.qemu.folder import MEMORY, delete_devices, delete_saved_memory
from hopd.drivers.qemu.ram_copy import RamCopy, copy_spans, data_spans
from hopd.files import sync

RAM_PATH = "/ram/memory"
"""The RAM file's path inside QEMU's sandbox."""
_RESERVATION_STEP = 32 << 20


class Ram:
    def __init__(self, folder: Path, pid: int, size: int) -> None:
        self._folder = folder
        self._pid = pid
        self._size = size

    @contextmanager
    def _open(self, mode: int = os.O_RDONLY) -> Iterator[int]:
        """Follows no link inside the sandbox, where a subverted QEMU could point one at a file of the host."""
        with ExitStack() as stack:
            stack.callback(os.close, descriptor := os.open(f"/proc/{self._pid}/root", os.O_PATH))
            for name, flags in zip(RAM_PATH.split("/")[1:], (os.O_PATH, mode | os.O_NONBLOCK), strict=True):
                stack.callback(os.close, descriptor := os.open(name, flags | os.O_NOFOLLOW, dir_fd=descriptor))
            if not stat.S_ISREG((found := os.fstat(descriptor)).st_mode) or found.st_size != self._size:
                raise DriverError("the VM's memory is not where QEMU was told to keep it", "restart the box")
            yield descriptor

    def load(self) -> None:
        """Fills the RAM from the folder's saved memory. The guest must not have run yet."""
        with open(self._folder / MEMORY, "rb") as saved, self._open(os.O_WRONLY) as ram:
            copy_spans(saved.fileno(), ram, data_spans(saved.fileno()))

    @contextmanager
    def copying_to(self, folder: Path) -> Iterator[RamCopy]:
        with self._open() as ram, open(folder / MEMORY, "x+b") as saved:
            with closing(RamCopy(ram, saved.fileno(), self._size)) as copy:
                yield copy

    def save(self) -> None:
        """Saves the RAM durably in the VM's own folder. The guest must be stopped."""
        delete_saved_memory(self._folder)
        with self.copying_to(self._folder) as copy:
            copy.start()
        sync(self._folder / MEMORY)

    def drop_saved(self) -> None:
        """Deletes the saved state. Call this before the guest resumes, which makes that state stale."""
        delete_saved_memory(self._folder)

    def reserve_disk(self) -> None:
        """Reserves as much disk space as `save` would need now, so that a box can be suspended when the disk is full.

        Allocating blocks writes nothing to them. Whatever the disk cannot give is asked for again at the next call.
        """
        with suppress(OSError, DriverError), self._open() as ram, open(self._folder / MEMORY, "ab") as room:
            wanted = -(-os.fstat(ram).st_blocks * 512 // _RESERVATION_STEP) * _RESERVATION_STEP
            if wanted < room.tell():
                room.truncate(wanted)
            elif wanted > room.tell():
                os.posix_fallocate(room.fileno(), room.tell(), wanted - room.tell())


class RamOnDisk(Ram):
    """The RAM of a VM that an older release started and that still runs. It is the `memory` file in its folder."""

    @contextmanager
    def _open(self, mode: int = os.O_RDONLY) -> Iterator[int]:
        with open(self._folder / MEMORY, "rb") as file:
            yield file.fileno()

    def save(self) -> None:
        sync(self._folder / MEMORY)

    def drop_saved(self) -> None:
        delete_devices(self._folder)

    def reserve_disk(self) -> None:
        pass
