"""An SSH channel as something to await, with back-pressure both ways."""

import asyncio
from collections import deque
from typing import Any

import asyncssh

_READ_AHEAD = 256 * 1024
_READ_SIZE = 64 * 1024


class Pipe:
    """Turns asyncssh's callbacks for a channel into `read` and `write`, for SSH sessions and forwards alike."""

    channel: Any

    def __init__(self, connection_writable: asyncio.Event) -> None:
        self.closed = asyncio.Event()
        self.has_sent_data = False
        """Whether the client has sent any data on this channel."""
        self._connection_writable = connection_writable
        self._inbox: deque[bytes] = deque()
        self._inbox_size = 0
        self._eof = False
        self._readable = asyncio.Event()
        self._writable = asyncio.Event()
        self._writable.set()

    def connection_made(self, chan: Any) -> None:
        self.channel = chan

    @property
    def is_closing(self) -> bool:
        return hasattr(self, "channel") and self.channel.is_closing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._eof = True
        for event in (self.closed, self._readable, self._writable):
            event.set()

    def data_received(self, data: bytes, datatype: int | None) -> None:
        self.has_sent_data = True
        self._inbox.append(data)
        self._inbox_size += len(data)
        self._readable.set()
        if self._inbox_size > _READ_AHEAD:
            self.channel.pause_reading()

    def eof_received(self) -> bool:
        self._eof = True
        self._readable.set()
        return True

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    async def read(self) -> bytes:
        """Returns the next bytes from the client, or b"" at the end of its input."""
        while not self._inbox and not self._eof:
            self._readable.clear()
            await self._readable.wait()
        pieces: list[bytes] = []
        size = 0
        # The first piece is taken whatever its size, and the others while they fit.
        while self._inbox and (not pieces or size + len(self._inbox[0]) <= _READ_SIZE):
            pieces.append(self._inbox.popleft())
            size += len(pieces[-1])
        self._inbox_size -= size
        if self._inbox_size <= _READ_AHEAD // 2 and not self.closed.is_set():
            self.channel.resume_reading()
        return b"".join(pieces)

    async def read_line(self, limit: int) -> tuple[bytes, bytes]:
        """Returns the first line, or somewhat more than `limit` bytes of it, and what was read beyond that line."""
        piece = await self.read()
        data = bytearray(piece)
        while piece and b"\n" not in piece and len(data) <= limit:
            piece = await self.read()
            data += piece
        line, _, rest = bytes(data).partition(b"\n")
        return line, rest

    def put(self, data: bytes, *, errors: bool = False) -> None:
        """Writes without waiting, and drops what a client that has left cannot take."""
        if not self.channel.is_closing():
            self.channel.write(data, asyncssh.EXTENDED_DATA_STDERR if errors else None)

    async def write(self, data: bytes, *, errors: bool = False) -> None:
        self.put(data, errors=errors)
        await self._writable.wait()
        await self._connection_writable.wait()

    async def flush(self) -> None:
        """Waits until the client's window has taken everything."""
        if not self.channel.is_closing():
            self.channel.set_write_buffer_limits(0)
            await self._writable.wait()
