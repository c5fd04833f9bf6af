"""A box's files as a tar stream, with their holes, owners, whiteouts and extended attributes.

The sending node may be compromised. So tar is confined while it unpacks, and can write only to the box's folder.
Afterwards, each entry that a driver will open by name is checked to be of the expected type.
"""

import os
import re
import stat
import subprocess
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
from anyio.abc import Process

from box_guest.protocol.streams import Stream
from hopd.drivers.protocol import DriverError
from hopd.system.confinement import chown_to_confined_user, find_bubblewrap, system_files
from hopd.system.programs import find_program

_CONTAINER_DISK = "disk"
_VM_FILES = re.compile(r"disk\.qcow2|layer\d{1,4}\.qcow2|memory|changes|devices|initrd")
_COMMON_TAR_OPTIONS = ("--numeric-owner", "--xattrs", "--xattrs-include=*", "--file=-")
# Overlayfs keeps its marks in trusted.* attributes, which take SYS_ADMIN to set.
_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "MKNOD", "SETFCAP", "SYS_ADMIN")


@asynccontextmanager
async def _tar(argv: list[str], doing: str) -> AsyncIterator[Process]:
    """Runs tar during the block, and raises DriverError if it fails. `doing` is "read" or "written", for the error."""
    with tempfile.TemporaryFile() as errors:
        async with await anyio.open_process(argv, stderr=errors, env={}) as process:
            try:
                yield process
            except BaseException:
                with suppress(ProcessLookupError):
                    process.kill()
                raise
            await process.wait()
        if process.returncode != 0:
            errors.seek(0)
            stderr_text = errors.read(2000).decode(errors="replace")
            raise DriverError(f"the box's files could not be {doing}", "mend what tar says below", detail=stderr_text)


async def pack(folder: Path, stream: Stream) -> None:
    names = sorted(name for name in os.listdir(folder) if name == _CONTAINER_DISK or _VM_FILES.fullmatch(name))
    options = ("--create", "--sparse", "--format=posix", "--blocking-factor=128", "--warning=no-file-ignored")
    argv = [find_program("tar"), *options, *_COMMON_TAR_OPTIONS, f"--directory={folder}", *names]
    async with _tar(argv, "read") as tar:
        assert tar.stdout
        async for data in tar.stdout:
            await stream.write(data)


async def unpack(stream: Stream, folder: Path, check_disk: Callable[[], None]) -> None:
    """Unpacks the stream into the folder, durably. `check_disk` is called before each write, and may raise."""
    bubblewrap = [find_bubblewrap(), "--die-with-parent", *system_files(), "--bind", str(folder), "/box"]
    bubblewrap += ["--remount-ro", "/", "--remount-ro", "/dev", "--unshare-pid", "--unshare-net", "--cap-drop", "ALL"]
    if os.geteuid() == 0:
        for capability in _CAPABILITIES:
            bubblewrap += ["--cap-add", f"CAP_{capability}"]
    options = ("--extract", "--preserve-permissions", "--ignore-zeros", "--warning=no-timestamp", "--directory=/box")
    async with _tar([*bubblewrap, "--", find_program("tar"), *options, *_COMMON_TAR_OPTIONS], "written") as tar:
        assert tar.stdin
        with suppress(anyio.BrokenResourceError):  # tar's exit status reports the failure.
            while data := await stream.read():
                check_disk()
                await tar.stdin.send(data)
        await tar.stdin.aclose()
    _check_unpacked(folder)
    await anyio.run_process([find_program("sync"), "--file-system", folder], stderr=subprocess.DEVNULL)


def _check_unpacked(folder: Path) -> None:
    """Resets the owners and modes of the folder and a VM's files. Raises DriverError for an entry that no box has."""
    os.chown(folder, os.geteuid(), os.getegid())
    folder.chmod(0o700)
    for path in folder.iterdir():
        mode = path.lstat().st_mode
        is_container_disk = path.name == _CONTAINER_DISK and stat.S_ISDIR(mode)
        if _VM_FILES.fullmatch(path.name) and stat.S_ISREG(mode):
            path.chmod(0o600)
            chown_to_confined_user(path)
        elif not is_container_disk:
            raise DriverError(f"the other node sent {path.name[:100]!r}, which no box has", "check that node")
