"""What a driver implements beside `Driver` if its boxes run on other hosts. A driver for one host needs none of it."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

from hopd.drivers.protocol import BoxSpec, DriverError


class NoRoomError(DriverError):
    """The box cannot run just now. The daemon may evict another to make room, and work that can wait retries."""


class OutOfReachError(NoRoomError):
    """The node is lost or takes no work, or the scheduler does not answer, so evicting a box would not help."""


@dataclass(frozen=True, kw_only=True)
class Node:
    lost: bool
    """Whether the scheduler does not report the node as ready. The node may come back, with its files."""
    memory_mb: int
    """The memory of the largest box that the node could hold."""


@dataclass(frozen=True, kw_only=True)
class Survey:
    """The state of a cluster at one moment."""

    nodes: Mapping[str, Node]
    """The nodes by name. A node that is missing from this mapping also counts as lost."""
    leaving: frozenset[Path]
    """The folders of the running boxes that their nodes want suspended, as when a node is being drained."""


@runtime_checkable
class Cluster(Protocol):
    """The further methods of a driver whose boxes run on the nodes of a cluster.

    A saved copy is what `Machine.save` makes, such as a snapshot. On the daemon's host, the folder of a box or a saved
    copy holds only a record of which node has its files.

    `Machine.kill` and `Driver.destroy` return even if the node is away, and take effect when it is back.
    """

    def serving(self) -> AbstractAsyncContextManager[None]:
        """Returns a context that must be open during every other call but `check_host`. Boxes outlive the context."""

    def surveys(self) -> AsyncIterator[Survey]:
        """Yields the cluster's state at once, and again after each change."""

    def node_of(self, folder: Path) -> str:
        """Returns the node that has the files of this box or saved copy, or "" if there are none yet."""

    async def place(self, spec: BoxSpec, beside: Path | None = None) -> None:
        """Holds room for the box's next start, on the node that has its files.

        A box with no files yet goes to the node that has the saved copy in the folder `beside`, from which it will be
        made. With neither, any node will do. Raises NoRoomError if the room cannot be had. The call is safe to repeat,
        and `unplace` or `Driver.destroy` undoes it.
        """

    def unplace(self, spec: BoxSpec) -> None:
        """Gives back the room held for a start that will not happen."""

    async def check_move(self, spec: BoxSpec, node: str) -> None:
        """Raises if the move is already known to be impossible. Called while the box still runs."""

    async def move(self, spec: BoxSpec, node: str) -> None:
        """Moves a stopped box's files to another node. Even on failure, the node in `node_of` has them all."""

    async def discard(self, saved: Path) -> None:
        """Frees what `Machine.save` left on a node for this folder, as `Driver.destroy` does for a box."""
