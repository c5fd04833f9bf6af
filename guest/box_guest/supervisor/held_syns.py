"""Lets a connection to a closed port be refused, though the supervisor accepts every connection.

A rule turns each outgoing SYN into a packet for a raw socket here. Once the daemon has dialled, the SYN is sent on,
with a TTL that the rule lets by, or else is answered with a reset.
"""

import asyncio
import socket
import struct
from collections.abc import Awaitable, Callable
from contextlib import suppress

from box_guest.supervisor import tasks
from box_guest.supervisor.routing import OWN_ADDRESS, RELEASED_TTL

Flow = tuple[int, bytes, int]
"""The client's port, and the address and port that it asked for."""

_OWN = socket.inet_aton(OWN_ADDRESS)
_RESET_AND_ACK = 0x14
_BUFFER = 4 << 20


class HeldSyns:
    def __init__(self, raw: socket.socket, is_open: Callable[[Flow], Awaitable[bool]]) -> None:
        self._raw, self._is_open = raw, is_open
        self._deciding: set[Flow] = set()
        raw.setblocking(False)
        raw.setsockopt(socket.IPPROTO_IP, socket.IP_HDRINCL, 1)
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER)
        asyncio.get_running_loop().add_reader(raw, self._receive)

    def _receive(self) -> None:
        with suppress(OSError, struct.error):
            while packet := self._raw.recv(2048):
                segment = packet[4 * (packet[0] & 15) :]
                client_port, port = struct.unpack_from("!HH16x", segment)
                if (flow := (client_port, packet[12:16], port)) not in self._deciding:  # Or it is a repeat.
                    self._deciding.add(flow)
                    tasks.start(self._decide(flow, segment))

    async def _decide(self, flow: Flow, syn: bytes) -> None:
        client_port, address, port = flow
        try:
            if await self._is_open(flow):
                self._send(_OWN, address, syn)
            else:
                following = (int.from_bytes(syn[4:8]) + 1) % 2**32
                self._send(
                    address, _OWN, struct.pack("!HH4xIBB6x", port, client_port, following, 5 << 4, _RESET_AND_ACK)
                )
        finally:
            self._deciding.remove(flow)

    def _send(self, source: bytes, target: bytes, segment: bytes) -> None:
        """The kernel fills in the IP header's length and checksum."""
        summed = source + target + struct.pack("!HH", socket.IPPROTO_TCP, len(segment)) + segment[:16] + segment[18:]
        checksum = -int.from_bytes(summed + bytes(len(summed) % 2)) % 0xFFFF
        header = struct.pack("!B7xBB2x", 0x45, RELEASED_TTL, socket.IPPROTO_TCP) + source + target
        with suppress(OSError):  # The client sends its SYN again.
            self._raw.sendto(header + segment[:16] + checksum.to_bytes(2) + segment[18:], (socket.inet_ntoa(target), 0))
