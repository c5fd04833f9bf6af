"""Accepts tasks to delegate. Each gets a queued box and a record, from which the `DelegationQueue` starts it."""

import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

import anyio

from box_guest.protocol import SHARED_FOLDER
from hopd.catalog.user_builds import UserBuild
from hopd.core.errors import HopdError, NotFoundError, RefusedError, UnavailableError, UsageError
from hopd.fleet.accounts.child_limits import check_new_children
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.accounts.quotas import Quotas
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.accounts.typed_text import TypedText
from hopd.fleet.base.locks import Locks
from hopd.fleet.base.names import check_box_name, spell_login
from hopd.fleet.base.progress import Progress
from hopd.fleet.base.repo_urls import without_login
from hopd.fleet.boxes.create import BoxCreator
from hopd.fleet.boxes.lifecycle import check_enterable
from hopd.fleet.boxes.lookup import find_snapshot, find_source
from hopd.fleet.boxes.options import BoxOptions
from hopd.fleet.boxes.snapshot_files import SnapshotFiles
from hopd.fleet.machines.capacity import Capacity
from hopd.fleet.runs.launch import SHELL, Launcher
from hopd.fleet.runs.workdir import Workdirs
from hopd.fleet.tasks.task_file import naming
from hopd.fleet.tasks.task_options import BatchLimits, DelegationRequest
from hopd.store.queries import Store
from hopd.store.records import Batch, Box, Snapshot, State
from hopd.store.task_records import Attempt, AttemptKind, Delegation, Errand, Task

MAX_QUEUED = 1000
_AGENT_IMAGE = "claude-code"
_DESCRIBE_TIMEOUT = 10
_NO_LIMITS = BatchLimits()
_GIVE_A_REMOTE = "give --repo, or --fork a box whose repository has an origin; git fetch needs neither"


@dataclass
class Accepted:
    """One request's boxes."""

    request: DelegationRequest
    boxes: list[Box] = field(default_factory=list)
    is_new: bool = True
    source: Box | Snapshot | None = None
    differs: bool = False
    """Its key was applied before, to a different task."""


def _stored_key(who: Principal, request: DelegationRequest) -> str | None:
    return None if request.key is None else who.scope.own_key(request.key)


@dataclass
class Delegations(Operations):
    _store: Store
    _capacity: Capacity
    _quotas: Quotas
    _creator: BoxCreator
    _snapshot_files: SnapshotFiles
    _launcher: Launcher
    _workdirs: Workdirs
    _secrets: SecretStore
    _typed: TypedText
    _locks: Locks

    @operation(Action.READ)
    async def of(self, who: Principal, box: Box) -> Delegation | None:
        return await self._store.delegations.of(box.id)

    @operation(Action.READ)
    async def batch(self, who: Principal, batch_id: str) -> list[Box]:
        """The boxes that one command made, in its order."""
        if found := await self._store.batches.boxes(who.boxes, batch_id):
            return found
        raise NotFoundError("there is no such batch", "its boxes may have been removed")

    @operation(Action.CREATE, Action.WORK)
    async def plan(
        self, who: Principal, requests: list[DelegationRequest], limits: BatchLimits = _NO_LIMITS
    ) -> list[Accepted]:
        """What `delegate` would make. Raises whatever can be known before anything is."""
        if (total := sum(it.copies for it in requests)) > MAX_QUEUED:
            raise UsageError(f"that is {total:,} boxes, and {MAX_QUEUED:,} may be queued", "hand out fewer at a time")
        planned, taken, stem = [], set[str](), secrets.token_hex(3)
        for request in requests:
            with naming(request.where):
                earlier = await self._store.delegations.box_with_key(who.user_id, _stored_key(who, request))
                if earlier and not who.reaches(earlier):
                    raise RefusedError("that key is taken", "choose another")
                if earlier:
                    planned.append(
                        Accepted(request, [earlier], is_new=False, differs=await self._differs(earlier, request))
                    )
                    continue
                source = await self._source_of(who, request)
                own = (
                    request.name
                    or f"{source.name[:24] if source else 'task'}-{secrets.token_hex(3) if request.key else stem}"
                )
                # Boxes without keys are numbered across the whole command, and those of a key among its own copies.
                first, count = (0, request.copies) if request.key else (len(taken), total)
                names = await self._names(who, request, own, range(first, first + request.copies), count > 1, taken)
                taken |= set(names)
                planned.append(
                    Accepted(request, [await self._draft(who, request, name, source) for name in names], source=source)
                )
                await self._check_box(planned[-1].boxes[0], request, limits)
                if request.plan.push and source is None:
                    self._check_may_have_a_repository(planned[-1].boxes[0], request)
        if taken:
            await self._quotas.check_disk(who.user_id)
            await check_new_children(self._store, next(it.boxes[0] for it in planned if it.is_new), len(taken))
        if taken and (queued := await self._store.delegations.count_queued(who.user_id)) + len(taken) > MAX_QUEUED:
            raise UnavailableError(f"you already have {queued} tasks queued", "wait for some of them")
        return planned

    async def _source_of(self, who: Principal, request: DelegationRequest) -> Box | Snapshot | None:
        if request.snapshot is not None:
            return await find_snapshot(self._store, who, request.snapshot)
        if request.fork is None:
            return None
        check_enterable(box := await find_source(self._store, who, request.fork))
        return box

    async def _names(
        self, who: Principal, request: DelegationRequest, stem: str, numbers: range, is_numbered: bool, taken: set[str]
    ) -> list[str]:
        def names(stem: str) -> list[str]:
            return [check_box_name(f"{stem}-{number + 1}" if is_numbered else stem) for number in numbers]

        async def check(stem: str) -> list[str]:
            for name in names(stem):
                if name in taken:
                    raise UsageError(f"an earlier task is also called {name}", "give each its own name")
                await self._creator.check_free(who, name)
            return names(stem)

        if request.name_if_free and not request.name:
            with suppress(HopdError):
                return await check(request.name_if_free)
        return await check(stem)

    async def _draft(self, who: Principal, request: DelegationRequest, name: str, source: Box | Snapshot | None) -> Box:
        image = request.image or (_AGENT_IMAGE if request.agent and not source else None)
        login = spell_login(name, request.workspace, image, request.size)
        options = BoxOptions(login, request.egress, request.labels, request.env, spawn=request.spawn)
        queued = {"state": State.QUEUED, "ready": True, "max_cost": request.max_cost}
        return (await self._creator.draft(who, options, source)).model_copy(update=queued)

    async def _check_box(self, box: Box, request: DelegationRequest, limits: BatchLimits) -> None:
        if request.agent:
            self._launcher.check_can_run(box, request.options)
        if not self._capacity.could_ever_fit(box.size):
            raise RefusedError(
                f"a {box.size} box is more than {'this host' if self._capacity.nodes is None else 'any node'} allows",
                "choose a smaller --size",
            )
        await self._quotas.check_new(box)
        if request.max_cost or limits.max_cost:
            self._launcher.check_can_keep_a_budget(box)

    def _check_may_have_a_repository(self, box: Box, request: DelegationRequest) -> None:
        """What only a machine can tell is found out there, still before the run."""
        plan, is_shared = request.plan, (request.options.cwd or "").startswith(SHARED_FOLDER)
        if not (plan.repo or plan.setup or is_shared or UserBuild.parse(box.build)):
            raise UsageError("--push needs a repository with a remote, and the task has none", _GIVE_A_REMOTE)

    async def _record(self, box: Box, accepted: Accepted, start_id: str | None, **fields: str | None) -> None:
        request, source, exact = accepted.request, accepted.source, accepted.request.plan
        text, check = self._typed.store(box, request.task), self._typed.store(box, request.check or "")
        texts = {"repo": exact.repo and without_login(exact.repo), "setup": exact.setup, "then": exact.then}
        shown = exact.model_copy(update={key: it and self._secrets.mask(box.user_id, it) for key, it in texts.items()})
        task = Task(
            box_id=box.id,
            user_id=box.user_id,
            agent=self._launcher.check_can_run(box) if request.agent else SHELL,
            keep=request.keep,
            branch=f"hopd/{box.name}",
            text=text.masked,
            sealed_text=text.sealed,
            plan=shown,
            sealed_plan=None if shown == exact else self._typed.seal(box, exact.model_dump_json()),
            **fields,
        )
        attempt = Attempt(
            box_id=box.id,
            number=1,
            kind=AttemptKind.FIRST,
            parent=None,
            prompt=text.masked,
            sealed_prompt=text.sealed,
            options=request.options,
            timeout=request.timeout,
            check_command=check.masked or None,
            sealed_check=check.sealed,
            created_at=box.created_at,
        )
        errand = Errand(
            box_id=box.id,
            user_id=box.user_id,
            start_id=start_id,
            source_box=source.id if isinstance(source, Box) else None,
            source_snapshot=source.id if isinstance(source, Snapshot) else None,
        )
        await self._store.delegations.add(task, attempt, errand)

    async def _differs(self, box: Box, request: DelegationRequest) -> bool:
        """Whether the request asks for other work than the box's task was given. Its options for the run may differ."""
        delegation = await self._store.delegations.of(box.id)
        attempts = await self._store.delegations.attempts(box.id)
        if delegation is None:
            return False
        task, plan, checks = delegation.task, request.plan, [attempt.check_command or "" for attempt in attempts]

        def shown(text: str | None) -> str:
            return self._secrets.mask(box.user_id, text or "")

        before = (task.text, task.agent != SHELL, task.plan.repo, task.plan.ref, task.plan.setup, task.plan.then)
        repo = shown(plan.repo and without_login(plan.repo))
        now = (
            shown(request.task),
            request.agent,
            repo or None,
            plan.ref,
            shown(plan.setup) or None,
            shown(plan.then) or None,
        )
        return before != now or shown(request.check) not in checks

    @operation(Action.CREATE, Action.WORK)
    async def delegate(
        self,
        who: Principal,
        requests: list[DelegationRequest],
        progress: Progress,
        limits: BatchLimits = _NO_LIMITS,
        also_record: Callable[[], Awaitable[object]] | None = None,
    ) -> list[Accepted]:
        """All are accepted or none is. `also_record` is called in the transaction that accepts them."""

        async def accept() -> list[Accepted]:
            planned, copies = await self.plan(who, requests, limits), dict[str, str]()
            try:
                for it in planned:
                    if isinstance(it.source, Box) and it.source.id not in copies:
                        copies[it.source.id] = (await self._snapshot_files.take(it.source, None, progress)).id
                        await self._tell_of_its_folder(it.source, it.request, progress)
                await self._check_sources_can_push(planned)
                async with self._store.transaction():
                    await self._add(who, [it for it in planned if it.is_new], copies, limits)
                    if also_record:
                        await also_record()
            except HopdError:
                for snapshot_id in copies.values():
                    await self._snapshot_files.delete_if_unneeded(snapshot_id)
                raise
            return planned

        return await self._locks.run_locked(
            ("keys", who.user_id if any(it.key for it in requests) else object()), accept
        )

    async def _tell_of_its_folder(self, source: Box, request: DelegationRequest, progress: Progress) -> None:
        """Now, while someone is there to read it. The run's receipt has it too."""
        if not (request.options.cwd or request.plan.repo):
            with anyio.move_on_after(_DESCRIBE_TIMEOUT), suppress(HopdError):
                if notice := (await self._workdirs.describe(source, None)).notice:
                    progress(notice)

    async def _check_sources_can_push(self, planned: list[Accepted]) -> None:
        """A clone or a set-up may yet bring the remote."""
        asked = set()
        for it in planned:
            plan, cwd = it.request.plan, it.request.options.cwd
            if (
                not (plan.push and isinstance(it.source, Box))
                or plan.repo
                or plan.setup
                or (it.source.id, cwd) in asked
            ):
                continue
            asked.add((it.source.id, cwd))
            reason = ""
            with anyio.move_on_after(_DESCRIBE_TIMEOUT), suppress(HopdError):
                reason = (await self._workdirs.describe(it.source, cwd, pushes=True)).cannot_push
            if reason:
                with naming(it.request.where):
                    raise UsageError(f"--push has nowhere to push to: in {it.source.name}, {reason}", _GIVE_A_REMOTE)

    async def _add(self, who: Principal, planned: list[Accepted], copies: dict[str, str], limits: BatchLimits) -> None:
        count = sum(len(it.boxes) for it in planned)
        batch_id = f"b{secrets.token_hex(6)}" if count > 1 or (count and limits != _NO_LIMITS) else None
        if batch_id:
            await self._store.batches.add(
                Batch(id=batch_id, user_id=who.user_id, parallel=limits.parallel, max_cost=limits.max_cost)
            )
        for it in planned:
            if isinstance(it.source, Snapshot) and await self._source_of(who, it.request) != it.source:
                raise NotFoundError(f"the snapshot {it.source.name} was removed", "snapshot ls lists them")
            snapshot_id = copies.get(it.source.id, it.source.id) if it.source else None
            for box in it.boxes:
                await self._creator.check_free(who, box.name)
                await self._quotas.check_new(box)
                await self._store.boxes.add(box)
                key = _stored_key(who, it.request) if box is it.boxes[0] else None
                await self._record(box, it, snapshot_id, key=key, batch_id=batch_id)
