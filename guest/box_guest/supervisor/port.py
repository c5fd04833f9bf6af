"""The guest's end of the link."""

import asyncio
import os
import select
import socket
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import cast

from box_guest.protocol import wire
from box_guest.protocol.requests import LinkToDaemon
from box_guest.protocol.streams import Link, ProtocolError, Stream

_HIGH_WATER = 512 * 1024
# A serial port accepts at most this much of one buffer, and writev stops at the first buffer that is cut short.
_MAX_WRITE_SIZE = 32 * 1024
_COALESCE_BELOW = 4096
_READS_PER_TURN = 16
_READ_EDGES = select.EPOLLIN | select.EPOLLET
# Linux hears of a serial port's bytes and of its connections on separate queues. So it can pass on a new daemon's
# greeting first, and only then report that the last daemon has left. For this many seconds after a greeting, an EOF
# may be that old news, and is not believed.
_STALE_EOF_PERIOD = 3


class Uplink:
    """The current conversation with the daemon, if there is one."""

    def __init__(self, on_stream: Callable[[Stream], None]) -> None:
        self.on_stream = on_stream
        self.link: LinkToDaemon | None = None
        self.copies = 0
        """The number of times that this supervisor has woken up as a fork, in a box with another machine id."""
        self.lost_connections = 0
        """The number of outgoing connections that have been reset or held up because the link was lost."""
        self._up = asyncio.Event()
        self._introduced = asyncio.Event()

    @property
    def is_up(self) -> bool:
        return self._up.is_set()

    @contextmanager
    def carrying_a_connection(self) -> Iterator[None]:
        """Counts the connection as lost if the link is down at its start, or is gone by its end."""
        link = self.link if self.is_up else None
        if link is None:
            self.lost_connections += 1
        try:
            yield
        finally:
            if link and link is not self.link:
                self.lost_connections += 1

    def next_introduction(self) -> asyncio.Event:
        """Returns an event that is set when the daemon next says which box this is."""
        return self._introduced

    async def wait(self) -> LinkToDaemon:
        """Waits until there is a usable link, and returns it."""
        while self.link is None or not self._up.is_set():
            await self._up.wait()
        return self.link

    def introduced(self) -> None:
        """Marks the link as usable. No stream is opened on it until the daemon has said which box this is."""
        if self.link:
            self._up.set()
            self._introduced.set()
            self._introduced = asyncio.Event()

    def send_at_once(self, stream: Stream, data: bytes) -> None:
        """Writes to the stream and flushes the port. Call this only if the stream's `has_room` is true.

        This saves the turn of the event loop in which small writes are gathered.
        """
        assert self.link
        port = cast(Port, self.link.transport)
        port.flush_due = True  # This keeps the write from scheduling a flush of its own.
        stream.write_now(data)
        port.flush()

    def replace(self, link: LinkToDaemon | None) -> None:
        """Drops the current link and takes `link` in its place. The new link is not usable until `introduced`."""
        if self.link:
            self.link.drop()
        self.link = link
        self._up.clear()


async def serve_link(where: str, uplink: Uplink) -> None:
    """Serves the link for ever. `where` is a serial port's path, or the number of an inherited listening socket."""
    if not where.isdecimal():
        Port(os.open(where, os.O_RDWR), uplink, is_serial=True)
        await asyncio.Event().wait()
    listener = socket.socket(fileno=int(where))
    port = None
    listener.setblocking(False)
    while True:
        try:
            connection, _ = await asyncio.get_running_loop().sock_accept(listener)
        except OSError:  # The process is out of descriptors for the moment.
            await asyncio.sleep(0.5)
            continue
        if port:
            port.close()
        port = Port(connection.detach(), uplink)


class Port:
    """The link's transport, which reads and writes frames on a serial port or a socket.

    A serial port stays open while daemons come and go at its other end. A socket serves one daemon and is then closed.
    """

    def __init__(self, descriptor: int, uplink: Uplink, *, is_serial: bool = False) -> None:
        os.set_blocking(descriptor, False)
        self.writable = asyncio.Event()
        self.flush_due = False
        self._descriptor = descriptor
        self._uplink = uplink
        self._is_serial = is_serial
        self._eof_is_stale_until = 0.0
        self._decoder = wire.Decoder()
        self._outbox: deque[memoryview] = deque()
        self._queued = 0
        self._blocked = False
        self._bytes_until_pause: int | None = None
        """How many more bytes may be sent before the link falls silent, or None if no pause was asked for."""
        self._loop = asyncio.get_running_loop()
        # Polling is edge-triggered. With no daemon connected the port always polls as readable, so the loop would spin.
        self._edges = select.epoll()
        self._edges.register(descriptor, _READ_EDGES)
        self._loop.add_reader(self._edges, self._on_edge)
        self._ask_for_greeting()

    def write(self, data: bytes) -> None:
        if len(data) < _COALESCE_BELOW and self._outbox and len(self._outbox[-1]) < _COALESCE_BELOW:
            self._outbox[-1] = memoryview(b"".join((self._outbox[-1], data)))
        else:
            whole = memoryview(data)
            for start in range(0, len(data), _MAX_WRITE_SIZE):
                self._outbox.append(whole[start : start + _MAX_WRITE_SIZE])
        self._queued += len(data)
        if self._queued > _HIGH_WATER:
            self.writable.clear()
        if not self.flush_due:
            self.flush_due = True
            self._loop.call_soon(self.flush)

    def pause_link(self) -> None:
        """Sends what is queued, then nothing more until the daemon sends. The machine is saved during the pause."""
        self._bytes_until_pause = self._queued

    def close(self) -> None:
        self._hang_up()
        self._loop.remove_reader(self._edges)
        self._edges.close()
        os.close(self._descriptor)
        self._descriptor = -1

    def flush(self) -> None:
        """Writes queued data until there is none left, the port is full, or a pause begins."""
        self.flush_due = False
        blocked = False
        try:
            while self._outbox and self._bytes_until_pause != 0:
                if self._bytes_until_pause:
                    pieces = [self._outbox[0][: self._bytes_until_pause]]
                else:
                    pieces = list(islice(self._outbox, 64))
                sent = os.writev(self._descriptor, pieces)
                self._queued -= sent
                if self._bytes_until_pause:
                    self._bytes_until_pause -= sent
                while sent and sent >= len(self._outbox[0]):
                    sent -= len(self._outbox.popleft())
                if sent:
                    self._outbox[0] = self._outbox[0][sent:]
        except BlockingIOError:
            blocked = True
        except OSError:
            self._hang_up()
        # Room to write is watched for only when it is needed: otherwise every write would wake the loop again.
        if blocked != self._blocked and not self._edges.closed:
            self._blocked = blocked
            events = (_READ_EDGES | select.EPOLLOUT) if blocked else _READ_EDGES
            self._edges.modify(self._descriptor, events)
        if self._queued <= _HIGH_WATER:
            self.writable.set()

    def _on_edge(self) -> None:
        self._edges.poll(0)
        self.flush()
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
                self._on_eof()
                return
            for event in self._decoder.feed(data):
                self._handle_event(event)
        self._loop.call_soon(self._read)

    def _on_eof(self) -> None:
        if not self._is_serial:
            self._hang_up()
        elif self._loop.time() < self._eof_is_stale_until:
            # If the daemon has really left, the port will still say so then.
            self._loop.call_at(self._eof_is_stale_until, self._read)
        elif self._uplink.link:
            self._hang_up()
            # If a daemon is there after all, it must not be left holding a link on which nobody answers.
            self._ask_for_greeting()

    def _handle_event(self, event: wire.Frame | wire.Greeting | wire.OutOfSync) -> None:
        if self._bytes_until_pause is not None:
            # Anything from the daemon ends a pause. The empty write schedules a flush of what was held back.
            self._bytes_until_pause = None
            self.write(b"")
        if isinstance(event, wire.Greeting):
            self._hang_up()
            self._eof_is_stale_until = self._loop.time() + _STALE_EOF_PERIOD
            self.write(wire.encode_greeting(wire.Greeting(event.nonce)))
            self._uplink.replace(Link(self, event.nonce, self._uplink.on_stream, daemon=False))
        elif isinstance(event, wire.OutOfSync):
            self._hang_up()
        elif self._uplink.link:
            try:
                self._uplink.link.take(event)
            except ProtocolError:
                self._hang_up()
                self._ask_for_greeting()

    def _ask_for_greeting(self) -> None:
        self.write(wire.encode_greeting(wire.Greeting(wire.READY_NONCE)))

    def _hang_up(self) -> None:
        """Drops the current link and its queued data, if that link runs on this port."""
        if self._uplink.link and self._uplink.link.transport is self:
            self._uplink.replace(None)
            self._outbox.clear()
            self._queued = 0
            self.writable.set()
