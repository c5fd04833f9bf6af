"""A running guest's RAM.

The RAM is a file, so that hopd can copy it without QEMU's help. That file is on a tmpfs of the VM's own, because Linux
would write a file on disk back twice a minute for as long as the guest kept changing it.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from hopd.drivers.protocol import DriverError
from hopd.drivers.qemu.changed_pages import apply_changes
from hopd.drivers.qemu.folder import CHANGES, MEMORY, delete_saved_memory
from hopd.drivers.qemu.monitor import Monitor
from hopd.drivers.qemu.ram_copy import RamCopy, SparseFile, copy_spans, data_spans
from hopd.system.files import sync

RAM_PATH = "/ram/memory"
"""The RAM file's path, as the confined QEMU sees it."""
_RESERVATION_STEP = 32 << 20


def misplaced_memory_error() -> DriverError:
    return DriverError("the VM's memory is not where QEMU was told to keep it", "restart the box")


def reserve(path: Path, size: int) -> None:
    """Grows or shrinks a file so that it holds `size` bytes of disk space, rounded up to a whole step.

    The blocks are only allocated. Nothing is written to them.
    """
    steps = (size + _RESERVATION_STEP - 1) // _RESERVATION_STEP
    wanted = steps * _RESERVATION_STEP
    with open(path, "ab") as room:
        if wanted < room.tell():
            room.truncate(wanted)
        elif wanted > room.tell():
            os.posix_fallocate(room.fileno(), room.tell(), wanted - room.tell())


class Ram:
    """The RAM of a VM that shares none of it. `pid` is the VM's QEMU, and `size` is in bytes."""

    def __init__(self, folder: Path, pid: int, size: int) -> None:
        self._folder = folder
        self._pid = pid
        self._size = size

    @contextmanager
    def _open_qemu_file(self, path: str, mode: int) -> Iterator[int]:
        """Yields a descriptor of a regular file that the confined QEMU sees at `path`, which is /FOLDER/NAME.

        No symlink is followed, since a subverted QEMU could point one at a file of the host.
        """
        _, folder_name, file_name = path.split("/")
        with ExitStack() as stack:
            root = os.open(f"/proc/{self._pid}/root", os.O_PATH)
            stack.callback(os.close, root)
            parent = os.open(folder_name, os.O_PATH | os.O_NOFOLLOW, dir_fd=root)
            stack.callback(os.close, parent)
            descriptor = os.open(file_name, mode | os.O_NONBLOCK | os.O_NOFOLLOW, dir_fd=parent)
            stack.callback(os.close, descriptor)
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise misplaced_memory_error()
            yield descriptor

    @contextmanager
    def _open(self, mode: int = os.O_RDONLY) -> Iterator[int]:
        with self._open_qemu_file(RAM_PATH, mode) as ram:
            if os.fstat(ram).st_size != self._size:
                raise misplaced_memory_error()
            yield ram

    def load(self) -> None:
        """Fills the RAM from the folder's saved memory. The guest must not have run yet.

        Raises ValueError if the saved memory is damaged.
        """
        with open(self._folder / MEMORY, "rb") as saved, self._open(os.O_WRONLY) as ram:
            copy_spans(saved.fileno(), ram, data_spans(saved.fileno()))
            changes = self._folder / CHANGES
            if changes.exists():
                apply_changes(changes, ram, self._size)

    async def save_devices(self, monitor: Monitor) -> bytes:
        """Returns all of a stopped guest's state except its RAM and its disk."""
        return await monitor.save_devices()

    @contextmanager
    def copying_to(self, folder: Path) -> Iterator[RamCopy]:
        """Makes a new memory file in the folder, and yields a `RamCopy` that can fill it."""
        with self._open() as ram, open(folder / MEMORY, "x+b") as saved:
            with closing(RamCopy(SparseFile(ram, self._size), saved.fileno(), self._size)) as copy:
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

        Whatever the disk cannot give is asked for again at the next call.
        """
        with suppress(OSError, DriverError), self._open() as ram:
            reserve(self._folder / MEMORY, os.fstat(ram).st_blocks * 512)
