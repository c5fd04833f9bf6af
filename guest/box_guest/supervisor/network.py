"""The network of a box that has no network card.

Every name resolves at once to a fake address, and routing.py redirects every outgoing TCP connection here. The
connection's original destination is mapped back to the name, and the daemon is asked to connect to that name.
"""

import asyncio
import socket
import struct
from contextlib import suppress

from box_guest.protocol.requests import ConnectOut, RecordKind, Resolve
from box_guest.protocol.streams import LinkLostError, Stream, StreamClosedError
from box_guest.supervisor import relay, tasks
from box_guest.supervisor.held_syns import Flow, HeldSyns
from box_guest.supervisor.port import Uplink
from box_guest.supervisor.routing import OWN_ADDRESS, REDIRECT_PORT, RESOLVER

_SO_ORIGINAL_DST = 80
# The fake addresses are in 198.18.0.0/15, which is reserved for benchmarks and so belongs to no real host.
_FIRST_FAKE_ADDRESS = 0xC6120100
_FAKE_ADDRESS_COUNT = 0x1FE00
_A_RECORD = 1
_TTL = 60
_NO_ERROR, _SERVER_FAILURE, _NO_SUCH_NAME = 0, 2, 3
_ASKED_OF_THE_DAEMON: dict[int, RecordKind] = {15: "MX", 16: "TXT", 33: "SRV"}
_UNCLAIMED_TIMEOUT = 10
_MOST_LOOKUPS = 64


class FakeDns:
    """Gives each name a fake address, and maps the addresses back to their names."""

    def __init__(self) -> None:
        self._addresses: dict[str, bytes] = {}
        self._names: dict[bytes, str] = {}

    def address_of(self, name: str) -> bytes:
        address = self._addresses.pop(name, None)
        if address is None and len(self._addresses) < _FAKE_ADDRESS_COUNT:
            address = (_FIRST_FAKE_ADDRESS + len(self._addresses)).to_bytes(4)
        elif address is None:
            address = self._addresses.pop(next(iter(self._addresses)))  # Reuse the least recently used address.
        self._addresses[name] = address
        self._names[address] = name
        return address

    def name_of(self, address: bytes) -> str:
        return self._names.get(address) or socket.inet_ntoa(address)

    def answer(self, query: "Query") -> bytes:
        top_level_domain = query.name.rpartition(".")[2]
        if top_level_domain in ("", "arpa", "invalid"):
            return query.reply([], _NO_SUCH_NAME)
        if query.kind != _A_RECORD:
            return query.reply([])
        address = b"\x7f\0\0\1" if top_level_domain == "localhost" else self.address_of(query.name)
        return query.reply([address])


class Query:
    """The first question of a DNS query."""

    def __init__(self, packet: bytes) -> None:
        """Parses the packet. Raises IndexError, ValueError or struct.error if it is not a DNS query."""
        labels = []
        position = 12  # The question follows the header.
        while length := packet[position]:
            label = packet[position + 1 : position + 1 + length]
            labels.append(label.decode("ascii").lower())
            position += 1 + length
        (self.kind,) = struct.unpack_from("!H", packet, position + 1)
        self.name = ".".join(labels)
        self._id = packet[:2]
        self._question = packet[12 : position + 5]

    def reply(self, records: list[bytes], code: int = _NO_ERROR) -> bytes:
        """Returns a response packet with one answer for each record's data."""
        # 0xC00C points to the name in the question.
        answers = b"".join(struct.pack("!HHHIH", 0xC00C, self.kind, 1, _TTL, len(data)) + data for data in records)
        # 0x8180 sets the flags for a response, with recursion desired and available.
        header = self._id + struct.pack("!5H", 0x8180 | code, 1, len(records), 0, 0)
        return header + self._question + answers


class Network:
    def __init__(self, uplink: Uplink) -> None:
        self._uplink = uplink
        self._dns = FakeDns()
        self._lookups = asyncio.Semaphore(_MOST_LOOKUPS)
        self._dialled: dict[Flow, Stream] = {}
        """The streams of connections whose SYN has just been let through."""

    def serve(self, held_syns: socket.socket | None) -> None:
        """Starts to answer DNS queries and to accept redirected connections.

        Both are served on loopback, and also on the box's own address for containers inside the box.
        """
        for address in (RESOLVER, OWN_ADDRESS):
            resolver = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
            resolver.setblocking(False)
            resolver.bind((address, 53))
            asyncio.get_running_loop().add_reader(resolver, self._resolve, resolver)
        for address in ("127.0.0.1", OWN_ADDRESS):
            listener = socket.create_server((address, REDIRECT_PORT), backlog=1024)
            tasks.start(relay.accept_all(listener, self._forward))
        if held_syns:
            HeldSyns(held_syns, self._dial)

    def _resolve(self, resolver: socket.socket) -> None:
        with suppress(OSError, IndexError, ValueError, struct.error):
            packet, client = resolver.recvfrom(4096)
            query = Query(packet)
            if query.kind not in _ASKED_OF_THE_DAEMON:
                resolver.sendto(self._dns.answer(query), client)
            elif not self._lookups.locked():
                tasks.start(self._look_up(query, resolver, client))

    async def _look_up(self, query: Query, resolver: socket.socket, client: tuple[str, int]) -> None:
        """Asks the daemon for a name's real records, and sends them to the client."""
        request = Resolve(op="resolve", name=query.name, kind=_ASKED_OF_THE_DAEMON[query.kind])
        with suppress(OSError, LinkLostError):
            async with self._lookups:
                link = await self._uplink.wait()
                with await link.open(request) as stream:
                    answer = await stream.receive()
            if answer is None:
                reply = query.reply([], _SERVER_FAILURE)
            elif answer["records"] is None:
                reply = query.reply([], _NO_SUCH_NAME)
            else:
                reply = query.reply([bytes.fromhex(record) for record in answer["records"]])
            resolver.sendto(reply, client)

    async def _dial(self, flow: Flow) -> bool:
        """Asks the daemon to connect for a held SYN. Returns False if the connection is to be refused.

        While the link is down, the connection is accepted and then held.
        """
        if flow in self._dialled or not self._uplink.is_up:
            return True
        _, address, port = flow
        request = ConnectOut(op="connect", host=self._dns.name_of(address), port=port, confirm=True)
        with suppress(LinkLostError, StreamClosedError):
            link = await self._uplink.wait()
            stream = await link.open(request)
            if await stream.receive() is None:
                stream.close()
                return False
            self._dialled[flow] = stream
            asyncio.get_running_loop().call_later(_UNCLAIMED_TIMEOUT, self._drop_unclaimed, flow, stream)
        return True

    def _drop_unclaimed(self, flow: Flow, stream: Stream) -> None:
        """Closes a stream that no connection has claimed, because its client gave up while the daemon was dialling."""
        if self._dialled.get(flow) is stream:
            self._dialled.pop(flow).close()

    async def _forward(self, connection: socket.socket) -> None:
        """Joins a redirected connection to the stream that `_dial` opened for it, or else to a new one."""
        try:
            destination = connection.getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, 16)
            port, address = struct.unpack_from("!2xH4s", destination)
            client, client_port = connection.getpeername()
        except OSError:  # The connection was not redirected, or has been reset.
            return
        flow = (client_port, address, port)
        stream = self._dialled.pop(flow, None) if client == OWN_ADDRESS else None
        if stream:
            with stream, self._uplink.carrying_a_connection():
                await relay.splice(stream, connection)
        elif (socket.inet_ntoa(address), port) != connection.getsockname():
            # The two are equal if the client dialled this listener itself, and then there is nowhere to forward to.
            request = ConnectOut(op="connect", host=self._dns.name_of(address), port=port)
            with self._uplink.carrying_a_connection():
                await relay.forward_to_daemon(self._uplink, request, connection)
