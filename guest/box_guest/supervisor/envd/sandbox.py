"""Gives a box the user and the variables that E2B's programs expect.

`user` is a second name for the box's own user, and /home/user is a second mount of its home. A symlink would not do,
since programs compare paths. The variables are kept in the box rather than by the daemon, so that every copy of the box
has them.
"""

import ctypes
import json
import os
from contextlib import suppress
from functools import cache

from box_guest.supervisor import image
from box_guest.supervisor.files import read_text

USER = "user"
_HOME = "/home/user"
_VARIABLES = "/var/lib/hopd/sandbox-env.json"
_MS_BIND = 4096


@cache
def variables() -> dict[str, str]:
    """Returns the environment variables that `set_up` stored. A box that is not a sandbox has none."""
    with suppress(OSError, ValueError):
        return dict(json.loads(read_text(_VARIABLES) or "{}"))
    return {}


def _passwd_line() -> str:
    box_user = image.account()
    return f"{USER}:x:{box_user.pw_uid}:{box_user.pw_gid}:hopd:{_HOME}:/bin/bash"


def set_up(env: dict[str, str]) -> None:
    """Stores the variables, and adds the account `user` with its home. An image that has its own `user` keeps it."""
    image.ensure_file(_VARIABLES, json.dumps(variables() | env), 0o600)
    variables.cache_clear()
    image.ensure_file("/etc/sudoers.d/hopd-sandbox", f"{USER} ALL=(ALL:ALL) NOPASSWD: ALL\n", 0o440)
    image.add_line("/etc/group", f"{USER}:x:{image.account().pw_gid}:")
    image.add_line("/etc/shadow", f"{USER}:*:::::::", 0o600)
    image.add_line("/etc/passwd", _passwd_line())
    _mount_home()


def restore() -> None:
    """Mounts /home/user again at boot, if this box has been set up as a sandbox."""
    with suppress(OSError):
        if os.path.exists(_VARIABLES):
            _mount_home()


def _mount_home() -> None:
    """Mounts the box's home at /home/user, unless it is already there or `user` is the image's own account."""
    if _passwd_line() not in read_text("/etc/passwd"):
        return
    os.makedirs(_HOME, exist_ok=True)
    home = image.account().pw_dir
    if os.path.samefile(home, _HOME):
        return
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mount(home.encode(), _HOME.encode(), None, _MS_BIND, None) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), _HOME)
