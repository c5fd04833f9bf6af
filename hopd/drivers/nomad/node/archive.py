"""A box's files as a tar stream, with their holes, owners, whiteouts and extended attributes.

The sending node may be compromised. So tar unpacks it where the box's folder is all that can be written,
and whatever a driver will open by name is then checked to be what it seems.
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
from hopd.system.confinement import chown_to_sandbox, find_bubblewrap, system_files
from hopd.system.programs import find_program

_CONTAINER_DISK = "disk"
_VM_FILES = re.compile(r"disk\.qcow2|layer\d{1,4}\.qcow2|memory|devices|initrd")
_COMMON_TAR_OPTIONS = ("--numeric-owner", "--xattrs", "--xattrs-include=*", "--file=-")
# Overlayfs keeps its marks in trusted.* attributes, which take SYS_ADMIN to set.
_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "MKNOD", "SETFCAP", "SYS_ADMIN")


@asynccontextmanager
async def _tar(argv: list[str], doing: str) -> AsyncIterator[Process]:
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
    async with _tar(
        [find_program("tar"), *options, *_COMMON_TAR_OPTIONS, f"--directory={folder}", *names], "read"
    ) as tar:
        assert tar.stdout
        async for data in tar.stdout:
            await stream.write(data)


async def unpack(stream: Stream, folder: Path, check_disk: Callable[[], None]) -> None:
    is_root = os.geteuid() == 0
    sandbox = [find_bubblewrap(), "--die-with-parent", *system_files(), "--bind", str(folder), "/box"]
    sandbox += ["--remount-ro", "/", "--remount-ro", "/dev", "--unshare-pid", "--unshare-net", "--cap-drop", "ALL"]
    sandbox += [word for capability in _CAPABILITIES if is_root for word in ("--cap-add", f"CAP_{capability}")]
    options = ("--extract", "--preserve-permissions", "--ignore-zeros", "--warning=no-timestamp", "--directory=/box")
    async with _tar([*sandbox, "--", find_program("tar"), *options, *_COMMON_TAR_OPTIONS], "written") as tar:
        assert tar.stdin
        with suppress(anyio.BrokenResourceError):  # tar's exit status reports the failure.
            while data := await stream.read():
                check_disk()
                await tar.stdin.send(data)
        await tar.stdin.aclose()
    _check_unpacked(folder)
    await anyio.run_process([find_program("sync"), "--file-system", folder], stderr=subprocess.DEVNULL)


def _check_unpacked(folder: Path) -> None:
    os.chown(folder, os.geteuid(), os.getegid())
    folder.chmod(0o700)
    for path in folder.iterdir():
        found = path.lstat()
        if _VM_FILES.fullmatch(path.name) and stat.S_ISREG(found.st_mode):
            path.chmod(0o600)
            chown_to_sandbox(path)
        elif path.name != _CONTAINER_DISK or not stat.S_ISDIR(found.st_mode):
            raise DriverError(f"the other node sent {path.name[:100]!r}, which no box has", "check that node")
