"""A node's folder, which all of hopd's tasks there share.

files/NAME/     a box or a saved copy, as its driver keeps it
images/DIGEST/
locks/NAME      held by whichever task is using those files or fetching that image
"""

import fcntl
import re
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import anyio

from box_guest.protocol.streams import Message
from hopd.catalog.image import Image
from hopd.drivers.protocol import BoxSpec, Driver, DriverConfig, DriverError
from hopd.drivers.registry import load_driver

_LOCK_POLL_INTERVAL = 0.05
_MIN_FREE_DISK = 1024**3


class BusyError(DriverError):
    """A file lock was not released in time."""


class Store:
    def __init__(self, root: Path) -> None:
        self._root = root

    def _path(self, kind: str, name: str) -> Path:
        if not self._root.is_absolute():
            raise DriverError(f"hopd_dir is {self._root}", "make it an absolute path in the meta of that Nomad client")
        if not re.fullmatch("[0-9a-z]{1,64}", name):
            raise DriverError(f"{name[:100]!r} cannot name a folder")
        # A container's disk holds setuid programs, so other users must be kept out.
        (self._root / kind).mkdir(mode=0o700, parents=True, exist_ok=True)
        return self._root / kind / name

    def files(self, name: str) -> Path:
        return self._path("files", name)

    def existing_files(self, name: str) -> Path:
        if not (folder := self.files(name)).is_dir():
            raise DriverError(f"the files in {folder} are gone", "put them back, or remove what they belonged to")
        return folder

    def image(self, digest: str) -> Path:
        return self._path("images", digest)

    def lock_file(self, name: str) -> Path:
        return self._path("locks", name)

    @asynccontextmanager
    async def lock(self, name: str, timeout: float = 60, *, shared: bool = False) -> AsyncIterator[None]:
        """Holds the named file lock. This keeps a box from running twice, whatever the daemon and Nomad believe."""
        deadline = anyio.current_time() + timeout
        operation = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        with open(self.lock_file(name), "w") as lock:
            while True:
                try:
                    fcntl.flock(lock, operation | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if anyio.current_time() >= deadline:
                        raise BusyError("an earlier job is still using the box's files", "try again") from None
                    await anyio.sleep(_LOCK_POLL_INTERVAL)
            yield

    def check_disk(self) -> None:
        if shutil.disk_usage(self._root).free < _MIN_FREE_DISK:
            raise DriverError(
                "the disk is full, or within 1 GiB of it", "remove boxes or snapshots, or free space there"
            )

    def driver(self, name: str, accel: str = "auto") -> Driver:
        # Shared RAM would be charged to the job that loaded it, on top of the pages that its own box then changes.
        config = DriverConfig(folder=self._path("drivers", name), accel=accel, shares_memory=False)
        driver = load_driver(name, config)
        driver.check_host()
        return driver

    def spec(self, request: Message) -> BoxSpec:
        """Returns the box that a request describes.

        The image and size are optional, since finding or destroying a machine needs only its folder.
        """
        image = request.get("image", {"name": "", "build": "", "digest": "none"})
        return BoxSpec(
            folder=self.files(request["files"]),
            image=Image(image["name"], image["build"], self.image(image["digest"])),
            cpus=request.get("cpus", 0),
            memory_mb=request.get("memory_mb", 0),
        )

    async def prepared_driver(self, name: str, accel: str, image: Image) -> Driver:
        """Returns a driver that is ready to start a box.

        It takes a trial boot to learn whether KVM works, so the answer is kept until the node reboots.
        """
        driver = self.driver(name, accel)
        if accel == "tcg" or not driver.capabilities.own_kernel:
            await driver.prepare(None)
            return driver
        accel_cache = self._path("drivers", "accel")
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
        async with self.lock("accel"):
            cached = accel_cache.read_text() if accel_cache.exists() else ""
            cached_accel, _, cached_boot_id = cached.partition(" ")
            if cached_boot_id != boot_id or accel not in ("auto", cached_accel):
                readiness = await driver.prepare(image)
                # The VM driver gives a notice only if it has to emulate.
                working_accel = "tcg" if readiness.notice else "kvm"
                accel_cache.write_text(f"{working_accel} {boot_id}")
                return driver
        driver = self.driver(name, cached_accel)
        await driver.prepare(None)
        return driver
