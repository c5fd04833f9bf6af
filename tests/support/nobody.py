import shutil
import sys
from pathlib import Path

from tests.support.daemon import IMAGE_DIR

NOBODY = 65534


def as_nobody(command, home, *shared):
    """Root's folders, where Python and the images may be, are opened to that user for this command alone."""
    needed = [Path(sys.base_prefix), Path(sys.prefix), IMAGE_DIR, *shared]
    closed = sorted({above for path in needed for above in path.parents if not above.stat().st_mode & 0o001})
    script = "set -e\n"
    for number, path in enumerate(needed):
        script += f"mkdir -p '{home}/.kept/{number}'; mount --bind '{path}' '{home}/.kept/{number}'\n"
    script += "".join(f"[ ! -d '{path}' ] || mount -t tmpfs -o mode=755 tmpfs '{path}'\n" for path in closed)
    for number, path in enumerate(needed):
        script += f"mkdir -p '{path}'; mount --move '{home}/.kept/{number}' '{path}'\n"
    script += f'exec setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups "$@"'
    shutil.chown(home, NOBODY, NOBODY)
    return ("unshare", "--mount", "sh", "-c", script, "sh", *command)
