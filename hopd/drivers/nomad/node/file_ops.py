"""Handlers for the daemon's requests on images, and on the files of boxes that are not running."""

import math

from box_guest.protocol.streams import Message, Stream
from hopd.drivers.nomad.node import archive, images
from hopd.drivers.nomad.node.store import BusyError, Store
from hopd.system.files import remove_tree, sync


class FileOps:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def image(self, stream: Stream, request: Message) -> None:
        """Receives an image, unless the node has it already. An empty message asks the daemon to send it."""
        folder = self._store.image(request["digest"])
        if not folder.exists():
            async with self._store.lock(request["digest"], math.inf):
                if not folder.exists():
                    self._store.check_disk()
                    await stream.send({})
                    await images.receive(stream, folder)

    async def make(self, _: Stream, request: Message) -> None:
        """Makes an empty folder for a box's files."""
        folder = self._store.files(request["files"])
        self._store.check_disk()
        folder.mkdir()
        sync(folder.parent)

    async def clone(self, stream: Stream, request: Message) -> Message:
        """Makes a new box's files from the saved copy that the request names as `source`."""
        spec = self._store.spec(request)
        driver = self._store.driver(request["driver"])
        async with self._store.lock(request["source"], shared=True), self._store.lock(request["files"]):
            await self.make(stream, request)
            await driver.clone(self._store.existing_files(request["source"]), spec)
        return {"memory": driver.has_memory(spec)}

    async def tidy(self, _: Stream, request: Message) -> None:
        """Kills a machine that has outlived its task, and deletes its files unless the request says `keep`."""
        spec = self._store.spec(request)
        keep = request["keep"]
        try:
            async with self._store.lock(request["files"], timeout=0 if keep else 30):
                await self._kill_orphan(request)
                if not keep:
                    await remove_tree(spec.folder)
                    self._store.lock_file(request["files"]).unlink()
        except BusyError:
            if not keep:  # With `keep`, the lock's holder is a newer task, which has dealt with the orphan.
                raise

    async def _kill_orphan(self, request: Message) -> None:
        spec = self._store.spec(request)
        driver = self._store.driver(request["driver"])
        if machine := await driver.adopt(spec):
            await machine.kill()
            await machine.release()
        await driver.destroy(spec)

    async def pack(self, stream: Stream, request: Message) -> None:
        async with self._store.lock(request["files"]):
            await self._kill_orphan(request)
            await archive.pack(self._store.existing_files(request["files"]), stream)

    async def unpack(self, stream: Stream, request: Message) -> None:
        self._store.driver(request["driver"])  # Refuse the box if this node lacks its driver.
        async with self._store.lock(request["files"]):
            await self.make(stream, request)
            await archive.unpack(stream, self._store.files(request["files"]), self._store.check_disk)
