"""What each user may have, and what they have. Lowering a quota takes nothing away."""

from collections.abc import Awaitable, Callable, Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from hopd.core.errors import RefusedError
from hopd.core.sizes import format_size
from hopd.drivers import NoRoomError
from hopd.fleet.accounts.child_limits import check_new_children
from hopd.fleet.base.names import SIZES
from hopd.store.layout import Layout
from hopd.store.queries import Store
from hopd.store.queries.base import BoxFilter
from hopd.store.records import Box, Quota
from hopd.system.files import disk_used

_OR_ASK_AN_ADMIN = "or ask an admin to raise it"


class OverQuotaError(NoRoomError):
    """A user's running boxes hold all of their memory quota. There is room again once one is suspended."""


class TooManyBoxesError(RefusedError):
    """A user has all the boxes that their quota allows."""


@dataclass
class Quotas:
    _store: Store
    _layout: Layout
    reclaimers: list[Callable[[int | None], Awaitable[None]]] = field(default_factory=list)
    """Functions that delete what hopd keeps only to save time. Each takes a user's id, or None for all users."""

    async def of(self, user_id: int) -> Quota:
        user = await self._store.users.get(user_id)
        return user.quota if user else Quota()

    async def use(self, user_id: int) -> Quota:
        """Returns how much of each quota the user is using."""
        return Quota(
            boxes=await self._count(user_id),
            memory=await self._memory(user_id),
            disk=await self._disk(user_id),
            wrk=await _total_size(self._layout.drives(user_id)),
        )

    async def _count(self, user_id: int) -> int:
        return len(await self._store.boxes.ids_with_a_disk(user_id))

    async def _memory(self, user_id: int, about_to_start: Collection[str] = (), except_id: str = "") -> int:
        """Returns the bytes of memory of the user's boxes that are up, and of the queued ones in `about_to_start`."""
        sizes = await self._store.boxes.sizes_up(user_id, about_to_start, except_id)
        return sum(SIZES[size].memory_mb for size in sizes) << 20

    async def _disk(self, user_id: int) -> int:
        return await _total_size(await self.folders(user_id))

    async def folders(self, user_id: int) -> list[Path]:
        """Returns the folders of the user's images, snapshots and boxes, including clean machines and the trash."""
        snapshots = await self._store.snapshots.owned_by(user_id)
        box_ids = await self._store.boxes.ids_with_a_disk(user_id)
        images = list(self._layout.images(user_id))
        clean_machine_ids = await self._store.boxes.ids_of_clean_machines(user_id)
        trashed_ids = await self._store.trash.ids_with_a_disk(user_id)
        return [
            *images,
            *(self._layout.snapshot(snapshot.id) for snapshot in snapshots),
            *(self._layout.box(box_id) for box_id in (*box_ids, *clean_machine_ids, *trashed_ids)),
        ]

    async def sizes_of(self, boxes: list[Box]) -> dict[str, int]:
        """Returns the bytes that each box's disk, transcripts and saves take, by the box's id."""
        used = await disk_used(path for box in boxes for path in (self._layout.box(box.id), self._layout.runs(box.id)))
        return {box.id: used.get(self._layout.box(box.id), 0) + used.get(self._layout.runs(box.id), 0) for box in boxes}

    async def kept_for_later(self, user_id: int) -> dict[str, int]:
        """Returns the bytes taken by the user's starts (the snapshots that tasks begin from), saves and trash."""
        starts = [self._layout.snapshot(start.id) for start in await self._store.snapshots.starts(user_id)]
        saves = [self._layout.saves(box_id) for box_id in await self._store.boxes.ids(BoxFilter(user_id))]
        sizes = {"starts": await _total_size(starts), "saves": await _total_size(saves)}
        trashed = await self._store.trash.of(user_id)
        sizes["trash"] = sum((await self.sizes_of(trashed)).values())
        return sizes

    async def trash_advice(self, user_id: int) -> str:
        """Returns a hint about emptying the trash, for a message about a lack of disk, or "" if the trash is empty."""
        trashed = await self._store.trash.of(user_id)
        if not trashed:
            return ""
        size = format_size(sum((await self.sizes_of(trashed)).values()))
        boxes = "1 box" if len(trashed) == 1 else f"{len(trashed):,} boxes"
        return f"your trash holds {boxes} of {size}, which trash empty deletes"

    async def reclaim(self, user_id: int | None) -> None:
        for reclaimer in self.reclaimers:
            await reclaimer(user_id)

    async def check_new(self, box: Box) -> None:
        """Refuses a new box that its owner's quota or its parent's limits do not allow.

        Call this in the transaction that records the box, so that two at once cannot both take the last place.
        """
        await check_new_children(self._store, box)
        quota = await self.of(box.user_id)
        if quota.boxes is not None and await self._count(box.user_id) >= quota.boxes:
            raise TooManyBoxesError(f"your quota of boxes is {quota.boxes}", f"remove one, {_OR_ASK_AN_ADMIN}")
        if quota.memory is not None and SIZES[box.size].memory_mb << 20 > quota.memory:
            raise RefusedError(
                f"a {box.size} box is more than your quota of {format_size(quota.memory)} of memory",
                f"choose a smaller size, {_OR_ASK_AN_ADMIN}",
            )

    async def check_memory(self, box: Box, about_to_start: Collection[str] = ()) -> None:
        """Refuses to start a box that would take its owner over their quota of memory.

        Call this in the transaction that records the box as starting.
        """
        limit = (await self.of(box.user_id)).memory
        if limit is None:
            return
        used = await self._memory(box.user_id, about_to_start, except_id=box.id)
        if used + (SIZES[box.size].memory_mb << 20) > limit:
            raise OverQuotaError(
                f"your running boxes hold {format_size(used)} of your quota of {format_size(limit)} of memory",
                f"suspend one, {_OR_ASK_AN_ADMIN}",
            )

    async def check_disk(self, user_id: int) -> None:
        """Raises an error if the user's quota of disk is used up, even after the reclaimers have run."""
        limit = (await self.of(user_id)).disk
        if limit is None or await self._disk(user_id) < limit:
            return
        await self.reclaim(user_id)
        used = await self._disk(user_id)
        if used >= limit:
            advice = await self.trash_advice(user_id) or "delete some with rm --purge or snapshot rm"
            raise RefusedError(
                f"your boxes and snapshots take {format_size(used)} of your quota of {format_size(limit)} of disk",
                f"{advice}, {_OR_ASK_AN_ADMIN}",
            )


async def _total_size(folders: Iterable[Path]) -> int:
    sizes = await disk_used(folders)
    return sum(sizes.values())
