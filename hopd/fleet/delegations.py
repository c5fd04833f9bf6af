"""Delegating: accepting tasks, and starting their boxes in order as there is room."""

import os
import secrets
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import anyio

from hopd.drivers import NoRoomError, OutOfReachError
from hopd.egress.policy import Policy
from hopd.errors import HopdError, RefusedError, UnavailableError, UsageError
from hopd.fleet.changes import ANYTHING, SCHEDULE
from hopd.fleet.copies import AWAITED, Copies
from hopd.fleet.errand import Errand
from hopd.fleet.folders import Folders
from hopd.fleet.machines import Say
from hopd.fleet.names import spell_login
from hopd.fleet.orders import Order
from hopd.fleet.quotas import OverQuotaError
from hopd.fleet.runs import SHELL, Runs
from hopd.fleet.secrets import AGENT_CREDENTIALS
from hopd.fleet.supply import Kind
from hopd.store.records import Box, Delegation, Options, Phase, Snapshot, State, User

MAX_COPIES = 100
MAX_QUEUED = 1000
MAX_TASK = 1024 * 1024
_AGENT_IMAGE = "claude-code"
_ROOM_RETRY = 2
_CLUSTER_STARTS = 32
_UNDER_WAY = "phase != 'finished'"
_NEXT = f"""{_UNDER_WAY} AND box_id NOT IN (SELECT value FROM json_each(?))
    AND NOT (phase = 'queued' AND user_id IN (SELECT value FROM json_each(?))) ORDER BY phase = 'queued', rowid"""


@dataclass(frozen=True)
class Commission:
    task: str
    agent: bool = False
    keep: bool = False
    name: str | None = None
    workspace: str | None = None
    image: str | None = None
    size: str | None = None
    fork: str | None = None
    copies: int = 1
    egress: Policy | None = None
    labels: dict[str, str] = field(default_factory=dict)
    check: str | None = None
    timeout: float | None = None
    max_cost: float | None = None
    options: Options = field(default_factory=Options)
    key: str | None = None
    """A key that was used before starts nothing, for as long as its box is there."""


@dataclass
class Delegations:
    copies: Copies
    runs: Runs
    folders: Folders

    def __post_init__(self) -> None:
        self._boxes, self._making = self.copies.boxes, self.copies.making
        self._database, self._machines = self._boxes.database, self._boxes.machines
        self._errands: set[str] = set()
        self._over_quota: dict[int, float] = {}
        """Until when each user's tasks are passed over, so that they hold up nobody else's."""
        # More boots at once than there are cores would only make each one slow enough to time out.
        self._starting = anyio.Semaphore(_CLUSTER_STARTS if self._machines.cluster else 2 * (os.cpu_count() or 1))

    async def of(self, box: Box) -> Delegation | None:
        return await self._database.first(Delegation, "box_id = ?", box.id)

    async def applied(self, user: User, key: str | None) -> Box | None:
        where = "id = (SELECT box_id FROM delegations WHERE user_id = ? AND key = ?)"
        return await self._database.first(Box, where, user.id, key)

    async def plan(self, user: User, wanted: Commission) -> list[tuple[Box, Delegation]]:
        """Makes nothing, and raises whatever can be known beforehand."""
        _check(wanted)
        source = None if wanted.fork is None else await self._boxes.find(user, wanted.fork)
        image = wanted.image or (_AGENT_IMAGE if wanted.agent and not source else None)
        stem = wanted.name or f"{source.name[:24] if source else 'task'}-{secrets.token_hex(3)}"
        mask = self.runs.secrets.redactor(user.id).text
        planned = []
        for name in [stem] if wanted.copies == 1 else [f"{stem}-{number + 1}" for number in range(wanted.copies)]:
            order = Order(spell_login(name, wanted.workspace, image, wanted.size), wanted.egress, wanted.labels)
            await self._making.check_free(user, order.login.name)
            box = self._making.draft(user, order, source)
            delegation = Delegation(
                box_id=box.id,
                user_id=user.id,
                agent=self.runs.check_can_run(box) if wanted.agent else SHELL,
                snapshot_id=None,
                check_command=wanted.check and mask(wanted.check),
                task=mask(wanted.task),
                prompt=mask(wanted.task),
                key=wanted.key,
                keep=wanted.keep,
                options=wanted.options,
                timeout=wanted.timeout,
            )
            planned.append(
                (box.model_copy(update={"state": State.QUEUED, "ready": True, "max_cost": wanted.max_cost}), delegation)
            )
        if not self._machines.capacity.could_ever_fit(box.size):
            raise RefusedError(
                f"a {box.size} box is more than {'any node' if self._machines.cluster else 'this host'} allows",
                "choose a smaller --size",
            )
        await self._machines.quotas.check_new(box)
        await self._machines.quotas.check_disk(user.id)
        scope = self.runs.secrets.scope(user.id, box.workspace).secrets
        if wanted.max_cost and (inside := [name for name in AGENT_CREDENTIALS if name in scope and scope[name].in_box]):
            raise RefusedError(
                f"a budget cannot be kept while {inside[0]} is in the box",
                f"secret set {inside[0]} again, without --in-box",
            )
        queued = await self._database.rows("SELECT 1 FROM delegations WHERE phase = 'queued' AND user_id = ?", user.id)
        if len(queued) + wanted.copies > MAX_QUEUED:
            raise UnavailableError(f"you already have {len(queued)} tasks queued", "wait for some of them")
        return planned

    async def delegate(self, user: User, wanted: Commission, say: Say) -> list[Box]:
        async def accept() -> list[Box]:
            if earlier := await self.applied(user, wanted.key):
                return [earlier]
            planned, snapshot = await self.plan(user, wanted), None
            if wanted.fork is not None:
                snapshot = await self.copies.take(await self._boxes.find(user, wanted.fork), None, say)
            try:
                async with self._database.transaction():
                    for box, delegation in planned:
                        await self._making.check_free(user, box.name)
                        await self._machines.quotas.check_new(box)
                        await self._database.insert(box)
                        await self._database.insert(
                            delegation.model_copy(update={"snapshot_id": snapshot and snapshot.id})
                        )
            except HopdError:
                await self._drop_unawaited(snapshot.id if snapshot else None)
                raise
            return [box for box, _ in planned]

        return await self._boxes.locks.holding(("key", user.id, wanted.key or object()), accept)

    async def _drop_unawaited(self, snapshot_id: str | None) -> None:
        if snapshot := await self._database.first(Snapshot, f"id = ? AND id NOT IN ({AWAITED})", snapshot_id):
            await self.copies.drop(snapshot)

    async def keep_starting(self) -> None:
        """Room is reserved strictly in the order of arrival. The boxes then start side by side."""
        while not self._machines.capacity.closed:
            changed = self._boxes.changes.watch(ANYTHING)
            self._over_quota = {user: end for user, end in self._over_quota.items() if end > anyio.current_time()}
            delegation = await self._database.first(Delegation, _NEXT, list(self._errands), list(self._over_quota))
            box = await self._database.first(Box, "id = ? AND NOT removing", delegation and delegation.box_id)
            if delegation is None or box is None or not await self._admit(box, delegation):
                with anyio.move_on_after(_ROOM_RETRY if delegation or self._over_quota else None):
                    await changed.wait()
                await anyio.sleep(0.05)

    async def _admit(self, box: Box, delegation: Delegation) -> bool:
        """Returns whether the queue can go on to the next."""
        capacity, saved, failure = self._machines.capacity, None, None
        if box.state is State.QUEUED and not delegation.cancelled:
            own = self._boxes.layout.snapshot(delegation.snapshot_id) if delegation.snapshot_id else None
            try:
                capacity.check_disk()
                await self._machines.quotas.check_memory(box, self._errands)
                await (self._place(box, own) if self._machines.cluster else capacity.reserve(box))
            except UnavailableError as error:
                if box.message != error.message:  # Every write would wake this loop again.
                    await self._database.update(Box, "id = ?", box.id, message=error.message)
                if isinstance(error, OverQuotaError):
                    self._over_quota[box.user_id] = anyio.current_time() + _ROOM_RETRY
                return box.user_id in self._over_quota
            capacity.release(box)  # A template's own machine may need that room first.
            try:
                saved = own or await self._making.supply.template(Kind.of(box))
                capacity.count(box)
            except HopdError as error:
                if capacity.closed or isinstance(error, NoRoomError):
                    return False
                failure = error
        if box.id in self._errands:  # It was cancelled meanwhile.
            capacity.release(box)
            return True
        self._errands.add(box.id)
        errand = Errand(box, delegation, self._boxes, self.runs, self.folders, self._starting, saved, failure)
        self._machines.background.start(partial(self._see_through, errand))
        return True

    async def _place(self, box: Box, saved: Path | None) -> None:
        """Only a lack of room holds up the queue. Whatever else is wrong, the errand meets it again."""

        async def place(box: Box) -> None:
            if box.state is State.QUEUED:
                await self._machines.reserve(box, saved)

        try:
            await self._boxes.with_lock(box, place)
        except HopdError as error:
            only_its_node = saved and isinstance(error, OutOfReachError)
            if isinstance(error, NoRoomError) and not only_its_node:
                raise

    async def _see_through(self, errand: Errand) -> None:
        try:
            await errand.run()
            await self._drop_unawaited(errand.delegation.snapshot_id)
        except Exception:
            await anyio.sleep(_ROOM_RETRY)  # It is taken up again from its last step.
            raise
        finally:
            if errand.box.id not in self._machines.attendants:
                self._machines.capacity.release(errand.box)
            self._errands.discard(errand.box.id)
            self._boxes.changes.announce(errand.box.id)

    async def cancel(self, box: Box) -> bool:
        """False if the box has no delegation under way. Its runs are the caller's to stop."""
        cancelled = await self._database.update(Delegation, f"box_id = ? AND {_UNDER_WAY}", box.id, cancelled=True)
        if cancelled:  # If it was suspended between two steps, it has to be awake for the rest.
            await self._database.update(Box, "id = ?", box.id, wake=True)
            self._boxes.changes.announce(SCHEDULE)
        if cancelled and box.id not in self._errands:
            await self._admit(box, cancelled[0])
        return bool(cancelled)

    async def go_on(self, box: Box, prompt: str) -> None:
        """Another attempt, in the same conversation, with the diff and the check made anew."""
        sql = (
            "UPDATE delegations SET phase = ?, attempt = attempt + 1, cancelled = 0, prompt = ? "
            "WHERE box_id = ? AND phase = ? RETURNING 1"
        )
        masked = self.runs.secrets.redactor(box.user_id).text(prompt)
        if not await self._database.rows(sql, Phase.RUNNING, masked, box.id, Phase.FINISHED):
            raise RefusedError(f"{box.name} is still at work", f"wait {box.name}")

    async def before_removal(self, box: Box) -> None:
        await self.runs.settle(box)
        if gone := await self._database.update(Delegation, "box_id = ?", box.id, phase=Phase.FINISHED):
            await self._drop_unawaited(gone[0].snapshot_id)


def _check(wanted: Commission) -> None:
    if not wanted.task.strip() or len(wanted.task) > MAX_TASK:
        raise UsageError("a task is 1 character to 1 MiB", "write it last, as in: delegate --agent fix the tests")
    if not 1 <= wanted.copies <= MAX_COPIES or (wanted.key and wanted.copies > 1):
        raise UsageError(f"--copies is 1 to {MAX_COPIES}", "correct it")
    if wanted.max_cost is not None and not 0 < wanted.max_cost < 1e9:
        raise UsageError("--max-cost is an amount above 0, in US dollars", "correct it")
    if not wanted.agent and (wanted.options.model or wanted.options.effort):
        raise UsageError("--model and --effort are for an agent", "add --agent")
    if any("\0" in (text or "") for text in wanted.options.model_dump(exclude={"tools"}).values()):
        raise UsageError("an option cannot hold a NUL", "remove it")
