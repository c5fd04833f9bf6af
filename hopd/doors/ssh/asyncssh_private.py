"""All that the SSH door needs of asyncssh's private parts, where its public API cannot do as sshd does.

Any release may change these. So pyproject.toml has an upper bound, and the daemon checks them before it serves.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

import anyio
import asyncssh
from asyncssh.constants import MSG_CHANNEL_CLOSE, MSG_IGNORE
from asyncssh.packet import SSHPacket
from asyncssh.sftp import SFTPServerHandler

from hopd.core.errors import UnavailableError

if TYPE_CHECKING:
    from hopd.doors.ssh.session import Session

PRIVATE_METHODS = {
    "SSHServerChannel._process_exec_request": "self packet",
    "SSHServerChannel._process_auth_agent_req_at_openssh_dot_com_request": "self packet",
    "SSHServerChannel._process_close": "self _pkttype _pktid packet",
    "SSHServerChannel._start_session": "self command subsystem",
    "SSHServerChannel._discard_recv": "self",
    "SSHServerConnection.send_packet": "self pkttype args handler",
    "SSHServerConnection.create_agent_channel": "self window max_pktsize",
}
"""The private methods that this module overrides or calls, each with the names of its parameters."""
_PACKET_HANDLERS = getattr(asyncssh.SSHServerChannel, "_packet_handlers", {})
_POLL_INTERVAL = 0.005
_SFTP_VERSION = 3


def check_asyncssh() -> None:
    """Raises UnavailableError if the installed asyncssh has changed a private part that this module relies on."""
    changed = [name for name, parameters in PRIVATE_METHODS.items() if _parameters_of(name) != parameters]
    if MSG_CHANNEL_CLOSE not in _PACKET_HANDLERS:
        changed.append("SSHServerChannel._packet_handlers")
    if "_global_request_queue" not in asyncssh.connection.SSHConnection.__init__.__code__.co_names:
        changed.append("SSHConnection._global_request_queue")
    if "max_sessions" not in _parameters_of("SSHServerConnectionOptions.prepare").split():
        changed.append("the option max_sessions")
    if changed:
        raise UnavailableError(
            f"asyncssh {asyncssh.__version__} is not one that hopd works with: it differs in {', '.join(changed)}",
            "install hopd again with pip, which picks one that has been tested",
        )


def _parameters_of(name: str) -> str:
    """Returns the parameter names of asyncssh's `Class.method`, joined by spaces, or "" if it has no such method."""
    class_name, method_name = name.split(".")
    method = getattr(getattr(asyncssh, class_name), method_name, None)
    return " ".join(inspect.signature(method).parameters) if method else ""


def omit_filler(connection: asyncssh.SSHServerConnection) -> None:
    """Stops asyncssh from sending an empty packet before each real one.

    Those packets are for the sake of CBC ciphers, which hopd does not offer.
    """
    send_packet = connection.send_packet

    def send_unless_filler(kind: int, *fields: bytes, **options: Any) -> None:
        if kind != MSG_IGNORE:
            send_packet(kind, *fields, **options)

    cast(Any, connection).send_packet = send_unless_filler


async def wait_for_global_requests(connection: asyncssh.SSHServerConnection) -> None:
    """Returns once each `-R` that the client has asked for so far listens, or has been refused.

    A client sends them ahead of its command and does not wait for the answers, since sshd takes all in order. asyncssh
    queues them apart from sessions, and has no event for that queue.
    """
    queue = connection._global_request_queue
    newest = queue[-1] if queue else None
    while any(request is newest for request in queue):
        await anyio.sleep(_POLL_INTERVAL)


async def open_agent_channel(connection: asyncssh.SSHServerConnection, session_factory: Callable[[], Any]) -> None:
    """Opens a channel to the client's SSH agent.

    The public API can do so only once asyncssh has made an agent's socket on the daemon's host.
    """
    await connection.create_agent_channel().open(session_factory)


async def serve_sftp(server: asyncssh.SFTPServer, session: "Session") -> None:
    """Serves SFTP on one SSH session, until the client has finished.

    The public API would take over every SFTP session, including those that a box serves itself.
    """
    streams = cast(Any, _SessionAsStreams(session))
    with suppress(EOFError):
        await SFTPServerHandler(server, streams, streams, _SFTP_VERSION).run()


class _SessionAsStreams:
    """As much of an SSHReader and an SSHWriter as asyncssh's SFTP server uses."""

    def __init__(self, session: "Session") -> None:
        self._session = session
        self._unread = bytearray()
        self.channel = session.channel
        self.logger = session.channel.logger
        self.get_extra_info = session.channel.get_extra_info
        self.write = session.put

    async def readexactly(self, size: int) -> bytes:
        while len(self._unread) < size:
            more = await self._session.read()
            if not more:
                raise EOFError
            self._unread += more
        taken = bytes(self._unread[:size])
        del self._unread[:size]
        return taken

    async def drain(self) -> None:
        await self._session.write(b"")

    def close(self) -> None:
        """Does nothing, because the SSH session's owner closes it, with an exit status."""


def create_session_channel(connection: asyncssh.SSHServerConnection) -> asyncssh.SSHServerChannel[bytes]:
    # The constructor's arguments change between releases, so asyncssh makes the channel and only its class is ours.
    channel = connection.create_server_channel()
    channel.__class__ = _SessionChannel
    return channel


class _SessionChannel(asyncssh.SSHServerChannel[bytes]):
    """The channel of an SSH session, changed where asyncssh's own would not behave as sshd does."""

    def _process_exec_request(self, packet: SSHPacket) -> bool:
        """Starts a command, which need not be UTF-8."""
        return self._start_session(command=packet.get_string().decode(errors="surrogateescape"))

    def _process_eow_at_openssh_dot_com_request(self, packet: SSHPacket) -> bool:
        """Handles OpenSSH's notice that the client's own output is closed, as in `ssh box yes | head`."""
        cast("Session", self._session).stop_reading_output()
        return True

    def _process_auth_agent_req_at_openssh_dot_com_request(self, packet: SSHPacket) -> bool:  # type: ignore[override]
        """Only records the request to forward an SSH agent. asyncssh would make its socket on the daemon's host."""
        cast("Session", self._session).wants_agent = True
        return True

    def _process_close(self, _pkttype: int, _pktid: int, packet: SSHPacket) -> None:
        """Closes the channel and discards unread input. asyncssh would wait for a command that may never read it."""
        super()._process_close(_pkttype, _pktid, packet)
        self._discard_recv()

    def log_sent_packet(self, *_: object) -> None:
        """Does nothing. asyncssh would word a line for each packet, even though no log takes it."""

    _packet_handlers = {**_PACKET_HANDLERS, MSG_CHANNEL_CLOSE: _process_close}  # type: ignore[dict-item]  # noqa: RUF012
