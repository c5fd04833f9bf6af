"""Writing files so that they survive a crash whole or not at all, and removing them."""

import os
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

import anyio

from hopd.core.errors import HopdError
from hopd.system.confinement import with_dac_override
from hopd.system.programs import find_program


def sync(path: Path) -> None:
    """Flushes one file or folder to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


async def sync_file_system(path: Path) -> None:
    """Flushes the whole file system that holds `path`. For a tree of files, this is quicker than syncing each one."""
    synced = await anyio.run_process([find_program("sync"), "--file-system", str(path)], check=False)
    if synced.returncode != 0:
        cause = last_error_in(synced.stderr)
        raise HopdError(f"the daemon's disk could not be written: {cause}", "check that disk, and try again")


def make_folder(path: Path) -> None:
    """Makes the folder and any missing parents. Each of them is on the disk when this returns."""
    if not path.parent.exists():
        make_folder(path.parent)
    path.mkdir(exist_ok=True)
    sync(path.parent)


def write_atomically(path: Path, content: bytes, *, mode: int = 0o600, replace: bool = True) -> None:
    """Writes the file durably, so that a crash leaves either all of the new content or none of it.

    If `replace` is false, a file that already exists is kept, so that racing first starts agree on one key.
    """
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            os.fchmod(descriptor, mode)
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        if replace:
            os.replace(draft, path)
        else:
            os.link(draft, path)
    except FileExistsError:
        pass
    finally:
        Path(draft).unlink(missing_ok=True)
    sync(path.parent)


async def remove_tree(path: Path) -> None:
    """Removes a folder and everything in it, if it exists.

    This runs rm, which follows no symlink and, unlike shutil, copes with any depth that a box has made.
    """
    if path.exists():
        argv = [find_program("rm"), "-rf", "--one-file-system", "--", str(path)]
        removed = await anyio.run_process(argv, check=False)
        if removed.returncode != 0:
            removed = await anyio.run_process(with_dac_override(argv), check=False)
        if removed.returncode != 0:
            cause = last_error_in(removed.stderr)
            raise HopdError(f"{path} could not be removed: {cause}", "check the daemon's disk, and try again")


async def disk_used(paths: Iterable[Path]) -> dict[Path, int]:
    """Returns the bytes that each path uses. A hard-linked file counts only for the first path that has it."""
    listing = b"".join(os.fsencode(path) + b"\0" for path in paths)
    if not listing:
        return {}
    argv = [find_program("du"), "--summarize", "--one-file-system", "--block-size=1", "--null", "--files0-from=-"]
    counted = await anyio.run_process(with_dac_override(argv), input=listing, stderr=subprocess.DEVNULL, check=False)
    sizes = {}
    for entry in counted.stdout.split(b"\0")[:-1]:
        size, _, name = entry.partition(b"\t")
        sizes[Path(os.fsdecode(name))] = int(size)
    return sizes


def last_error_in(stderr: bytes) -> str:
    """Returns the cause at the end of a program's stderr, such as "No space left on device"."""
    return stderr.decode(errors="replace").strip().rpartition(": ")[2]
