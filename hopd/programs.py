"""The host's programs that hopd runs, and the packages that provide them."""

import os
import shutil

from hopd.errors import UnavailableError

PACKAGES = {
    "bwrap": "bubblewrap",
    "mke2fs": "e2fsprogs",
    "newuidmap": "uidmap",
    "qemu-img": "qemu-utils",
    "qemu-system-x86_64": "qemu-system-x86",
    "ssh-keygen": "openssh-client",
    "setpriv": "util-linux",
    "setsid": "util-linux",
}


def find_program(name: str) -> str:
    # An ordinary user's PATH lacks the sbin folders.
    found = shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin", "/usr/bin"]))
    if found is None:
        raise UnavailableError(
            f"{name} is not installed", f"on Debian or Ubuntu: sudo apt-get install {PACKAGES.get(name, name)}"
        )
    return found
