"""Accepts connections from tasks, and sends them requests. A node is trusted only with its own boxes."""

import asyncio
import hashlib
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated

import anyio
from pydantic import AfterValidator, BaseModel, ValidationError

from box_guest.protocol.streams import Link, Message, ProtocolError, Stream, StreamClosedError
from box_guest.protocol.text import well_formed
from hopd.core.concurrency import Background
from hopd.drivers.cluster import OutOfReachError
from hopd.drivers.nomad.tunnel import VERSION, Tunnel
from hopd.drivers.protocol import DriverError

_HELLO_TIMEOUT = 30
_ShortText = Annotated[str, AfterValidator(lambda text: well_formed(text[:500]))]
_LogTail = Annotated[str, AfterValidator(lambda text: well_formed(text[-4000:]))]


class _Failure(BaseModel):
    message: _ShortText
    hint: _ShortText = ""
    detail: _LogTail = ""


class Answer(BaseModel):
    """A task's reply to any request. Nodes are not trusted, so every field is validated."""

    done: bool = False
    """Whether the request succeeded. A task that is stopped halfway closes a stream with neither this nor `error`."""
    error: _Failure | None = None
    version: int = 0
    allocation: _ShortText = ""
    token: _ShortText = ""
    running: bool = False
    memory: bool | None = None
    """Whether the box has saved memory to restore, or None if the task has not changed that."""
    reason: _ShortText = ""
    console: _LogTail = ""


@dataclass
class TaskHandle:
    """The daemon's handle on one job's task. It lasts across reconnections."""

    job: str
    allocation: str
    node: str
    token: str = ""
    """The hash of a secret from the first process to connect. Others are refused, even with the job's certificate."""
    version: int = VERSION
    tunnel: Tunnel | None = None
    connected: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def link(self) -> Link[Message] | None:
        """The link to the task, or None while the task is not connected."""
        if self.tunnel and not self.tunnel.link.lost.is_set():
            return self.tunnel.link
        return None

    async def wait_for_link(self) -> Link[Message]:
        while not (link := self.link):
            self.connected.clear()
            await self.connected.wait()
        return link

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except StreamClosedError:
            raise OutOfReachError(f"the node {self.node} is out of touch", "try again when it is back") from None
        except (ProtocolError, ValidationError):
            raise DriverError(
                f"the node {self.node} broke the protocol", "install this release of hopd there"
            ) from None

    @asynccontextmanager
    async def request(self, op: str, **arguments: object) -> AsyncIterator[Stream]:
        """Sends the task a request, and yields its stream. Raises OutOfReachError if the task is not connected."""
        with self._translate_errors():
            link = self.link
            if not link:
                raise StreamClosedError
            with await link.open({"op": op, **arguments}) as stream:
                yield stream

    async def answer(self, stream: Stream) -> Answer:
        """Waits for the answer to a request. Raises DriverError if the task reports a failure, or gives no answer."""
        with self._translate_errors():
            answer = Answer.model_validate(await stream.result())
            if not (answer.done or answer.error):
                raise StreamClosedError
        if error := answer.error:
            raise DriverError(f"on the node {self.node}, {error.message}", error.hint, detail=error.detail)
        return answer

    async def call(self, op: str, **arguments: object) -> Answer:
        async with self.request(op, **arguments) as stream:
            return await self.answer(stream)


class TaskServer:
    def __init__(self, background: Background) -> None:
        self._background = background
        self._handles: dict[str, TaskHandle] = {}
        self._tunnels: set[Tunnel] = set()

    def expect(self, task: TaskHandle) -> None:
        """Lets the task connect, with its job's certificate."""
        self._handles[task.job] = task

    def forget(self, job: str) -> None:
        """Disconnects the job's task, and refuses its certificate from now on."""
        task = self._handles.pop(job, None)
        if task and task.tunnel:
            task.tunnel.disconnect()

    @asynccontextmanager
    async def listening(self, address: tuple[str, int], tls: ssl.SSLContext) -> AsyncIterator[None]:
        host, port = address
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server(address, family=family, dualstack_ipv6=host == "::")
        except OSError as error:
            cause = str(error.strerror).partition(" (while")[0]
            raise DriverError(f"cannot listen on {host}:{port}: {cause}", "choose another with --node-listen") from None
        server = await asyncio.get_running_loop().create_server(
            lambda: Tunnel(self._on_open), sock=listener, ssl=tls, backlog=4096, ssl_handshake_timeout=_HELLO_TIMEOUT
        )
        try:
            yield
        finally:
            server.close()
            for tunnel in list(self._tunnels):
                tunnel.disconnect()

    def _on_open(self, tunnel: Tunnel) -> None:
        # An unknown job is just disconnected: an early task reconnects, and an unwanted one is stopped through Nomad.
        if task := self._handles.get(tunnel.peer):
            self._tunnels.add(tunnel)
            self._background.start(partial(self._serve_tunnel, task, tunnel))
        else:
            tunnel.disconnect()

    async def _serve_tunnel(self, task: TaskHandle, tunnel: Tunnel) -> None:
        """Checks that the peer is the expected task, and then gives the handle this tunnel until it is lost."""
        try:
            with anyio.move_on_after(_HELLO_TIMEOUT) as greeting, suppress(StreamClosedError, ValidationError):
                hello = Answer.model_validate(await tunnel.link.call({"op": "hello"}))
                token = hashlib.sha256(hello.token.encode()).hexdigest()
                if hello.allocation != task.allocation or task.token not in ("", token):
                    await tunnel.link.call({"op": "dismiss"})
                elif self._handles.get(task.job) is task:
                    if task.tunnel:
                        task.tunnel.disconnect()
                    task.tunnel = tunnel
                    task.token = token
                    task.version = hello.version
                    task.connected.set()
                    greeting.deadline = float("inf")
                    await tunnel.link.lost.wait()
        finally:
            tunnel.disconnect()
            self._tunnels.discard(tunnel)
