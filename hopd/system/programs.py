"""The host's programs that hopd runs, and the packages that provide them."""

import os
import shutil

from hopd.core.errors import UnavailableError

PACKAGES = {
    "bwrap": "bubblewrap",
    "debugfs": "e2fsprogs",
    "ldd": "libc-bin",
    "sftp-server": "openssh-sftp-server",
    "timeout": "coreutils",
    "unshare": "util-linux",
    "mke2fs": "e2fsprogs",
    "nsenter": "util-linux",
    "newuidmap": "uidmap",
    "qemu-img": "qemu-utils",
    "qemu-system-x86_64": "qemu-system-x86",
    "ssh-keygen": "openssh-client",
    "setpriv": "util-linux",
    "setsid": "util-linux",
}
_EXTRA_SEARCH_PATH = ("/usr/sbin", "/sbin", "/usr/bin", "/usr/lib/openssh", "/usr/libexec/openssh", "/usr/lib/ssh")


def find_program(name: str) -> str:
    """Returns the program's path. Raises UnavailableError, with the package to install, if it is missing."""
    search_path = os.pathsep.join([*os.get_exec_path(), *_EXTRA_SEARCH_PATH])
    program = shutil.which(name, path=search_path)
    if program is None:
        # Without --no-remove, apt would take Docker away to install runc.
        hint = f"on Debian or Ubuntu: sudo apt-get install --no-remove {PACKAGES.get(name, name)}"
        raise UnavailableError(f"{name} is not installed", hint)
    return program
