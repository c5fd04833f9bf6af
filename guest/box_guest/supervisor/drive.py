"""Mounts /wrk with sshfs, and carries sshfs's requests to the daemon.

The supervisor's event loop must never touch /wrk, because it would wait for a request that only it can carry.

Each part of each path is a request, and under emulation a turn of the event loop costs more than the whole trip to the
host. So packets are passed on in the callback that receives them, and an asyncio task sends only those that had to
wait.
"""

import asyncio
import os
import select
import socket
from collections.abc import Callable
from contextlib import closing, suppress

from box_guest.protocol.requests import OpenDrive
from box_guest.protocol.streams import Stream, StreamClosedError
from box_guest.supervisor import image, processes, sftp, tasks
from box_guest.supervisor.port import Uplink

MOUNT_POINT = "/wrk"
# Nothing is cached, so that what one box writes the next can read at once. Each write waits for its answer:
# otherwise only `close` would report a full disk, and shells ignore its errors.
_OPTIONS = (
    "passive,sshfs_sync,no_check_root,allow_other,no_contain_symlinks,dir_cache=no,"
    "attr_timeout=0,entry_timeout=0,negative_timeout=0,nosuid,nodev"
)
_MOUNT_TIMEOUT = 30
_RETRY_INTERVAL = 1
_MOST_GROWTH = 64
"""The most bytes that a request from sshfs can gain when it is rewritten for the server."""


class _Packets(asyncio.Protocol):
    """Cuts a stream of bytes into SFTP packets."""

    def __init__(self, on_packet: Callable[[bytes], None]) -> None:
        self._on_packet = on_packet
        self._held = b""
        self.ended = asyncio.Event()

    def data_received(self, data: bytes) -> None:
        data = self._held + data
        start = 0
        while True:
            end = start + 4 + int.from_bytes(data[start : start + 4])
            if end > len(data):
                break
            self._on_packet(data[start + 4 : end])
            start = end
        self._held = data[start:]

    def connection_lost(self, exc: Exception | None) -> None:
        self.ended.set()


class Drive:
    """Keeps /wrk mounted, and relays SFTP packets between sshfs and the daemon across lost links."""

    def __init__(self, uplink: Uplink) -> None:
        self._uplink = uplink
        self._session = sftp.Session()
        self._unsent: dict[bytes, None] = {}
        """The numbers of the requests that wait to be sent, as an ordered set."""
        self._work = asyncio.Event()
        self._answered = asyncio.Event()
        self._holding = False
        """Whether requests are being kept back, between `hold` and `release`."""
        self._idle_stream: Stream | None = None
        """The stream to the daemon, while no request is waiting for it or partly written to it."""
        self.mount_attempted = asyncio.Event()
        """An event that is set once the first attempt to mount has succeeded or failed."""

    async def keep_mounted(self) -> None:
        while True:
            try:
                await self._mount()
            except (OSError, EOFError) as error:
                print(f"/wrk: {error!r}", flush=True)
            self.mount_attempted.set()
            await asyncio.sleep(_RETRY_INTERVAL)
            await processes.run_as_root(["umount", "--lazy", "--no-canonicalize", MOUNT_POINT])

    async def _mount(self) -> None:
        """Starts sshfs and serves it until it ends. Then raises EOFError."""
        user = image.account()
        with suppress(OSError):
            os.mkdir(MOUNT_POINT)
        self._session = sftp.Session()
        self._unsent = {}
        supervisor_end, sshfs_end = socket.socketpair()
        with sshfs_end:
            argv = ["sshfs", "hopd:/wrk", MOUNT_POINT, "-o", f"{_OPTIONS},uid={user.pw_uid},gid={user.pw_gid}"]
            processes.run_as_root(argv, stdin=sshfs_end.fileno(), stdout=sshfs_end.fileno())
        loop = asyncio.get_running_loop()
        self._sshfs, requests = await loop.create_connection(lambda: _Packets(self._on_request), sock=supervisor_end)
        with closing(self._sshfs):
            async with tasks.alongside(self._await_mount(), self._keep_served()):
                await requests.ended.wait()
        raise EOFError("sshfs has ended")

    def _on_request(self, packet: bytes) -> None:
        if packet[0] == sftp.INIT:
            self._reply_to_sshfs(self._session.greeting())
            return
        number = self._session.accept(packet)
        stream = self._idle_stream
        must_queue = self._unsent or self._holding
        if must_queue or stream is None or not stream.has_room(len(packet) + _MOST_GROWTH):
            self._unsent[number] = None
            self._work.set()
        elif request := self._request_for_server(number):
            self._uplink.send_at_once(stream, request)

    def _request_for_server(self, number: bytes) -> bytes:
        """Returns the framed packet to send for a pending request.

        If the request can be answered without the server, this replies to sshfs itself and returns b"".
        """
        request, reply = self._session.send(number)
        if reply:
            self._reply_to_sshfs(reply)
        return sftp.string(request) if request else b""

    async def _await_mount(self) -> None:
        """Sets `mount_attempted` once /wrk is in the mount table, or the table has not changed for too long."""

        def wait() -> None:
            with open("/proc/self/mounts") as mounts:
                changes = select.poll()
                changes.register(mounts, select.POLLPRI)
                while f" {MOUNT_POINT} fuse" not in mounts.read() and changes.poll(_MOUNT_TIMEOUT * 1000):
                    mounts.seek(0)

        await asyncio.to_thread(wait)
        self.mount_attempted.set()

    def _reply_to_sshfs(self, reply: bytes) -> None:
        self._sshfs.write(sftp.string(reply))
        self._answered.set()
        while self._session.own_requests:
            self._unsent[self._session.own_requests.pop()] = None
            self._work.set()

    async def _keep_served(self) -> None:
        """Opens a stream to the daemon when sshfs has a request, and again after each lost link."""
        while True:
            while not self._session.pending or self._holding:
                self._work.clear()
                await self._work.wait()
            link = await self._uplink.wait()
            with suppress(StreamClosedError), await link.open(OpenDrive(op="drive")) as stream:
                await self._reopen(stream)
                self._unsent = dict.fromkeys(self._session.pending)
                await tasks.race(self._send_requests(stream), self._pass_replies(stream))
            self._unsent = dict.fromkeys(self._session.pending)
            self._answered.set()
            if not link.lost.is_set():
                await asyncio.sleep(_RETRY_INTERVAL)

    async def _reopen(self, stream: Stream) -> None:
        """Greets the stream's new SFTP server, and reopens every open file and folder on it."""
        conversation = self._session.reopen()
        with suppress(StopIteration):
            request = next(conversation)
            while True:
                await stream.write(sftp.string(request))
                reply = await _next_packet(stream)
                request = conversation.send(reply)

    async def _send_requests(self, stream: Stream) -> None:
        while True:
            while not self._unsent or self._holding:
                self._work.clear()
                self._idle_stream = stream
                try:
                    await self._work.wait()
                finally:
                    self._idle_stream = None
            number = next(iter(self._unsent))
            del self._unsent[number]
            await stream.write(self._request_for_server(number))

    async def _pass_replies(self, stream: Stream) -> None:
        replies = _Packets(lambda packet: self._reply_to_sshfs(self._session.reply(packet)))

        def on_data() -> None:
            while stream.has_data:
                _, data = stream.read_now()
                replies.data_received(data)

        stream.on_data = on_data
        on_data()
        await stream.closed.wait()

    async def hold(self) -> None:
        """Stops sending requests, and waits for those in flight, so that a link dropped now leaves none in doubt."""
        self._holding = True
        while self._holding and len(self._session.pending) > len(self._unsent):
            self._answered.clear()
            await self._answered.wait()

    def mark_as_fork(self) -> None:
        self._session.mark_as_fork()

    def release(self) -> None:
        """Resumes sending requests after `hold`."""
        self._holding = False
        self._work.set()


async def _next_packet(stream: Stream) -> bytes:
    packet = await stream.receive_bytes()
    if not packet:
        raise StreamClosedError
    return packet
