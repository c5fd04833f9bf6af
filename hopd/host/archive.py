"""Writes and unpacks a backup file, which is a plain tar.

GNU tar does the work, because it keeps the holes in sparse files and follows no symlink that a box has made.
A backup contains:

    hopd.db, runs/, drives/   the database, the transcripts and saves, and /wrk, laid out as in a state folder
    keys.sealed               the host key and the certificate authority, encrypted with the sealing key
    sealing.key               the sealing key, only with --with-key
    boxes/, snapshots/        the disks that hold unsaved work, or all disks with --disks; never memory
    images/                   the image builds that those disks are based on
    backup.json               the manifest, which is written last so that a truncated backup lacks it
"""

import subprocess
from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel

from hopd.core.errors import HopdError
from hopd.store.records import NOBODY
from hopd.system.confinement import with_dac_override
from hopd.system.programs import find_program

MANIFEST = "backup.json"
KEYS = "keys.sealed"
KEYS_PLACE = (NOBODY, "", "of the backup")
"""The place that `keys.sealed` is sealed for. The sealer opens a value only for the same place."""
_COMMON_FLAGS = ("--numeric-owner", "--xattrs", "--xattrs-include=*", "--force-local")
_CHANGED_MEANWHILE = 1
"""The exit status of tar when a file changed while tar was reading it."""


class Manifest(BaseModel):
    format: int = 1
    release: str
    disks: list[str]
    """The ids of the boxes and snapshots whose disks the backup has."""


def append(archive: Path, source: Path, names: Iterable[str], under: str = "") -> list[str]:
    """Adds the named files of `source` to the archive, and returns tar's complaints about those not read whole.

    `under` is the folder of the archive to put them in. It goes into tar's expression unescaped, so it must be a name
    that hopd chose.
    """
    argv = [find_program("tar"), "--append", "--file", str(archive), "--format=posix", "--sparse", *_COMMON_FLAGS]
    argv += [
        "--ignore-failed-read",
        "--warning=no-file-changed",
        "--warning=no-file-removed",
        "--warning=no-file-ignored",
    ]
    if under:  # The expression puts the folder before each name. Its flag `S` leaves the targets of symlinks alone.
        argv.append(f"--transform=s,^,{under}/,S")
    argv += ["--directory", str(source), "--null", "--verbatim-files-from", "--files-from=-"]
    file_list = "".join(f"{name}\0" for name in names).encode()
    result = subprocess.run(with_dac_override(argv), input=file_list, capture_output=True, env={})
    complaints = result.stderr.decode(errors="replace").splitlines()
    if result.returncode not in (0, _CHANGED_MEANWHILE):
        raise HopdError("the backup could not be written", "check its disk", detail="\n".join(complaints[-5:]))
    return [line for line in complaints if "No such file or directory" not in line]


def extract(archive: Path, target: Path) -> int:
    """Unpacks the archive into `target`, and returns how many files were left out because their paths are too long.

    A box can make such paths, so they must not fail the rest of the restore.
    """
    argv = [find_program("tar"), "--extract", "--file", str(archive), "--preserve-permissions", *_COMMON_FLAGS]
    result = subprocess.run([*argv, "--directory", str(target)], capture_output=True, env={})
    complaints = result.stderr.decode(errors="replace").splitlines()
    too_deep = sum(line.endswith("File name too long") for line in complaints)
    # The last line of tar's output only says that there were errors.
    only_long_paths_failed = too_deep > 0 and too_deep == len(complaints) - 1
    failed = result.returncode != 0 and not only_long_paths_failed
    if failed or not (target / MANIFEST).exists():
        raise HopdError(
            f"{archive} is not a whole backup, or could not be unpacked",
            "check the file, and the space on this disk; nothing has been restored",
            detail="\n".join(line[-300:] for line in complaints[:5]),
        )
    return too_deep
