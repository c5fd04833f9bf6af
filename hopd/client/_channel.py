"""One command's SSH channel, with back-pressure both ways."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from hopd.client._models import Chunk

if TYPE_CHECKING:
    from asyncssh import SSHClientChannel

_READ_AHEAD = 1024 * 1024


class Channel:
    """A command's input and output. It has the callbacks of an asyncssh session, without importing that library."""

    def __init__(self, first_input: bytes, on_close: Callable[[], None]) -> None:
        self.status: int | None = None
        self.exit_message: str | None = None
        """The message of an exit signal."""
        self._first_input = first_input
        self._on_close = on_close
        self._inbox: deque[Chunk] = deque()
        self._held = 0
        self._ended = False
        self._closed = False
        self._readable = asyncio.Event()
        self._writable = asyncio.Event()
        self._writable.set()

    async def read(self) -> Chunk | None:
        """Returns the next output, or None once the channel has closed."""
        while not self._inbox:
            if self._closed:
                return None
            self._readable.clear()
            await self._readable.wait()
        chunk = self._inbox.popleft()
        self._held -= len(chunk.data)
        if not self._inbox and not self._closed:
            self._ssh.resume_reading()
        return chunk

    def _put(self, data: bytes) -> None:
        """Writes to the channel, or drops the data if the command has ended."""
        if not self._ssh.is_closing():
            self._ssh.write(data)

    async def write(self, data: bytes) -> None:
        self._put(data)
        await self._writable.wait()

    def write_eof(self) -> None:
        if not self._ssh.is_closing():
            self._ssh.write_eof()

    def signal(self, name: str) -> None:
        if not self._ssh.is_closing():
            self._ssh.send_signal(name)

    def close(self) -> None:
        if not self._closed:
            self._ssh.abort()

    def connection_made(self, chan: "SSHClientChannel[bytes]") -> None:
        self._ssh = chan
        self._put(self._first_input)  # Sending it ahead of the command saves a round trip.

    def session_started(self) -> None:
        pass

    def data_received(self, data: bytes, datatype: int | None) -> None:
        self._inbox.append(Chunk("stderr" if datatype else "stdout", data))
        self._held += len(data)
        self._readable.set()
        if self._held > _READ_AHEAD and not self._ended:
            self._ssh.pause_reading()

    def eof_received(self) -> bool:
        return True

    def exit_status_received(self, status: int) -> None:
        self.status = status
        self._drain_after_exit()

    def exit_signal_received(self, signal: str, core_dumped: bool, msg: str, lang: str) -> None:
        self.exit_message = msg
        self._drain_after_exit()

    def _drain_after_exit(self) -> None:
        """Reads what asyncssh still buffers, at most a window.

        The exit status can arrive ahead of that data, and a lost connection would discard it.
        """
        self._ended = True
        self._ssh.resume_reading()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed = True
        self._readable.set()
        self._writable.set()
        self._on_close()
