"""Finds the programs that hopd itself runs in a box, whatever has been done to the image's."""

import os

from box_guest.protocol import TOOLS_MOUNT

HAS_TOOLS = os.path.isdir(f"{TOOLS_MOUNT}/bin")
"""Whether the tools disk is mounted. It is not in boxes older than that disk, or under a driver that lacks support."""


def program_path(name: str) -> str:
    """Returns the path of hopd's own copy of a program, or of the image's copy if the box has no tools disk."""
    return f"{TOOLS_MOUNT}/bin/{name}" if HAS_TOOLS else f"/usr/bin/{name}"


def as_root(*argv: str) -> list[str]:
    """Returns a command line that runs `argv` as root and keeps the environment."""
    return [program_path("sudo"), "-n", "-E", *argv]
