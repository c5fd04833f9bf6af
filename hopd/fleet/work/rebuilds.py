"""Brings an archived box back for `continue` or `push`: it is queued again, to be made of what it was made of."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from hopd.catalog.builds import Catalog
from hopd.errors import HopdError, NotFoundError, RefusedError
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.accounts.quotas import Quotas
from hopd.fleet.base.progress import Progress
from hopd.fleet.boxes.image_index import ImageIndex
from hopd.fleet.boxes.lookup import find_source, visible_snapshots
from hopd.fleet.boxes.snapshot_files import SnapshotFiles
from hopd.fleet.machines.manager import Machines
from hopd.fleet.work.launch import SHELL
from hopd.fleet.work.saved_work import SavedWork
from hopd.store.queries import Store
from hopd.store.records import Box, Delegation, Snapshot, State


@dataclass
class Rebuilds:
    _store: Store
    _catalog: Catalog
    _images: ImageIndex
    _machines: Machines
    _quotas: Quotas
    _snapshot_files: SnapshotFiles
    _saved: SavedWork

    async def queue(
        self, who: Principal, box: Box, begin: Callable[[], Awaitable[None]], fork: str | None, progress: Progress
    ) -> None:
        """`begin` records the new attempt, in the transaction that queues the box."""
        delegation = await self._store.delegations.of(box.id)
        if delegation is None or not self._saved.has_work(box):
            hint = "its work is in show, log and diff; hand out a new task for more"
            raise RefusedError(f"{box.name} is archived, without what it would take to rebuild it", hint)
        await self._quotas.check_new(box)
        await self._quotas.check_disk(box.user_id)
        source = await (find_source(self._store, who, fork) if fork else self._origin(who, box, delegation))
        agents = (SHELL, source and self._catalog.agent_of(source.image, source.build))
        if source and (source.workspace != box.workspace or delegation.agent not in agents):
            raise RefusedError(f"{source.name} has another workspace or agent than {box.name}", "choose another --fork")
        snapshot = await self._snapshot_files.take(source, None, progress) if isinstance(source, Box) else source
        made_of = snapshot.model_dump(include={"image", "build", "size", "driver"}) if snapshot else self._fresh(box)
        plan = delegation.plan
        if fork and source:
            plan = plan.model_copy(update={"source_box": source.id, "source_snapshot": None})
        try:
            async with self._store.transaction():
                await self._quotas.check_new(box)
                await begin()
                await self._store.delegations.queue_rebuild(box.id, snapshot.id if snapshot else None, plan)
                await self._machines.requeue(box, **made_of)
        except HopdError:
            await self._snapshot_files.delete_if_unneeded(snapshot.id if snapshot else None)
            raise
        progress(f"rebuilding {box.name} from {source.name if source else f'the image {box.image}'}")

    def _fresh(self, box: Box) -> dict[str, str]:
        image = self._images.choose(box.user_id, box.image)
        agents = {self._catalog.agent_of(box.image, build) for build in (box.build, image.build)}
        if image.workspace not in (None, box.workspace) or len(agents) > 1:
            hint = f"name a box that has its repository: continue {box.name} --fork BOX TEXT"
            raise RefusedError(f"the image {box.image} now has another workspace or agent than {box.name}", hint)
        return {"build": image.build, "driver": self._machines.driver_name}

    async def _origin(self, who: Principal, box: Box, delegation: Delegation) -> Box | Snapshot | None:
        plan, found = delegation.plan, None
        if plan.source_box:
            source = await self._store.boxes.get(plan.source_box)
            may_copy = source and (who.reaches(source) or source.id == who.scope.parent_id)
            if source and may_copy and source.state not in (State.ARCHIVED, State.QUEUED):
                return source
        elif plan.source_snapshot:
            visible = (await visible_snapshots(self._store, who)).values()
            found = next((it for it in visible if it.id == plan.source_snapshot), None)
        if found is None and (plan.source_box or plan.source_snapshot):
            raise NotFoundError(
                f"the {'box' if plan.source_box else 'snapshot'} that {box.name} was made of is gone"
                + ", or is not for this credential" * (not who.scope.is_whole_fleet),
                f"name a box that has its repository: continue {box.name} --fork BOX TEXT",
            )
        return found
