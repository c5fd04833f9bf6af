"""Writes a root folder to stdout as a tar, without what is particular to one boot or one box."""

import json
import os
import subprocess
from contextlib import suppress
from typing import Any

from box_guest.programs import own
from box_guest.protocol import IMAGE_SETTINGS
from box_guest.protocol.failure import CommandError

_MOUNT_POINTS = ("dev", "proc", "run", "sys", "wrk")
_LEFT_OUT = (
    *(*_MOUNT_POINTS, "lost+found", "var/tmp/hopd-changes", "var/log/hopd-services"),
    "var/lib/docker",  # Its layers need devices and extended attributes.
    *("etc/resolv.conf", "etc/hostname", "etc/machine-id"),
)
_SYSTEM_FOLDERS = ("/bin", "/etc", "/home", "/lib", "/opt", "/sbin", "/tmp", "/usr", "/usr/bin", "/usr/local", "/var")
_USER, _HOME = 1000, "/home/dev"


def export(root: str, scratch: str, settings: dict[str, Any] | None) -> None:
    """Without `settings`, those that the root has are kept."""
    os.mkdir(added := f"{scratch}/added")
    for name in _MOUNT_POINTS:
        os.mkdir(f"{added}/{name}")
    left_out = [*_LEFT_OUT, os.path.relpath(scratch, root)]
    if settings is not None:
        left_out.append(IMAGE_SETTINGS[1:])
        with open(added + IMAGE_SETTINGS, "w") as file:
            json.dump(settings, file)
    prunes = [word for path in left_out for word in ("-path", f"./{path}", "-o")][:-1]
    kinds = ("(", "-type", "f", "-o", "-type", "d", "-o", "-type", "l", ")")  # No devices, pipes or sockets.
    listing = [own("find"), ".", "-xdev", "-mindepth", "1", "-ignore_readdir_race", "(", *prunes, ")", "-prune", "-o"]
    with subprocess.Popen([*listing, *kinds, "-print0"], cwd=root, stdout=subprocess.PIPE) as found:
        options = ("--create", "--numeric-owner", "--sparse", "--no-recursion", "--ignore-failed-read")
        argv = [own("tar"), *options, "--null", "--files-from=-", f"--directory={added}", *sorted(os.listdir(added))]
        # A running box's files may go meanwhile, which that option allows, or change, which is what 1 means.
        if subprocess.run(argv, cwd=root, stdin=found.stdout).returncode not in (0, 1) or found.wait():
            raise CommandError("its files could not be read", "the lines above say why", 1)


def open_to_the_user(root: str, workdir: str) -> None:
    """Images are made for another user, and keep their project and toolchains where only that user may."""
    if (pid := os.fork()) == 0:
        try:
            os.chroot(root)  # So that no link leads out of the image.
            for folder in ("/root", *filter(os.path.isdir, [_HOME]), *filter(None, [workdir])):
                with suppress(OSError):
                    _open(folder)
        finally:
            os._exit(0)
    os.waitpid(pid, 0)


def _open(folder: str) -> None:
    os.makedirs(folder, exist_ok=True)
    if (folder := os.path.realpath(folder)) in ("/", *_SYSTEM_FOLDERS):
        return
    os.chmod(above := folder, 0o755)
    while (above := os.path.dirname(above)) != "/":
        os.chmod(above, os.stat(above).st_mode | 0o055)
    ids = _ids_of_the_user()
    for parent, folders, files in os.walk(folder) if folder != "/root" else ():
        for name in (".", *folders, *files):
            os.lchown(f"{parent}/{name}", *ids)


def _ids_of_the_user() -> tuple[int, int]:
    """The image may have made a `dev` of its own."""
    with suppress(OSError, ValueError, IndexError), open("/etc/passwd", "rb") as accounts:
        for fields in (line.split(b":") for line in accounts if line.startswith(b"dev:")):
            return int(fields[2]), int(fields[3])
    return _USER, _USER
