"""Port, socket and agent forwards. They start and end in the box: the daemon's host dials and binds nothing."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Annotated

import asyncssh
from pydantic import BaseModel, Field, ValidationError

from box_guest.protocol.requests import Accept, Connect, LinkToBox, Listen
from box_guest.protocol.streams import ProtocolError, Stream, StreamClosedError
from box_guest.protocol.text import line
from hopd.core.concurrency import Background, until
from hopd.core.errors import HopdError
from hopd.doors.ssh.asyncssh_private import open_agent_channel
from hopd.doors.ssh.pipe import Pipe
from hopd.link.results import checked

_MAX_ANNOUNCEMENT = 8192
_MAX_CONNECTIONS = 512


class Forward(Pipe, asyncssh.SSHTCPSession[bytes], asyncssh.SSHUNIXSession[bytes]):
    """The SSH channel of one forwarded connection."""

    def __init__(self, connection_writable: asyncio.Event) -> None:
        super().__init__(connection_writable)
        self.started = asyncio.Event()

    def session_started(self) -> None:
        self.started.set()

    async def splice(self, stream: Stream) -> None:
        """Copies bytes both ways between this channel and a stream of the box's link, until either closes."""

        async def to_box() -> None:
            with suppress(StreamClosedError):
                while data := await self.read():
                    await stream.write(data)
                stream.write_eof()
            await self.closed.wait()

        try:
            # The box closes the stream when both directions are over, and the client may close the channel.
            async with until(to_box):
                with suppress(StreamClosedError):
                    while data := await stream.read():
                        await self.write(data)
                    self.channel.write_eof()
                    await stream.closed.wait()
        finally:
            self.channel.close()


class _Bound(BaseModel):
    """Where the box says that it is listening."""

    port: int = Field(0, ge=0, lt=65536)
    path: str = ""


class _Arrival(BaseModel):
    """The box's announcement that a connection has arrived at a listener."""

    connection: int
    peer: tuple[str, Annotated[int, Field(ge=0, lt=65536)]]


class Listener(asyncssh.SSHListener):
    """A port or Unix socket on which the box listens for as long as `stream` is open."""

    def __init__(self, stream: Stream, bound: _Bound) -> None:
        super().__init__()
        self.stream = stream
        self.path = bound.path
        self._port = bound.port

    def get_port(self) -> int:
        return self._port

    def close(self) -> None:
        self.stream.close()


Opener = Callable[[Callable[[], Forward], Listener, _Arrival], Awaitable[object]]
"""Opens a channel to the client for a connection that has arrived. The first argument returns the channel's Forward."""


class Forwards:
    """The forwards of one SSH connection."""

    def __init__(
        self,
        connection: asyncssh.SSHServerConnection,
        writable: asyncio.Event,
        closed: asyncio.Event,
        background: Background,
    ) -> None:
        self._connection = connection
        self._writable = writable
        self._closed = closed
        self._background = background
        self._agent: Listener | None = None
        self._agent_lock = asyncio.Lock()

    async def connect(self, link: LinkToBox, target: Connect, forward: Forward) -> None:
        """Has the box connect to `target`, and then carries that connection in the background, as for `ssh -L`."""
        stream, _ = await _open(link, target, "connect")

        async def carry() -> None:
            with stream:
                async with until(self._closed.wait):
                    await forward.started.wait()
                    await forward.splice(stream)

        self._background.start(carry)

    async def listen_on_port(self, link: LinkToBox, host: str, port: int) -> Listener:
        def open_channel(factory: Callable[[], Forward], listener: Listener, arrival: _Arrival) -> Awaitable[object]:
            return self._connection.create_connection(factory, host, listener.get_port(), *arrival.peer)

        return await self._listen(link, Listen(op="listen", port=port), open_channel)

    async def listen_on_path(self, link: LinkToBox, path: str) -> Listener:
        return await self._listen(
            link,
            Listen(op="listen", path=path),
            lambda factory, *_: self._connection.create_unix_connection(factory, path),
        )

    async def agent_socket(self, link: LinkToBox) -> str:
        """Returns the path of a socket in the box that leads to the client's SSH agent.

        As with sshd, one socket serves all of the connection's SSH sessions, and lasts as long as the connection.
        """
        async with self._agent_lock:
            if self._agent is None or self._agent.stream.closed.is_set():
                self._agent = await self._listen(
                    link, Listen(op="listen"), lambda factory, *_: open_agent_channel(self._connection, factory)
                )
            return self._agent.path

    async def _listen(self, link: LinkToBox, request: Listen, opener: Opener) -> Listener:
        """Has the box listen, and carries each connection that arrives to the client, in the background."""
        stream, bound = await _open(link, request, "listen")
        listener = Listener(stream, bound)
        room = asyncio.Semaphore(_MAX_CONNECTIONS)

        async def carry(arrival: _Arrival) -> None:
            try:
                with suppress(StreamClosedError, asyncssh.Error, OSError):
                    with await link.open(Accept(op="accept", connection=arrival.connection)) as accepted:
                        forward = Forward(self._writable)
                        await opener(lambda: forward, listener, arrival)
                        await forward.splice(accepted)
            finally:
                room.release()

        async def serve() -> None:
            with stream, suppress(StreamClosedError, ProtocolError, ValidationError):
                async with until(self._closed.wait):
                    while message := await stream.receive(_MAX_ANNOUNCEMENT):
                        arrival = _Arrival.model_validate(message)
                        await room.acquire()
                        self._background.start(partial(carry, arrival))

        self._background.start(serve)
        return listener


async def _open(link: LinkToBox, request: Connect | Listen, action: str) -> tuple[Stream, _Bound]:
    """Asks the box to connect or to listen, and waits for its first message, which says that it has done so."""
    stream = await link.open(request)
    try:
        confirmation = await stream.receive(_MAX_ANNOUNCEMENT)
        if confirmation is not None:
            return stream, _Bound.model_validate(confirmation)
        checked(await stream.result(), action)
        raise ProtocolError("no reply")
    except BaseException as error:
        stream.close()
        if isinstance(error, StreamClosedError | ProtocolError | ValidationError):
            raise HopdError(f"the box could not {action}", "log in again") from None
        raise


def refusal(error: HopdError) -> asyncssh.ChannelOpenError:
    return asyncssh.ChannelOpenError(asyncssh.OPEN_CONNECT_FAILED, line(str(error)))
