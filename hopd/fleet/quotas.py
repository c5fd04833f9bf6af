"""What each user may have, and what they have. Lowering a quota takes nothing away."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from hopd.drivers import NoRoomError
from hopd.errors import RefusedError
from hopd.files import disk_used
from hopd.fleet.names import SIZES
from hopd.sizes import format_size
from hopd.store.database import Database
from hopd.store.layout import Layout
from hopd.store.records import Box, Quota, User

_COUNTED = "user_id = ? AND state != 'archived' AND NOT removing"
_ASK = "or ask an admin to raise it"


class OverQuotaError(NoRoomError):
    """It passes when another of the user's boxes sleeps."""


@dataclass
class Quotas:
    database: Database
    layout: Layout

    async def of(self, user_id: int) -> Quota:
        user = await self.database.first(User, "id = ?", user_id)
        return user.quota if user else Quota()

    async def use(self, user_id: int) -> Quota:
        return Quota(
            boxes=await self._count(user_id),
            memory=await self._memory(user_id),
            disk=await self._disk(user_id),
            wrk=sum((await disk_used(self.layout.drives(user_id))).values()),
        )

    async def _count(self, user_id: int) -> int:
        return int((await self.database.rows(f"SELECT count(*) FROM boxes WHERE {_COUNTED}", user_id))[0][0])

    async def _memory(self, user_id: int, about_to_start: Collection[str] = (), but: str = "") -> int:
        up = "state IN ('starting', 'running') OR (state = 'queued' AND id IN (SELECT value FROM json_each(?)))"
        sql = f"SELECT size FROM boxes WHERE user_id = ? AND id != ? AND ({up})"
        rows = await self.database.rows(sql, user_id, but, list(about_to_start))
        return sum(SIZES[size].memory_mb for (size,) in rows) << 20

    async def _disk(self, user_id: int) -> int:
        return sum((await disk_used(await self.folders(user_id))).values())

    async def folders(self, user_id: int) -> list[Path]:
        """Of their snapshots and boxes."""
        snapshots = await self.database.rows("SELECT id FROM snapshots WHERE user_id = ? ORDER BY created_at", user_id)
        boxes = await self.database.rows(f"SELECT id FROM boxes WHERE {_COUNTED} ORDER BY created_at", user_id)
        return [*(self.layout.snapshot(it) for (it,) in snapshots), *(self.layout.box(it) for (it,) in boxes)]

    async def check_new(self, box: Box) -> None:
        """In the transaction that then records the box, so that two at once cannot both be the last."""
        quota = await self.of(box.user_id)
        if quota.boxes is not None and await self._count(box.user_id) >= quota.boxes:
            raise RefusedError(f"your quota of boxes is {quota.boxes}", f"remove one, {_ASK}")
        if quota.memory is not None and SIZES[box.size].memory_mb << 20 > quota.memory:
            raise RefusedError(
                f"a {box.size} box is more than your quota of {format_size(quota.memory)} of memory",
                f"choose a smaller size, {_ASK}",
            )

    async def check_memory(self, box: Box, about_to_start: Collection[str] = ()) -> None:
        """In the transaction that then records it as starting."""
        if (limit := (await self.of(box.user_id)).memory) is not None:
            used = await self._memory(box.user_id, about_to_start, but=box.id)
            if used + (SIZES[box.size].memory_mb << 20) > limit:
                raise OverQuotaError(
                    f"your running boxes hold {format_size(used)} of your quota of {format_size(limit)} of memory",
                    f"suspend one, {_ASK}",
                )

    async def check_disk(self, user_id: int) -> None:
        if (limit := (await self.of(user_id)).disk) is not None and (used := await self._disk(user_id)) >= limit:
            raise RefusedError(
                f"your boxes and snapshots take {format_size(used)} of your quota of {format_size(limit)} of disk",
                f"remove some, {_ASK}",
            )
