"""The TCP side of the SSH door. hopd accepts connections itself, and hands asyncssh a transport of its own making."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple, cast

import anyio
from anyio.abc import UNIXSocketStream

from box_guest.protocol.streams import Stream
from hopd.doors.ssh.connections import Connections
from hopd.egress.streams import BoxStream, splice
from hopd.fleet.accounts.principal import Principal

_TOO_MANY = b"hopd: too many connections are waiting to log in; try again shortly\r\n"


class FromBox(NamedTuple):
    """A connection that has come over a box's link, which is all the credential that it needs."""

    who: Principal
    pace: Callable[[], Awaitable[None]]
    """Waits as long as is needed to hold the box to its rate of calls. It is awaited before each command."""
    allowance: Callable[[str, int], anyio.Semaphore]
    """Takes the name of something that is limited and its limit, and returns the box's semaphore for it."""


class Acceptor:
    """Accepts connections in asyncssh's place. `asyncssh.listen` takes it as its `tunnel`."""

    def __init__(self, listener: socket.socket, connections: Connections) -> None:
        self._listener = listener
        self._connections = connections

    async def serve_box(self, origin: FromBox, stream: Stream) -> None:
        """Serves SSH on a stream of a box's link. A socket pair gives asyncssh the transport that it expects."""
        link_end, ssh_end = socket.socketpair()
        async with await UNIXSocketStream.from_socket(link_end) as to_ssh:
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: TcpConnection(self._factory, self._connections, origin), ssh_end
            )
            with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError, OSError):
                await splice(BoxStream(stream), to_ssh)

    async def create_server(self, factory: Callable[[str, int], asyncio.Protocol], *_: object) -> asyncio.Server:
        self._factory = factory
        loop = asyncio.get_running_loop()
        return await loop.create_server(
            lambda: TcpConnection(factory, self._connections), sock=self._listener, backlog=1024
        )


class TcpConnection(asyncio.Protocol):
    """Stands between a socket, which sees it as a protocol, and asyncssh, which sees it as a transport.

    `get_extra_info("tcp")` on the SSH connection returns this object.
    """

    def __init__(
        self, factory: Callable[[str, int], asyncio.Protocol], connections: Connections, from_box: FromBox | None = None
    ) -> None:
        self.from_box = from_box
        self.writable = asyncio.Event()
        """Set unless the socket is full. asyncssh ignores that, so a client with a large window could fill memory."""
        self.writable.set()
        self.logged_in = False
        self._factory = factory
        self._connections = connections
        self._loop = asyncio.get_running_loop()
        self._ssh: asyncio.Protocol = asyncio.Protocol()
        self._queued: list[bytes] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        host, port = (self.get_extra_info("peername") or ("", 0))[:2]
        if self._connections.add(self, host):
            self._ssh = self._factory(host, port)
            self._ssh.connection_made(cast(asyncio.Transport, self))
        else:
            # This goes before the greeting, where `ssh -v` shows it.
            self._transport.write(_TOO_MANY)
            self._transport.close()

    def data_received(self, data: bytes) -> None:
        self._ssh.data_received(data)

    def eof_received(self) -> None:
        self._ssh.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.remove(self)
        self.writable.set()
        self._ssh.connection_lost(exc)

    def pause_writing(self) -> None:
        self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        if self.from_box and name in ("peername", "sockname"):
            return self.from_box.who.scope.parent_id, 0
        return self if name == "tcp" else self._transport.get_extra_info(name, default)

    def write(self, data: bytes) -> None:
        """Queues a packet, so that one system call sends all the packets of a turn of the event loop."""
        if not self._queued:
            self._loop.call_soon(self._flush)
        self._queued.append(data)

    def _flush(self) -> None:
        queued = self._queued
        self._queued = []
        if self._transport.is_closing():
            return
        self._transport.writelines(queued)
        if not self.logged_in:
            # While logging in a client twice waits for an acknowledgement, which Linux would hold back for 40 ms.
            with suppress(OSError, ValueError):
                self._transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def abort(self) -> None:
        self._flush()
        self._transport.abort()
