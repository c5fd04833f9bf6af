"""Writes a root folder to stdout as a tar, without what is particular to one boot or one box."""

import json
import os
import subprocess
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
