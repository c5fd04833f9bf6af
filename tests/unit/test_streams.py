import asyncio
import socket
from contextlib import closing

import anyio
import pytest

from box_guest.protocol import streams, wire
from box_guest.protocol.streams import MAX_INCOMING_STREAMS, LinkLostError, ProtocolError
from box_guest.protocol.wire import Frame, Kind
from box_guest.supervisor.port import Port, Uplink
from hopd.link.connection import open_link
from tests.support.links import NONCE, linked_pair

pytestmark = pytest.mark.anyio


@pytest.fixture
def ends():
    return linked_pair()


async def test_a_stalled_stream_is_bounded_and_delays_no_other(ends):
    guest, _, accepted = ends
    data = bytes(range(256)) * 20_000
    stalled = await guest.open({})
    writing = asyncio.create_task(stalled.write(data))
    await asyncio.sleep(0)
    await guest.open({"op": "other"})
    assert await accepted[1].receive() == {"op": "other"}
    assert not writing.done() and guest.transport.carried <= streams.WINDOW + 1000

    await accepted[0].receive()
    received = b""
    while len(received) < len(data):
        received += await accepted[0].read()
    await writing
    assert received == data


async def test_what_came_before_a_lost_link_is_read_and_the_loss_is_no_clean_end(ends):
    guest, daemon, accepted = ends
    await guest.open({"op": "last words"})
    daemon.drop()
    assert await accepted[0].receive() == {"op": "last words"}
    with pytest.raises(LinkLostError):
        await accepted[0].read()


@pytest.mark.parametrize(
    "frames",
    [
        [Frame(Kind.OPEN, 2)],
        [Frame(Kind.OPEN, 5)],
        [Frame(Kind.DATA, 2, b"x")] * 5000,
        [Frame(Kind.DATA, 2, bytes(wire.MAX_PAYLOAD))] * 9,
        [Frame(Kind.EOF, 2), Frame(Kind.DATA, 2, b"x")],
        [Frame(Kind.CREDIT, 2, b"\0\0\0\1")],
        [Frame(Kind.CLOSE, 2, b"[" * 60_000)],
        [Frame(Kind.CLOSE, 2, b"[]")],
    ],
)
async def test_a_guest_that_breaks_the_rules_is_caught(ends, frames):
    _, daemon, _ = ends
    daemon.take(Frame(Kind.OPEN, 2))
    with pytest.raises(ProtocolError):
        for frame in frames:
            daemon.take(frame)


async def test_streams_and_messages_are_limited(ends):
    guest, _, accepted = ends
    opened = [await guest.open({"op": "x" * 100}) for _ in range(streams.MAX_INCOMING_STREAMS + 1)]
    assert len(accepted) == streams.MAX_INCOMING_STREAMS
    assert (await opened[-1].result())["error"]["code"] == "unavailable"
    with pytest.raises(ProtocolError):
        await accepted[0].receive(limit=50)


@pytest.mark.anyio
async def test_a_flood_of_frames_is_read_no_faster_than_its_pace():
    ours, theirs = socket.socketpair()
    reader, guest = await asyncio.open_connection(sock=theirs)

    async def greet():
        decoder = wire.Decoder()
        while not (events := decoder.feed(await reader.read(1 << 20))):
            pass
        guest.write(wire.encode_greeting(events[0]))
        return events[0].nonce

    greeting = asyncio.ensure_future(greet())
    async with open_link(ours, lambda stream: None) as link:
        frames = (wire.Frame(wire.Kind.OPEN, number) for number in range(2, 20_000, 2))
        guest.write(b"".join([wire.encode_frame(frame, await greeting) for frame in frames]))
        with anyio.fail_after(60):
            while link.transport._transport.is_reading():
                await asyncio.sleep(0)
        assert len(link.streams) == MAX_INCOMING_STREAMS and not link.lost.is_set()
    guest.transport.abort()


async def test_a_greeting_that_gets_no_answer_is_sent_again(monkeypatch):
    monkeypatch.setattr("hopd.link.connection._GREETING_TIMEOUT", 0.01)
    ours, theirs = socket.socketpair()
    reader, guest = await asyncio.open_connection(sock=theirs)
    greetings = []

    async def answer_all_but_the_first():
        decoder = wire.Decoder()
        while data := await reader.read(1 << 20):
            for event in decoder.feed(data):
                if isinstance(event, wire.Greeting):
                    greetings.append(event)
                    guest.write(wire.encode_greeting(event) if len(greetings) > 1 else b"")

    answering = asyncio.ensure_future(answer_all_but_the_first())
    with anyio.fail_after(60):
        async with open_link(ours, lambda stream: None) as link:
            assert not link.lost.is_set() and len(set(greetings)) > 1
    answering.cancel()
    guest.transport.abort()


class SerialPort:
    """The daemon's side of a guest's port. An empty packet reads as an EOF, after which more can follow."""

    def __init__(self):
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        self._decoder, self._events = wire.Decoder(), []
        self.uplink = Uplink(lambda stream: stream.close({"served": True}))
        self._port = Port(theirs.detach(), self.uplink, is_serial=True)

    def send(self, data):
        self._socket.send(data)

    def stay_away(self):
        self._socket.shutdown(socket.SHUT_WR)

    async def receive(self):
        while not self._events:
            with anyio.fail_after(60):
                data = await asyncio.get_running_loop().sock_recv(self._socket, 1 << 20)
            self._events = [event for event in self._decoder.feed(data) if not isinstance(event, wire.OutOfSync)]
        return self._events.pop(0)

    def close(self):
        self._port.close()
        self._socket.close()


@pytest.fixture
async def serial_port():
    with closing(SerialPort()) as port:
        assert await port.receive() == wire.Greeting(wire.READY_NONCE)
        yield port


async def greet(serial_port):
    serial_port.send(wire.encode_greeting(wire.Greeting(NONCE)))
    assert await serial_port.receive() == wire.Greeting(NONCE)
    serial_port.uplink.introduced()


async def test_the_last_daemons_eof_does_not_end_the_next_daemons_link(serial_port):
    await greet(serial_port)
    serial_port.send(b"")
    serial_port.send(wire.encode_frame(Frame(Kind.OPEN, 3), NONCE))
    assert await serial_port.receive() == Frame(Kind.CLOSE, 3, b'{"served":true}')


async def test_an_eof_that_lasts_ends_the_link_and_the_guest_says_so(serial_port, monkeypatch):
    monkeypatch.setattr("box_guest.supervisor.port._STALE_EOF_PERIOD", 0.05)
    await greet(serial_port)
    serial_port.stay_away()
    assert await serial_port.receive() == wire.Greeting(wire.READY_NONCE)
    assert serial_port.uplink.link is None
