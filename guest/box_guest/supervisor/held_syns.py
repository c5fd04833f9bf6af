"""Lets a connection to a closed port be refused, though the supervisor accepts every connection.

A rule in routing.py turns each outgoing SYN into a packet for a raw socket here, and the SYN is held while the daemon
dials. If the daemon connects, the SYN is sent on, with a TTL that the rule lets by. If not, it is answered with a
reset.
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
        self._raw = raw
        self._is_open = is_open
        self._deciding: set[Flow] = set()
        raw.setblocking(False)
        raw.setsockopt(socket.IPPROTO_IP, socket.IP_HDRINCL, 1)
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER)
        asyncio.get_running_loop().add_reader(raw, self._receive)

    def _receive(self) -> None:
        with suppress(OSError, struct.error):
            while packet := self._raw.recv(2048):
                ip_header_size = 4 * (packet[0] & 15)
                segment = packet[ip_header_size:]
                client_port, port = struct.unpack_from("!HH16x", segment)
                address = packet[12:16]  # The rule has moved the destination into the source field.
                flow = (client_port, address, port)
                if flow not in self._deciding:  # Otherwise the client has only repeated its SYN.
                    self._deciding.add(flow)
                    tasks.start(self._decide(flow, segment))

    async def _decide(self, flow: Flow, syn: bytes) -> None:
        client_port, address, port = flow
        try:
            if await self._is_open(flow):
                self._send(_OWN, address, syn)
            else:
                sequence_number = int.from_bytes(syn[4:8])
                acknowledged = (sequence_number + 1) % 2**32
                # This is a bare TCP header. `5 << 4` gives its length, of five 32-bit words.
                reset = struct.pack("!HH4xIBB6x", port, client_port, acknowledged, 5 << 4, _RESET_AND_ACK)
                self._send(address, _OWN, reset)
        finally:
            self._deciding.remove(flow)

    def _send(self, source: bytes, target: bytes, segment: bytes) -> None:
        """Sends a TCP segment with a new TCP checksum. The kernel fills in the IP header's length and checksum."""
        before_checksum = segment[:16]
        after_checksum = segment[18:]
        pseudo_header = source + target + struct.pack("!HH", socket.IPPROTO_TCP, len(segment))
        summed = pseudo_header + before_checksum + after_checksum
        if len(summed) % 2:
            summed += b"\0"
        # Modulo 0xFFFF, a number equals the ones' complement sum of its 16-bit words.
        checksum = -int.from_bytes(summed) % 0xFFFF
        # 0x45 means IPv4, with a header of five 32-bit words.
        ip_header = struct.pack("!B7xBB2x", 0x45, RELEASED_TTL, socket.IPPROTO_TCP) + source + target
        packet = ip_header + before_checksum + checksum.to_bytes(2) + after_checksum
        with suppress(OSError):  # If this fails, the client sends its SYN again.
            self._raw.sendto(packet, (socket.inet_ntoa(target), 0))
