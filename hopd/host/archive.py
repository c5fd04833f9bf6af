"""A backup's file: a plain tar, which GNU tar writes and reads, since it keeps holes and follows no box's symlink.

hopd.db, runs/, drives/   as in a state folder
keys.sealed               the host key and the certificate authority, under the sealing key
sealing.key               only on request
boxes/, snapshots/        disks, and no memory: those with unsaved work, or on request all
images/                   the builds that those disks stand on
backup.json               last, so that a file which was cut short is known by its lack
"""

import subprocess
from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel

from hopd.core.errors import HopdError
from hopd.store.records import NOBODY
from hopd.system.confinement import with_dac_override
from hopd.system.programs import find_program

MANIFEST, KEYS = "backup.json", "keys.sealed"
KEYS_PLACE = (NOBODY, "", "of the backup")
_EXACT = ("--numeric-owner", "--xattrs", "--xattrs-include=*", "--force-local")
_CHANGED_MEANWHILE = 1


class Manifest(BaseModel):
    format: int = 1
    release: str
    disks: list[str]
    """The ids of the boxes and snapshots whose disks it has."""


def append(archive: Path, source: Path, names: Iterable[str], under: str = "") -> list[str]:
    """Returns what could not be read whole. `under` is a folder of hopd's own naming."""
    argv = [find_program("tar"), "--append", "--file", str(archive), "--format=posix", "--sparse", *_EXACT]
    argv += [
        "--ignore-failed-read",
        "--warning=no-file-changed",
        "--warning=no-file-removed",
        "--warning=no-file-ignored",
    ]
    argv += [f"--transform=s,^,{under}/,S"] if under else []
    argv += ["--directory", str(source), "--null", "--verbatim-files-from", "--files-from=-"]
    done = subprocess.run(
        with_dac_override(argv), input="".join(f"{name}\0" for name in names).encode(), capture_output=True, env={}
    )
    complaints = done.stderr.decode(errors="replace").splitlines()
    if done.returncode not in (0, _CHANGED_MEANWHILE):
        raise HopdError("the backup could not be written", "check its disk", detail="\n".join(complaints[-5:]))
    return [line for line in complaints if "No such file or directory" not in line]


def extract(archive: Path, target: Path) -> int:
    """Returns how many files lay too deep to be made, which is a box's own doing and must spoil nothing else."""
    argv = [find_program("tar"), "--extract", "--file", str(archive), "--preserve-permissions", *_EXACT]
    done = subprocess.run([*argv, "--directory", str(target)], capture_output=True, env={})
    complaints = done.stderr.decode(errors="replace").splitlines()
    too_deep = sum(line.endswith("File name too long") for line in complaints)
    only_those = too_deep and too_deep == len(complaints) - 1  # The last line says that there were some.
    if (done.returncode != 0 and not only_those) or not (target / MANIFEST).exists():
        raise HopdError(
            f"{archive} is not a whole backup, or could not be unpacked",
            "check the file, and the space on this disk; nothing has been restored",
            detail="\n".join(line[-300:] for line in complaints[:5]),
        )
    return too_deep
