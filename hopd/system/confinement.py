"""Confines a host program that a box can talk to: no privilege, no network, and only the files it is given."""

import os
import re
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from hopd.system.programs import find_program

FIRST_BOX_ID = 0x7000_0000
"""Where a container's user ids start on the host: above the ranges that systemd and useradd hand out."""
# The user and group id of confined programs when the daemon is root.
_CONFINED_UID = FIRST_BOX_ID + 0x10000
OWN_BUBBLEWRAP = Path("/usr/local/lib/hopd/bwrap")
"""hopd's own copy of bubblewrap, made by the operator on Ubuntu.

AppArmor matches by path, so the copy can have its own profile.
"""


def find_bubblewrap() -> str:
    return str(OWN_BUBBLEWRAP) if OWN_BUBBLEWRAP.exists() else find_program("bwrap")


def chown_to_confined_user(path: Path) -> None:
    """Lets a confined program write to this file or folder."""
    if os.geteuid() == 0:
        os.chown(path, _CONFINED_UID, _CONFINED_UID)


def confined_user() -> int:
    """Returns the user id that confined programs run as: the daemon's own, unless the daemon is root."""
    user = os.geteuid()
    return _CONFINED_UID if user == 0 else user


def system_files() -> list[str]:
    """Returns bubblewrap options that expose the host's installed programs and libraries, read-only."""
    options = ["--ro-bind", "/usr", "/usr", "--dev", "/dev"]
    for name in ("/bin", "/lib", "/lib64", "/sbin"):
        if os.path.islink(name):
            options += ["--symlink", os.readlink(name), name]
        else:
            options += ["--ro-bind-try", name, name]
    return options


def private_tmpfs(path: str, size: int) -> list[str]:
    """Returns bubblewrap options for a private tmpfs.

    Before bubblewrap 0.7, the size cannot be set, and is always half of the host's RAM.
    """
    size_options = ["--size", str(size)] if _bubblewrap_has_option("--size") else []
    return [*size_options, "--perms", "1777", "--tmpfs", path]


@cache
def _bubblewrap_has_option(option: str) -> bool:
    usage = subprocess.run([find_bubblewrap(), "--help"], capture_output=True, text=True).stdout
    return f" {option} " in usage


@cache
def files_of(program: str) -> tuple[str, ...]:
    """Returns bubblewrap options that expose only the program, setpriv and their shared libraries."""
    programs = [program, find_program("setpriv")]
    listing = subprocess.run([find_program("ldd"), *programs], capture_output=True, text=True, env={}).stdout
    libraries = re.findall(r"(/\S+) \(0x", listing)
    paths = sorted({*programs, *libraries})
    # The folders are made first, because bubblewrap would close them to all but their owner.
    folders = sorted({str(folder) for path in paths for folder in Path(path).parents})
    options = []
    for folder in folders:
        options += ["--dir", folder]
    for path in paths:
        options += ["--ro-bind", path, path]
    return tuple(options)


def confine(argv: Sequence[str], options: Sequence[str], group: int | None = None) -> list[str]:
    """Returns a command that runs `argv` confined by bubblewrap.

    `options` are bubblewrap's, and name the files that the program may see. If the daemon is root, the program gets
    `group` as its only supplementary group.
    """
    command = [find_bubblewrap(), "--as-pid-1", "--clearenv", *options, "--remount-ro", "/", "--chdir", "/"]
    if os.geteuid() != 0:
        return [*command, "--unshare-all", "--", *argv]
    # In a user namespace made by root, the program would still be root to the host's files.
    return [
        *command,
        *("--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"),
        *("--cap-drop", "ALL", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID", "--"),
        *(find_program("setpriv"), f"--reuid={_CONFINED_UID}", f"--regid={_CONFINED_UID}", "--inh-caps=-all"),
        f"--groups={group}" if group else "--clear-groups",
        *argv,
    ]


def with_dac_override(argv: Sequence[str]) -> list[str]:
    """Wraps a command so that, like root, it can access this user's files whatever modes a box has given them."""
    if os.geteuid() == 0:
        return list(argv)
    return [find_bubblewrap(), "--unshare-user", "--cap-add", "CAP_DAC_OVERRIDE", "--dev-bind", "/", "/", "--", *argv]
