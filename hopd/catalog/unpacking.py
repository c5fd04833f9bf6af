"""Unpacks the tar of a user's image. It is hostile, so tar runs with no privilege, and sees only its target."""

import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from hopd.core.errors import HopdError
from hopd.system.confinement import FIRST_BOX_ID, chown_to_confined_user, confine, find_bubblewrap, system_files
from hopd.system.programs import find_program

DISK_SIZE = "20G"
_RESERVE = 2 << 30
_DISK_CHECK_INTERVAL = 0.1
_EXTRACT = ("--extract", "--preserve-permissions", "--same-owner", "--numeric-owner", "--warning=no-timestamp")
_WRITE_DISK = """
cd /target && mkdir root && tar --directory=root "$@" &&
"$0" -q -t ext4 -L root -m 1 -E root_owner=0:0 -d root root.ext4 {size}
"""


def write_disk(tar: Path, scratch: Path) -> Path:
    """Makes a VM's disk from the tar, in `scratch`, and returns its path.

    `scratch` must be inside a folder that other users cannot enter.
    """
    chown_to_confined_user(scratch)
    script = _WRITE_DISK.format(size=DISK_SIZE)
    argv = [find_program("env"), "PATH=/usr/bin:/bin", find_program("fakeroot"), "sh", "-c", script]
    files = [
        *system_files(),
        *("--dir", "/etc"),
        *("--ro-bind-try", "/etc/alternatives", "/etc/alternatives"),
        *("--bind", str(scratch), "/target"),
    ]
    _run(confine([*argv, find_program("mke2fs"), *_EXTRACT], files), tar, scratch)
    return scratch / "root.ext4"


def unpack_for_containers(tar: Path, target: Path) -> None:
    """Unpacks the tar into `target` as the containers' root, a user that has no privilege on the host.

    `target` must be inside a folder that other users cannot enter.
    """
    os.chown(target, FIRST_BOX_ID, FIRST_BOX_ID)
    # This process holds a user namespace open for tar to enter. It prints a line once the namespace exists.
    holder = [find_program("unshare"), "--user", "sh", "-c", "echo; read _"]
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as namespace:
        assert namespace.stdout
        namespace.stdout.readline()
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{namespace.pid}/{name}").write_text(f"0 {FIRST_BOX_ID} 65536")
        with open(f"/proc/{namespace.pid}/ns/user") as user_namespace:
            descriptor = user_namespace.fileno()
            argv = [
                *(find_bubblewrap(), "--clearenv", *system_files()),
                *("--proc", "/proc", "--bind", str(target), "/target"),
                *("--unshare-pid", "--unshare-net", "--unshare-ipc", "--remount-ro", "/", "--chdir", "/target", "--"),
                *(find_program("nsenter"), f"--user=/proc/self/fd/{descriptor}", find_program("tar"), *_EXTRACT),
            ]
            _run(argv, tar, target, descriptor)


def _run(argv: list[str], tar: Path, target: Path, *descriptors: int) -> None:
    """Runs a bubblewrap command with the tar as its input, and kills it if the disk of `target` gets too full.

    The disk is watched because a small tar can make a great many folders.
    """
    argv = [argv[0], "--die-with-parent", *argv[1:]]
    with open(tar, "rb") as source, tempfile.TemporaryFile() as printed:
        with subprocess.Popen(
            argv, stdin=source, stdout=printed, stderr=printed, env={}, pass_fds=descriptors
        ) as process:
            while process.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_DISK_CHECK_INTERVAL)
                if shutil.disk_usage(target).free < _RESERVE:
                    process.kill()
                    raise HopdError("the image would fill the host's disk", "use a smaller one, or free some space")
        if process.returncode:
            printed.seek(0)
            output = printed.read(2000).decode(errors="replace")
            raise HopdError("the image could not be unpacked", "check the files that are named below", detail=output)
