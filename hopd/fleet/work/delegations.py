"""Accepts tasks to delegate. Each gets a queued box and a record, from which the `DelegationQueue` starts it."""

import secrets
from dataclasses import dataclass, field

from hopd.egress.policy import Policy
from hopd.egress.providers import AGENT_CREDENTIALS
from hopd.errors import HopdError, RefusedError, UnavailableError, UsageError
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.accounts.quotas import Quotas
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.accounts.typed_text import TypedText
from hopd.fleet.base.locks import Locks
from hopd.fleet.base.names import spell_login
from hopd.fleet.base.progress import Progress
from hopd.fleet.boxes.create import BoxCreator
from hopd.fleet.boxes.lookup import find_box
from hopd.fleet.boxes.options import BoxOptions
from hopd.fleet.boxes.snapshot_files import SnapshotFiles
from hopd.fleet.machines.capacity import Capacity
from hopd.fleet.work.launch import SHELL, Launcher
from hopd.store.queries import Store
from hopd.store.records import Box, Delegation, Options, State

MAX_COPIES = 100
MAX_QUEUED = 1000
MAX_TASK = 1024 * 1024
_AGENT_IMAGE = "claude-code"


@dataclass(frozen=True)
class DelegationRequest:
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
class Delegations(Operations):
    _store: Store
    _capacity: Capacity
    _quotas: Quotas
    _creator: BoxCreator
    _snapshot_files: SnapshotFiles
    _launcher: Launcher
    _secrets: SecretStore
    _typed: TypedText
    _locks: Locks

    @operation(Action.READ)
    async def of(self, who: Principal, box: Box) -> Delegation | None:
        return await self._store.delegations.of(box.id)

    @operation(Action.READ)
    async def box_with_key(self, who: Principal, key: str | None) -> Box | None:
        box = await self._store.delegations.box_with_key(who.user_id, key)
        return box if box and who.reaches(box) else None

    @operation(Action.CREATE, Action.WORK)
    async def plan(self, who: Principal, request: DelegationRequest) -> list[tuple[Box, Delegation]]:
        """The records that `delegate` would store. Raises whatever can be known before anything is made."""
        _check(request)
        source = None if request.fork is None else await find_box(self._store, who, request.fork)
        image = request.image or (_AGENT_IMAGE if request.agent and not source else None)
        stem = request.name or f"{source.name[:24] if source else 'task'}-{secrets.token_hex(3)}"
        queued, planned = {"state": State.QUEUED, "ready": True, "max_cost": request.max_cost}, []
        for name in [stem] if request.copies == 1 else [f"{stem}-{number + 1}" for number in range(request.copies)]:
            login = spell_login(name, request.workspace, image, request.size)
            await self._creator.check_free(who, login.name)
            box = self._creator.draft(who, BoxOptions(login, request.egress, request.labels), source)
            planned.append((box.model_copy(update=queued), self._draft(box, request)))
        await self._check_limits(box, request)
        return planned

    def _draft(self, box: Box, request: DelegationRequest) -> Delegation:
        task, check = self._typed.store(box, request.task), self._typed.store(box, request.check or "")
        return Delegation(
            box_id=box.id,
            user_id=box.user_id,
            agent=self._launcher.check_can_run(box) if request.agent else SHELL,
            snapshot_id=None,
            check_command=check.masked or None,
            sealed_check=check.sealed,
            task=task.masked,
            prompt=task.masked,
            sealed_prompt=task.sealed,
            key=request.key,
            keep=request.keep,
            options=request.options,
            timeout=request.timeout,
        )

    async def _check_limits(self, box: Box, request: DelegationRequest) -> None:
        if not self._capacity.could_ever_fit(box.size):
            raise RefusedError(
                f"a {box.size} box is more than {'this host' if self._capacity.nodes is None else 'any node'} allows",
                "choose a smaller --size",
            )
        await self._quotas.check_new(box)
        await self._quotas.check_disk(box.user_id)
        in_box = self._secrets.in_box_values(box)
        if request.max_cost and (inside := [name for name in AGENT_CREDENTIALS if name in in_box]):
            raise RefusedError(
                f"a budget cannot be kept while {inside[0]} is in the box",
                f"secret set {inside[0]} again, without --in-box",
            )
        queued = await self._store.delegations.count_queued(box.user_id)
        if queued + request.copies > MAX_QUEUED:
            raise UnavailableError(f"you already have {queued} tasks queued", "wait for some of them")

    @operation(Action.CREATE, Action.WORK)
    async def delegate(self, who: Principal, request: DelegationRequest, progress: Progress) -> list[Box]:
        async def accept() -> list[Box]:
            if earlier := await self.box_with_key(who, request.key):
                return [earlier]
            planned, snapshot_id = await self.plan(who, request), None
            if request.fork is not None:
                source = await find_box(self._store, who, request.fork)
                snapshot_id = (await self._snapshot_files.take(source, None, progress)).id
            try:
                async with self._store.transaction():
                    for box, delegation in planned:
                        await self._creator.check_free(who, box.name)
                        await self._quotas.check_new(box)
                        await self._store.boxes.add(box)
                        await self._store.delegations.add(delegation.model_copy(update={"snapshot_id": snapshot_id}))
            except HopdError:
                await self._snapshot_files.delete_if_unneeded(snapshot_id)
                raise
            return [box for box, _ in planned]

        return await self._locks.run_locked(("key", who.user_id, request.key or object()), accept)


def _check(request: DelegationRequest) -> None:
    if not request.task.strip() or len(request.task) > MAX_TASK:
        raise UsageError("a task is 1 character to 1 MiB", "write it last, as in: delegate --agent fix the tests")
    if not 1 <= request.copies <= MAX_COPIES or (request.key and request.copies > 1):
        raise UsageError(f"--copies is 1 to {MAX_COPIES}", "correct it")
    if request.max_cost is not None and not 0 < request.max_cost < 1e9:
        raise UsageError("--max-cost is an amount above 0, in US dollars", "correct it")
    if request.check is not None and not request.check.strip():
        raise UsageError("--check has no command", "give one, or leave --check out")
    options = request.options
    if not request.agent and (options.model or options.effort):
        raise UsageError("--model and --effort are for an agent", "add --agent")
    if not request.agent and (options.tools is not None or options.trust_repo):
        raise UsageError("--tools and --trust-repo are for an agent", "add --agent")
    if any("\0" in (text or "") for text in (options.cwd, options.model, options.effort, *(options.tools or ()))):
        raise UsageError("an option cannot hold a NUL", "remove it")
