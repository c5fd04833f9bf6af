"""Port, socket and agent forwards. They start and end in the box: the daemon's host dials and binds nothing."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Annotated

import asyncssh
from pydantic import BaseModel, Field, ValidationError

from box_guest.protocol.streams import Link, Message, ProtocolError, Stream, StreamClosedError
from box_guest.protocol.text import line
from hopd.core.concurrency import Background, until
from hopd.core.errors import HopdError
from hopd.doors.ssh.asyncssh_private import open_agent_channel
from hopd.doors.ssh.pipe import Pipe
from hopd.link.results import checked

_MAX_ANNOUNCEMENT = 8192
_MAX_CONNECTIONS = 512


class Forward(Pipe, asyncssh.SSHTCPSession[bytes], asyncssh.SSHUNIXSession[bytes]):
    def __init__(self, connection_writable: asyncio.Event) -> None:
        super().__init__(connection_writable)
        self.started = asyncio.Event()

    def session_started(self) -> None:
        self.started.set()

    async def splice(self, stream: Stream) -> None:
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
    port: int = Field(0, ge=0, lt=65536)
    path: str = ""


class _Arrival(BaseModel):
    connection: int
    peer: tuple[str, Annotated[int, Field(ge=0, lt=65536)]]


class Listener(asyncssh.SSHListener):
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


class Forwards:
    """Those of one connection."""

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

    async def connect(self, link: Link, target: Message, forward: Forward) -> None:
        stream, _ = await _open(link, {"op": "connect", **target}, "connect")

        async def carry() -> None:
            with stream:
                async with until(self._closed.wait):
                    await forward.started.wait()
                    await forward.splice(stream)

        self._background.start(carry)

    async def listen_on_port(self, link: Link, host: str, port: int) -> Listener:
        create = self._connection.create_connection
        return await self._listen(
            link, {"port": port}, lambda new, it, arrival: create(new, host, it.get_port(), *arrival.peer)
        )

    async def listen_on_path(self, link: Link, path: str) -> Listener:
        return await self._listen(
            link, {"path": path}, lambda new, *_: self._connection.create_unix_connection(new, path)
        )

    async def agent_socket(self, link: Link) -> str:
        """As with sshd, it serves all of the connection's sessions, and lasts as long as the connection."""
        async with self._agent_lock:
            if self._agent is None or self._agent.stream.closed.is_set():
                self._agent = await self._listen(link, {}, lambda new, *_: open_agent_channel(self._connection, new))
            return self._agent.path

    async def _listen(self, link: Link, where: Message, opener: Opener) -> Listener:
        stream, bound = await _open(link, {"op": "listen", **where}, "listen")
        listener, room = Listener(stream, bound), asyncio.Semaphore(_MAX_CONNECTIONS)

        async def carry(arrival: _Arrival) -> None:
            try:
                with suppress(StreamClosedError, asyncssh.Error, OSError):
                    with await link.open({"op": "accept", "connection": arrival.connection}) as accepted:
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


async def _open(link: Link, request: Message, doing: str) -> tuple[Stream, _Bound]:
    """The box's first message says that it has done it."""
    stream = await link.open(request)
    try:
        if (first := await stream.receive(_MAX_ANNOUNCEMENT)) is not None:
            return stream, _Bound.model_validate(first)
        checked(await stream.result(), doing)
        raise ProtocolError("no reply")
    except BaseException as error:
        stream.close()
        if isinstance(error, StreamClosedError | ProtocolError | ValidationError):
            raise HopdError(f"the box could not {doing}", "log in again") from None
        raise


def refusal(error: HopdError) -> asyncssh.ChannelOpenError:
    return asyncssh.ChannelOpenError(asyncssh.OPEN_CONNECT_FAILED, line(str(error)))
