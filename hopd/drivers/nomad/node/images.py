"""Receives an image from the daemon. The image is renamed into place only once its digest is verified."""

import hashlib
import os
import re
from pathlib import Path

from anyio.to_thread import run_sync

from box_guest.protocol.streams import Stream
from hopd.drivers.nomad.blocks import BLOCK, HEADER
from hopd.drivers.protocol import DriverError
from hopd.system.files import remove_tree, sync

_NAME = re.compile(rb"root\.tar|(tools/)?(root\.ext4|boot(/\w[\w.+-]*){1,2})")


async def receive(stream: Stream, folder: Path) -> None:
    """Reads an image's records from the stream into `folder`, whose name is the digest that they must have."""
    draft = folder.with_suffix(".draft")
    digest = hashlib.sha256()
    await remove_tree(draft)
    try:
        while header := await stream.read_exactly(HEADER.size):
            padded_name, size, offset, length = HEADER.unpack(header)
            name = padded_name.rstrip(b"\0")
            if not _NAME.fullmatch(name) or length > BLOCK or offset + length > size:
                raise DriverError("the image holds a file that it should not", "build it again")
            block = await stream.read_exactly(length) or b""
            digest.update(header + block)
            _write(draft / name.decode(), size, offset, block)
        if digest.hexdigest() != folder.name:
            raise DriverError(
                "the image that arrived does not have its digest",
                "try again; if the daemon's copy has changed, use hopd catalog build --force",
            )
        await run_sync(_make_read_only, draft)
        draft.rename(folder)
        sync(folder.parent)
    finally:
        await remove_tree(draft)


def _write(path: Path, size: int, offset: int, block: bytes) -> None:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        os.truncate(path, size)
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(block)


def _make_read_only(draft: Path) -> None:
    for path in (*draft.rglob("*"), draft):
        path.chmod(0o755 if path.is_dir() else 0o444)
        sync(path)
