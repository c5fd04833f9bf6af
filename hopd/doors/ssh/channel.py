"""Where a session channel must do as sshd does and asyncssh does not. It overrides private methods."""

import asyncio
from typing import TYPE_CHECKING, cast

import asyncssh
from asyncssh.constants import MSG_CHANNEL_CLOSE
from asyncssh.packet import SSHPacket

if TYPE_CHECKING:
    from hopd.doors.ssh.session import Session

_WINDOW = 2 * 1024 * 1024
_MAX_PACKET = 32 * 1024


class SessionChannel(asyncssh.SSHServerChannel[bytes]):
    def __init__(self, connection: asyncssh.SSHServerConnection) -> None:
        loop = asyncio.get_running_loop()
        super().__init__(connection, loop, True, False, False, 0, 0, None, "strict", _WINDOW, _MAX_PACKET)

    def _process_exec_request(self, packet: SSHPacket) -> bool:
        """A command need not be UTF-8."""
        return self._start_session(command=packet.get_string().decode(errors="surrogateescape"))

    def _process_eow_at_openssh_dot_com_request(self, packet: SSHPacket) -> bool:
        """The client's own output is closed, as in `ssh box yes | head`."""
        cast("Session", self._session).stop_reading_output()
        return True

    def _process_auth_agent_req_at_openssh_dot_com_request(self, packet: SSHPacket) -> None:
        """asyncssh would make the agent's socket on the daemon's host."""
        cast("Session", self._session).wants_agent = True
        self._report_response(True)

    def _process_close(self, _pkttype: int, _pktid: int, packet: SSHPacket) -> None:
        """asyncssh would first wait for a command that may never read what is left of its input."""
        super()._process_close(_pkttype, _pktid, packet)
        self._discard_recv()

    _packet_handlers = {**asyncssh.SSHServerChannel._packet_handlers, MSG_CHANNEL_CLOSE: _process_close}  # type: ignore[misc, dict-item]  # noqa: RUF012
