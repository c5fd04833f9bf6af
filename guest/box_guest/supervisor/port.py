"""The guest's end of the link."""

import asyncio
import os
import select
import socket
from collections import deque
from collections.abc import Callable
from itertools import islice

from box_guest import wire
from box_guest.streams import Link, ProtocolError, Stream

_HIGH_WATER = 512 * 1024
# A serial port takes no more than this from one buffer, and a writev ends at the first that it does not take whole.
_PIECE = 32 * 1024
_SMALL = 4096
_READS_PER_TURN = 16


class Uplink:
    """The current conversation with the daemon, if there is one."""

    def __init__(self, on_stream: Callable[[Stream], None]) -> None:
        self.on_stream = on_stream
        self.link: Link | None = None
        self.copies = 0
        """How often this memory has turned out to be another box's."""
        self._up = asyncio.Event()

    async def wait(self) -> Link:
        while self.link is None or not self._up.is_set():
            await self._up.wait()
        return self.link

    def introduced(self) -> None:
        """Nothing is started on a link until the daemon has said which box this is."""
        if self.link:
            self._up.set()

    def replace(self, link: Link | None) -> None:
        if self.link:
            self.link.drop()
        self.link = link
        self._up.clear()


async def serve_link(where: str, uplink: Uplink) -> None:
    """`where` is a serial port's path, or the number of a listening socket that was inherited."""
    if not where.isdecimal():
        Port(os.open(where, os.O_RDWR), uplink)
        await asyncio.Event().wait()
    listener, port = socket.socket(fileno=int(where)), None
    listener.setblocking(False)
    while True:
        try:
            connection, _ = await asyncio.get_running_loop().sock_accept(listener)
        except OSError:  # Out of descriptors, for now.
            await asyncio.sleep(0.5)
            continue
        if port:
            port.close()
        port = Port(connection.detach(), uplink)


class Port:
    """A serial port stays open while daemons come and go at its other end. A socket serves one and is closed."""

    def __init__(self, descriptor: int, uplink: Uplink) -> None:
        os.set_blocking(descriptor, False)
        self.writable = asyncio.Event()
        self._descriptor = descriptor
        self._uplink = uplink
        self._decoder = wire.Decoder()
        self._outbox: deque[memoryview] = deque()
        self._queued = 0
        self._flush_due = False
        self._allowance: int | None = None
        self._loop = asyncio.get_running_loop()
        # With no daemon there the port polls as readable for ever, so the loop may hear only of changes.
        self._edges = select.epoll()
        self._edges.register(descriptor, select.EPOLLIN | select.EPOLLOUT | select.EPOLLET)
        self._loop.add_reader(self._edges, self._on_edge)
        self.write(wire.encode_greeting(wire.Greeting(wire.KNOCK)))

    def write(self, data: bytes) -> None:
        if len(data) < _SMALL and self._outbox and len(self._outbox[-1]) < _SMALL:
            self._outbox[-1] = memoryview(b"".join((self._outbox[-1], data)))
        else:
            whole = memoryview(data)
            self._outbox.extend(whole[at : at + _PIECE] for at in range(0, len(data), _PIECE))
        self._queued += len(data)
        if self._queued > _HIGH_WATER:
            self.writable.clear()
        if not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._flush)

    def hush(self) -> None:
        """Sends what is queued, and then nothing until the daemon speaks. A machine is saved in that silence."""
        self._allowance = self._queued

    def close(self) -> None:
        self._hang_up()
        self._loop.remove_reader(self._edges)
        self._edges.close()
        os.close(self._descriptor)
        self._descriptor = -1

    def _flush(self) -> None:
        self._flush_due = False
        try:
            while self._outbox and self._allowance != 0:
                pieces = [self._outbox[0][: self._allowance]] if self._allowance else list(islice(self._outbox, 64))
                sent = os.writev(self._descriptor, pieces)
                self._queued -= sent
                self._allowance = self._allowance and self._allowance - sent
                while sent and sent >= len(self._outbox[0]):
                    sent -= len(self._outbox.popleft())
                if sent:
                    self._outbox[0] = self._outbox[0][sent:]
        except BlockingIOError:
            pass
        except OSError:
            self._hang_up()
        if self._queued <= _HIGH_WATER:
            self.writable.set()

    def _on_edge(self) -> None:
        self._edges.poll(0)
        self._flush()
        self._read()

    def _read(self) -> None:
        for _ in range(_READS_PER_TURN):
            try:
                data = os.read(self._descriptor, 4 * wire.MAX_PAYLOAD)
            except BlockingIOError:
                return
            except OSError:
                data = b""
            if not data:
                self._hang_up()
                return
            for event in self._decoder.feed(data):
                self._take(event)
        self._loop.call_soon(self._read)

    def _take(self, event: wire.Frame | wire.Greeting | wire.OutOfStep) -> None:
        if self._allowance is not None:
            self._allowance = None
            self.write(b"")
        if isinstance(event, wire.Greeting):
            self._hang_up()
            self.write(wire.encode_greeting(wire.Greeting(event.nonce)))
            self._uplink.replace(Link(self, event.nonce, self._uplink.on_stream, daemon=False))
        elif isinstance(event, wire.OutOfStep):
            self._hang_up()
        elif self._uplink.link:
            try:
                self._uplink.link.take(event)
            except ProtocolError:
                self._hang_up()
                self.write(wire.encode_greeting(wire.Greeting(wire.KNOCK)))

    def _hang_up(self) -> None:
        if self._uplink.link and self._uplink.link.transport is self:
            self._uplink.replace(None)
            self._outbox.clear()
            self._queued = 0
            self.writable.set()
