"""The archive that a VM boots from: the image's busybox and modules, and this release's box-guest."""

import stat
from pathlib import Path, PurePosixPath

from hopd.catalog.image import Image
from hopd.drivers.guest_package import guest_files

INIT_SCRIPT = (Path(__file__).parent / "init.sh").read_text()


def make_initrd(image: Image) -> bytes:
    files = {"init": INIT_SCRIPT.encode(), "busybox": (image.boot / "busybox").read_bytes()}
    files |= {f"modules/{path.name}": path.read_bytes() for path in (image.boot / "modules").iterdir()}
    files |= {f"box-guest/{name}": content for name, content in guest_files().items()}
    folders = sorted({str(parent) for name in files for parent in PurePosixPath(name).parents} - {"."})
    entries = [(name, stat.S_IFDIR | 0o755, b"") for name in folders]
    entries += [(name, stat.S_IFREG | 0o755, content) for name, content in files.items()]
    return b"".join(_entry(number, *entry) for number, entry in enumerate([*entries, ("TRAILER!!!", 0, b"")], 1))


def _entry(inode: int, name: str, mode: int, content: bytes) -> bytes:
    """In cpio's "newc" format."""
    fields = (inode, mode, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(name) + 1, 0)
    head = f"070701{''.join(f'{field:08x}' for field in fields)}{name}\0".encode()
    return b"".join(part + bytes(-len(part) % 4) for part in (head, content))
