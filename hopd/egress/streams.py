"""Byte streams, as the relay needs them."""

from contextlib import suppress

import anyio
from anyio.abc import ByteStream

from box_guest.protocol.streams import Stream
from hopd.core.concurrency import task_group

_READ_SIZE = 256 * 1024


class BoxStream(ByteStream):
    """Adapts a link stream to anyio's ByteStream. `aclose` only sends EOF: the stream's opener closes it."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    async def receive(self, max_bytes: int = _READ_SIZE) -> bytes:
        if data := await self._stream.read(max_bytes):
            return data
        raise anyio.EndOfStream

    async def send(self, item: bytes) -> None:
        await self._stream.write(item)

    async def send_eof(self) -> None:
        self._stream.write_eof()

    async def aclose(self) -> None:
        self._stream.write_eof()


class Peekable(ByteStream):
    """A stream whose next bytes can be looked at before they are received."""

    def __init__(self, inner: ByteStream) -> None:
        self.ahead = b""
        """Bytes that have been peeked at and not yet received."""
        self._inner = inner

    async def peek_more(self) -> bool:
        """Reads more into `ahead`. Returns False at the end of the stream."""
        try:
            data = await self._inner.receive()
        except anyio.EndOfStream:
            return False
        self.ahead += data
        return True

    async def receive(self, max_bytes: int = _READ_SIZE) -> bytes:
        if not self.ahead:
            return await self._inner.receive(max_bytes)
        data = self.ahead[:max_bytes]
        self.ahead = self.ahead[max_bytes:]
        return data

    async def send(self, item: bytes) -> None:
        await self._inner.send(item)

    async def send_eof(self) -> None:
        await self._inner.send_eof()

    async def aclose(self) -> None:
        await self._inner.aclose()


async def speaks_first(one: Peekable, other: Peekable) -> bool:
    """Waits until either stream has sent something or ended. Returns whether `one` has sent something."""

    async def listen(stream: Peekable, scope: anyio.CancelScope) -> None:
        await stream.peek_more()
        scope.cancel()

    if not one.ahead and not other.ahead:
        async with task_group() as group:
            group.start_soon(listen, one, group.cancel_scope)
            group.start_soon(listen, other, group.cancel_scope)
    return bool(one.ahead)


async def splice(one: ByteStream, other: ByteStream) -> None:
    """Copies both ways until both have ended, passing on each half-close."""

    async def copy(source: ByteStream, target: ByteStream, scope: anyio.CancelScope) -> None:
        with suppress(anyio.EndOfStream):
            while True:
                await target.send(await source.receive(_READ_SIZE))
        try:
            await target.send_eof()
        except NotImplementedError:  # TLS has no half-close.
            scope.cancel()

    async with task_group() as group:
        group.start_soon(copy, one, other, group.cancel_scope)
        group.start_soon(copy, other, one, group.cancel_scope)
