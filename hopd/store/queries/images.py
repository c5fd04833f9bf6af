"""Users' images."""

from hopd.store.queries.base import Queries
from hopd.store.records import UserImage


class ImageQueries(Queries):
    async def all(self) -> list[UserImage]:
        return await self._db.select(UserImage, "1 ORDER BY name")

    async def add(self, image: UserImage) -> None:
        await self._db.insert(image)

    async def delete(self, image: UserImage) -> None:
        await self._db.delete(UserImage, "id = ?", image.id)

    async def builds_awaited(self) -> list[tuple[str, str]]:
        """Returns the image and build of each box that may yet be copied from its template."""
        rows = await self._db.rows("SELECT DISTINCT image, build FROM boxes WHERE state = 'queued' OR NOT ready")
        return [(image, build) for image, build in rows]

    async def builds_in_use(self) -> list[str]:
        """Returns the builds that are used by snapshots, and by boxes that have a disk or wait for one."""
        return await self._db.column(
            "SELECT build FROM boxes WHERE state != 'archived' UNION SELECT build FROM snapshots"
        )
