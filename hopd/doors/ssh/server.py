"""Accepts SSH connections. The key says who it is, and the login name says where to go."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import asyncssh
import structlog

from hopd.doors.cli.dispatch import run_control_command
from hopd.doors.rendering import error_text
from hopd.doors.ssh.session import Session
from hopd.doors.ssh.shell import run_in_box
from hopd.doors.ssh.terminal import SessionTerminal
from hopd.errors import HopdError, RefusedError, internal_error
from hopd.files import write_atomically
from hopd.fleet.fleet import Fleet
from hopd.fleet.names import CONTROL_LOGIN, parse_login
from hopd.store.records import User
from hopd.tasks import until

log = structlog.get_logger()

COULD_NOT_RUN = 125
# A client's order wins, and OpenSSH puts ChaCha20 first, which is three times slower here. So it is not offered.
_CIPHERS = ("aes128-gcm@openssh.com", "aes256-gcm@openssh.com", "aes128-ctr", "aes192-ctr", "aes256-ctr")


def load_host_key(path: Path) -> asyncssh.SSHKey:
    if not path.exists():
        write_atomically(path, asyncssh.generate_private_key("ssh-ed25519").export_private_key(), replace=False)
    try:
        return asyncssh.read_private_key(path)
    except asyncssh.KeyImportError:
        raise HopdError(f"{path} is damaged", "restore it, or delete it and have clients accept a new one") from None


@asynccontextmanager
async def serve_ssh(fleet: Fleet, listener: socket.socket, host_key: asyncssh.SSHKey) -> AsyncIterator[None]:
    connections: set[asyncssh.SSHServerConnection] = set()
    acceptor = await asyncssh.listen(
        sock=listener,
        server_factory=partial(Client, fleet, connections),
        server_host_keys=[host_key],
        config=None,
        encoding=None,
        line_editor=False,
        encryption_algs=_CIPHERS,
        compression_algs=["none"],
        agent_forwarding=False,
        x11_forwarding=False,
        gss_host=None,
        password_auth=False,
        kbdint_auth=False,
        host_based_auth=False,
        keepalive_interval=60,
        keepalive_count_max=10,
    )
    try:
        yield
    finally:
        acceptor.close()
        for connection in list(connections):
            connection.disconnect(asyncssh.DISC_BY_APPLICATION, "hopd is stopping")


class Client(asyncssh.SSHServer):
    """One connection."""

    def __init__(self, fleet: Fleet, connections: set[asyncssh.SSHServerConnection]) -> None:
        self._fleet = fleet
        self._connections = connections
        self._fingerprint = ""
        self._writable = asyncio.Event()

    def connection_made(self, conn: asyncssh.SSHServerConnection) -> None:
        self._connection = conn
        self._connections.add(conn)
        self._writable.set()
        # asyncssh ignores its transport's back-pressure, so a client with a large window could fill our memory.
        conn.pause_writing = self._writable.clear  # type: ignore[method-assign]
        conn.resume_writing = self._writable.set  # type: ignore[method-assign]

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.discard(self._connection)
        self._writable.set()

    def public_key_auth_supported(self) -> bool:
        return True

    async def validate_public_key(self, username: str, key: asyncssh.SSHKey) -> bool:
        """Also called for keys that a client merely offers. The last one accepted is the one whose signature passed."""
        fingerprint = key.get_fingerprint()
        known = await self._fleet.users.with_key(fingerprint) is not None
        self._fingerprint = fingerprint if known else ""
        return known

    def session_requested(self) -> Session:
        # asyncssh would close the whole connection over one handler's exception, so handlers are the fleet's tasks.
        return Session(self._writable, lambda session: self._fleet.background.start(partial(self._serve, session)))

    async def _user(self) -> User:
        """Looked up for every channel, since a connection can outlast its user."""
        if user := await self._fleet.users.with_key(self._fingerprint):
            return user
        raise RefusedError("this key no longer belongs to a user", "ask the daemon's operator")

    async def _serve(self, session: Session) -> None:
        login = self._connection.get_extra_info("username")
        async with until(session.closed.wait):
            ending: int | str = COULD_NOT_RUN
            try:
                user = await self._user()
                if login.lower() == CONTROL_LOGIN:
                    command = session.channel.get_command() or ""
                    ending = await run_control_command(self._fleet, user, command, SessionTerminal(session))
                else:
                    ending = await run_in_box(self._fleet, user, parse_login(login), session)
            except HopdError as error:
                session.complain(error_text(error))
            except Exception:
                log.exception("a session failed")
                session.complain(error_text(internal_error()))
            await session.finish(ending)
