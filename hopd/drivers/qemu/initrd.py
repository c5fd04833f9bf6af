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
    entries.append(("TRAILER!!!", 0, b""))
    return b"".join(_entry(inode, *entry) for inode, entry in enumerate(entries, 1))


def _entry(inode: int, name: str, mode: int, content: bytes) -> bytes:
    """Returns one entry of the archive, in cpio's "newc" format."""
    fields = (inode, mode, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(name) + 1, 0)
    hex_fields = "".join(f"{field:08x}" for field in fields)
    header = f"070701{hex_fields}{name}\0".encode()
    return _padded(header) + _padded(content)


def _padded(data: bytes) -> bytes:
    """Pads the data with zeros to a multiple of four bytes."""
    return data + bytes(-len(data) % 4)
