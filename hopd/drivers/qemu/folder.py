"""The files of a VM, or of a saved copy of one.

disk.qcow2       what the box has written
layer0.qcow2 ... what its ancestors had written, oldest first. These never change, and are hard links, so each
                 lasts exactly as long as something needs it.
memory           the guest's saved RAM, which never changes and may be a hard link. While the guest runs, a file of
                 this name only reserves disk space for it, unless the VM shares its RAM.
changes          what a VM that shared its RAM had written over `memory` when it was suspended; see changed_pages.py.
                 While that VM runs, a file of this name only reserves disk space for it.
shares-ram       exists if the VM that is running shares its RAM; see shared_ram.py
devices          a line that describes the hardware, and the rest of the saved state. It exists only while it and
                 `memory` can be restored.
hardware.json    the hardware of the VM that is running
initrd           made again at each boot
"""

import os
import shutil
import subprocess
from pathlib import Path

from hopd.drivers.protocol import DriverError
from hopd.drivers.qemu.hardware import Hardware
from hopd.system.confinement import chown_to_confined_user
from hopd.system.files import last_error_in, sync, write_atomically
from hopd.system.programs import find_program

DISK = "disk.qcow2"
MEMORY = "memory"
CHANGES = "changes"
SHARES_RAM = "shares-ram"
DEVICES = "devices"
HARDWARE = "hardware.json"
INITRD = "initrd"


def layers(folder: Path) -> list[Path]:
    """Returns the read-only layers below the box's own disk, oldest first."""
    return sorted(folder.glob("layer*.qcow2"), key=lambda path: int(path.stem.removeprefix("layer")))


def make_disk(path: Path, size: int) -> None:
    draft = path.with_suffix(".draft")
    _run("qemu-img", "create", "-qf", "qcow2", draft, str(size))
    chown_to_confined_user(draft)
    draft.rename(path)
    sync(path.parent)


def share_layers(source: Path, target: Path) -> None:
    for path in layers(source):
        os.link(path, target / path.name)


def share_memory(source: Path, target: Path) -> None:
    os.link(source / MEMORY, target / MEMORY)
    if (source / CHANGES).exists():
        os.link(source / CHANGES, target / CHANGES)
    shutil.copyfile(source / DEVICES, target / DEVICES)


def write_devices(folder: Path, hardware: Hardware, state: bytes) -> None:
    write_atomically(folder / DEVICES, hardware.encode() + b"\n" + state)


def read_devices(folder: Path) -> tuple[Hardware, bytes]:
    """Returns the saved hardware and the state of its devices. Raises ValueError if the file is damaged."""
    record, _, state = (folder / DEVICES).read_bytes().partition(b"\n")
    return Hardware.decode(record), state


def delete_devices(folder: Path) -> None:
    """Deletes the devices' saved state, so that the saved memory can no longer be restored.

    The deletion must be durable before the guest runs: old memory restored over a newer disk would corrupt that disk.
    """
    if (folder / DEVICES).exists():
        (folder / DEVICES).unlink()
        sync(folder)


def delete_saved_memory(folder: Path) -> None:
    delete_devices(folder)
    for name in (MEMORY, CHANGES):
        (folder / name).unlink(missing_ok=True)


def _run(program: str, *words: str | Path) -> None:
    done = subprocess.run([find_program(program), *words], capture_output=True)
    if done.returncode != 0:
        cause = last_error_in(done.stderr)
        raise DriverError(f"the box's files could not be written: {cause}", "free some space on the daemon's host")
