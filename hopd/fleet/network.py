"""Each box's egress policy, and the record of where it has been."""

import hashlib
import sqlite3
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from hopd.egress.inspection import Swaps
from hopd.egress.policy import Policy, matches
from hopd.errors import RefusedError, UnavailableError
from hopd.fleet.activity import Activity
from hopd.fleet.asks import Asks, Question
from hopd.fleet.changes import Changes
from hopd.fleet.secrets import Secrets
from hopd.store.database import Database
from hopd.store.records import Box, Contact

MAX_CONTACTS = 1000
"""For each outcome, so that a flood of refusals cannot crowd out the hosts that were reached."""
OVERFLOW = "(others)"
_RECORD_EVERY = 60


@dataclass
class Network:
    database: Database
    asks: Asks
    secrets: Secrets
    changes: Changes
    activity: Mapping[str, Activity]

    async def policy(self, box: Box) -> Policy:
        rows = await self.database.rows("SELECT egress FROM boxes WHERE id = ?", box.id)
        return Policy.parse(rows[0][0] if rows else "none")

    async def set_policy(self, box: Box, policy: Policy) -> None:
        """It applies at once, to open connections too. Answers given under `ask` lapse."""
        async with self.database.transaction():
            await self.database.update(Box, "id = ?", box.id, egress=str(policy))
            await self.asks.forget_hosts(box)
            self.changes.announce(_topic(box))

    async def last_contact(self, box: Box, host: str) -> Contact | None:
        return await self.database.first(Contact, "box_id = ? AND host = ? ORDER BY last_at DESC", box.id, host)

    async def contacts(self, box: Box) -> list[Contact]:
        return await self.database.select(Contact, "box_id = ? ORDER BY outcome, host, port", box.id)


def _topic(box: Box) -> str:
    return f"egress {box.id}"


@dataclass
class BoxTraveller:
    """One box, as the relay sees it."""

    network: Network
    box: Box

    async def admit(self, host: str) -> Policy:
        while True:
            changed = self.network.changes.watch(_topic(self.box))
            policy = await self.network.policy(self.box)
            try:
                admitted = await self._ask(host) if policy.mode == "ask" else _lists(policy, host)
            except RefusedError:
                if not changed.is_set():
                    raise
            if not changed.is_set():
                if admitted:
                    return policy
                raise RefusedError(
                    {"ask": "its owner said no", "none": "egress is none"}.get(policy.mode, "not listed")
                )

    async def _ask(self, host: str) -> bool:
        """The answer is never collected, so it stands for every later connection to the host."""
        asks, digest = self.network.asks, hashlib.sha256(host.encode()).hexdigest()  # The name may hold a secret.
        ask = await asks.pose(self.box, Question(f"Allow this box to connect to {host}?", "approve", [], host=digest))
        with self.network.activity[self.box.id].during("held connection"):  # A suspend would reset the connection.
            return await asks.wait(self.box, ask.id) == "yes"

    async def revoked(self, host: str, admitted_by: Policy) -> None:
        while True:
            changed = self.network.changes.watch(_topic(self.box))
            policy = await self.network.policy(self.box)
            # A connection made while egress was open has not had its names checked, so it cannot stay either.
            checked = admitted_by.mode != "open" and _lists(policy, host)
            if policy != admitted_by and policy.mode != "open" and not checked:
                return
            await changed.wait()

    async def record(self, host: str, port: int, failure: RefusedError | UnavailableError | None) -> None:
        outcome = "contacted" if failure is None else "refused" if isinstance(failure, RefusedError) else "failed"
        database, host = self.network.database, self._masked(host)
        same = "box_id = ? AND outcome = ? AND host = ? AND port = ?"
        known = await database.first(Contact, same, self.box.id, outcome, host, port)
        if known is None:
            count = "SELECT count(*) FROM contacts WHERE box_id = ? AND outcome = ?"
            if (await database.rows(count, self.box.id, outcome))[0][0] >= MAX_CONTACTS:
                host, port = OVERFLOW, 0
                known = await database.first(Contact, same, self.box.id, outcome, host, port)
        reason = self._masked(failure.message) if failure and host != OVERFLOW else ""
        # Each write waits for the disk, and an install makes thousands of connections.
        if known is None or known.reason != reason or time.time() - known.last_at > _RECORD_EVERY:
            contact = Contact(box_id=self.box.id, host=host, port=port, outcome=outcome, reason=reason)
            with suppress(sqlite3.IntegrityError):  # The box has just been removed.
                await database.insert(contact, replace=True)

    def swaps(self, host: str) -> Swaps:
        return self.network.secrets.swaps(self.box.user_id, self.box.workspace, host)

    def _masked(self, text: str) -> str:
        return self.network.secrets.redactor(self.box.user_id).text(text)


def _lists(policy: Policy, host: str) -> bool:
    return policy.mode == "open" or matches(host, policy.hosts)
