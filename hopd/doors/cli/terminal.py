"""What a control command needs of the client's terminal."""

from collections.abc import Awaitable, Callable
from typing import Protocol


class Terminal(Protocol):
    @property
    def print(self) -> Callable[[str], Awaitable[None]]:
        """Writes text to stdout."""

    @property
    def complain(self) -> Callable[[str], None]:
        """Writes text to stderr."""

    @property
    def width(self) -> int | None:
        """The number of columns, or None if the client has not asked for a pty."""

    @property
    def height(self) -> int | None:
        """The number of rows, or None if the client has not asked for a pty."""

    def set_farewell(self, data: bytes) -> None:
        """Sets what is written if the daemon stops during the command, to give the terminal back as it was."""

    async def read_keys(self) -> bytes:
        """Returns what is typed next, as it is typed, and nothing once the client has closed its input."""

    async def read_input(self, what: str, limit: int) -> bytes:
        """Returns all of stdin, or somewhat more than `limit` bytes of it. A prompt calls it `what`."""

    async def read(self) -> bytes:
        """Returns the next bytes of stdin, and none at its end."""

    async def write(self, data: bytes) -> None:
        """Writes bytes to stdout, exactly as they are."""

    async def interrupted(self) -> None:
        """Returns at Ctrl-C."""
