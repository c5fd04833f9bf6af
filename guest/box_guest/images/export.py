"""Writes a root folder to stdout as a tar, without what is particular to one boot or one box."""

import json
import os
import subprocess
from contextlib import suppress
from typing import Any

from box_guest.programs import program_path
from box_guest.protocol import IMAGE_SETTINGS
from box_guest.protocol.failure import CommandError

_MOUNT_POINTS = ("dev", "proc", "run", "sys", "wrk")
_LEFT_OUT = (
    *(*_MOUNT_POINTS, "lost+found", "var/tmp/hopd-changes", "var/log/hopd-services"),
    "var/lib/docker",  # Its layers need devices and extended attributes.
    *("etc/resolv.conf", "etc/hostname", "etc/machine-id"),
)
_SYSTEM_FOLDERS = ("/bin", "/etc", "/home", "/lib", "/opt", "/sbin", "/tmp", "/usr", "/usr/bin", "/usr/local", "/var")
_USER = 1000
_HOME = "/home/dev"


def export(root: str, scratch: str, settings: dict[str, Any] | None) -> None:
    """Writes the files under `root` to stdout as a tar, with empty mount points and the image's settings.

    If `settings` is None, the settings file that the root already has is kept.
    """
    added = f"{scratch}/added"
    os.mkdir(added)
    for name in _MOUNT_POINTS:
        os.mkdir(f"{added}/{name}")
    left_out = [*_LEFT_OUT, os.path.relpath(scratch, root)]
    if settings is not None:
        left_out.append(IMAGE_SETTINGS[1:])
        with open(added + IMAGE_SETTINGS, "w") as file:
            json.dump(settings, file)
    prunes = [word for path in left_out for word in ("-path", f"./{path}", "-o")][:-1]
    kinds = ("(", "-type", "f", "-o", "-type", "d", "-o", "-type", "l", ")")  # This omits devices, pipes and sockets.
    listing = [
        program_path("find"),
        ".",
        "-xdev",
        "-mindepth",
        "1",
        "-ignore_readdir_race",
        "(",
        *prunes,
        ")",
        "-prune",
        "-o",
    ]
    with subprocess.Popen([*listing, *kinds, "-print0"], cwd=root, stdout=subprocess.PIPE) as find:
        options = ("--create", "--numeric-owner", "--sparse", "--no-recursion", "--ignore-failed-read")
        argv = [
            program_path("tar"),
            *options,
            "--null",
            "--files-from=-",
            f"--directory={added}",
            *sorted(os.listdir(added)),
        ]
        # A running box's files may vanish meanwhile, which --ignore-failed-read allows. They may also change, for which
        # tar exits 1.
        tar = subprocess.run(argv, cwd=root, stdin=find.stdout)
        if tar.returncode not in (0, 1) or find.wait() != 0:
            raise CommandError("the image's files could not be read", "the lines above say why", 1)


def open_to_the_user(root: str, workdir: str) -> None:
    """Gives the box's user access to an image's /root, home folder and WORKDIR.

    Images are made for another user, and keep their project and toolchains where only that user can reach them.
    """
    pid = os.fork()
    if pid == 0:
        try:
            os.chroot(root)  # Inside a chroot, no link can lead out of the image.
            folders = ["/root"]
            if os.path.isdir(_HOME):
                folders.append(_HOME)
            if workdir:
                folders.append(workdir)
            for folder in folders:
                with suppress(OSError):
                    _open(folder)
        finally:
            os._exit(0)
    os.waitpid(pid, 0)


def _open(folder: str) -> None:
    """Lets anyone enter the folder and, unless it is /root, makes the box's user the owner of everything in it.

    A system folder is left as it is.
    """
    os.makedirs(folder, exist_ok=True)
    folder = os.path.realpath(folder)
    if folder in ("/", *_SYSTEM_FOLDERS):
        return
    os.chmod(folder, 0o755)
    above = os.path.dirname(folder)
    while above != "/":
        os.chmod(above, os.stat(above).st_mode | 0o055)
        above = os.path.dirname(above)
    if folder == "/root":
        return
    uid, gid = _ids_of_the_user()
    for parent, folders, files in os.walk(folder):
        for name in (".", *folders, *files):
            os.lchown(f"{parent}/{name}", uid, gid)


def _ids_of_the_user() -> tuple[int, int]:
    """Returns the uid and gid of the box's user. The image may have made a `dev` of its own, with other ids."""
    with suppress(OSError, ValueError, IndexError), open("/etc/passwd", "rb") as accounts:
        for line in accounts:
            if line.startswith(b"dev:"):
                fields = line.split(b":")
                return int(fields[2]), int(fields[3])
    return _USER, _USER
