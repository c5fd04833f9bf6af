"""What a user does to remove a box, and to restore it."""

from dataclasses import dataclass

from hopd.api.boxes import TrashedBox
from hopd.api.vocabulary import State
from hopd.core.errors import NotFoundError, RefusedError, suggest
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.accounts.quotas import Quotas
from hopd.fleet.base.names import check_box_name
from hopd.fleet.boxes.lifecycle import BoxLifecycle
from hopd.fleet.boxes.lookup import find_in_trash, visible_trash
from hopd.fleet.boxes.trash import Trash
from hopd.store.queries import Store
from hopd.store.records import BUILDER, Box


@dataclass
class TrashService(Operations):
    _store: Store
    _trash: Trash
    _lifecycle: BoxLifecycle
    _quotas: Quotas

    @operation(Action.READ)
    def kept_for(self, who: Principal) -> float:
        """Returns how many seconds the trash keeps a box."""
        return self._trash.kept_for

    @operation(Action.MANAGE)
    async def put(self, who: Principal, boxes: list[Box]) -> None:
        await self._trash.put(boxes)

    @operation(Action.MANAGE, Action.PURGE)
    async def purge(self, who: Principal, boxes: list[Box]) -> None:
        """Deletes boxes for good, without their going through the trash."""
        # Queued boxes go first, or each would be started in the place of the box that was just removed.
        for box in sorted(boxes, key=lambda box: box.state is not State.QUEUED):
            await self._lifecycle.remove(box)

    @operation(Action.MANAGE)
    async def kill_sandbox(self, who: Principal, box: Box) -> None:
        """Deletes a sandbox for good, since E2B's API promises that a sandbox is gone once it is killed."""
        assert box.sandbox
        await self._lifecycle.remove(box)

    @operation(Action.READ)
    async def among(self, who: Principal, ids: list[str]) -> list[Box]:
        """Returns those of the boxes that are in the trash."""
        return [box for box in await self._store.trash.among(who.user_id, ids) if who.reaches(box)]

    @operation(Action.READ)
    async def contents(self, who: Principal, limit: int = -1, skip: int = 0) -> list[TrashedBox]:
        """Returns the caller's boxes in the trash. The box that was removed last comes first."""
        boxes = await visible_trash(self._store, who, limit, skip)
        sizes = await self._quotas.sizes_of(boxes)
        return [
            TrashedBox(
                **box.model_dump(include={"id", "name", "workspace", "image", "labels"}),
                has_disk=box.state is not State.ARCHIVED,
                bytes=sizes[box.id],
                removed_at=box.trashed_at or 0,
                purge_at=(box.trashed_at or 0) + self._trash.kept_for,
            )
            for box in boxes
        ]

    @operation(Action.MANAGE, Action.CREATE)
    async def restore(self, who: Principal, reference: str, new_name: str | None) -> Box:
        box = await self._find(who, reference)
        name = box.name if new_name is None else check_box_name(new_name)
        if who.scope.workspace and name == BUILDER:
            raise RefusedError(f"the name {BUILDER} is kept for the box that makes images", "choose another")
        return await self._trash.restore(box, name)

    @operation(Action.MANAGE, Action.PURGE)
    async def empty(self, who: Principal, references: list[str]) -> list[str]:
        """Deletes for good the named boxes in the trash, or all of them if none is named. Returns their names."""
        if references:
            named = [await self._find(who, reference) for reference in references]
            boxes = list({box.id: box for box in named}.values())
        else:
            boxes = await visible_trash(self._store, who)
        for box in boxes:
            await self._trash.purge(box)
        return [box.name for box in boxes]

    async def _find(self, who: Principal, reference: str) -> Box:
        if box := await find_in_trash(self._store, who, reference):
            return box
        names = [box.name for box in await visible_trash(self._store, who)]
        raise NotFoundError(f"the trash has no box {reference!r}", suggest(reference, names, "trash ls lists it"))
