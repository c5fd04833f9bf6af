"""box-guest as a box receives it at boot. No image holds it, so no image can hold a stale one."""

import hashlib
from functools import cache
from pathlib import Path

import box_guest
from box_guest import HOME_FOLDER

# -IS skips the environment and site-packages: faster, and nothing installed in the box can break it.
SUPERVISOR = (
    *("/usr/bin/python3", "-IS", "-Xutf8", "-c"),
    f"import sys; sys.path.insert(0, '{HOME_FOLDER}'); import box_guest.supervisor.__main__",
)
_LAUNCHER = f"""#!/usr/bin/python3 -ISXutf8
import sys
sys.path.insert(0, "{HOME_FOLDER}")
from box_guest.commands import main
sys.exit(main())
"""


@cache
def guest_files() -> dict[str, bytes]:
    """By their paths under HOME_FOLDER. Those in bin/ are executable."""
    package = Path(box_guest.__file__).parent
    sources = sorted(path for path in package.rglob("*") if path.suffix in (".py", ".md"))
    files = {str(path.relative_to(package.parent)): path.read_bytes() for path in sources}
    return files | {"bin/box-guest": _LAUNCHER.encode()}


@cache
def guest_digest() -> str:
    return hashlib.sha256(repr(guest_files()).encode()).hexdigest()[:12]
