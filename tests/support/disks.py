import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.daemon import run
from tests.support.waiting import eventually

# The journal is committed only when a program asks for that, so that no test passes by luck.
_MOUNT_OPTIONS = "loop,commit=600,noinit_itable"


@contextmanager
def own_disk(size):
    """A folder on a small file system in memory, for filling up."""
    with tempfile.TemporaryDirectory(prefix="hopd-disk-") as folder:
        run("mount", "-t", "tmpfs", "-o", f"size={size}", "small", folder).ok()
        try:
            yield Path(folder)
        finally:
            run("umount", "--lazy", folder).ok()


class DiskWithAPlug:
    """An ext4 file system at `folder`, on a loop device. What has not reached that device is lost in a power cut.

    The device's file is on a second file system, which can be frozen so that the file is copied as of one instant.
    """

    def __init__(self, scratch):
        self.folder, self._holder = scratch / "disk", scratch / "holder"
        self._file, self._copy = self._holder / "disk.img", scratch / "copy.img"
        _mount_a_new_disk(scratch / "holder.img", self._holder, "40G")
        _mount_a_new_disk(self._file, self.folder, "32G")

    def note_what_is_written(self):
        run("fsfreeze", "--freeze", self._holder).ok()
        try:
            run("cp", "--sparse=always", self._file, self._copy).ok()
        finally:
            run("fsfreeze", "--unfreeze", self._holder).ok()

    def lose_the_rest(self):
        eventually(lambda: run("umount", self.folder).status == 0, "the disk be let go of")
        self._file.unlink()
        run("cp", "--sparse=always", self._copy, self._file).ok()
        run("mount", "-o", _MOUNT_OPTIONS, self._file, self.folder).ok()

    def close(self):
        for folder in (self.folder, self._holder):
            run("umount", "--lazy", folder)


def _mount_a_new_disk(file, folder, size):
    folder.mkdir()
    run("mke2fs", "-q", "-t", "ext4", "-T", "largefile", "-J", "size=16", "-E", "lazy_itable_init", file, size).ok()
    run("mount", "-o", _MOUNT_OPTIONS, file, folder).ok()
