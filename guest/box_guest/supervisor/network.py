"""The network of a box that has no network card.

Every name resolves at once to a fake address, and routing.py redirects every outgoing TCP connection here. The
connection's original destination is mapped back to the name, and the daemon is asked to connect to that name.
"""

import asyncio
import socket
import struct
from contextlib import suppress

from box_guest.protocol.streams import LinkLostError, Stream, StreamClosedError
from box_guest.supervisor import relay, tasks
from box_guest.supervisor.held_syns import Flow, HeldSyns
from box_guest.supervisor.port import Uplink
from box_guest.supervisor.routing import OWN_ADDRESS, REDIRECT_PORT, RESOLVER

_SO_ORIGINAL_DST = 80
# In 198.18.0.0/15, which is reserved for benchmarks and so belongs to no real host.
_FIRST_FAKE_ADDRESS, _FAKE_ADDRESS_COUNT = 0xC6120100, 0x1FE00
_A, _TTL = 1, 60
_NO_ERROR, _SERVER_FAILURE, _NO_SUCH_NAME = 0, 2, 3
_ASKED_OF_THE_DAEMON = {15: "MX", 16: "TXT", 33: "SRV"}
_UNCLAIMED_TIMEOUT = 10
_MOST_LOOKUPS = 64


class FakeDns:
    def __init__(self) -> None:
        self._addresses: dict[str, bytes] = {}
        self._names: dict[bytes, str] = {}

    def address_of(self, name: str) -> bytes:
        address = self._addresses.pop(name, None)
        if address is None and len(self._addresses) < _FAKE_ADDRESS_COUNT:
            address = (_FIRST_FAKE_ADDRESS + len(self._addresses)).to_bytes(4)
        elif address is None:
            address = self._addresses.pop(next(iter(self._addresses)))  # Reuse the least recently used address.
        self._addresses[name], self._names[address] = address, name
        return address

    def name_of(self, address: bytes) -> str:
        return self._names.get(address) or socket.inet_ntoa(address)

    def answer(self, query: "Query") -> bytes:
        last = query.name.rpartition(".")[2]
        if last in ("", "arpa", "invalid"):
            return query.reply([], _NO_SUCH_NAME)
        if query.kind != _A:
            return query.reply([])
        return query.reply([b"\x7f\0\0\1" if last == "localhost" else self.address_of(query.name)])


class Query:
    def __init__(self, packet: bytes) -> None:
        """Raises IndexError, ValueError or struct.error if it is no DNS query."""
        labels, at = [], 12
        while length := packet[at]:
            labels.append(packet[at + 1 : at + 1 + length].decode("ascii").lower())
            at += 1 + length
        (self.kind,) = struct.unpack_from("!H", packet, at + 1)
        self.name, self._id, self._question = ".".join(labels), packet[:2], packet[12 : at + 5]

    def reply(self, records: list[bytes], code: int = _NO_ERROR) -> bytes:
        answers = b"".join(struct.pack("!HHHIH", 0xC00C, self.kind, 1, _TTL, len(it)) + it for it in records)
        return self._id + struct.pack("!5H", 0x8180 | code, 1, len(records), 0, 0) + self._question + answers


class Network:
    def __init__(self, uplink: Uplink) -> None:
        self._uplink, self._dns = uplink, FakeDns()
        self._lookups = asyncio.Semaphore(_MOST_LOOKUPS)
        self._dialled: dict[Flow, Stream] = {}
        """The streams of connections whose SYN has just been let through."""

    def serve(self, held_syns: socket.socket | None) -> None:
        """The box's own address is for containers inside it."""
        for address in (RESOLVER, OWN_ADDRESS):
            resolver = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
            resolver.setblocking(False)
            resolver.bind((address, 53))
            asyncio.get_running_loop().add_reader(resolver, self._resolve, resolver)
        for address in ("127.0.0.1", OWN_ADDRESS):
            tasks.start(relay.accept_all(socket.create_server((address, REDIRECT_PORT), backlog=1024), self._forward))
        if held_syns:
            HeldSyns(held_syns, self._dial)

    def _resolve(self, resolver: socket.socket) -> None:
        with suppress(OSError, IndexError, ValueError, struct.error):
            packet, client = resolver.recvfrom(4096)
            if (query := Query(packet)).kind not in _ASKED_OF_THE_DAEMON:
                resolver.sendto(self._dns.answer(query), client)
            elif not self._lookups.locked():
                tasks.start(self._look_up(query, resolver, client))

    async def _look_up(self, query: Query, resolver: socket.socket, client: tuple[str, int]) -> None:
        request = {"op": "resolve", "name": query.name, "kind": _ASKED_OF_THE_DAEMON[query.kind]}
        with suppress(OSError, LinkLostError):
            async with self._lookups:
                with await (await self._uplink.wait()).open(request) as stream:
                    found = await stream.receive()
            records = found and found["records"]
            code = _SERVER_FAILURE if found is None else _NO_SUCH_NAME if records is None else _NO_ERROR
            resolver.sendto(query.reply([bytes.fromhex(it) for it in records or ()], code), client)

    async def _dial(self, flow: Flow) -> bool:
        """False if the connection is to be refused. While the link is down it is accepted, and held."""
        if flow in self._dialled or not self._uplink.is_up:
            return True
        request = {"op": "connect", "host": self._dns.name_of(flow[1]), "port": flow[2], "confirm": True}
        with suppress(LinkLostError, StreamClosedError):
            stream = await (await self._uplink.wait()).open(request)
            if await stream.receive() is None:
                stream.close()
                return False
            self._dialled[flow] = stream
            asyncio.get_running_loop().call_later(_UNCLAIMED_TIMEOUT, self._drop_unclaimed, flow, stream)
        return True

    def _drop_unclaimed(self, flow: Flow, stream: Stream) -> None:
        """Its client gave up while the daemon was dialling."""
        if self._dialled.get(flow) is stream:
            self._dialled.pop(flow).close()

    async def _forward(self, connection: socket.socket) -> None:
        try:
            port, address = struct.unpack_from("!2xH4s", connection.getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, 16))
            client, client_port = connection.getpeername()
        except OSError:  # It was not redirected, or has been reset.
            return
        if client == OWN_ADDRESS and (stream := self._dialled.pop((client_port, address, port), None)):
            with stream:
                await relay.splice(stream, connection)
        elif (socket.inet_ntoa(address), port) != connection.getsockname():
            request = {"op": "connect", "host": self._dns.name_of(address), "port": port}
            await relay.forward_to_daemon(self._uplink, request, connection)
