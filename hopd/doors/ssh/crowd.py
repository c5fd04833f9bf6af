"""All of the SSH connections: how many there may be, and cutting those whose keys are gone."""

from collections import Counter
from dataclasses import dataclass

import anyio
import asyncssh

from hopd.fleet.fleet import Fleet

MAX_STRANGERS, MAX_STRANGERS_PER_ADDRESS = 1024, 256
MAX_PER_USER = 1024
# Long enough for whoever removed their own key to be told that it worked.
_PAUSE = 0.5


@dataclass
class Member:
    address: str
    ssh: asyncssh.SSHServerConnection | None = None
    key: tuple[str, int] | None = None
    """Its fingerprint and its user's id, once it has logged in."""


class Crowd:
    """Members are known by their TCP connections."""

    def __init__(self) -> None:
        self._members: dict[object, Member] = {}
        self._strangers: Counter[str] = Counter()
        self._users: Counter[int] = Counter()

    def arrive(self, tcp: object, address: str) -> bool:
        """Returns whether there is room for it."""
        if self._strangers[address] >= MAX_STRANGERS_PER_ADDRESS or self._strangers.total() >= MAX_STRANGERS:
            return False
        self._members[tcp] = Member(address)
        self._strangers[address] += 1
        return True

    def greet(self, tcp: object, ssh: asyncssh.SSHServerConnection) -> None:
        self._members[tcp].ssh = ssh

    def admit(self, tcp: object, fingerprint: str, user_id: int) -> bool:
        if (member := self._members.get(tcp)) is None:
            return False
        member.key = fingerprint, user_id
        self._strangers -= Counter([member.address])
        self._users[user_id] += 1
        return self._users[user_id] <= MAX_PER_USER

    def leave(self, tcp: object) -> None:
        if (member := self._members.pop(tcp, None)) and member.key:
            self._users[member.key[1]] -= 1
        elif member:
            self._strangers -= Counter([member.address])

    async def cut_off_forever(self, fleet: Fleet) -> None:
        async for _ in fleet.changes.glances(0):
            await anyio.sleep(_PAUSE)
            present = [(member.ssh, member.key) for member in self._members.values() if member.ssh and member.key]
            holders = await fleet.users.key_holders() if present else set()
            for connection in (connection for connection, key in present if key not in holders):
                connection.disconnect(asyncssh.DISC_BY_APPLICATION, "hopd: this key or its user has been removed")

    def disperse(self) -> None:
        for connection in [member.ssh for member in self._members.values() if member.ssh]:
            connection.disconnect(asyncssh.DISC_BY_APPLICATION, "hopd is stopping")
