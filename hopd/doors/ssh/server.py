"""Accepts SSH connections."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import anyio
import asyncssh

from hopd.doors.ssh.client import MAX_KEYS_TRIED, MAX_SESSIONS, Client
from hopd.doors.ssh.connections import MAX_UNAUTHENTICATED, MAX_UNAUTHENTICATED_PER_ADDRESS, Connections
from hopd.doors.ssh.transport import Acceptor
from hopd.fleet.fleet import Fleet

# OpenSSH's client says that its output is closed only to a server whose name starts with "OpenSSH". Without that,
# `ssh box yes | head` would never end.
_NAME = "OpenSSH_compatible_hopd"
# A client's order wins, and OpenSSH puts ChaCha20 first, which is three times slower here. So it is not offered.
_CIPHERS = ("aes128-gcm@openssh.com", "aes256-gcm@openssh.com", "aes128-ctr", "aes192-ctr", "aes256-ctr")
# UMAC is not offered either, for the same reason.
_MACS = ("hmac-sha2-256-etm@openssh.com", "hmac-sha2-512-etm@openssh.com", "hmac-sha2-256", "hmac-sha2-512")
_TIME_TO_RESTORE_TERMINALS = 1


@asynccontextmanager
async def serve_ssh(fleet: Fleet, listener: socket.socket, host_key: asyncssh.SSHKey) -> AsyncIterator[Acceptor]:
    connections = Connections()
    tcp = Acceptor(listener, connections)
    fleet.background.start_with_retry(partial(connections.disconnect_revoked_forever, fleet))
    acceptor = await asyncssh.listen(
        tunnel=tcp,  # type: ignore[arg-type]
        server_factory=partial(Client, fleet, connections),
        server_host_keys=[host_key],
        server_version=_NAME,
        config=None,
        encoding=None,
        line_editor=False,
        encryption_algs=_CIPHERS,
        mac_algs=_MACS,
        compression_algs=["none"],
        agent_forwarding=False,
        x11_forwarding=False,
        gss_host=None,
        password_auth=False,
        kbdint_auth=False,
        host_based_auth=False,
        # asyncssh's defaults are far below hopd's limits. Its own refusals give no next step, so hopd's come first.
        max_startups=MAX_UNAUTHENTICATED + 1,
        per_source_max_startups=MAX_UNAUTHENTICATED_PER_ADDRESS + 1,
        max_auth_tries=MAX_KEYS_TRIED + 1,
        max_sessions=MAX_SESSIONS + 1,
        login_timeout=60,
        keepalive_interval=60,
        keepalive_count_max=10,
    )
    try:
        yield tcp
    finally:
        acceptor.close()
        with anyio.move_on_after(_TIME_TO_RESTORE_TERMINALS, shield=True):
            clients = [client for client in connections.clients() if isinstance(client, Client)]
            await asyncio.gather(*(client.restore_terminals() for client in clients))
        connections.disconnect_all()
