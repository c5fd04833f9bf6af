"""The one TLS connection between a task and the daemon. Only the daemon opens streams on it."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import cast

import anyio

from box_guest.protocol import wire
from box_guest.protocol.streams import Link, Message, ProtocolError, Stream, StreamClosedError
from hopd.system.linux import file_in_memory

VERSION = 1
DAEMON_NAME = "hopd-daemon"
CONFIG_VARIABLE = "HOPBOX_TASK"
"""The environment variable that gives a task the daemon's address and the TLS credentials, as JSON."""
FOLDER_VARIABLE = "HOPBOX_NODE_DIR"
# The link's nonce can be constant here, since TLS already separates one connection from the next.
_NONCE = bytes(wire.NONCE_SIZE)
_HIGH_WATER = 512 * 1024
# The kernel notices a dead peer within 15 seconds, at no cost to an idle daemon.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 5, socket.TCP_KEEPINTVL: 2, socket.TCP_USER_TIMEOUT: 15_000, socket.TCP_NODELAY: 1}


class Tunnel(asyncio.Protocol):
    """Either end of the connection. The daemon's end passes no `on_stream`."""

    def __init__(self, on_open: Callable[["Tunnel"], None], on_stream: Callable[[Stream], None] | None = None) -> None:
        self.writable = asyncio.Event()
        self.link: Link[Message] = Link(self, _NONCE, on_stream or _refuse, daemon=on_stream is None)
        self._on_open = on_open
        self._decoder = wire.Decoder()
        # No greeting crosses a tunnel, so the decoder is given one here.
        self._decoder.feed(wire.encode_greeting(wire.Greeting(_NONCE)))

    @property
    def peer(self) -> str:
        """The common name in the peer's verified certificate."""
        subject = self._transport.get_extra_info("peercert")["subject"]
        _, common_name = subject[0][0]
        return str(common_name)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(_HIGH_WATER)
        connection = transport.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
        self.writable.set()
        self._on_open(self)

    def write(self, data: bytes) -> None:
        if not self.link.lost.is_set() and not self._transport.is_closing():
            self._transport.write(data)

    def data_received(self, data: bytes) -> None:
        try:
            for event in self._decoder.feed(data):
                if not isinstance(event, wire.Frame):
                    raise ProtocolError("bytes that are not a frame")
                self.link.take(event)
        except ProtocolError:
            self.disconnect()

    def disconnect(self) -> None:
        self._transport.abort()
        self.connection_lost(None)

    def pause_writing(self) -> None:
        self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.link.drop()
        self.writable.set()


def _refuse(_: Stream) -> None:
    raise ProtocolError("a task opened a stream")


def dialling_context(daemon: str, credential: str) -> ssl.SSLContext:
    """Returns a task's TLS context, which trusts only `daemon`, the daemon's certificate.

    `credential` is the task's own key and certificate.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.hostname_checks_common_name = False
    context.load_verify_locations(cadata=daemon)
    with file_in_memory(credential.encode()) as in_memory:
        context.load_cert_chain(f"/proc/self/fd/{in_memory.fileno()}")
    return context


async def splice(stream: Stream, connection: socket.socket) -> None:
    """Carries a box's link between the stream and the socket until either ends, and then closes both."""
    loop = asyncio.get_running_loop()

    async def to_stream() -> None:
        with stream, suppress(OSError):
            while data := await loop.sock_recv(connection, wire.MAX_PAYLOAD):
                await stream.write(data)

    with stream, connection:
        connection.setblocking(False)
        async with anyio.create_task_group() as group:
            group.start_soon(to_stream)
            with suppress(OSError, StreamClosedError):
                while data := await stream.read():
                    await loop.sock_sendall(connection, data)
            group.cancel_scope.cancel()
