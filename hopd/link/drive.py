"""Serves a workspace's folder to a box, as /wrk.

The box may send any SFTP request, and no path in it is checked. Instead, OpenSSH's sftp-server is confined so that the
workspace's folder is all it can see.
"""

import asyncio
import os
import signal
import socket
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import anyio
from anyio.abc import Process

from box_guest.protocol.streams import Stream, StreamClosedError
from hopd.core.concurrency import task_group
from hopd.system.confinement import chown_to_confined_user, confine, confined_user, files_of
from hopd.system.files import sync_file_system
from hopd.system.linux import file_in_memory
from hopd.system.programs import find_program

_EXIT_TIMEOUT = 10


@dataclass
class DriveUse:
    """Counts a drive's replies to one machine, so that the host's disk is not synced for a box that has not used it."""

    _drives: Path
    """The folder that holds all the drives. It is the one synced, since a box can make its own drive unreadable."""
    replies: int = 0
    _replies_on_disk: int = 0
    """The number of replies that the latest finished sync covers."""

    async def write_out(self) -> None:
        """Syncs the host's disk, if the drive has replied to the machine since the last sync."""
        replies = self.replies  # A reply that comes during the sync may not be covered by it.
        if replies > self._replies_on_disk:
            await sync_file_system(self._drives)
            self._replies_on_disk = max(self._replies_on_disk, replies)


async def serve_drive(stream: Stream, folder: Path, use: DriveUse, takes_writes: bool = True) -> None:
    """Serves SFTP on the stream. If `takes_writes` is false, files can still be read and deleted."""
    if not folder.exists():
        folder.mkdir()
        folder.chmod(0o755)
    chown_to_confined_user(folder)
    daemon_end, server_end = socket.socketpair()
    with daemon_end:
        with server_end:
            process = await _start_server(folder, takes_writes, server_end)
        try:
            await _Relay(stream, use).run(daemon_end)
        finally:
            # This server must exit before the next one starts, or its last writes could overwrite newer ones.
            daemon_end.close()
            with anyio.move_on_after(_EXIT_TIMEOUT, shield=True) as waiting:
                await process.aclose()
            if waiting.cancelled_caught:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


async def _start_server(folder: Path, takes_writes: bool, connection: socket.socket) -> Process:
    server = find_program("sftp-server")
    argv = [server, "-u", "0"]
    if not takes_writes:
        argv += ["-P", "write,copy-data,mkdir,symlink"]
    user = confined_user()
    with file_in_memory(f"dev:x:{user}:{user}::/wrk:/bin/false\n".encode()) as passwd:
        files = [
            *files_of(server),
            *("--dir", "/etc", "--perms", "0444", "--file", str(passwd.fileno()), "/etc/passwd"),
            *("--dir", "/dev", "--dev-bind", "/dev/null", "/dev/null"),
            *("--bind", str(folder), "/wrk"),
        ]
        return await anyio.open_process(
            confine(argv, files),
            stdin=connection.fileno(),
            stdout=connection.fileno(),
            stderr=subprocess.DEVNULL,
            env={},
            pass_fds=[passwd.fileno()],
            start_new_session=True,
        )


class _Relay(asyncio.Protocol):
    """Joins a stream to the server's socket.

    Each component of each path costs a request, so bytes are passed on in the callback that receives them. Waking an
    asyncio task would take longer than the server takes to answer.
    """

    def __init__(self, stream: Stream, use: DriveUse) -> None:
        self._stream = stream
        self._use = use
        self._server_is_full = False
        self._waiting_replies: asyncio.Queue[bytes] = asyncio.Queue()
        """Replies that wait for room in the stream. An empty one marks the end.

        At most one reply waits at a time, since the socket is not read meanwhile.
        """

    async def run(self, connection: socket.socket) -> None:
        """Relays between the stream and the socket until either has closed."""
        await asyncio.get_running_loop().create_connection(lambda: self, sock=connection.dup())
        try:
            async with task_group() as group:
                group.start_soon(self._send_waiting_replies, group.cancel_scope)
                await self._stream.closed.wait()
                group.cancel_scope.cancel()
        finally:
            self._server.abort()

    async def _send_waiting_replies(self, relaying: anyio.CancelScope) -> None:
        with suppress(StreamClosedError):
            while data := await self._waiting_replies.get():
                await self._stream.write(data)
                self._server.resume_reading()
        relaying.cancel()

    def _pass_requests(self) -> None:
        while self._stream.has_data and not (self._server_is_full or self._server.is_closing()):
            self._server.write(self._stream.read_now()[1])

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._server = cast(asyncio.Transport, transport)
        self._stream.on_data = self._pass_requests
        self._pass_requests()

    def data_received(self, data: bytes) -> None:
        self._use.replies += 1
        if self._stream.has_room(len(data)):
            self._stream.write_now(data)
        else:
            self._server.pause_reading()
            self._waiting_replies.put_nowait(data)

    def pause_writing(self) -> None:
        self._server_is_full = True

    def resume_writing(self) -> None:
        self._server_is_full = False
        self._pass_requests()

    def connection_lost(self, exc: Exception | None) -> None:
        self._waiting_replies.put_nowait(b"")
