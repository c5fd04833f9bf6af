"""Accepts tasks to delegate. Each gets a queued box and a record, from which the `DelegationQueue` starts it."""

import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

import anyio

from box_guest.protocol import SHARED_FOLDER
from hopd.api.vocabulary import AttemptKind, State
from hopd.catalog.user_builds import UserBuild
from hopd.core.errors import (
    HopdError,
    KeyReusedError,
    NotFoundError,
    RefusedError,
    UnavailableError,
    UsageError,
    blaming,
)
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
from hopd.fleet.errands.reviewing import reviewers_options
from hopd.fleet.forges.pull_rows import begin_following
from hopd.fleet.machines.capacity import Capacity
from hopd.fleet.runs.launch import SHELL, Launcher
from hopd.fleet.runs.workdir import Workdirs
from hopd.fleet.saves.moved_conversations import MovedConversation, moved_conversation
from hopd.fleet.tasks.building_on import BuildingOn
from hopd.fleet.tasks.enclosures import Enclosures, check_enclosures
from hopd.fleet.tasks.joining import Joined, Joining
from hopd.fleet.tasks.task_file import naming
from hopd.fleet.tasks.task_options import BatchLimits, DelegationRequest, Idempotency
from hopd.store.queries import Store
from hopd.store.records import Batch, Box, Snapshot
from hopd.store.task_records import Attempt, Delegation, Errand, Task

MAX_QUEUED = 1000
AGENT_IMAGE = "claude-code"
_DESCRIBE_TIMEOUT = 10
_NO_LIMITS = BatchLimits()
_GIVE_A_REMOTE = "give --repo, or --fork a box whose repository has an origin; git fetch needs neither"


@dataclass
class Accepted:
    """A request that has been accepted, with its boxes."""

    request: DelegationRequest
    boxes: list[Box] = field(default_factory=list)
    is_new: bool = True
    """False if the request's key was applied before. `boxes` then has the box that was made at that time."""
    source: Box | Snapshot | None = None
    differs: bool = False
    """Whether the request's key was applied before, to a different task."""
    joined: Joined | None = None
    """The open pull request that the task is to work on."""
    moved: MovedConversation | None = None


def _stored_key(who: Principal, request: DelegationRequest) -> str | None:
    return None if request.key is None else who.scope.own_key(request.key)


def _name_stem(request: DelegationRequest, source: Box | Snapshot | None, shared_suffix: str) -> str:
    """Returns the name for a request's boxes, before any number. Requests without a key share one random suffix."""
    if request.name:
        return request.name
    prefix = source.name[:24] if source and not request.starts_like else "task"
    suffix = secrets.token_hex(3) if request.key else shared_suffix
    return f"{prefix}-{suffix}"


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
    _building_on: BuildingOn
    _joining: Joining
    _enclosures: Enclosures

    @operation(Action.READ)
    async def of(self, who: Principal, box: Box) -> Delegation | None:
        return await self._store.delegations.of(box.id)

    @operation(Action.READ)
    async def batch(self, who: Principal, batch_id: str) -> list[Box]:
        """Returns the boxes that one command made, in the order in which it made them."""
        if boxes := await self._store.batches.boxes(who.boxes, batch_id):
            return boxes
        raise NotFoundError("there is no such batch", "its boxes may have been removed")

    @operation(Action.CREATE, Action.WORK)
    async def plan(
        self, who: Principal, requests: list[DelegationRequest], limits: BatchLimits = _NO_LIMITS
    ) -> list[Accepted]:
        """Returns what `delegate` would make, and makes nothing. Raises every error that can be known beforehand."""
        total = sum(request.copies for request in requests)
        if total > MAX_QUEUED:
            raise UsageError(f"that is {total:,} boxes, and {MAX_QUEUED:,} may be queued", "hand out fewer at a time")
        check_enclosures(requests)
        moved = None
        planned = []
        taken: set[str] = set()
        shared_suffix = secrets.token_hex(3)
        new_by_key: dict[str | None, tuple[DelegationRequest, list[Box]]] = {}
        for request in requests:
            with naming(request.where):
                earlier = await self._store.delegations.box_with_key(who.user_id, _stored_key(who, request))
                if earlier and not who.reaches(earlier):
                    raise RefusedError("that key is taken", "choose another")
                if earlier:
                    differs = await self._differs(earlier, request)
                    planned.append(Accepted(request, [earlier], is_new=False, differs=differs))
                    continue
                request = await self._building_on.after_its_first(who, request, new_by_key)
                source = await self._source_of(who, request)
                stem = _name_stem(request, source, shared_suffix)
                # Boxes without keys are numbered across the whole command, and those of a key among its own copies.
                if request.key:
                    first, count = 0, request.copies
                else:
                    first, count = len(taken), total
                names = await self._names(who, request, stem, range(first, first + request.copies), count > 1, taken)
                taken |= set(names)
                boxes = [await self._draft(who, request, name, source) for name in names]
                new_by_key[request.key] = request, boxes
                joined = await self._joining.find(who, request, boxes[0])
                planned.append(
                    Accepted(joined.applied_to(request) if joined else request, boxes, source=source, joined=joined)
                )
                await self._check_box(boxes[0], request, limits)
                if request.session_file is not None:  # All the tasks of a command have the same file and agent.
                    agent = self._launcher.check_can_run(boxes[0], request.options)
                    moved = moved or await moved_conversation(agent, request.session_file)
                    planned[-1].moved = moved
                if request.plan.push and source is None and not (request.after_box or request.combination):
                    self._check_may_have_a_repository(boxes[0], request)
        if taken:
            await self._quotas.check_disk(who.user_id)
            first_new_box = next(accepted.boxes[0] for accepted in planned if accepted.is_new)
            await check_new_children(self._store, first_new_box, len(taken))
            queued = await self._store.delegations.count_queued(who.user_id)
            if queued + len(taken) > MAX_QUEUED:
                raise UnavailableError(f"you already have {queued} tasks queued", "wait for some of them")
        return planned

    async def _source_of(self, who: Principal, request: DelegationRequest) -> Box | Snapshot | None:
        if request.starts_like:
            return await self._building_on.source_like(who, request.starts_like)
        if request.snapshot is not None:
            with blaming("snapshot"):
                return await find_snapshot(self._store, who, request.snapshot)
        if request.fork is None:
            return None
        with blaming("fork"):
            box = await find_source(self._store, who, request.fork)
            check_enterable(box)
        return box

    async def _names(
        self, who: Principal, request: DelegationRequest, stem: str, numbers: range, is_numbered: bool, taken: set[str]
    ) -> list[str]:
        """Returns free names for a request's boxes. `taken` has the names that its command's earlier requests got."""

        async def free_names(stem: str) -> list[str]:
            names = [check_box_name(f"{stem}-{number + 1}" if is_numbered else stem) for number in numbers]
            for name in names:
                if name in taken:
                    raise UsageError(f"an earlier task is also called {name}", "give each its own name")
                await self._creator.check_free(who, name)
            return names

        if request.name_if_free and not request.name:
            with suppress(HopdError):
                return await free_names(request.name_if_free)
        with blaming("name"):
            return await free_names(stem)

    async def _draft(self, who: Principal, request: DelegationRequest, name: str, source: Box | Snapshot | None) -> Box:
        """Returns the record of a queued box for the request, without storing it."""
        image = request.image or (AGENT_IMAGE if request.agent and not source else None)
        login = spell_login(name, request.workspace, image, request.size)
        options = BoxOptions(login, request.egress, request.labels, request.env, spawn=request.spawn)
        queued = {"state": State.QUEUED, "ready": True, "max_cost": request.max_cost}
        box = await self._creator.draft(who, options, source)
        return box.model_copy(update=queued)

    async def _check_box(self, box: Box, request: DelegationRequest, limits: BatchLimits) -> None:
        agents = [request.options] if request.agent else []
        if request.plan.review:
            agent = self._launcher.check_can_run(box, request.options) if request.agent else SHELL
            authors = self._launcher.settled(box, agent, request.options)
            agents.append(
                reviewers_options(
                    self._launcher, box, agent, authors, request.plan.review_with, request.plan.review_endpoint
                )
            )
        for options in agents:
            self._launcher.check_can_run(box, options)
        if not self._capacity.could_ever_fit(box.size):
            host = "this host" if self._capacity.nodes is None else "any node"
            raise RefusedError(f"a {box.size} box is more than {host} allows", "choose a smaller --size")
        await self._quotas.check_new(box)
        if request.max_cost or limits.max_cost:
            self._launcher.check_can_keep_a_budget(box)
            for options in agents:
                self._launcher.check_has_prices(box, options)

    def _check_may_have_a_repository(self, box: Box, request: DelegationRequest) -> None:
        """Refuses --push for a task that cannot have a repository.

        What only a machine can tell is found out there, which is still before the run.
        """
        plan = request.plan
        is_shared = f"{request.options.cwd}/".startswith(f"{SHARED_FOLDER}/")
        if not (plan.repo or plan.setup or is_shared or UserBuild.parse(box.build)):
            option = "pr" if plan.pr else "push"
            problem = f"--{option} needs a repository with a remote, and the task has none"
            raise UsageError(problem, _GIVE_A_REMOTE, field=option)

    async def _record(self, box: Box, accepted: Accepted, start_id: str | None, **fields: str | None) -> None:
        """Stores a box's task, with its first attempt and its first errand."""
        request = accepted.request
        source = accepted.source
        text = self._typed.store(box, request.task)
        check = self._typed.store(box, request.check or "")
        masked_plan, sealed_plan = self._typed.store_plan(box, request.plan)
        agent = self._launcher.check_can_run(box, request.options) if request.agent else SHELL
        task = Task(
            box_id=box.id,
            user_id=box.user_id,
            agent=agent,
            keep=request.keep,
            after_box=request.after_box,
            schedule=request.schedule,
            key_in_schedule=request.key_in_schedule,
            branch=f"hopd/{box.name}",
            text=text.masked,
            sealed_text=text.sealed,
            plan=masked_plan,
            sealed_plan=sealed_plan,
            **fields,
        )
        attempt = Attempt(
            box_id=box.id,
            number=1,
            kind=AttemptKind.FIRST,
            parent=None,
            prompt=text.masked,
            sealed_prompt=text.sealed,
            options=self._launcher.settled(box, agent, request.options),
            timeout=request.timeout,
            check_command=check.masked or None,
            sealed_check=check.sealed,
            created_at=box.created_at,
            is_planning=request.plan.plans_first,
        )
        errand = Errand(
            box_id=box.id,
            user_id=box.user_id,
            start_id=start_id,
            from_scratch=request.from_scratch,
            combination=request.combination,
            source_box=source.id if isinstance(source, Box) else None,
            source_snapshot=source.id if isinstance(source, Snapshot) else None,
        )
        if joined := accepted.joined:
            pull = await begin_following(self._store, box, task, joined.git_url, joined.remote, joined.pull)
            on_origin = {"remote_branch": pull.branch, "their_commit": joined.pull.head_commit or None}
            errand = errand.model_copy(update={"pull_id": pull.id, **on_origin})
        await self._store.delegations.add(task, attempt, errand)
        await self._enclosures.record(box, request, accepted.moved)

    async def _differs(self, box: Box, request: DelegationRequest) -> bool:
        """Returns whether the request asks for other work than the box was given. The run's options do not count."""
        delegation = await self._store.delegations.of(box.id)
        attempts = await self._store.delegations.attempts(box.id)
        if delegation is None:
            return False
        task = delegation.task
        plan = request.plan
        earlier_checks = [attempt.check_command or "" for attempt in attempts]

        def shown(text: str | None) -> str:
            return self._secrets.mask(box.user_id, text or "")

        if task.after_box or task.plan.on_pr:  # Its machine's options were not all the request's own.
            return task.text != shown(request.task) or shown(request.check) not in earlier_checks
        stored = (task.text, task.agent != SHELL, task.plan.repo, task.plan.ref, task.plan.setup, task.plan.then)
        repo = shown(plan.repo and without_login(plan.repo))
        requested = (
            shown(request.task),
            request.agent,
            repo or None,
            plan.ref,
            shown(plan.setup) or None,
            shown(plan.then) or None,
        )
        return stored != requested or shown(request.check) not in earlier_checks

    @operation(Action.CREATE, Action.WORK)
    async def delegate(
        self,
        who: Principal,
        requests: list[DelegationRequest],
        progress: Progress,
        limits: BatchLimits = _NO_LIMITS,
        also_record: Callable[[list[Accepted]], Awaitable[object]] | None = None,
        *,
        idempotency: Idempotency | None = None,
    ) -> list[Accepted]:
        """Queues the boxes for all of the requests, or for none of them.

        `also_record` is called with the new tasks, in the transaction that accepts them.
        """

        async def accept() -> list[Accepted]:
            if idempotency and (earlier := await self._made_before(who, idempotency)):
                return [Accepted(requests[0], earlier, is_new=False)]
            planned = await self.plan(who, requests, limits)
            snapshot_ids: dict[str, str] = {}  # Each source box is copied once, for all the tasks that fork it.
            try:
                for accepted in planned:
                    source = accepted.source
                    if isinstance(source, Box) and source.id not in snapshot_ids:
                        snapshot = await self._snapshot_files.take(source, None, progress)
                        snapshot_ids[source.id] = snapshot.id
                        await self._tell_of_its_folder(source, accepted.request, progress)
                await self._check_sources_can_push(planned)
                async with self._store.transaction():
                    new = [accepted for accepted in planned if accepted.is_new]
                    await self._add(who, new, snapshot_ids, limits, idempotency)
                    if also_record:
                        await also_record(new)
            except HopdError:
                for snapshot_id in snapshot_ids.values():
                    await self._snapshot_files.delete_if_unneeded(snapshot_id)
                raise
            return planned

        # One user's commands with keys take turns. A command without keys gets a lock that nothing else waits for.
        has_keys = idempotency or any(request.key for request in requests)
        lock_name = ("keys", who.user_id if has_keys else object())
        return await self._locks.run_locked(lock_name, accept)

    async def _made_before(self, who: Principal, idempotency: Idempotency) -> list[Box]:
        """Returns the boxes that the same request has already made."""
        tasks = await self._store.delegations.with_idempotency_key(who.user_id, who.scope.own_key(idempotency.key))
        if any(task.request_digest != idempotency.digest for task in tasks):
            raise KeyReusedError("that Idempotency-Key came before with another request", "give each request its own")
        boxes = [await self._store.boxes.get(task.box_id) for task in tasks]
        return [box for box in boxes if box and who.reaches(box)]

    async def _tell_of_its_folder(self, source: Box, request: DelegationRequest, progress: Progress) -> None:
        """Shows the source's notice about its working folder now, while someone is there to read it.

        The run's receipt has that notice too.
        """
        if not (request.options.cwd or request.plan.repo):
            with anyio.move_on_after(_DESCRIBE_TIMEOUT), suppress(HopdError):
                workdir = await self._workdirs.describe(source, None)
                if workdir.notice:
                    progress(workdir.notice)

    async def _check_sources_can_push(self, planned: list[Accepted]) -> None:
        """Refuses --push for a fork of a box whose repository has nowhere to push to.

        A task with a clone or a set-up is let through, since either may yet bring the remote.
        """
        asked = set()
        for accepted in planned:
            source = accepted.source
            plan = accepted.request.plan
            cwd = accepted.request.options.cwd
            if not plan.push or not isinstance(source, Box):
                continue
            if plan.repo or plan.setup or (source.id, cwd) in asked:
                continue
            asked.add((source.id, cwd))
            reason = ""
            with anyio.move_on_after(_DESCRIBE_TIMEOUT), suppress(HopdError):
                workdir = await self._workdirs.describe(source, cwd, pushes=True)
                reason = workdir.cannot_push
            if reason:
                with naming(accepted.request.where):
                    raise UsageError(f"--push has nowhere to push to: in {source.name}, {reason}", _GIVE_A_REMOTE)

    async def _add(
        self,
        who: Principal,
        planned: list[Accepted],
        snapshot_ids: dict[str, str],
        limits: BatchLimits,
        idempotency: Idempotency | None,
    ) -> None:
        """Stores the boxes, their tasks and their batch. Call it in a transaction.

        `snapshot_ids` has the snapshot that was taken of each source box, by that box's id.
        """
        count = sum(len(accepted.boxes) for accepted in planned)
        origin = {}
        if idempotency:
            origin = {"idempotency_key": who.scope.own_key(idempotency.key), "request_digest": idempotency.digest}
        batch_id = None
        if count > 1 or (count == 1 and limits != _NO_LIMITS):
            batch_id = f"b{secrets.token_hex(6)}"
            await self._store.batches.add(
                Batch(id=batch_id, user_id=who.user_id, parallel=limits.parallel, max_cost=limits.max_cost)
            )
        for accepted in planned:
            source = accepted.source
            if isinstance(source, Snapshot) and await self._source_of(who, accepted.request) != source:
                raise NotFoundError(f"the snapshot {source.name} was removed", "snapshot ls lists them")
            start_id = snapshot_ids.get(source.id, source.id) if source else None
            for box in accepted.boxes:
                await self._creator.check_free(who, box.name)
                await self._quotas.check_new(box)
                await self._store.boxes.add(box)
                key = _stored_key(who, accepted.request) if box is accepted.boxes[0] else None
                await self._record(box, accepted, start_id, key=key, batch_id=batch_id, **origin)
