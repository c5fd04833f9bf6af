"""An image as a run of records, each a header and one block of a file. Its digest is the SHA-256 of that run.

Blocks of zeros are left out, so the digest does not depend on where a file system keeps holes.
"""

import errno
import hashlib
import os
import struct
from collections.abc import Iterator
from pathlib import Path

from hopd.catalog.image import Image

BLOCK = 256 * 1024
HEADER = struct.Struct("!120sQQI")
"""The file's name and size, and the block's offset and length."""
_ZEROS = bytes(BLOCK)


def records_of(image: Image) -> Iterator[bytes]:
    """Yields the records of the image and of its tools. Each file starts with a record that has no block."""
    files = list(_files_of(image, ""))
    if tools := image.tools:
        files += _files_of(tools, "tools/")
    for relative_path, path in files:
        name = os.fsencode(relative_path)
        size = path.stat().st_size
        yield HEADER.pack(name, size, 0, 0)
        for offset, block in _blocks_in(path):
            yield HEADER.pack(name, size, offset, len(block)) + block


def _files_of(image: Image, prefix: str) -> Iterator[tuple[str, Path]]:
    """Yields each file's name in the records, which starts with `prefix`, and its path on this host."""
    boot_files = sorted(path for path in image.boot.rglob("*") if path.is_file())
    root_file = image.tar if image.tar.exists() else image.disk
    for path in (root_file, *boot_files):
        yield f"{prefix}{path.relative_to(image.folder)}", path


def digest_of(image: Image) -> str:
    digest = hashlib.sha256()
    for record in records_of(image):
        digest.update(record)
    return digest.hexdigest()


def _blocks_in(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yields the offset and content of each block of the file that is not all zeros."""
    with open(path, "rb", buffering=0) as file:
        offset = 0
        while True:
            try:
                offset = os.lseek(file.fileno(), offset, os.SEEK_DATA) // BLOCK * BLOCK
            except OSError as error:
                if error.errno == errno.ENXIO:  # Only a hole is left.
                    return
                raise
            block = os.pread(file.fileno(), BLOCK, offset)
            if block != _ZEROS[: len(block)]:
                yield offset, block
            offset += BLOCK
