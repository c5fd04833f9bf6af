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
"""The most bytes that an image may have. It must fit on a VM's disk, which is 20 GiB."""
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
        """The ids of the images that are being made, which have a folder but may have no record yet."""
        self._cleaning = anyio.Lock()

    async def room_for(self, user_id: int) -> int:
        """Returns the most bytes that a new image of this user may have."""
        await self._quotas.check_disk(user_id)
        quota = await self._quotas.of(user_id)
        left_in_quota = MAX_IMAGE
        if quota.disk is not None:
            use = await self._quotas.use(user_id)
            left_in_quota = quota.disk - (use.disk or 0)
        # An image is on the disk twice while it is unpacked.
        left_on_disk = (shutil.disk_usage(self._layout.root).free - RESERVE) // 2
        return max(1, min(MAX_IMAGE, left_in_quota, left_on_disk))

    @asynccontextmanager
    async def new_folder(self, user_id: int) -> AsyncIterator[Path]:
        """Yields an empty folder, whose name is a new image's id. It is removed unless a record names it by the end."""
        image_id = new_image_id(user_id)
        self._arriving.add(image_id)
        try:
            with host_faults("the image could not be stored"):
                self._layout.image(image_id).mkdir()
                yield self._layout.image(image_id)
        finally:
            self._arriving.remove(image_id)
            with anyio.CancelScope(shield=True):
                await self.remove_unneeded()

    async def finish(self, folder: Path, room: int) -> int:
        """Turns the tar in the folder into what the driver needs, and returns the image's size."""
        image = Image("", "", folder)
        if self._driver.own_kernel:
            scratch = folder / "scratch"
            scratch.mkdir()
            disk = await anyio.to_thread.run_sync(write_disk, image.tar, scratch)
            disk.rename(image.disk)
            os.chown(image.disk, os.geteuid(), os.getegid())
            image.disk.chmod(0o444)
            image.tar.unlink()
            await remove_tree(scratch)
        elif self._driver.needs_root:  # On a cluster, each node unpacks its own.
            await anyio.to_thread.run_sync(unpacked, image)
        root_file = image.disk if self._driver.own_kernel else image.tar
        for path in (root_file, folder, folder.parent):
            await anyio.to_thread.run_sync(sync, path)
        sizes = await disk_used([folder])
        # A container's image keeps its tar beside the unpacked files.
        limit = room if self._driver.own_kernel else 2 * room
        if sizes[folder] > limit:
            raise too_large(room)
        return sizes[folder]

    async def remove_unneeded(self) -> None:
        """Deletes the folders of images that have no record, and that no box or snapshot is made of."""
        async with self._cleaning:
            # The folders are listed before the records are loaded, so that an image which gets its record meanwhile
            # is seen either as arriving or as recorded.
            folders = [folder for folder in self._layout.images() if folder.name not in self._arriving]
            await self._index.load()
            recorded_ids = {image.id for image in self._index.records}
            unrecorded = [folder for folder in folders if folder.name not in recorded_ids]
            if not unrecorded:
                return
            await self._pool.drop_stale()
            # The folders are renamed in the transaction, so that no box can start on one that is half removed.
            unneeded = []
            async with self._store.transaction():
                builds = map(UserBuild.parse, await self._store.images.builds_in_use())
                used_ids = {build.image_id for build in builds if build}
                for folder in unrecorded:
                    if folder.name not in used_ids:
                        unneeded.append(folder.rename(folder.with_suffix(".gone")))
            for folder in unneeded:
                await remove_tree(folder)

    async def clean_forever(self) -> None:
        async for _ in self._events.follow(Topic.schedule(), Topic.rows("users"), Topic.rows("disks"), pause=_PAUSE):
            if self._layout.images():
                await self.remove_unneeded()


def too_large(room: int) -> RefusedError:
    why = "the limit" if room == MAX_IMAGE else "all that your quota and the host's disk have room for"
    return RefusedError(f"the image is over {format_size(room)}, which is {why}", "use a smaller one")
