"""One SSH connection. The key says who it is, and the login name says where it leads."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any

import anyio
import asyncssh
import structlog

from box_guest.protocol.streams import Link, Message, StreamClosedError
from box_guest.protocol.text import line
from hopd.core.concurrency import until
from hopd.core.errors import HopdError, RefusedError, UnavailableError, UsageError, internal_error
from hopd.doors.cli.dispatch import run_control_command
from hopd.doors.rendering import error_text, news_text
from hopd.doors.ssh import execution, git_fetch, saved_work, shell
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
from hopd.fleet.boxes.service import Connection
from hopd.fleet.fleet import Fleet

log = structlog.get_logger()

COULD_NOT_RUN = 125
MAX_KEYS_TRIED = 64
MAX_SESSIONS, MAX_CHANNELS = 256, 1024
_SESSIONS_OF_A_BOX, _MCP_SESSIONS_OF_A_BOX = 128, 8
_BROKEN_PIPE = 141
# A client that has asked for nothing by then is taken for `ssh -N`.
_QUIET_LOGIN = 1
_EXIT_STATUS_DELAY = 2


class Client(asyncssh.SSHServer):
    def __init__(self, fleet: Fleet, connections: Connections) -> None:
        self._fleet = fleet
        self._connections = connections
        self._holder: Principal | None = None
        self._keys_tried = 0
        self._closed = asyncio.Event()
        self._asked = asyncio.Event()
        self._had_session = False
        self._entered = False
        self._channels: list[Pipe] = []
        """Those that the client has asked for. Some may have closed since."""

    def connection_made(self, conn: asyncssh.SSHServerConnection) -> None:
        self._connection = conn
        self._tcp: TcpConnection = conn.get_extra_info("tcp")
        self._writable = self._tcp.writable
        self._forwards = Forwards(conn, self._writable, self._closed, self._fleet.background)
        self._connections.set_ssh(self._tcp, conn)
        self._peer = (conn.get_extra_info("peername") or ["unknown"])[0]
        omit_filler(conn)

    def connection_lost(self, exc: Exception | None) -> None:
        """asyncssh ends a connection over any exception, its own or a callback's, and reports it nowhere else."""
        if isinstance(exc, asyncssh.Error | ConnectionError | TimeoutError):
            log.info("an SSH connection was cut", peer=self._peer, cause=line(str(exc))[:200])
        elif exc:
            log.error("an SSH connection failed", peer=self._peer, exc_info=exc)
        for event in (self._closed, self._asked):
            event.set()

    def begin_auth(self, username: str) -> bool:
        """Returns whether a key is needed."""
        if self._tcp.from_box:
            self._holder = self._tcp.from_box.who
        return self._tcp.from_box is None

    def public_key_auth_supported(self) -> bool:
        return True

    async def validate_public_key(self, username: str, key: asyncssh.SSHKey) -> bool:
        """Also called for keys that a client only offers. The last one accepted is the one whose signature passed."""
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
            raise UsageError("forwards lead to a box, and cli is none", "log in as a box")
        fleet, held = self._fleet, AsyncExitStack()
        who = await fleet.auth.again(self._who)
        box = await fleet.boxes.find_or_create(who, parse_login(self._login), progress)
        connection = await held.enter_async_context(fleet.boxes.connect(who, box, progress))
        if self._entered:
            await held.aclose()
        else:
            self._entered = True
            fleet.audit.note(who, "ssh", "enter", box.name)
            fleet.background.start(partial(self._end_with_link, connection, held))
        return connection

    async def _enter_if_quiet(self) -> None:
        with anyio.move_on_after(_QUIET_LOGIN):
            await self._asked.wait()
            return
        try:
            await self._enter()
        except HopdError as error:
            if not self._had_session:
                self._hang_up(error)

    async def _end_with_link(self, connection: Connection, held: AsyncExitStack) -> None:
        """The SSH connection ends when the box's link does, as it would if the box were its host."""
        async with held, until(self._closed.wait):
            await connection.link.lost.wait()
            await held.aclose()
            reason = await connection.explain_loss()
            if self._had_session:  # Sessions get time to send their exit status, which a disconnect would cut off.
                await anyio.sleep(_EXIT_STATUS_DELAY)
            self._hang_up(reason)

    def _hang_up(self, error: HopdError) -> None:
        self._connection.disconnect(asyncssh.DISC_BY_APPLICATION, f"hopd: {line(str(error))}")

    def _add_channel(self, pipe: Pipe) -> None:
        self._tcp.logged_in = True
        self._channels = [it for it in self._channels if not it.closed.is_set()]
        # asyncssh reports a close a turn late, by when the client may have opened the next.
        sessions = sum(isinstance(it, Session) and not it.is_closing for it in (*self._channels, pipe))
        if sessions > MAX_SESSIONS or len(self._channels) >= MAX_CHANNELS:
            message = f"hopd: a connection may have {MAX_SESSIONS} sessions, and {MAX_CHANNELS} channels in all"
            raise asyncssh.ChannelOpenError(asyncssh.OPEN_RESOURCE_SHORTAGE, message)
        self._channels.append(pipe)

    def session_requested(self) -> tuple[asyncssh.SSHServerChannel[bytes], Session]:
        # asyncssh would close the whole connection over one handler's exception, so handlers are the fleet's tasks.
        session = Session(self._writable, lambda it: self._fleet.background.start(partial(self._serve, it)))
        self._add_channel(session)
        self._asked.set()
        self._had_session = True
        return create_session_channel(self._connection), session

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
        """A box has its sessions counted across all its connections, since each may hold megabytes of input."""
        async with AsyncExitStack() as held:
            if from_box := self._tcp.from_box:
                await from_box.pace()
                is_mcp = self._is_control and (session.channel.get_command() or "").strip(" '\"").startswith("mcp")
                what, most = ("MCP sessions", _MCP_SESSIONS_OF_A_BOX) if is_mcp else ("sessions", _SESSIONS_OF_A_BOX)
                if (allowance := from_box.allowance(what, most)).value == 0:
                    raise UnavailableError(f"this box already has {most} {what} with its fleet", "close one first")
                await held.enter_async_context(allowance)
            yield

    async def _run(self, session: Session) -> int | str:
        who = await self._fleet.auth.again(self._who)
        if self._is_control:
            if session.channel.get_subsystem():
                raise UsageError("cli holds no files", "copy to a box instead, as in: scp FILE NAME@HOST:")
            command = session.channel.get_command() or ""
            if command == execution.COMMAND:
                await execution.serve(self._fleet, who, session)
                return 0
            async with until(session.unread.wait):
                return await run_control_command(self._fleet, who, command, SessionTerminal(session))
            return _BROKEN_PIPE
        login = parse_login(self._login)
        if git_fetch.only_fetches(command := session.channel.get_command() or ""):
            return await saved_work.fetch(
                self._fleet, who, await self._fleet.boxes.find(who, login.name), session, command
            )
        if session.channel.get_subsystem() and await saved_work.serve_outputs(self._fleet, who, login.name, session):
            return 0
        request = await shell.read_request(self._fleet, who, login, session)
        if isinstance(request, int):
            return request
        connection = await self._enter(lambda news: session.complain(news_text(news)))
        await wait_for_global_requests(self._connection)
        env = {"SSH_AUTH_SOCK": await self._forwards.agent_socket(connection.link)} if session.wants_agent else {}
        if self._tcp.from_box:
            env["HOPBOX_FROM_A_BOX"] = "1"
        ending = await shell.run(connection, session, request, {name: value for name, value in env.items() if value})
        if session.has_sent_data and not session.terminal:  # It may have been a push or an upload.
            await connection.write_out()
        return ending

    def connection_requested(self, dest_host: str, dest_port: int, orig_host: str, orig_port: int) -> Any:
        self._add_channel(forward := Forward(self._writable))
        return self._connect(forward, {"host": dest_host, "port": dest_port})

    def unix_connection_requested(self, dest_path: str) -> Any:
        self._add_channel(forward := Forward(self._writable))
        return self._connect(forward, {"path": dest_path})

    async def _connect(self, forward: Forward, target: Message) -> Forward:
        try:
            await self._forwards.connect((await self._enter()).link, target, forward)
        except (HopdError, StreamClosedError) as error:
            forward.closed.set()  # asyncssh never sees it, so nothing else would.
            cause = error if isinstance(error, HopdError) else HopdError("the link to the box was lost")
            raise refusal(cause) from None
        return forward

    async def server_requested(self, listen_host: str, listen_port: int) -> Listener | bool:
        return await self._listen(lambda link: self._forwards.listen_on_port(link, listen_host, listen_port))

    async def unix_server_requested(self, listen_path: str) -> Listener | bool:
        return await self._listen(lambda link: self._forwards.listen_on_path(link, listen_path))

    async def _listen(self, listen: Callable[[Link], Awaitable[Listener]]) -> Listener | bool:
        """Never True, with which asyncssh would bind on the daemon's host."""
        with suppress(HopdError, StreamClosedError):
            return await listen((await self._enter()).link)
        return False
