"""Where tasks dial in, and what the daemon asks of them. A node is trusted with its own boxes alone."""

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

from box_guest.streams import Link, ProtocolError, Stream, StreamClosedError
from box_guest.text import well_formed
from hopd.drivers.cluster import OutOfReachError
from hopd.drivers.nomad.tunnel import VERSION, Tunnel
from hopd.drivers.protocol import DriverError
from hopd.tasks import Background

_HELLO_PATIENCE = 30
_Words = Annotated[str, AfterValidator(lambda text: well_formed(text[:500]))]
_Evidence = Annotated[str, AfterValidator(lambda text: well_formed(text[-4000:]))]


class _Failure(BaseModel):
    message: _Words
    hint: _Words = ""
    detail: _Evidence = ""


class Answer(BaseModel):
    """All that a task can say."""

    done: bool = False
    """A task that is stopped halfway closes its streams with neither this nor an error."""
    error: _Failure | None = None
    version: int = 0
    allocation: _Words = ""
    token: _Words = ""
    running: bool = False
    memory: bool | None = None
    """Whether the box has memory to restore, if the task has had a hand in that."""
    reason: _Words = ""
    console: _Evidence = ""


@dataclass
class Line:
    """The daemon's hold on one job's task, through any number of connections."""

    job: str
    allocation: str
    node: str
    token: str = ""
    """The digest of a secret that the first caller made up. No other is let in, though it has the job's credential."""
    version: int = VERSION
    tunnel: Tunnel | None = None
    connected: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def link(self) -> Link | None:
        return self.tunnel.link if self.tunnel and not self.tunnel.link.lost.is_set() else None

    async def wait_for_link(self) -> Link:
        while not (link := self.link):
            self.connected.clear()
            await self.connected.wait()
        return link

    @contextmanager
    def _translated(self) -> Iterator[None]:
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
        with self._translated():
            if not (link := self.link):
                raise StreamClosedError
            with await link.open({"op": op, **arguments}) as stream:
                yield stream

    async def answer(self, stream: Stream) -> Answer:
        with self._translated():
            answer = Answer.model_validate(await stream.result())
            if not (answer.done or answer.error):
                raise StreamClosedError
        if error := answer.error:
            raise DriverError(f"on the node {self.node}, {error.message}", error.hint, detail=error.detail)
        return answer

    async def call(self, op: str, **arguments: object) -> Answer:
        async with self.request(op, **arguments) as stream:
            return await self.answer(stream)


class Switchboard:
    def __init__(self, tasks: Background) -> None:
        self._tasks = tasks
        self._lines: dict[str, Line] = {}
        self._tunnels: set[Tunnel] = set()

    def expect(self, line: Line) -> None:
        self._lines[line.job] = line

    def forget(self, job: str) -> None:
        """The job's credential opens nothing from here on."""
        if (line := self._lines.pop(job, None)) and line.tunnel:
            line.tunnel.hang_up()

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
            lambda: Tunnel(self._on_open), sock=listener, ssl=tls, backlog=4096, ssl_handshake_timeout=_HELLO_PATIENCE
        )
        try:
            yield
        finally:
            server.close()
            for tunnel in list(self._tunnels):
                tunnel.hang_up()

    def _on_open(self, tunnel: Tunnel) -> None:
        # A task that is only early dials again. One that is not wanted is stopped through Nomad.
        if line := self._lines.get(tunnel.peer):
            self._tunnels.add(tunnel)
            self._tasks.start(partial(self._hold, line, tunnel))
        else:
            tunnel.hang_up()

    async def _hold(self, line: Line, tunnel: Tunnel) -> None:
        try:
            with anyio.move_on_after(_HELLO_PATIENCE) as greeting, suppress(StreamClosedError, ValidationError):
                hello = Answer.model_validate(await tunnel.link.call({"op": "hello"}))
                token = hashlib.sha256(hello.token.encode()).hexdigest()
                if hello.allocation != line.allocation or line.token not in ("", token):
                    await tunnel.link.call({"op": "dismiss"})
                elif self._lines.get(line.job) is line:
                    if line.tunnel:
                        line.tunnel.hang_up()
                    line.tunnel, line.token, line.version = tunnel, token, hello.version
                    line.connected.set()
                    greeting.deadline = float("inf")
                    await tunnel.link.lost.wait()
        finally:
            tunnel.hang_up()
            self._tunnels.discard(tunnel)
