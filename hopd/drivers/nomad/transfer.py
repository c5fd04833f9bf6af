"""Sends files to a node: images from the daemon's folder, and boxes from another node."""

from contextlib import suppress
from pathlib import Path

import anyio
from anyio.to_thread import run_sync

from box_guest.protocol.streams import StreamClosedError
from hopd.catalog.image import Image
from hopd.drivers.nomad.blocks import digest_of, records_of
from hopd.drivers.nomad.location import Files
from hopd.drivers.nomad.task_server import TaskHandle
from hopd.drivers.protocol import DriverError
from hopd.system.files import write_atomically


class ImageUploader:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._reading = anyio.Lock()

    async def _digest(self, image: Image) -> str:
        """Returns the image's digest. A build never changes, so the digest is cached on disk."""
        path = self._folder / f"{image.name}.{image.build}"
        if not path.exists():
            async with self._reading:
                if not path.exists():
                    self._folder.mkdir(exist_ok=True)
                    digest = await run_sync(digest_of, image)
                    write_atomically(path, digest.encode())
        return path.read_text()

    async def provide(self, image: Image, task: TaskHandle) -> dict[str, str]:
        """Uploads the image unless the node has that digest, and returns the fields that name it in a request."""
        digest = await self._digest(image)
        async with task.request("image", digest=digest) as stream:
            node_wants_image = await stream.receive(100) is not None
            if node_wants_image:
                records = records_of(image)
                with suppress(StreamClosedError):  # The task's answer reports the failure.
                    while record := await run_sync(next, records, b""):
                        await stream.write(record)
                    stream.write_eof()
            await task.answer(stream)
        return {"name": image.name, "build": image.build, "digest": digest}


async def transfer_box(files: Files, source: TaskHandle, copy: Files, target: TaskHandle) -> None:
    """Streams a box's archive between two nodes, unparsed. On return the whole copy is on the target's disk."""
    async with target.request("unpack", **copy.request) as arriving:
        async with source.request("pack", **files.request) as leaving:
            while data := await leaving.read():
                if arriving.closed.is_set():
                    break
                with suppress(StreamClosedError):
                    await arriving.write(data)
            reached_end = not data
            if reached_end:
                await source.answer(leaving)
                arriving.write_eof()
        await target.answer(arriving)
        if not reached_end:
            raise DriverError(f"the node {target.node} took only part of the box", "check that node")
