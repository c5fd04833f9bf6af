"""Joins sockets in the box to streams on the link."""

import asyncio
import socket
import struct
from collections.abc import Awaitable, Callable
from contextlib import suppress

from box_guest.protocol.requests import ConnectOut, OpenGateway
from box_guest.protocol.streams import LinkLostError, Stream
from box_guest.protocol.wire import MAX_PAYLOAD
from box_guest.supervisor import tasks
from box_guest.supervisor.port import Uplink


async def accept_all(listener: socket.socket, serve: Callable[[socket.socket], Awaitable[None]]) -> None:
    """Accepts connections for ever, and serves each one in an asyncio task of its own."""

    async def serve_and_close(connection: socket.socket) -> None:
        with connection:
            await serve(connection)

    with listener:
        listener.setblocking(False)
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
                tasks.start(serve_and_close(connection))
            except OSError:  # The process is out of descriptors for the moment.
                await asyncio.sleep(0.5)


async def forward_to_daemon(uplink: Uplink, request: ConnectOut | OpenGateway, connection: socket.socket) -> None:
    """Opens a stream with `request`, and joins the connection to it. While the link is down, the connection is held."""
    link = await uplink.wait()
    with await link.open(request) as stream:
        await splice(stream, connection)


async def splice(stream: Stream, connection: socket.socket) -> None:
    """Copies both ways, passing on each half-close. A stream that fails resets the connection."""
    loop = asyncio.get_running_loop()
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def copy_to_stream() -> None:
        try:
            while data := await loop.sock_recv(connection, MAX_PAYLOAD):
                await stream.write(data)
                await asyncio.sleep(0)
            stream.write_eof()
        except OSError:
            stream.close()

    async with tasks.alongside(copy_to_stream()) as (sending,):
        with suppress(OSError):
            try:
                while data := await stream.read():
                    await loop.sock_sendall(connection, data)
                failed = stream.closed.is_set() and "error" in await stream.result()
            except LinkLostError:
                failed = True
            if failed:
                reset(connection)
                return
            connection.shutdown(socket.SHUT_WR)
            await tasks.race(asyncio.wait([sending]), stream.closed.wait())


def reset(connection: socket.socket) -> None:
    """Makes the coming close an error at the other end, rather than a clean end of data."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
