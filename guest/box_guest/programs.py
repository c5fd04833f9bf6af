"""Finds the programs that hopd itself runs in a box, whatever has been done to the image's."""

import os

from box_guest.protocol import TOOLS

HAS_TOOLS = os.path.isdir(f"{TOOLS}/bin")
"""Boxes from before the tools disk have none, nor do those of a driver that knows nothing of it."""


def own(name: str) -> str:
    return f"{TOOLS}/bin/{name}" if HAS_TOOLS else f"/usr/bin/{name}"


def as_root(*argv: str) -> list[str]:
    """It keeps the environment."""
    return [own("sudo"), "-n", "-E", *argv]
