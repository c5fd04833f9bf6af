"""Confines a host program that a box can talk to: no privilege, no network, and only the files it is given."""

import os
from collections.abc import Sequence
from pathlib import Path

import anyio

from hopd.errors import UnavailableError
from hopd.programs import find_program

# Whom a root daemon's helpers run as. It lies above the ranges that systemd and useradd hand out.
_UNPRIVILEGED = 0x7000_0000


def hand_over(path: Path) -> None:
    """Lets a confined program write to this file or folder."""
    if os.geteuid() == 0:
        os.chown(path, _UNPRIVILEGED, _UNPRIVILEGED)


def confine(argv: Sequence[str], options: Sequence[str] = (), group: int | None = None) -> list[str]:
    """`options` are bubblewrap's, for the files that the program may see. It keeps `group` if the daemon is root."""
    command = [find_program("bwrap"), "--as-pid-1", "--clearenv", "--ro-bind", "/usr", "/usr", "--dev", "/dev"]
    for name in ("/bin", "/lib", "/lib64", "/sbin"):
        command += ["--symlink", os.readlink(name), name] if os.path.islink(name) else ["--ro-bind-try", name, name]
    command += [*options, "--remount-ro", "/", "--chdir", "/"]
    if os.geteuid() != 0:
        return [*command, "--unshare-all", "--", *argv]
    # In a user namespace made by root, the program would still be root to the host's files.
    return [
        *command,
        *("--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"),
        *("--cap-drop", "ALL", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID", "--"),
        *(find_program("setpriv"), f"--reuid={_UNPRIVILEGED}", f"--regid={_UNPRIVILEGED}", "--inh-caps=-all"),
        f"--groups={group}" if group else "--clear-groups",
        *argv,
    ]


async def check_sandbox() -> None:
    trial = await anyio.run_process(confine(["/bin/true"]), check=False)
    if trial.returncode != 0:
        raise UnavailableError(
            f"bubblewrap cannot run here ({trial.stderr.decode(errors='replace').strip()})",
            "allow it user namespaces. On Ubuntu: echo 'profile hopd-bwrap /usr/bin/bwrap flags=(unconfined) "
            "{ userns, }' | sudo tee /etc/apparmor.d/hopd-bwrap && sudo apparmor_parser -r /etc/apparmor.d/hopd-bwrap",
        )
