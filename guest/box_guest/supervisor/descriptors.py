"""Pipes and terminals, read and written without blocking."""

import asyncio
import fcntl
import os
from contextlib import suppress

from box_guest.protocol.wire import MAX_PAYLOAD

_BULK_READ_SIZE = 4 * MAX_PAYLOAD


class Descriptor:
    """A file descriptor with asynchronous reads and writes. Its `number` is -1 once it is closed."""

    def __init__(self, number: int) -> None:
        os.set_blocking(number, False)
        self.number = number
        self._finishing = False
        self._bytes_left = 0
        """How much more may be read after `finish`."""
        self._read_size = MAX_PAYLOAD
        self._ready = asyncio.Event()
        self._writable = asyncio.Event()

    async def read(self) -> bytes:
        """Waits for data and returns it. Returns b"" at the end of the input."""
        loop = asyncio.get_running_loop()
        while self.number >= 0 and not (self._finishing and self._bytes_left <= 0):
            try:
                data = os.read(self.number, self._read_size)
            except BlockingIOError:
                if self._finishing:
                    break
            except OSError:  # A pty raises EIO when its other side has closed.
                break
            else:
                self._bytes_left -= len(data)
                if len(data) == self._read_size and self._read_size < _BULK_READ_SIZE:
                    self._grow_pipe()
                return data
            self._ready.clear()
            loop.add_reader(self.number, self._ready.set)
            try:
                await self._ready.wait()
            finally:
                if self.number >= 0:
                    loop.remove_reader(self.number)
        return b""

    def _grow_pipe(self) -> None:
        """Enlarges a busy pipe and its reads, since each turn of the event loop costs a millisecond under emulation."""
        self._read_size = _BULK_READ_SIZE
        with suppress(OSError):
            fcntl.fcntl(self.number, fcntl.F_SETPIPE_SZ, 2 * _BULK_READ_SIZE)

    def finish(self) -> None:
        """Makes `read` end after the data that is buffered now, even if a child keeps the other side open."""
        self._finishing = True
        self._bytes_left = 1024 * 1024
        self._ready.set()

    async def discard_the_rest(self) -> None:
        """Reads on until every writer has gone, and then closes. A writer would die of a pipe that nobody reads."""
        self._finishing = False
        try:
            while await self.read():
                await asyncio.sleep(0)
        finally:
            self.close()

    async def write(self, data: bytes) -> None:
        loop = asyncio.get_running_loop()
        while data:
            try:
                written = os.write(self.number, data)
                data = data[written:]
            except BlockingIOError:
                self._writable.clear()
                loop.add_writer(self.number, self._writable.set)
                try:
                    await self._writable.wait()
                finally:
                    if self.number >= 0:
                        loop.remove_writer(self.number)

    def close(self) -> None:
        if self.number >= 0:
            loop = asyncio.get_running_loop()
            loop.remove_reader(self.number)
            loop.remove_writer(self.number)
            os.close(self.number)
            self.number = -1
            self._ready.set()
            self._writable.set()
