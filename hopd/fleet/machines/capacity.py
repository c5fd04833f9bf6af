"""How many boxes may run at once. One host counts their memory itself, and a cluster leaves that to its scheduler."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

import anyio
import psutil

from hopd.core.errors import UnavailableError
from hopd.drivers import Node, NoRoomError, OutOfReachError
from hopd.fleet.accounts.quotas import Quotas
from hopd.fleet.base.names import SIZES
from hopd.settings import Settings
from hopd.store.records import NOBODY, Box
from hopd.system.memory import RESERVE, spare_memory

Evictor = Callable[[str], Awaitable[bool]]
"""Ends one machine if it can, and returns whether it did. It takes the name of a node, or "" for any node."""

_LEAST_FREE_DISK = 1024**3


def _memory_is_short() -> bool:
    """Returns whether the host has too little memory to start a box, though it may have enough for those that run."""
    return spare_memory() < RESERVE


@dataclass
class Capacity(ABC):
    """What one host and a cluster have in common: reservations, eviction, and the daemon's own disk."""

    _settings: Settings
    _quotas: Quotas

    def __post_init__(self) -> None:
        self.evictors: list[Evictor] = []
        """The ways to make room, cheapest first."""
        self.closed = False
        """Whether the daemon is stopping, in which case no box may start."""
        self.nodes: Mapping[str, Node] | None = None
        """A cluster's nodes by name, as last surveyed. None on one host."""
        self._reserved: dict[str, int] = {}
        """The MiB of memory that are held for each box, by its id."""
        self._evicting = anyio.Lock()

    @abstractmethod
    def fits(self, size: str) -> bool:
        """Returns False if a box of this size is known not to fit beside those that hold room."""

    @abstractmethod
    def could_ever_fit(self, size: str) -> bool:
        """Returns whether a box of this size would fit if no other were running."""

    def reserve_unchecked(self, box: Box) -> None:
        """Holds room for the box without checking that there is any."""
        self._reserved[box.id] = SIZES[box.size].memory_mb

    def release(self, box: Box) -> None:
        self._reserved.pop(box.id, None)

    async def evict_one(self) -> bool:
        """Ends a spare or suspends an idle box, and returns whether there was one."""
        async with self._evicting:
            for evict in self.evictors:
                if await evict(""):
                    return True
        return False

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
            message = "the daemon's disk is full, or within 1 GiB of it"
            if advice := await self._quotas.trash_advice(user_id):
                message += f"; {advice}"
            raise UnavailableError(message, "delete boxes with rm --purge, or free space on its host")


class HostCapacity(Capacity):
    """The room on the daemon's own host: its memory, times --overcommit."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._limit_mb = int(self._settings.overcommit * psutil.virtual_memory().total) >> 20

    def fits(self, size: str) -> bool:
        needed_mb = sum(self._reserved.values()) + SIZES[size].memory_mb
        return needed_mb <= self._limit_mb and not _memory_is_short()

    def could_ever_fit(self, size: str) -> bool:
        return SIZES[size].memory_mb <= self._limit_mb

    async def reserve(self, box: Box) -> None:
        """Holds room for the box, and evicts others if it must. Raises NoRoomError."""
        if box.id in self._reserved and not self.closed:
            return
        if not self.fits(box.size):
            await self._make_room(box.size)
        self._check_open()
        if _memory_is_short():
            raise NoRoomError("the host is short of memory", "wait, suspend a box, or free memory on the daemon's host")
        if not self.fits(box.size):
            raise NoRoomError(
                f"there is no room for a {box.size} box: working boxes hold {sum(self._reserved.values())} "
                f"of the {self._limit_mb} MiB that the host allows",
                "wait, suspend one, choose a smaller size, or raise the daemon's --overcommit",
            )
        self.reserve_unchecked(box)

    async def _make_room(self, size: str) -> None:
        """Evicts machines until a box of this size fits, or no more can be evicted."""
        async with self._evicting:
            if not self.could_ever_fit(size):
                return
            for evict in self.evictors:
                while not self.fits(size):
                    if not await evict(""):
                        break


class ClusterCapacity(Capacity):
    """The room on a cluster's nodes, which is found out by asking its scheduler for some."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.nodes = {}

    def fits(self, size: str) -> bool:
        return True

    def could_ever_fit(self, size: str) -> bool:
        if not self.nodes:
            return True
        return SIZES[size].memory_mb <= max(node.memory_mb for node in self.nodes.values())

    def is_lost(self, node: str) -> bool:
        """Returns whether the node is lost or missing from the survey. While no node is known, none counts as lost."""
        if not node or not self.nodes:
            return False
        return node not in self.nodes or self.nodes[node].lost

    async def place(self, box: Box, node: str, ask_for_room: Callable[[], Awaitable[None]]) -> None:
        """Asks the cluster for room, and evicts one machine after each refusal. Raises NoRoomError if none is left.

        If `node` is named, only boxes there are evicted.
        """
        # A spare evicts nothing: an evictor waits for spares that are starting, so the two would deadlock.
        may_evict = box.user_id != NOBODY and self.could_ever_fit(box.size)
        evictors = list(self.evictors) if may_evict else []
        while True:
            self._check_open()
            try:
                return await ask_for_room()
            except OutOfReachError:
                raise
            except NoRoomError:
                if evictors:
                    async with self._evicting:
                        while evictors and not await evictors[0](node):
                            del evictors[0]
                if not evictors:
                    raise
