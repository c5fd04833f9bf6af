"""Each box's egress policy, and the record of the hosts that it has tried."""

import hashlib
from dataclasses import dataclass

from hopd.core.errors import RefusedError, UnavailableError
from hopd.egress.git_requests import Pushable
from hopd.egress.inspection import QuerySwaps, Swaps
from hopd.egress.policy import Policy
from hopd.fleet.accounts.child_limits import check_childs_egress
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.events import Events, Topic, Watch
from hopd.fleet.boxes.activity import Activities
from hopd.fleet.inbox.asks import Asks, Question
from hopd.store.queries import Store
from hopd.store.queries.base import BoxFilter
from hopd.store.records import Box, Contact, Purpose

MAX_CONTACTS = 1000
"""The most contacts that a box keeps for each outcome.

The limit is by outcome so that a flood of refusals cannot crowd out the hosts that were reached.
"""
OVERFLOW = "(others)"
"""The host name under which all contacts past that limit are recorded."""
_RECORD_EVERY = 60


async def current_policy(store: Store, box: Box) -> Policy:
    """Reads the box's policy afresh, since the caller's record of the box may be as old as its link."""
    return Policy.parse(await store.boxes.egress(box.id) or "none")


@dataclass
class EgressPolicies(Operations):
    _store: Store
    _asks: Asks

    @operation(Action.MANAGE)
    async def set(self, who: Principal, box: Box, policy: Policy) -> None:
        """Sets the box's policy. It applies at once, to open connections too, and answers given under `ask` lapse.

        The box's children lose any access that the box no longer has.
        """
        async with self._store.transaction():
            await check_childs_egress(self._store, box, policy)
            await self._apply(box, policy)
            for child in await self._store.boxes.matching(BoxFilter(box.user_id, parent_id=box.id)):
                child_policy = Policy.parse(child.egress)
                if not child_policy.is_within(policy):
                    await self._apply(child, child_policy.narrowed_to(policy))

    async def _apply(self, box: Box, policy: Policy) -> None:
        await self._store.boxes.set_egress(box.id, str(policy))
        await self._store.delegations.take_from_the_project(box.id, "egress")
        await self._asks.withdraw_of_box(box, only_the_daemons=True)
        await self._store.asks.collect_the_daemons(box.id)

    @operation(Action.READ)
    async def contacts(self, who: Principal, box: Box) -> list[Contact]:
        return await self._store.contacts.of(box.id)


@dataclass
class BoxRelayClient:
    """One box, as the relay sees it."""

    _store: Store
    _asks: Asks
    _secrets: SecretStore
    _activity: Activities
    _events: Events
    _clock: Clock
    _box: Box
    _purpose: Purpose | None

    def _watch_policy(self) -> Watch:
        return self._events.watch(Topic.rows("egress", self._box.id))

    async def admit(self, host: str) -> Policy:
        """Returns the policy that lets the box connect to the host, or raises RefusedError.

        If the policy changes while the decision is being made, the decision is made again.
        """
        while True:
            changed = self._watch_policy()
            policy = await current_policy(self._store, self._box)
            try:
                admitted = await self._ask(host) if policy.mode == "ask" else _allows(policy, host)
            except RefusedError:
                if changed.is_set():
                    continue
                raise
            if changed.is_set():
                continue
            if admitted:
                return policy
            reasons = {"ask": "its owner said no", "none": "egress is none"}
            raise RefusedError(reasons.get(policy.mode, "not listed"))

    async def _ask(self, host: str) -> bool:
        """Asks the owner whether the box may connect to the host, and waits for the answer.

        The answer is never collected, so it stands for every later connection to the host.
        """
        digest = hashlib.sha256(host.encode()).hexdigest()  # The host's name is not stored, as it may hold a secret.
        question = Question(f"Allow this box to connect to {host}?", "approve", [], host=digest)
        ask = await self._asks.pose(self._box, question)
        with self._activity[self._box.id].during("held connection"):  # A suspend would reset the connection.
            return await self._asks.wait(self._box, ask.id) == "yes"

    async def revoked(self, host: str, admitted_by: Policy) -> None:
        """Returns once the box's policy no longer allows a connection that `admitted_by` let through."""
        while True:
            changed = self._watch_policy()
            policy = await current_policy(self._store, self._box)
            # A connection made while egress was open has not had its names checked, so it cannot stay either.
            is_still_allowed = admitted_by.mode != "open" and _allows(policy, host)
            if policy != admitted_by and policy.mode != "open" and not is_still_allowed:
                return
            await changed.wait()

    async def record(self, host: str, port: int, failure: RefusedError | UnavailableError | None) -> None:
        """Records that the box tried to connect to the host, and how that went."""
        outcome = _outcome_of(failure)
        box = self._box
        contacts = self._store.contacts
        now = self._clock()
        host = self._secrets.mask(box.user_id, host)
        known = await contacts.get(box.id, outcome, host, port)
        if known is None and await contacts.count(box.id, outcome) >= MAX_CONTACTS:
            host, port = OVERFLOW, 0
            known = await contacts.get(box.id, outcome, host, port)
        reason = self._secrets.mask(box.user_id, failure.message) if failure and host != OVERFLOW else ""
        # Repeats are seldom written: each write waits for the disk, and an install makes thousands of connections.
        if known is None or known.reason != reason or now - known.last_at > _RECORD_EVERY:
            await contacts.put(
                Contact(box_id=box.id, host=host, port=port, outcome=outcome, reason=reason, last_at=now)
            )

    def swaps(self, host: str, *, git_only: bool = False, port: int = 443) -> Swaps:
        return self._secrets.swaps(self._box, host, git_only=git_only, port=port)

    async def pushable(self, placeholder: bytes) -> Pushable:
        """Returns the branches that the box may move with that secret.

        Only the machine that pushes may move a branch which hopd did not name, as that of someone's pull request.
        """
        if self._purpose == "review":
            return Pushable(frozenset(), any_of_hopds=False)
        branches = {f"hopd/{self._box.name}"}
        if delegation := await self._store.delegations.of(self._box.id):
            branches.add(delegation.task.branch)
            if self._purpose == "push" or delegation.task.plan.on_pr is None:
                branches.add(delegation.branch_on_origin)
        return Pushable(frozenset(branches), any_of_hopds=not self._secrets.is_a_forges(self._box, placeholder))

    def query_swaps(self, host: str) -> QuerySwaps:
        return self._secrets.query_swaps(self._box, host)

    async def may_have_to_ask(self) -> bool:
        return (await current_policy(self._store, self._box)).mode == "ask"


def _outcome_of(failure: RefusedError | UnavailableError | None) -> str:
    if failure is None:
        return "contacted"
    return "refused" if isinstance(failure, RefusedError) else "failed"


def _allows(policy: Policy, host: str) -> bool:
    return policy.mode == "open" or policy.lists(host)
