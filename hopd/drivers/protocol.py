"""What hopd asks of every driver, and of the machines that a driver starts."""

import socket
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from hopd.catalog.image import Image
from hopd.core.errors import UnavailableError


class DriverError(UnavailableError):
    """A driver's failure that a user can act on. It takes a message, and a hint that names the fix."""


@dataclass(frozen=True, kw_only=True)
class DriverConfig:
    folder: Path
    """A folder for the driver's files that belong to no single box. It may not exist yet."""
    accel: str = "auto"
    shares_memory: bool = True
    """Whether the copies of a box may share its RAM. That is wrong where each box has a hard limit of its own."""
    node_driver: str = "vm"
    """For a cluster: the driver that runs boxes on its nodes."""
    node_listen: tuple[str, int] = ("127.0.0.1", 8423)
    """For a cluster: where the daemon listens for its nodes."""
    node_address: tuple[str, int] | None = None
    """For a cluster: the address that nodes connect to, if it differs from `node_listen`."""


@dataclass(frozen=True, kw_only=True)
class BoxSpec:
    folder: Path
    """The folder for all of the box's files. It exists, and is empty before the first start."""
    image: Image
    cpus: int
    memory_mb: int


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    isolation: str
    own_kernel: bool
    keeps_memory: bool
    """Whether processes survive a suspend or a fork."""
    needs_root: bool = False
    mounts_tools: bool = False
    """Whether a box gets `Image.tools`, and starts with the `sh` there. Users' images need that."""


@dataclass(frozen=True, kw_only=True)
class Readiness:
    isolation: str
    notice: str = ""
    """Something that the operator should know, such as that boxes will be slow."""
    fingerprint: str = ""
    """Text that changes with whatever saved memory depends on, such as the hypervisor or the CPU."""


class Machine(Protocol):
    """A running box. It does not end with the daemon."""

    async def connect(self) -> socket.socket:
        """Returns a new connection to the link, where box-guest's supervisor answers once it is up. Raises OSError."""

    async def wait(self) -> str:
        """Returns when the machine has ended, and says why. Any number of asyncio tasks may wait."""

    async def kill(self) -> None:
        """Ends the machine at once, and returns when it is gone. Does nothing if it has already ended."""

    async def suspend(self) -> None:
        """Ends the machine, and keeps its memory in its folder if the driver can. If it raises, the machine runs on.

        hopd closes the link before it calls this.
        """

    async def save(self, target: Path, still: Callable[[], AbstractAsyncContextManager[None]], durable: bool) -> None:
        """Copies the machine, as of one instant, into an empty folder, and leaves it running.

        The machine may be paused only inside `still()`, which silences the link. Unless `durable` is true, the copy of
        its memory need not survive a power cut.
        """

    async def console(self) -> str:
        """Returns the last of what the machine has printed, to explain a failure. It works on an ended machine too."""

    async def release(self) -> None:
        """Frees what the daemon holds for this machine, and leaves it running if it is."""


class Driver(Protocol):
    capabilities: Capabilities

    def __init__(self, config: DriverConfig) -> None: ...

    def check_host(self) -> None:
        """Raises DriverError if the host lacks something. It is quick, and changes nothing."""

    async def prepare(self, image: Image | None) -> Readiness:
        """Readies the driver, and describes how it will run boxes. hopd calls this before any box is touched.

        `image` may be used for a trial boot, and is None if no image is built.
        """

    async def start(self, spec: BoxSpec) -> Machine:
        """Boots the box from its disk, which is made on first use, and drops any saved memory."""

    async def clone(self, saved: Path, spec: BoxSpec) -> None:
        """Gives a new box what `Machine.save` left in `saved`. The box must still work once `saved` is deleted."""

    def has_memory(self, spec: BoxSpec) -> bool:
        """Returns whether a suspend or a clone has left memory to restore."""

    async def restore(self, spec: BoxSpec) -> Machine | None:
        """Resumes the box from its saved memory, and consumes that memory.

        Returns None if the memory cannot be loaded. If this raises, the memory is kept.
        """

    async def adopt(self, spec: BoxSpec) -> Machine | None:
        """Finds the machine that an earlier daemon left running, even if that daemon died while starting it."""

    async def destroy(self, spec: BoxSpec) -> None:
        """Frees whatever a stopped box holds outside its folder, which hopd then deletes. It is safe to repeat."""
