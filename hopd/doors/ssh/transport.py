"""Mends how asyncssh uses its socket. Like channel.py, it reaches into the library, and the SSH tests guard it."""

import asyncio
import socket
from contextlib import suppress
from typing import Any

import asyncssh
from asyncssh.constants import MSG_IGNORE


def tune(connection: asyncssh.SSHServerConnection) -> asyncio.Event:
    """Returns an event that is clear while the socket is full."""
    inside: Any = connection
    transport, send_packet = inside._transport, connection.send_packet
    loop, writable = asyncio.get_running_loop(), asyncio.Event()
    queued: list[bytes] = []
    logged_in = False

    def flush() -> None:
        nonlocal logged_in
        if not transport.is_closing():
            transport.writelines(queued)
        queued.clear()
        if not logged_in:
            # While logging in a client twice waits for an acknowledgement, which Linux would hold back for 40 ms.
            with suppress(OSError, ValueError):
                transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
            logged_in = bool(inside._channels)

    def send(data: bytes) -> None:
        """One system call for all the packets of a turn of the loop."""
        if not queued:
            loop.call_soon(flush)
        queued.append(data)

    def send_unless_filler(kind: int, *fields: bytes, **options: Any) -> None:
        """An empty packet goes before each real one, for the sake of CBC ciphers, which are not offered."""
        if kind != MSG_IGNORE:
            send_packet(kind, *fields, **options)

    inside._send, inside.send_packet = send, send_unless_filler
    # These are ignored otherwise, so a client with a large window could fill the daemon's memory.
    inside.pause_writing, inside.resume_writing = writable.clear, writable.set
    writable.set()
    return writable


def turn_away(connection: asyncssh.SSHServerConnection, reason: str) -> None:
    """Before the greeting, where `ssh -v` shows it, and before any work has been done for the client."""
    inside: Any = connection
    inside._transport.write(f"{reason}\r\n".encode())
    inside._transport.close()


def count_channels(connection: asyncssh.SSHServerConnection, kind: type = object) -> int:
    return sum(isinstance(channel, kind) for channel in connection._channels.values())
