"""The one SSH connection, made when it is first needed and again whenever it has been lost."""

import asyncio
import importlib
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

from hopd.client._channel import Channel
from hopd.client._errors import ConnectionLostError, HopdError, SandboxUnavailableError
from hopd.client._target import Target

if TYPE_CHECKING:
    from asyncssh import SSHClientConnection

# This is fewer than the daemon allows on one connection. Further calls wait their turn.
_MAX_CHANNELS = 200
_RECONNECT_PAUSE = 0.2
_PROBE_TIMEOUT = 3


class Connection:
    def __init__(self, target: Target, timeout: float) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        """The event loop that this connection was last used in."""
        self._target = target
        self._timeout = timeout
        self._ssh: SSHClientConnection | None = None
        self._closed = False

    def _bind_to_running_loop(self) -> None:
        loop = asyncio.get_running_loop()
        if loop is self.loop:
            return
        if self.loop and not self.loop.is_closed():
            raise RuntimeError("this client is in use in another event loop or process; make one for each")
        self.loop = loop
        self._ssh = None
        self._connecting = asyncio.Lock()
        self._channel_slots = asyncio.Semaphore(_MAX_CHANNELS)

    async def connect(self) -> "SSHClientConnection":
        """Returns the open connection. A daemon that was reached before may be restarting, so it is waited for."""
        self._bind_to_running_loop()
        deadline = time.monotonic() + self._timeout
        while True:
            async with self._connecting:
                if self._closed:
                    raise RuntimeError("this client is closed; make a new one")
                try:
                    if self._ssh is None or self._ssh.is_closed():
                        self._ssh = await self._log_in(max(deadline - time.monotonic(), _RECONNECT_PAUSE))
                    return self._ssh
                except SandboxUnavailableError:
                    if self._ssh is None or time.monotonic() > deadline:
                        raise
            await asyncio.sleep(_RECONNECT_PAUSE)

    async def _log_in(self, timeout: float) -> "SSHClientConnection":
        # Importing asyncssh runs programs, and servers such as LangGraph's refuse blocking calls. So a thread does it.
        await asyncio.to_thread(importlib.import_module, "hopd.client._login")
        from hopd.client._login import log_in

        return await log_in(self._target, timeout)

    async def open(self, command: str, first_input: bytes = b"") -> Channel:
        """Starts a command on a new channel, which the caller must close."""
        ssh = await self.connect()
        channel = await self._try_to_open(ssh, command, first_input)
        if channel is None and ssh.is_closed():
            channel = await self._try_to_open(await self.connect(), command, first_input)
        if channel is None:
            raise SandboxUnavailableError("hopd would not take another command", "try again")
        return channel

    async def _try_to_open(self, ssh: "SSHClientConnection", command: str, first_input: bytes) -> Channel | None:
        """Returns the command's channel, or None if the command was certainly not sent."""
        from hopd.client._login import SshError

        await self._channel_slots.acquire()
        made: list[Any] = []

        def make() -> Any:
            made.append(Channel(first_input, self._channel_slots.release))
            return made[0]

        async def create() -> None:
            try:
                await ssh.create_session(make, command, encoding=None)
            except (SshError, OSError):
                pass  # If a channel was made it has closed, and its reader reports the missing result.
            finally:
                if not made:
                    self._channel_slots.release()

        # Cancelled half way, asyncssh would leave the channel open.
        creating = asyncio.create_task(create())
        try:
            await asyncio.shield(creating)
        except asyncio.CancelledError:
            creating.add_done_callback(lambda _: made and made[0].close())
            raise
        return made[0] if made else None

    async def raise_no_result(self, stderr_output: str) -> NoReturn:
        """Raises the error that best explains why a channel closed with no result."""
        if not self._closed:
            # The key may have been removed since the login, and only another login can tell.
            with suppress(SandboxUnavailableError):
                (await self._log_in(min(self._timeout, _PROBE_TIMEOUT))).close()
        if stderr_output:
            raise HopdError(stderr_output.strip().removeprefix("hopd: "))
        raise ConnectionLostError("the connection to hopd was lost", "it may have done the work; try again")

    async def close(self) -> None:
        if self.loop and not self._closed:
            self._bind_to_running_loop()
            self._closed = True
            async with self._connecting:
                if self._ssh:
                    self._ssh.close()
                    await self._ssh.wait_closed()
        self._closed = True
