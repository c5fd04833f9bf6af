"""box-guest as a box receives it at boot. No image holds it, so no image can hold a stale one."""

import hashlib
from functools import cache
from pathlib import Path

import box_guest
from box_guest import HOME_FOLDER

START = f"{HOME_FOLDER}/box_guest/bin/start"


@cache
def guest_files() -> dict[str, bytes]:
    """By their paths under HOME_FOLDER. They are all made executable."""
    package = Path(box_guest.__file__).parent
    sources = sorted(path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    files = {str(path.relative_to(package.parent)): path.read_bytes() for path in sources}
    # Last, so that a refresh which is cut short is done again.
    return files | {"release": hashlib.sha256(repr(files).encode()).hexdigest().encode()}


def guest_release() -> str:
    """Changes with any file of box-guest."""
    return guest_files()["release"].decode()
