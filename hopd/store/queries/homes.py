"""The files that `home set` stores for the home folders of new boxes."""

from hopd.store.queries.base import Queries
from hopd.store.records import Home

_ONE = "user_id = ? AND workspace = ?"


class HomeQueries(Queries):
    async def of(self, user_id: int) -> list[Home]:
        return await self._db.select(Home, "user_id = ? ORDER BY workspace", user_id)

    async def content(self, user_id: int, workspace: str) -> bytes | None:
        contents = await self._db.column(f"SELECT sealed FROM home_contents WHERE {_ONE}", user_id, workspace)
        return next(iter(contents), None)

    async def put(self, home: Home, sealed: bytes) -> None:
        await self.delete(home.user_id, home.workspace)
        await self._db.insert(home)
        await self._db.rows("INSERT INTO home_contents VALUES (?, ?, ?)", home.user_id, home.workspace, sealed)

    async def delete(self, user_id: int, workspace: str) -> bool:
        return bool(await self._db.delete(Home, _ONE, user_id, workspace))
