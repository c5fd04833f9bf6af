"""How many boxes may run at once. On a cluster that is for its scheduler to say."""

import shutil
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

import anyio
import psutil

from hopd.core.errors import UnavailableError
from hopd.drivers import Node, NoRoomError, OutOfReachError
from hopd.fleet.accounts.quotas import Quotas
from hopd.fleet.base.names import SIZES
from hopd.settings import Settings
from hopd.store.records import NOBODY, Box
from hopd.system.memory import RESERVE, spare_memory

_LEAST_FREE_DISK = 1024**3


def _memory_is_short() -> bool:
    """Too short to start a box, though not yet to keep those that run."""
    return spare_memory() < RESERVE


@dataclass
class Capacity:
    _settings: Settings
    _quotas: Quotas
    evictors: list[Callable[[str], Awaitable[bool]]] = field(default_factory=list)
    """Each ends one machine if it can, on the node named if one is. The cheapest comes first."""
    closed: bool = False
    """The daemon is stopping, so no box may start."""
    nodes: Mapping[str, Node] | None = None
    """None unless boxes run on a cluster."""

    def __post_init__(self) -> None:
        self._limit_mb = int(self._settings.overcommit * psutil.virtual_memory().total) >> 20
        self._reserved: dict[str, int] = {}
        self._evicting = anyio.Lock()

    def fits(self, size: str) -> bool:
        if self.nodes is not None:
            return True
        return sum(self._reserved.values()) + SIZES[size].memory_mb <= self._limit_mb and not _memory_is_short()

    def could_ever_fit(self, size: str) -> bool:
        limits = [self._limit_mb] if self.nodes is None else [node.memory_mb for node in self.nodes.values()]
        return not limits or SIZES[size].memory_mb <= max(limits)

    def is_lost(self, node: str) -> bool:
        return bool(node and self.nodes and (node not in self.nodes or self.nodes[node].lost))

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
                    while not self.fits(box.size) and await evict(""):
                        pass
        self._check_open()
        if self.nodes is None and _memory_is_short():
            raise NoRoomError("the host is short of memory", "wait, suspend a box, or free memory on the daemon's host")
        if not self.fits(box.size):
            raise NoRoomError(
                f"there is no room for a {box.size} box: working boxes hold {sum(self._reserved.values())} "
                f"of the {self._limit_mb} MiB that the host allows",
                "wait, suspend one, choose a smaller size, or raise the daemon's --overcommit",
            )
        self.count(box)

    async def evict_one(self) -> bool:
        """Ends a spare or suspends an idle box, and returns whether there was one."""
        async with self._evicting:
            for evict in self.evictors:
                if await evict(""):
                    return True
        return False

    async def place(self, box: Box, node: str, ask: Callable[[], Awaitable[None]]) -> None:
        """As `reserve`, but `ask` gets the room from a cluster. If `node` is named, only boxes there are evicted."""
        # A spare evicts nothing: an evictor waits for spares that are starting, so the two would deadlock.
        evictors = list(self.evictors) if box.user_id != NOBODY and self.could_ever_fit(box.size) else []
        while True:
            self._check_open()
            try:
                return await ask()
            except OutOfReachError:
                raise
            except NoRoomError:
                if evictors:
                    async with self._evicting:
                        while evictors and not await evictors[0](node):
                            del evictors[0]
                if not evictors:
                    raise

    def _check_open(self) -> None:
        if self.closed:
            raise UnavailableError("the daemon is stopping", "try again once it is back")

    def disk_is_full(self) -> bool:
        return shutil.disk_usage(self._settings.state_dir).free < _LEAST_FREE_DISK

    async def check_disk(self, user_id: int) -> None:
        """Refuses new boxes and snapshots when the disk is nearly full, to leave the rest for existing boxes."""
        if self.disk_is_full():
            await self._quotas.reclaim(None)
        if self.disk_is_full():
            full = "the daemon's disk is full, or within 1 GiB of it"
            advice = await self._quotas.trash_advice(user_id)
            raise UnavailableError(
                f"{full}; {advice}" if advice else full, "delete boxes with rm --purge, or free space on its host"
            )
