"""All of the SSH connections: how many there may be, and cutting those whose keys are gone."""

from collections import Counter
from dataclasses import dataclass

import anyio
import asyncssh

from hopd.fleet.accounts.principal import Principal
from hopd.fleet.fleet import Fleet

MAX_UNAUTHENTICATED = 1024
MAX_UNAUTHENTICATED_PER_ADDRESS = 256
MAX_PER_USER = 1024
# A revoked key's connections are cut after this pause, so that whoever removed their own key sees that it worked.
_PAUSE = 0.5


@dataclass
class _Entry:
    address: str
    ssh: asyncssh.SSHServerConnection | None = None
    who: Principal | None = None
    """Who has logged in on this connection, or None until someone has."""


def _account(who: Principal) -> int | str:
    """Returns the id of the box or user that a connection counts against.

    A box's connections are counted apart, so that no box can use up its owner's.
    """
    return who.scope.parent_id or who.user_id


class Connections:
    """The open SSH connections, each known by its TCP connection. Until one logs in, it counts against its address."""

    def __init__(self) -> None:
        self._entries: dict[object, _Entry] = {}
        self._unauthenticated: Counter[str] = Counter()
        self._users: Counter[int | str] = Counter()

    def add(self, tcp: object, address: str) -> bool:
        """Adds a new connection if there is room, and returns whether there was."""
        if (
            self._unauthenticated[address] >= MAX_UNAUTHENTICATED_PER_ADDRESS
            or self._unauthenticated.total() >= MAX_UNAUTHENTICATED
        ):
            return False
        self._entries[tcp] = _Entry(address)
        self._unauthenticated[address] += 1
        return True

    def set_ssh(self, tcp: object, ssh: asyncssh.SSHServerConnection) -> None:
        self._entries[tcp].ssh = ssh

    def log_in(self, tcp: object, who: Principal) -> bool:
        """Counts a connection against `who`. Returns False if it has closed, or if `who` is over the limit."""
        entry = self._entries.get(tcp)
        if entry is None:
            return False
        entry.who = who
        self._unauthenticated -= Counter([entry.address])
        self._users[_account(who)] += 1
        return self._users[_account(who)] <= MAX_PER_USER

    def remove(self, tcp: object) -> None:
        entry = self._entries.pop(tcp, None)
        if entry is None:
            return
        if entry.who:
            self._users -= Counter([_account(entry.who)])
        else:
            self._unauthenticated -= Counter([entry.address])

    async def disconnect_revoked_forever(self, fleet: Fleet) -> None:
        async for _ in fleet.auth.changes():
            await anyio.sleep(_PAUSE)
            logged_in = [(entry.ssh, entry.who) for entry in self._entries.values() if entry.ssh and entry.who]
            # A connection that comes from a box logs in with no key.
            with_keys = [(connection, who) for connection, who in logged_in if not who.scope.parent_id]
            if not with_keys:
                continue
            valid_keys = await fleet.auth.valid_keys()
            for connection, who in with_keys:
                if (who.key, who.user_id) not in valid_keys:
                    connection.disconnect(asyncssh.DISC_BY_APPLICATION, "hopd: this key or its user has been removed")

    def clients(self) -> list[asyncssh.SSHServer]:
        owners = (entry.ssh.get_owner() for entry in self._entries.values() if entry.ssh)
        return [owner for owner in owners if isinstance(owner, asyncssh.SSHServer)]

    def disconnect_all(self) -> None:
        for connection in [entry.ssh for entry in self._entries.values() if entry.ssh]:
            connection.disconnect(asyncssh.DISC_BY_APPLICATION, "hopd is stopping")
