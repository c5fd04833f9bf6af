"""One connection to a box, from the greeting until it is lost."""

import asyncio
import secrets
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import cast

import anyio
import structlog

from box_guest.protocol import wire
from box_guest.protocol.requests import Hush, LinkToBox
from box_guest.protocol.streams import Link, LinkLostError, ProtocolError, Stream
from hopd.core.limits import TokenBucket

log = structlog.get_logger()

# Stream data waits for a full transport, but control replies cannot. So a box that provokes replies and never reads
# them is disconnected at this size.
_MAX_UNREAD = 32 * 1024 * 1024
# A box that exceeds this rate is read more slowly, which delays no other box. In full frames it is 2 GB a second.
FRAMES_A_SECOND = 30_000
# Opening a stream counts as this many frames.
_STREAM_COST = 60
_PAUSE_TIMEOUT = 30
_GREETING_TIMEOUT = 3
_HIGH_WATER = 512 * 1024


class GuestTooOldError(Exception):
    """The supervisor speaks another version of the protocol."""


@asynccontextmanager
async def open_link(connection: socket.socket, on_stream: Callable[[Stream], None]) -> AsyncIterator[LinkToBox]:
    """Greets the guest on the socket, and yields the link. The link is dropped when the block ends.

    This waits for as long as the guest takes to answer. Raises LinkLostError if the socket closes first, and
    GuestTooOldError if the guest speaks another version of the protocol.
    """
    loop = asyncio.get_running_loop()
    transport, protocol = await loop.create_connection(lambda: _LinkProtocol(on_stream), sock=connection)
    try:
        await protocol.shake_hands()
        if protocol.link is None:
            raise GuestTooOldError if protocol.too_old else LinkLostError
        yield protocol.link
    finally:
        protocol.connection_lost(None)
        transport.abort()


@asynccontextmanager
async def paused_link(link: LinkToBox) -> AsyncIterator[None]:
    """Stops all traffic on the link, in both directions, during the block. Every stream stays open.

    QEMU moves a serial port's bytes even while its guest is stopped, which would spoil the memory being saved.
    """
    protocol = cast(_LinkProtocol, link.transport)
    try:
        with await link.open(Hush(op="hush")) as stream:
            protocol.held = bytearray()
            with anyio.fail_after(_PAUSE_TIMEOUT):
                await stream.result()
        yield
    finally:
        held = protocol.held
        protocol.held = None
        protocol.write(bytes(held or b""))


class _LinkProtocol(asyncio.Protocol):
    """The transport under a `Link`. It does the handshake, decodes frames, and limits what a box can cost."""

    def __init__(self, on_stream: Callable[[Stream], None]) -> None:
        self.writable = asyncio.Event()
        self._handshake_done = asyncio.Event()
        self.link: LinkToBox | None = None
        self.too_old = False
        self.held: bytearray | None = None
        """The bytes that wait to be sent while the link is paused, or None if it is not paused."""
        self._on_stream = on_stream
        self._decoder = wire.Decoder()
        self._rate_limit = TokenBucket(FRAMES_A_SECOND, 4 * FRAMES_A_SECOND)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(_HIGH_WATER)
        self.writable.set()
        self._greet()

    async def shake_hands(self) -> None:
        """Waits until the guest has answered the greeting, or the connection is lost.

        The greeting is repeated after ever longer waits, since a guest from an earlier release can drop its answer.
        """
        timeout = _GREETING_TIMEOUT
        while not self._handshake_done.is_set():
            with anyio.move_on_after(timeout):
                await self._handshake_done.wait()
            if not self._handshake_done.is_set():
                self._greet()
                timeout *= 2

    def _greet(self) -> None:
        self._nonce = secrets.token_bytes(wire.NONCE_SIZE)
        self.write(wire.encode_greeting(wire.Greeting(self._nonce)))

    def write(self, data: bytes) -> None:
        if self._transport.is_closing():
            return
        if self.held is None:
            self._transport.write(data)
        else:
            self.held += data
        unread = self._transport.get_write_buffer_size() + len(self.held or b"")
        if unread > _MAX_UNREAD:
            log.warning("dropping a link that is not being read")
            self._transport.abort()

    def data_received(self, data: bytes) -> None:
        cost = 1
        try:
            for event in self._decoder.feed(data):
                if isinstance(event, wire.Frame) and event.kind is wire.Kind.OPEN:
                    cost += _STREAM_COST
                else:
                    cost += 1
                self._handle_event(event)
        except ProtocolError as error:
            log.warning("dropping a link that broke the protocol", reason=str(error))
            self._transport.abort()
            return
        pause = self._rate_limit.spend(cost)
        if pause and not self._transport.is_closing():
            self._transport.pause_reading()
            asyncio.get_running_loop().call_later(pause, self._resume_reading)

    def _resume_reading(self) -> None:
        if not self._transport.is_closing():
            self._transport.resume_reading()

    def _handle_event(self, event: wire.Frame | wire.Greeting | wire.OutOfSync) -> None:
        if self.link:
            if not isinstance(event, wire.Frame):
                raise ProtocolError("bytes that are not a frame")
            self.link.take(event)
        elif isinstance(event, wire.Greeting) and event.nonce == wire.READY_NONCE:
            self._greet()
        elif isinstance(event, wire.Greeting) and event.nonce == self._nonce:
            self.too_old = event.version != wire.PROTOCOL
            self.link = None if self.too_old else Link(self, self._nonce, self._on_stream, daemon=True)
            self._handshake_done.set()

    def pause_writing(self) -> None:
        self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()

    def connection_lost(self, exc: Exception | None) -> None:
        if self.link:
            self.link.drop()
        self.writable.set()
        self._handshake_done.set()
