"""An image's disk as a folder, owned by the containers' user ids. It is unpacked once, beside the disk."""

import fcntl
import os
import shutil
import stat
import subprocess
from pathlib import Path

from hopd.catalog.image import Image
from hopd.catalog.unpacking import unpack_for_containers
from hopd.drivers.protocol import DriverError
from hopd.system.confinement import FIRST_BOX_ID
from hopd.system.programs import find_program


def unpacked(image: Image) -> Path:
    """Returns the folder that holds the image's files, and unpacks them first if need be."""
    # Other users are kept out of this folder, since it holds programs that are setuid to the containers' root.
    home = image.folder / "container"
    home.mkdir(mode=0o700, exist_ok=True)
    with open(home / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (home / "root").exists():
            shutil.rmtree(home / "draft", ignore_errors=True)
            (home / "draft").mkdir()
            if image.tar.exists():
                unpack_for_containers(image.tar, home / "draft")
            else:
                _unpack(image.disk, home / "draft")
            subprocess.run([find_program("sync"), "--file-system", home], check=True)
            (home / "draft").rename(home / "root")
    return home / "root"


def _unpack(disk: Path, target: Path) -> None:
    """Copies the files of an ext4 disk into `target`, and shifts their owners into the containers' range of ids.

    This uses debugfs, which needs no loop device. Its dump drops setuid and sticky bits, so modes come from its
    listing. debugfs runs as root, so this is only for the disks that the operator has built.
    """
    _debugfs(disk, "rdump / .\n", target)
    folders = [Path(folder) for folder, _, _ in os.walk(target)]
    paths_on_disk = ["/" / folder.relative_to(target) for folder in folders]
    output = _debugfs(disk, "".join(f'ls -p "{path}"\n' for path in paths_on_disk), target)
    # debugfs echoes each command, so each listing starts with the rest of that line.
    listings = output.split("debugfs: ls -p ")[1:]
    try:
        for folder, listing in zip(folders, listings, strict=True):
            for entry in listing.split("\n")[1:]:
                _apply_owner_and_mode(folder, entry)
        if not (target / "bin").exists():
            raise ValueError("it holds no system")
    except (OSError, ValueError) as error:
        raise DriverError(f"{disk} could not be unpacked: {error}", "free some space, or rebuild the image") from None


def _apply_owner_and_mode(folder: Path, entry: str) -> None:
    """Applies one line of debugfs's listing, which reads /INODE/MODE/USER/GROUP/NAME/SIZE/, to the file it names."""
    fields = entry.split("/")
    if len(fields) < 6:
        return
    mode, user, group, name = fields[2:6]
    if name in ("", ".."):
        return
    os.chown(folder / name, FIRST_BOX_ID + int(user), FIRST_BOX_ID + int(group), follow_symlinks=False)
    if not stat.S_ISLNK(int(mode, 8)):
        os.chmod(folder / name, stat.S_IMODE(int(mode, 8)))


def _debugfs(disk: Path, commands: str, folder: Path) -> str:
    """Runs debugfs commands on the disk, from `folder`, and returns their output."""
    argv = [find_program("debugfs"), "-f", "-", str(disk)]
    done = subprocess.run(argv, input=os.fsencode(commands), capture_output=True, cwd=folder)
    errors = done.stderr.decode(errors="replace").splitlines()[1:]  # The first line is debugfs's version.
    if errors:
        raise DriverError(f"{disk} could not be unpacked: {errors[0]}", "free some space, or rebuild the image")
    return os.fsdecode(done.stdout)
