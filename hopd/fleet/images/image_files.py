"""The folders of users' images. Each lasts as long as a record, box or snapshot needs it."""

import os
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import anyio

from hopd.catalog.image import Image
from hopd.catalog.unpacking import write_disk
from hopd.catalog.user_builds import UserBuild, new_image_id
from hopd.core.errors import RefusedError, host_faults
from hopd.core.sizes import format_size
from hopd.drivers import Capabilities
from hopd.drivers.container.rootfs import unpacked
from hopd.fleet.accounts.quotas import Quotas
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.boxes.image_index import ImageIndex
from hopd.fleet.boxes.pool import Pool
from hopd.fleet.guards.disk_guard import RESERVE
from hopd.store.layout import Layout
from hopd.store.queries import Store
from hopd.system.files import disk_used, remove_tree, sync

MAX_IMAGE = 16 << 30
"""A VM's disk is 20 GiB."""
_PAUSE = 5


@dataclass
class ImageFiles:
    _store: Store
    _layout: Layout
    _index: ImageIndex
    _pool: Pool
    _quotas: Quotas
    _driver: Capabilities
    _events: Events

    def __post_init__(self) -> None:
        self._arriving: set[str] = set()
        self._cleaning = anyio.Lock()

    async def room_for(self, user_id: int) -> int:
        """The most bytes that a new image of theirs may have. It is on the disk twice while it is unpacked."""
        await self._quotas.check_disk(user_id)
        quota = (await self._quotas.of(user_id)).disk
        left = MAX_IMAGE if quota is None else quota - ((await self._quotas.use(user_id)).disk or 0)
        return max(1, min(MAX_IMAGE, left, (shutil.disk_usage(self._layout.root).free - RESERVE) // 2))

    @asynccontextmanager
    async def new_folder(self, user_id: int) -> AsyncIterator[Path]:
        """Its name is the image's id. It is removed unless a record names it by the end."""
        self._arriving.add(image_id := new_image_id(user_id))
        try:
            with host_faults("the image could not be stored"):
                self._layout.image(image_id).mkdir()
                yield self._layout.image(image_id)
        finally:
            self._arriving.remove(image_id)
            with anyio.CancelScope(shield=True):
                await self.remove_unneeded()

    async def finish(self, folder: Path, room: int) -> int:
        """Makes what the driver needs of the tar in it. Returns the image's size."""
        image = Image("", "", folder)
        if self._driver.own_kernel:
            (scratch := folder / "scratch").mkdir()
            (await anyio.to_thread.run_sync(write_disk, image.tar, scratch)).rename(image.disk)
            os.chown(image.disk, os.geteuid(), os.getegid())
            image.disk.chmod(0o444)
            image.tar.unlink()
            await remove_tree(scratch)
        elif self._driver.needs_root:  # On a cluster, each node unpacks its own.
            await anyio.to_thread.run_sync(unpacked, image)
        for path in (image.disk if self._driver.own_kernel else image.tar, folder, folder.parent):
            await anyio.to_thread.run_sync(sync, path)
        if (size := (await disk_used([folder]))[folder]) > room * (1 if self._driver.own_kernel else 2):
            raise too_large(room)
        return size

    async def remove_unneeded(self) -> None:
        async with self._cleaning:
            # In this order, so that an image which gets its record meanwhile is in one or the other.
            folders = [it for it in self._layout.images() if it.name not in self._arriving]
            await self._index.load()
            if not (unnamed := [it for it in folders if it.name not in {image.id for image in self._index.records}]):
                return
            await self._pool.drop_stale()
            # They lose their names in the transaction, so that no box can start on one that is half removed.
            async with self._store.transaction():
                used = {it.image_id for it in map(UserBuild.parse, await self._store.images.builds_in_use()) if it}
                unneeded = [it.rename(it.with_suffix(".gone")) for it in unnamed if it.name not in used]
            for folder in unneeded:
                await remove_tree(folder)

    async def clean_forever(self) -> None:
        async for _ in self._events.follow(Topic.schedule(), Topic.rows("users"), Topic.rows("disks"), pause=_PAUSE):
            if self._layout.images():
                await self.remove_unneeded()


def too_large(room: int) -> RefusedError:
    why = "the limit" if room == MAX_IMAGE else "all that your quota and the host's disk have room for"
    return RefusedError(f"the image is over {format_size(room)}, which is {why}", "use a smaller one")
