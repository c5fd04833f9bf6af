"""What each user may have, and what they have. Lowering a quota takes nothing away."""

from collections.abc import Awaitable, Callable, Collection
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

_ASK = "or ask an admin to raise it"


class OverQuotaError(NoRoomError):
    """A user's running boxes hold all of their memory quota. There is room again once one is suspended."""


class TooManyBoxesError(RefusedError):
    """A user has all the boxes that their quota allows."""


@dataclass
class Quotas:
    _store: Store
    _layout: Layout
    reclaimers: list[Callable[[int | None], Awaitable[None]]] = field(default_factory=list)
    """Each deletes what hopd keeps only to save time: that of the user named, or else everyone's."""

    async def of(self, user_id: int) -> Quota:
        user = await self._store.users.get(user_id)
        return user.quota if user else Quota()

    async def use(self, user_id: int) -> Quota:
        return Quota(
            boxes=await self._count(user_id),
            memory=await self._memory(user_id),
            disk=await self._disk(user_id),
            wrk=sum((await disk_used(self._layout.drives(user_id))).values()),
        )

    async def _count(self, user_id: int) -> int:
        return len(await self._store.boxes.ids_with_a_disk(user_id))

    async def _memory(self, user_id: int, about_to_start: Collection[str] = (), but: str = "") -> int:
        sizes = await self._store.boxes.sizes_up(user_id, about_to_start, but)
        return sum(SIZES[size].memory_mb for size in sizes) << 20

    async def _disk(self, user_id: int) -> int:
        return sum((await disk_used(await self.folders(user_id))).values())

    async def folders(self, user_id: int) -> list[Path]:
        """The folders of the user's images, snapshots and boxes, with the boxes in the trash."""
        snapshots, boxes = (
            await self._store.snapshots.owned_by(user_id),
            await self._store.boxes.ids_with_a_disk(user_id),
        )
        return [
            *self._layout.images(user_id),
            *(self._layout.snapshot(it.id) for it in snapshots),
            *map(self._layout.box, boxes),
            *map(self._layout.box, await self._store.boxes.ids_of_clean_machines(user_id)),
            *map(self._layout.box, await self._store.trash.ids_with_a_disk(user_id)),
        ]

    async def sizes_of(self, boxes: list[Box]) -> dict[str, int]:
        """The bytes that each box's disk, transcripts and saves take, by its id."""
        used = await disk_used(path for box in boxes for path in (self._layout.box(box.id), self._layout.runs(box.id)))
        return {box.id: used.get(self._layout.box(box.id), 0) + used.get(self._layout.runs(box.id), 0) for box in boxes}

    async def kept_for_later(self, user_id: int) -> dict[str, int]:
        """The bytes that the user's starts, saves and trash take."""
        starts = [self._layout.snapshot(start.id) for start in await self._store.snapshots.starts(user_id)]
        saves = map(self._layout.saves, await self._store.boxes.ids(BoxFilter(user_id)))
        return {
            "starts": sum((await disk_used(starts)).values()),
            "saves": sum((await disk_used(saves)).values()),
            "trash": sum((await self.sizes_of(await self._store.trash.of(user_id))).values()),
        }

    async def trash_advice(self, user_id: int) -> str:
        """For a message about a lack of disk. It is empty if the user's trash is."""
        if not (trashed := await self._store.trash.of(user_id)):
            return ""
        size = format_size(sum((await self.sizes_of(trashed)).values()))
        boxes = "1 box" if len(trashed) == 1 else f"{len(trashed):,} boxes"
        return f"your trash holds {boxes} of {size}, which trash empty deletes"

    async def reclaim(self, user_id: int | None) -> None:
        for reclaimer in self.reclaimers:
            await reclaimer(user_id)

    async def check_new(self, box: Box) -> None:
        """Call this in the transaction that records the box, so that two at once cannot both take the last place."""
        await check_new_children(self._store, box)
        quota = await self.of(box.user_id)
        if quota.boxes is not None and await self._count(box.user_id) >= quota.boxes:
            raise TooManyBoxesError(f"your quota of boxes is {quota.boxes}", f"remove one, {_ASK}")
        if quota.memory is not None and SIZES[box.size].memory_mb << 20 > quota.memory:
            raise RefusedError(
                f"a {box.size} box is more than your quota of {format_size(quota.memory)} of memory",
                f"choose a smaller size, {_ASK}",
            )

    async def check_memory(self, box: Box, about_to_start: Collection[str] = ()) -> None:
        """Call this in the transaction that records the box as starting."""
        if (limit := (await self.of(box.user_id)).memory) is not None:
            used = await self._memory(box.user_id, about_to_start, but=box.id)
            if used + (SIZES[box.size].memory_mb << 20) > limit:
                raise OverQuotaError(
                    f"your running boxes hold {format_size(used)} of your quota of {format_size(limit)} of memory",
                    f"suspend one, {_ASK}",
                )

    async def check_disk(self, user_id: int) -> None:
        limit = (await self.of(user_id)).disk
        if limit is None or await self._disk(user_id) < limit:
            return
        await self.reclaim(user_id)
        if (used := await self._disk(user_id)) >= limit:
            advice = await self.trash_advice(user_id) or "delete some with rm --purge or snapshot rm"
            raise RefusedError(
                f"your boxes and snapshots take {format_size(used)} of your quota of {format_size(limit)} of disk",
                f"{advice}, {_ASK}",
            )
