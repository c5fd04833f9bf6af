"""Users' forges."""

from hopd.store.forge_records import LastFailure, StoredForge
from hopd.store.queries.base import Queries

_ONE = "user_id = ? AND workspace = ? AND host = ?"


class ForgeQueries(Queries):
    async def of(self, user_id: int) -> list[StoredForge]:
        return await self._db.select(StoredForge, "user_id = ? ORDER BY workspace, host", user_id)

    async def get(self, user_id: int, workspace: str, host: str) -> StoredForge | None:
        return await self._db.first(StoredForge, _ONE, user_id, workspace, host)

    async def put(self, forge: StoredForge) -> None:
        await self._db.insert(forge, replace=True)

    async def set_failure(self, forge: StoredForge, failure: LastFailure) -> None:
        await self._db.update(StoredForge, _ONE, forge.user_id, forge.workspace, forge.host, last_failure=failure)

    async def set_account(self, forge: StoredForge, login: str) -> None:
        await self._db.update(StoredForge, _ONE, forge.user_id, forge.workspace, forge.host, account=login)
