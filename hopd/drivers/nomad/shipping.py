"""Files on their way to a node: images from the daemon's folder, and boxes from another node."""

from contextlib import suppress
from pathlib import Path

import anyio
from anyio.to_thread import run_sync

from box_guest.streams import StreamClosedError
from hopd.catalog.image import Image
from hopd.drivers.nomad.blocks import digest_of, records_of
from hopd.drivers.nomad.switchboard import Line
from hopd.drivers.nomad.whereabouts import Files
from hopd.drivers.protocol import DriverError
from hopd.files import write_atomically


class Images:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._reading = anyio.Lock()

    async def _digest(self, image: Image) -> str:
        """A build never changes, so it is read once."""
        path = self._folder / f"{image.name}.{image.build}"
        if not path.exists():
            async with self._reading:
                if not path.exists():
                    self._folder.mkdir(exist_ok=True)
                    write_atomically(path, (await run_sync(digest_of, image)).encode())
        return path.read_text()

    async def provide(self, image: Image, line: Line) -> dict[str, str]:
        """Returns what the task is to call the image. It is sent only if the node has none of that digest."""
        digest = await self._digest(image)
        async with line.request("image", digest=digest) as stream:
            if await stream.receive(100) is not None:
                records = records_of(image)
                with suppress(StreamClosedError):  # The answer says why.
                    while record := await run_sync(next, records, b""):
                        await stream.write(record)
                    stream.write_eof()
            await line.answer(stream)
        return {"name": image.name, "build": image.build, "digest": digest}


async def ship(files: Files, source: Line, copy: Files, target: Line) -> None:
    """The daemon passes the archive on unread. When this returns, the copy is whole and on the target's disk."""
    async with target.request("unpack", **copy.request) as arriving:
        async with source.request("pack", **files.request) as leaving:
            while (data := await leaving.read()) and not arriving.closed.is_set():
                with suppress(StreamClosedError):
                    await arriving.write(data)
            if not data:
                await source.answer(leaving)
                arriving.write_eof()
        await target.answer(arriving)
        if data:
            raise DriverError(f"the node {target.node} took only part of the box", "check that node")
