"""The files of box-guest, which a box is given at boot so that no image can hold a stale copy."""

import hashlib
from functools import cache
from pathlib import Path

import box_guest
from box_guest.protocol import BOX_GUEST_FOLDER

START = f"{BOX_GUEST_FOLDER}/box_guest/bin/start"


@cache
def guest_files() -> dict[str, bytes]:
    """Returns each file's content, keyed by its path under BOX_GUEST_FOLDER. The box makes them all executable."""
    package = Path(box_guest.__file__).parent
    sources = sorted(path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    files = {str(path.relative_to(package.parent)): path.read_bytes() for path in sources}
    release = hashlib.sha256(repr(files).encode()).hexdigest()
    # The release file is written last, so an interrupted refresh keeps the old hash and is repeated.
    return files | {"release": release.encode()}


def guest_release() -> str:
    """Returns a hash of all of box-guest's files."""
    return guest_files()["release"].decode()
