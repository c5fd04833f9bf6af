"""The box's end of SSH forwards."""

import asyncio
import itertools
import os
import socket
from contextlib import ExitStack, suppress
from shutil import rmtree

from box_guest.protocol.requests import Accept, Connect, Listen
from box_guest.protocol.streams import Message, Stream
from box_guest.supervisor import image, relay, tasks

_MAX_WAITING = 128


async def connect(stream: Stream, request: Connect) -> Message:
    """Connects to a TCP port or a Unix socket from inside the box, and joins the connection to the stream."""
    # Dial in a thread, since this process itself serves DNS and /wrk, and blocking on either would deadlock.
    with await asyncio.to_thread(_dial, request) as connection:
        await stream.send({})
        await relay.splice(stream, connection)
    return {}


def _dial(request: Connect) -> socket.socket:
    if "path" not in request:
        connection = socket.create_connection((request["host"], request["port"]), timeout=60)
    else:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(_from_home(request["path"]))
        except OSError:
            connection.close()
            raise
    connection.setblocking(False)
    return connection


def _from_home(path: str) -> str:
    return os.path.join(image.account().pw_dir, path)


class Listeners:
    """Listens in the box for remote forwards and for a forwarded SSH agent.

    A listener lasts as long as its stream, on which it announces each connection for the daemon to claim.
    """

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._waiting: dict[int, socket.socket] = {}

    async def listen(self, stream: Stream, request: Listen) -> Message:
        announced: set[int] = set()

        async def announce(listener: socket.socket) -> None:
            listener.setblocking(False)
            while True:
                connection, peer = await asyncio.get_running_loop().sock_accept(listener)
                announced.intersection_update(self._waiting)
                if len(announced) >= _MAX_WAITING:
                    connection.close()
                    continue
                number = next(self._numbers)
                announced.add(number)
                self._waiting[number] = connection
                peer_address = peer[:2] if isinstance(peer, tuple) else ["", 0]
                await stream.send({"connection": number, "peer": peer_address})

        bound = ExitStack()
        try:
            listeners = await asyncio.to_thread(_bind, request, bound)
            address = listeners[0].getsockname()
            await stream.send({"path": address} if isinstance(address, str) else {"port": address[1]})
            async with tasks.alongside(*map(announce, listeners)):
                await stream.closed.wait()
        finally:
            for number in announced & self._waiting.keys():
                self._waiting.pop(number).close()
            await asyncio.to_thread(bound.close)
        return {}

    async def accept(self, stream: Stream, request: Accept) -> Message:
        """Joins a connection that `listen` has announced to the stream with which the daemon claims it."""
        with self._waiting.pop(request["connection"]) as connection:
            await relay.splice(stream, connection)
        return {}


def _bind(request: Listen, bound: ExitStack) -> list[socket.socket]:
    """Listens on the request's port or path. With neither, it makes a new socket for an SSH agent.

    Closing `bound` closes the sockets and removes their files.
    """
    if "port" in request:
        # Listen only on loopback, whatever was asked for, as sshd does without GatewayPorts.
        listeners = [bound.enter_context(socket.create_server(("127.0.0.1", request["port"])))]
        with suppress(OSError):
            address = ("::1", listeners[0].getsockname()[1])
            listeners.append(bound.enter_context(socket.create_server(address, family=socket.AF_INET6)))
        return listeners
    user = image.account()
    if "path" in request:
        path = _from_home(request["path"])
    else:
        folder = f"/tmp/ssh-{os.urandom(6).hex()}"
        os.mkdir(folder, 0o700)
        bound.callback(rmtree, folder, ignore_errors=True)
        os.chown(folder, user.pw_uid, user.pw_gid)
        path = f"{folder}/agent"
    listener = bound.enter_context(socket.create_server(path, family=socket.AF_UNIX))
    bound.callback(_remove, path)
    os.chmod(path, 0o600)
    os.chown(path, user.pw_uid, user.pw_gid)
    return [listener]


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)
