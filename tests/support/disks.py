import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.daemon import run


@contextmanager
def own_disk(size):
    """A folder on a small file system in memory, for filling up."""
    with tempfile.TemporaryDirectory(prefix="hopd-disk-") as folder:
        run("mount", "-t", "tmpfs", "-o", f"size={size}", "small", folder).ok()
        try:
            yield Path(folder)
        finally:
            run("umount", "--lazy", folder).ok()
