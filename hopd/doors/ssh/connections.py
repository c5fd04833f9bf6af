"""All of the SSH connections: how many there may be, and cutting those whose keys are gone."""

from collections import Counter
from dataclasses import dataclass

import anyio
import asyncssh

from hopd.fleet.accounts.principal import Principal
from hopd.fleet.fleet import Fleet

MAX_UNAUTHENTICATED, MAX_UNAUTHENTICATED_PER_ADDRESS = 1024, 256
MAX_PER_USER = 1024
# A revoked key's connections are cut after this pause, so that whoever removed their own key sees that it worked.
_PAUSE = 0.5


@dataclass
class _Entry:
    address: str
    ssh: asyncssh.SSHServerConnection | None = None
    who: Principal | None = None
    """Set once it has logged in."""


def _account(who: Principal) -> int | str:
    """A box's connections are counted apart, so that no box can use up its owner's."""
    return who.scope.parent_id or who.user_id


class Connections:
    """Each is known by its TCP connection. Until it has logged in, it counts against its address."""

    def __init__(self) -> None:
        self._entries: dict[object, _Entry] = {}
        self._unauthenticated: Counter[str] = Counter()
        self._users: Counter[int | str] = Counter()

    def add(self, tcp: object, address: str) -> bool:
        """Returns whether there is room for it."""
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
        if (entry := self._entries.get(tcp)) is None:
            return False
        entry.who = who
        self._unauthenticated -= Counter([entry.address])
        self._users[_account(who)] += 1
        return self._users[_account(who)] <= MAX_PER_USER

    def remove(self, tcp: object) -> None:
        if (entry := self._entries.pop(tcp, None)) and entry.who:
            self._users -= Counter([_account(entry.who)])
        elif entry:
            self._unauthenticated -= Counter([entry.address])

    async def disconnect_revoked_forever(self, fleet: Fleet) -> None:
        async for _ in fleet.auth.changes():
            await anyio.sleep(_PAUSE)
            logged_in = [(entry.ssh, entry.who) for entry in self._entries.values() if entry.ssh and entry.who]
            present = [(ssh, (who.key, who.user_id)) for ssh, who in logged_in if not who.scope.parent_id]
            holders = await fleet.auth.valid_keys() if present else set()
            for connection in (connection for connection, key in present if key not in holders):
                connection.disconnect(asyncssh.DISC_BY_APPLICATION, "hopd: this key or its user has been removed")

    def disconnect_all(self) -> None:
        for connection in [entry.ssh for entry in self._entries.values() if entry.ssh]:
            connection.disconnect(asyncssh.DISC_BY_APPLICATION, "hopd is stopping")
