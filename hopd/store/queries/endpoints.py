"""Users' model servers."""

from hopd.store.endpoint_records import Endpoint
from hopd.store.queries.base import Queries


class EndpointQueries(Queries):
    async def all(self) -> list[Endpoint]:
        return await self._db.select(Endpoint, "1 ORDER BY workspace, name")

    async def put(self, endpoint: Endpoint) -> None:
        """Stores the endpoint. A default takes the place of its owner's other default for that API."""
        if endpoint.is_default:
            where = "user_id = ? AND workspace = ? AND api = ? AND is_shared = ?"
            alike = endpoint.user_id, endpoint.workspace, endpoint.api, endpoint.is_shared
            await self._db.update(Endpoint, where, *alike, is_default=False)
        await self._db.insert(endpoint, replace=True)

    async def delete(self, endpoint: Endpoint) -> None:
        where = "user_id = ? AND workspace = ? AND name = ?"
        await self._db.delete(Endpoint, where, endpoint.user_id, endpoint.workspace, endpoint.name)
