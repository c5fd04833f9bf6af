"""How many boxes may run at once."""

import shutil
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import anyio
import psutil

from hopd.errors import UnavailableError
from hopd.fleet.names import SIZES
from hopd.settings import Settings
from hopd.store.records import Box

_LEAST_FREE_DISK = 1024**3


class NoRoomError(UnavailableError):
    pass


@dataclass
class Capacity:
    settings: Settings
    evictors: list[Callable[[], Awaitable[bool]]] = field(default_factory=list)
    """Each ends one machine if it can. The cheapest comes first."""
    closed: bool = False

    def __post_init__(self) -> None:
        self._limit_mb = int(self.settings.overcommit * psutil.virtual_memory().total) >> 20
        self._reserved: dict[str, int] = {}
        self._evicting = anyio.Lock()

    def fits(self, size: str) -> bool:
        return sum(self._reserved.values()) + SIZES[size].memory_mb <= self._limit_mb

    def could_ever_fit(self, size: str) -> bool:
        return SIZES[size].memory_mb <= self._limit_mb

    def count(self, box: Box) -> None:
        self._reserved[box.id] = SIZES[box.size].memory_mb

    def release(self, box: Box) -> None:
        self._reserved.pop(box.id, None)

    async def reserve(self, box: Box) -> None:
        if box.id in self._reserved and not self.closed:
            return
        if not self.fits(box.size):
            async with self._evicting:
                for evict in self.evictors if self.could_ever_fit(box.size) else ():
                    while not self.fits(box.size) and await evict():
                        pass
        if self.closed:
            raise UnavailableError("the daemon is stopping", "try again once it is back")
        if not self.fits(box.size):
            raise NoRoomError(
                f"there is no room for a {box.size} box: working boxes hold {sum(self._reserved.values())} "
                f"of the {self._limit_mb} MiB that the host allows",
                "wait, suspend one, choose a smaller size, or raise the daemon's --overcommit",
            )
        self.count(box)

    def disk_is_full(self) -> bool:
        return shutil.disk_usage(self.settings.state_dir).free < _LEAST_FREE_DISK

    def check_disk(self) -> None:
        """Nothing new is made on the last of the disk, which the boxes that exist need."""
        if self.disk_is_full():
            raise UnavailableError(
                "the daemon's disk is full, or within 1 GiB of it",
                "remove boxes or snapshots, or free space there",
            )
