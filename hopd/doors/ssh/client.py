"""One SSH connection. The key says who the client is, and the login name says where the connection leads."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any

import anyio
import asyncssh
import structlog

from box_guest.protocol.requests import Connect, ConnectToPath, ConnectToPort, LinkToBox
from box_guest.protocol.streams import StreamClosedError
from box_guest.protocol.text import line
from hopd.core.concurrency import until
from hopd.core.errors import HopdError, RefusedError, UnavailableError, UsageError, internal_error
from hopd.doors.cli.dispatch import run_control_command
from hopd.doors.rendering import error_text, news_text
from hopd.doors.ssh import execution, git_fetch, saved_work, sdk_calls, shell
from hopd.doors.ssh.asyncssh_private import create_session_channel, omit_filler, wait_for_global_requests
from hopd.doors.ssh.connections import MAX_PER_USER, Connections
from hopd.doors.ssh.forwards import Forward, Forwards, Listener, refusal
from hopd.doors.ssh.pipe import Pipe
from hopd.doors.ssh.session import Session
from hopd.doors.ssh.terminal import SessionTerminal
from hopd.doors.ssh.transport import TcpConnection
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.base.names import CONTROL_LOGIN, parse_login
from hopd.fleet.base.progress import Progress, ignore_progress
from hopd.fleet.boxes.image_index import once_its_image_is_built
from hopd.fleet.boxes.service import Connection
from hopd.fleet.fleet import Fleet

log = structlog.get_logger()

COULD_NOT_RUN = 125
MAX_KEYS_TRIED = 64
MAX_SESSIONS = 256
MAX_CHANNELS = 1024
_MAX_SESSIONS_PER_BOX = 128
_MAX_MCP_SESSIONS_PER_BOX = 8
_DISCONNECTED = 255
_BROKEN_PIPE = 141
# A client that has asked for nothing this many seconds after logging in is taken for `ssh -N`.
_QUIET_LOGIN = 1
_EXIT_STATUS_DELAY = 2


class Client(asyncssh.SSHServer):
    """Handles asyncssh's callbacks for one connection: its login, its SSH sessions and its forwards."""

    def __init__(self, fleet: Fleet, connections: Connections) -> None:
        self._fleet = fleet
        self._connections = connections
        self._holder: Principal | None = None
        """Who the client claims to be. This is not proven until `auth_completed`."""
        self._keys_tried = 0
        self._closed = asyncio.Event()
        self._asked = asyncio.Event()
        """Set once the client has asked for an SSH session or a forward, or has left."""
        self._had_session = False
        self._entered = False
        self._channels: list[Pipe] = []
        """The channels that the client has asked for. Some may have closed since."""

    def connection_made(self, conn: asyncssh.SSHServerConnection) -> None:
        self._connection = conn
        self._tcp: TcpConnection = conn.get_extra_info("tcp")
        self._writable = self._tcp.writable
        self._forwards = Forwards(conn, self._writable, self._closed, self._fleet.background)
        self._connections.set_ssh(self._tcp, conn)
        self._peer = (conn.get_extra_info("peername") or ["unknown"])[0]
        omit_filler(conn)

    def connection_lost(self, exc: Exception | None) -> None:
        """Logs why the connection ended, and wakes whatever waits on it.

        asyncssh ends a connection over any exception, its own or a callback's, and reports it nowhere else.
        """
        if isinstance(exc, asyncssh.Error | ConnectionError | TimeoutError):
            log.info("an SSH connection was cut", peer=self._peer, cause=line(str(exc))[:200])
        elif exc:
            log.error("an SSH connection failed", peer=self._peer, exc_info=exc)
        self._closed.set()
        self._asked.set()

    def begin_auth(self, username: str) -> bool:
        """Returns whether a key is needed."""
        if self._tcp.from_box:
            self._holder = self._tcp.from_box.who
        return self._tcp.from_box is None

    def public_key_auth_supported(self) -> bool:
        return True

    async def validate_public_key(self, username: str, key: asyncssh.SSHKey) -> bool:
        """Returns whether the key is a user's, and remembers whose.

        This is also called for keys that a client only offers. The last one accepted is the one whose signature passed.
        """
        self._keys_tried += 1
        if self._keys_tried > MAX_KEYS_TRIED:
            self._hang_up(RefusedError("too many keys were tried", "name yours with -i, and -o IdentitiesOnly=yes"))
            return False
        self._holder = await self._fleet.auth.with_key(key.get_fingerprint())
        return self._holder is not None

    def auth_completed(self) -> None:
        self._login: str = self._connection.get_extra_info("username")
        self._is_control = self._login.lower() == CONTROL_LOGIN
        assert self._holder
        self._who = self._holder
        if self._closed.is_set() or not self._connections.log_in(self._tcp, self._holder):
            self._hang_up(RefusedError(f"you have {MAX_PER_USER} connections open", "close some"))
        elif not self._is_control:
            self._fleet.background.start(self._enter_if_quiet)

    async def _enter(self, progress: Progress = ignore_progress) -> Connection:
        """Makes or wakes the login's box. The first call holds it awake for as long as this SSH connection lasts."""
        self._asked.set()
        if self._is_control:
            raise UsageError("forwards lead to a box, and cli is not a box", "log in as a box")
        fleet = self._fleet
        held = AsyncExitStack()
        who = await fleet.auth.reauthenticate(self._who)
        find_or_create = partial(fleet.boxes.find_or_create, who, parse_login(self._login), progress)
        box = await once_its_image_is_built(find_or_create, progress)
        connection = await held.enter_async_context(fleet.boxes.connect(who, box, progress))
        if self._entered:
            await held.aclose()
        else:
            self._entered = True
            fleet.audit.note(who, "ssh", "enter", box.name)
            fleet.background.start(partial(self._end_with_link, connection, held))
        return connection

    async def _enter_if_quiet(self) -> None:
        """Makes or wakes the box for a client that asks for nothing, as `ssh -N` does."""
        with anyio.move_on_after(_QUIET_LOGIN):
            await self._asked.wait()
            return
        try:
            await self._enter()
        except HopdError as error:
            if not self._had_session:
                self._hang_up(error)

    async def _end_with_link(self, connection: Connection, held: AsyncExitStack) -> None:
        """Ends the SSH connection when the box's link is lost, as would happen if the box were its host."""
        async with held, until(self._closed.wait):
            await connection.link.lost.wait()
            await held.aclose()
            reason = await connection.explain_loss()
            if self._had_session:  # SSH sessions get time to send their exit status, which a disconnect would cut off.
                await anyio.sleep(_EXIT_STATUS_DELAY)
            self._hang_up(reason)

    def _hang_up(self, error: HopdError) -> None:
        self._connection.disconnect(asyncssh.DISC_BY_APPLICATION, f"hopd: {line(str(error))}")

    def _add_channel(self, pipe: Pipe) -> None:
        """Counts a new channel, or refuses it if the connection has too many."""
        self._tcp.logged_in = True
        self._channels = [channel for channel in self._channels if not channel.closed.is_set()]
        # asyncssh reports a close one turn of the event loop late, by when the client may have opened the next SSH
        # session. So those that are closing do not count.
        sessions = [
            channel for channel in (*self._channels, pipe) if isinstance(channel, Session) and not channel.is_closing
        ]
        if len(sessions) > MAX_SESSIONS or len(self._channels) >= MAX_CHANNELS:
            message = f"hopd: a connection may have {MAX_SESSIONS} sessions, and {MAX_CHANNELS} channels in all"
            raise asyncssh.ChannelOpenError(asyncssh.OPEN_RESOURCE_SHORTAGE, message)
        self._channels.append(pipe)

    def session_requested(self) -> tuple[asyncssh.SSHServerChannel[bytes], Session]:
        session = Session(self._writable, self._start_serving)
        self._add_channel(session)
        self._asked.set()
        self._had_session = True
        return create_session_channel(self._connection), session

    def _start_serving(self, session: Session) -> None:
        # asyncssh would close the whole connection over one handler's exception, so each is background work instead.
        self._fleet.background.start(partial(self._serve, session))

    async def _serve(self, session: Session) -> None:
        async with until(session.closed.wait):
            ending: int | str = COULD_NOT_RUN
            try:
                async with self._within_allowance(session):
                    ending = await self._run(session)
            except HopdError as error:
                session.complain(error_text(error))
            except Exception:
                log.exception("a session failed")
                session.complain(error_text(internal_error()))
            await session.finish(ending)

    @asynccontextmanager
    async def _within_allowance(self, session: Session) -> AsyncIterator[None]:
        """Counts an SSH session that comes from a box against that box's limit.

        The count spans all of the box's connections, since each SSH session may hold megabytes of input.
        """
        async with AsyncExitStack() as held:
            if from_box := self._tcp.from_box:
                await from_box.pace()
                command = session.channel.get_command() or ""
                if self._is_control and command.strip(" '\"").startswith("mcp"):
                    kind, limit = "MCP sessions", _MAX_MCP_SESSIONS_PER_BOX
                else:
                    kind, limit = "sessions", _MAX_SESSIONS_PER_BOX
                allowance = from_box.allowance(kind, limit)
                if allowance.value == 0:
                    raise UnavailableError(f"this box already has {limit} {kind} with its fleet", "close one first")
                await held.enter_async_context(allowance)
            yield

    async def restore_terminals(self) -> None:
        """Ends the commands that have the whole screen. ssh would drop what came just before a disconnection."""
        for session in [channel for channel in self._channels if isinstance(channel, Session) and channel.farewell]:
            if not session.channel.is_closing():
                session.channel.write(session.farewell + b"hopd is stopping\r\n")
                session.channel.exit(_DISCONNECTED)
                await session.channel.wait_closed()

    async def _run(self, session: Session) -> int | str:
        """Does what an SSH session asks for. Returns the exit status, or the name of the signal that ended it."""
        who = await self._fleet.auth.reauthenticate(self._who)
        command = session.channel.get_command() or ""
        if self._is_control:
            if session.channel.get_subsystem():
                raise UsageError("cli holds no files", "copy to a box instead, as in: scp FILE NAME@HOST:")
            if command == execution.COMMAND:
                await execution.serve(self._fleet, who, session)
                return 0
            if command == sdk_calls.COMMAND:
                return await sdk_calls.serve(self._fleet, who, session)
            async with until(session.output_closed.wait):
                return await run_control_command(self._fleet, who, command, SessionTerminal(session))
            return _BROKEN_PIPE
        login = parse_login(self._login)
        if git_fetch.only_fetches(command):
            box = await self._fleet.boxes.find(who, login.name)
            return await saved_work.fetch(self._fleet, who, box, session, command)
        if session.channel.get_subsystem() and await saved_work.serve_outputs(self._fleet, who, login.name, session):
            return 0

        def tell(news: str) -> None:
            session.complain(news_text(news))

        request = await once_its_image_is_built(partial(shell.read_request, self._fleet, who, login, session), tell)
        if isinstance(request, int):
            return request
        connection = await self._enter(tell)
        await wait_for_global_requests(self._connection)
        env = {}
        if session.wants_agent:
            agent_socket = await self._forwards.agent_socket(connection.link)
            if agent_socket:
                env["SSH_AUTH_SOCK"] = agent_socket
        if self._tcp.from_box:
            env["HOPBOX_FROM_A_BOX"] = "1"
        ending = await shell.run(connection, session, request, env)
        if session.has_sent_data and not session.terminal:  # The command may have been a push or an upload.
            await connection.write_out()
        return ending

    def connection_requested(self, dest_host: str, dest_port: int, orig_host: str, orig_port: int) -> Any:
        forward = Forward(self._writable)
        self._add_channel(forward)
        return self._connect(forward, ConnectToPort(op="connect", host=dest_host, port=dest_port))

    def unix_connection_requested(self, dest_path: str) -> Any:
        forward = Forward(self._writable)
        self._add_channel(forward)
        return self._connect(forward, ConnectToPath(op="connect", path=dest_path))

    async def _connect(self, forward: Forward, target: Connect) -> Forward:
        try:
            connection = await self._enter()
            await self._forwards.connect(connection.link, target, forward)
        except (HopdError, StreamClosedError) as error:
            forward.closed.set()  # asyncssh never sees this forward, so nothing else would mark it as closed.
            cause = error if isinstance(error, HopdError) else HopdError("the link to the box was lost")
            raise refusal(cause) from None
        return forward

    async def server_requested(self, listen_host: str, listen_port: int) -> Listener | bool:
        return await self._listen(lambda link: self._forwards.listen_on_port(link, listen_host, listen_port))

    async def unix_server_requested(self, listen_path: str) -> Listener | bool:
        return await self._listen(lambda link: self._forwards.listen_on_path(link, listen_path))

    async def _listen(self, listen: Callable[[LinkToBox], Awaitable[Listener]]) -> Listener | bool:
        """Returns a listener in the box, or False. It never returns True, which would bind on the daemon's host."""
        with suppress(HopdError, StreamClosedError):
            connection = await self._enter()
            return await listen(connection.link)
        return False
