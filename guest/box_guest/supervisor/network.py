"""The network of a box that has no network card.

Every name resolves at once to a fake address, and bin/start redirects every outgoing TCP connection here. The
connection's original destination is mapped back to the name, and the daemon is asked to connect to that name.
"""

import asyncio
import socket
import struct
from contextlib import suppress
from functools import partial

from box_guest.supervisor import relay, tasks
from box_guest.supervisor.port import Uplink

REDIRECT_PORT = 7412
RESOLVER = "127.0.0.53"
_SO_ORIGINAL_DST = 80
# In 198.18.0.0/15, which is reserved for benchmarks and so belongs to no real host.
_FIRST_FAKE_ADDRESS, _FAKE_ADDRESS_COUNT = 0xC6120100, 0x1FE00
_A, _TTL = 1, 60
_NO_ERROR, _NO_SUCH_NAME = 0, 3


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

    def answer(self, query: bytes) -> bytes:
        """Raises IndexError, ValueError or struct.error if it is no DNS query."""
        labels, at = [], 12
        while length := query[at]:
            labels.append(query[at + 1 : at + 1 + length].decode("ascii").lower())
            at += 1 + length
        (kind,) = struct.unpack_from("!H", query, at + 1)
        question, record, code = query[12 : at + 5], b"", _NO_ERROR
        if not labels or labels[-1] in ("arpa", "invalid"):
            code = _NO_SUCH_NAME
        elif kind == _A:
            address = b"\x7f\0\0\1" if labels[-1] == "localhost" else self.address_of(".".join(labels))
            record = struct.pack("!HHHIH4s", 0xC00C, _A, 1, _TTL, 4, address)
        return query[:2] + struct.pack("!5H", 0x8180 | code, 1, bool(record), 0, 0) + question + record


def serve(uplink: Uplink) -> None:
    fake_dns = FakeDns()
    resolver = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    resolver.setblocking(False)
    resolver.bind((RESOLVER, 53))
    asyncio.get_running_loop().add_reader(resolver, _resolve, resolver, fake_dns)
    listener = socket.create_server(("127.0.0.1", REDIRECT_PORT), backlog=1024)
    tasks.start(relay.accept_all(listener, partial(_forward_connection, uplink, fake_dns)))


def _resolve(resolver: socket.socket, fake_dns: FakeDns) -> None:
    with suppress(OSError, IndexError, ValueError, struct.error):
        query, client = resolver.recvfrom(4096)
        resolver.sendto(fake_dns.answer(query), client)


async def _forward_connection(uplink: Uplink, fake_dns: FakeDns, connection: socket.socket) -> None:
    with suppress(FileNotFoundError):  # SO_ORIGINAL_DST fails for a connection that was not redirected.
        port, address = struct.unpack_from("!2xH4s", connection.getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, 16))
        await relay.forward_to_daemon(
            uplink, {"op": "connect", "host": fake_dns.name_of(address), "port": port}, connection
        )
