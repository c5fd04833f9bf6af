"""Queues an archived box again, for a follow-up, a retry or a push, and chooses what its new machine is made of."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from hopd.api.vocabulary import State
from hopd.catalog.builds import Catalog
from hopd.core.errors import NotFoundError, RefusedError, UnavailableError
from hopd.fleet.accounts.principal import Action, Principal
from hopd.fleet.accounts.quotas import Quotas
from hopd.fleet.base.progress import Progress
from hopd.fleet.boxes.image_index import ImageIndex
from hopd.fleet.boxes.lookup import find_source, visible_snapshots
from hopd.fleet.boxes.snapshot_files import SnapshotFiles
from hopd.fleet.errands.starts import Starts
from hopd.fleet.machines.manager import Machines
from hopd.fleet.runs.launch import SHELL
from hopd.fleet.tasks.delegations import MAX_QUEUED
from hopd.fleet.tasks.project_retries import Renewal
from hopd.store.queries import Store
from hopd.store.records import Box, Snapshot
from hopd.store.task_records import Delegation, Errand, Phase


@dataclass(frozen=True)
class Rebuild:
    """A box that is to get a new machine."""

    box: Box
    delegation: Delegation
    begin: Callable[[], Awaitable[Errand]]
    """Records the new attempt, if there is one, and returns the errand. It is called in the queueing transaction."""
    fork: str | None = None
    prefers_its_start: bool = True
    """Whether to copy the task's start. If not, as after a set-up that has never worked, its source is copied anew."""
    can_do_without_its_source: bool = False
    """Whether the task's save, together with the remote that the save names, has all of the repository."""
    renewal: Renewal | None = None
    """For the retry of a project's task: what that project's machines are made of now."""


@dataclass
class _Choice:
    """What a box's new machine is to be made of."""

    made_of: Mapping[str, object]
    """The fields of the box that change, such as its image and build."""
    shown: str
    """The choice in words, for the owner."""
    start_id: str | None = None
    changes: dict[str, object] = field(default_factory=dict)
    """The fields of the errand that change."""
    is_new: bool = False
    """Whether the snapshot has just been taken for this rebuild."""


@dataclass
class Rebuilds:
    _store: Store
    _catalog: Catalog
    _images: ImageIndex
    _machines: Machines
    _quotas: Quotas
    _snapshot_files: SnapshotFiles
    _starts: Starts

    @asynccontextmanager
    async def queueing(self, who: Principal, rebuilds: list[Rebuild], progress: Progress) -> AsyncIterator[None]:
        """Refuses what cannot be done before the block, and queues all or none of the boxes after it.

        Each box must be archived by the end of the block.
        """
        who.require(Action.CREATE)
        await self._quotas.check_disk(who.user_id)
        queued = await self._store.delegations.count_queued(who.user_id)
        if queued + len(rebuilds) > MAX_QUEUED:
            raise UnavailableError(f"you already have {queued} tasks queued", "wait for some of them")
        copies: dict[str, Snapshot] = {}
        try:
            choices = [await self._choose(who, rebuild, copies, progress) for rebuild in rebuilds]
            yield
            async with self._store.transaction():
                for rebuild, choice in zip(rebuilds, choices, strict=True):
                    await self._queue(rebuild, choice)
        finally:
            # Neither the new copies nor the tasks' former starts are kept, unless something still needs them.
            snapshot_ids: set[str | None] = {copy.id for copy in copies.values()}
            for rebuild in rebuilds:
                errand = rebuild.delegation.errand
                snapshot_ids |= {errand.start_id, errand.prepared_id}
            for snapshot_id in snapshot_ids:
                await self._snapshot_files.delete_if_unneeded(snapshot_id)
        for rebuild, choice in zip(rebuilds, choices, strict=True):
            progress(f"rebuilding {rebuild.box.name} from {choice.shown}")

    @asynccontextmanager
    async def renewing_start(
        self, who: Principal, box: Box, errand: Errand, progress: Progress, is_needed: bool = True
    ) -> AsyncIterator[dict[str, object]]:
        """Finds a new start for a kept box that has lost its own, and may need clean machines.

        Yields the changes to make to the errand, which are empty if no new start is needed or none can be had.
        """
        has_a_start = errand.start_id or errand.prepared_id
        source = await self._source(who, errand) if is_needed and not has_a_start else None
        if not isinstance(source, Box):
            yield {"start_id": source.id} if source else {}
            return
        progress(
            f"the copy that {box.name} began with is gone, so its clean machines are of {source.name} as it is now"
        )
        copy = await self._snapshot_files.take(source, None, progress)
        try:
            yield {"start_id": copy.id}
        finally:
            await self._snapshot_files.delete_if_unneeded(copy.id)

    async def _queue(self, rebuild: Rebuild, choice: _Choice) -> None:
        box = rebuild.box
        errand = await rebuild.begin()
        current = await self._store.boxes.get(box.id)
        if current is None or current.state is not State.ARCHIVED:
            raise RefusedError(f"{box.name} is still at work", f"wait {box.name}")
        if choice.start_id and not await self._is_there(choice, errand):
            raise UnavailableError(f"what {box.name} was to be made of has just been removed", "try again")
        await self._quotas.check_new(box)
        fresh = {"phase": Phase.QUEUED, "makes_a_machine": True, "rebuilding": True, "visited": "", "unsaved": []}
        start = {"start_id": choice.start_id, "prepared_id": None}
        await self._store.delegations.begin_errand(errand.model_copy(update=fresh | start | choice.changes))
        await self._machines.requeue(box, **choice.made_of)

    async def _is_there(self, choice: _Choice, errand: Errand) -> bool:
        """Returns whether the chosen snapshot can still be copied.

        A snapshot that nobody has named is being deleted, unless it is this task's start or has just been taken.
        """
        snapshot = await self._store.snapshots.get(choice.start_id or "")
        return snapshot is not None and (snapshot.ready or snapshot.id == errand.start_id or choice.is_new)

    async def _choose(
        self, who: Principal, rebuild: Rebuild, copies: dict[str, Snapshot], progress: Progress
    ) -> _Choice:
        """Chooses what the new machine is made of: the task's start, a copy of its source, or only its image.

        `copies` has the snapshot that has been taken of each source so far, so that tasks share them.
        """
        box = rebuild.box
        errand = rebuild.delegation.errand
        if box.state is State.ARCHIVED:
            await self._quotas.check_new(box)
        if rebuild.renewal:
            return _Choice(rebuild.renewal.made_of, f"the project {rebuild.renewal.project} as it is now")
        source: Box | Snapshot | None
        if rebuild.fork:
            start = None
            source = await find_source(self._store, who, rebuild.fork)
        else:
            start = await self._starts.of(errand)
            source = await self._source(who, errand)
        if start:
            # The start holds all that its source did, so it is only for a caller who may copy that.
            uses_the_start = rebuild.prefers_its_start if source else who.reaches(start)
            if uses_the_start:
                shown = "the prepared machine" if start.is_prepared else f"the copy of {start.box}"
                return _Choice(_made_of(start), f"{shown} that it began with", start.id)
        if source is None:
            return self._without_a_source(who, rebuild)
        agent = rebuild.delegation.attempt.options.agent_cli or self._catalog.agent_of(source.image, source.build)
        if source.workspace != box.workspace or rebuild.delegation.task.agent not in (SHELL, agent):
            raise RefusedError(f"{source.name} has another workspace or agent than {box.name}", "choose another --fork")
        if isinstance(source, Snapshot):
            return _Choice(_made_of(source), source.name, source.id)
        if source.id not in copies:
            copies[source.id] = await self._snapshot_files.take(source, None, progress)
        notice = f"the new machine is a copy of {source.name} in its present state"
        changes: dict[str, object] = {"source_box": source.id, "source_snapshot": None, "notice": notice}
        copy = copies[source.id]
        return _Choice(_made_of(copy), f"{source.name} in its present state", copy.id, changes, is_new=True)

    async def _source(self, who: Principal, errand: Errand) -> Box | Snapshot | None:
        """Returns the box or snapshot that the task was made from.

        Returns None if the task had no source, or if that is gone or out of the caller's reach.
        """
        if errand.source_snapshot:
            visible = (await visible_snapshots(self._store, who)).values()
            return next((snapshot for snapshot in visible if snapshot.id == errand.source_snapshot), None)
        source = await self._store.boxes.get(errand.source_box) if errand.source_box else None
        if source is None:
            return None
        may_copy = who.reaches(source) or source.id == who.scope.parent_id
        has_a_disk = source.state not in (State.ARCHIVED, State.QUEUED)
        return source if may_copy and has_a_disk else None

    def _without_a_source(self, who: Principal, rebuild: Rebuild) -> _Choice:
        """Chooses the box's image alone. Raises NotFoundError if the task cannot do without a source that is gone."""
        box = rebuild.box
        errand = rebuild.delegation.errand
        hint = "if that is in the trash, restore it; or name a box that has its repository with --fork BOX"
        changes: dict[str, object] = {}
        if errand.source_box or errand.source_snapshot:
            kind = "box" if errand.source_box else "snapshot"
            gone = f"the {kind} that {box.name} was made of is gone"
            if not rebuild.can_do_without_its_source:
                message = gone if who.scope.is_whole_fleet else f"{gone}, or is not for this credential"
                raise NotFoundError(message, hint)
            changes["notice"] = f"{gone}, so its machine has only the image {box.image} and the saved work"
        image = self._images.choose(box.user_id, box.image)
        agents = {self._catalog.agent_of(box.image, build) for build in (box.build, image.build)}
        if image.workspace not in (None, box.workspace) or len(agents) > 1:
            hint = "name a box that has its repository with --fork BOX"
            raise RefusedError(f"the image {box.image} now has another workspace or agent than {box.name}", hint)
        made_of = {"build": image.build, "driver": self._machines.driver_name}
        shown = f"the image {box.image}, since what it was made of is gone" if changes else f"the image {box.image}"
        return _Choice(made_of, shown, changes=changes)


def _made_of(snapshot: Snapshot) -> dict[str, str]:
    return snapshot.model_dump(include={"image", "build", "size", "driver"})
