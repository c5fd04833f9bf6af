"""The boxes that were made through E2B's API, and the tokens that have been let into them."""

from hopd.store.queries.base import PRESENT, BoxFilter, Queries
from hopd.store.records import Box, SandboxGrant

_SANDBOX = f"sandbox IS NOT NULL AND ready AND {PRESENT}"


class SandboxQueries(Queries):
    async def named(self, name: str) -> Box | None:
        """Returns the sandbox with that name, whoever owns it. A sandbox's name is random."""
        return await self._db.first(Box, f"name = ? AND {_SANDBOX}", name)

    async def matching(self, visible: BoxFilter) -> list[Box]:
        """Returns the sandboxes that the filter selects, oldest first."""
        return await self._db.select(Box, f"{_SANDBOX} AND {visible.where} ORDER BY created_at, id", *visible.values)

    async def grants(self, name: str | None = None) -> list[SandboxGrant]:
        """Returns the grants to the sandbox with that name, or to all sandboxes if `name` is None."""
        if name is None:
            return await self._db.select(SandboxGrant, "1")
        return await self._db.select(
            SandboxGrant, f"box_id IN (SELECT id FROM boxes WHERE name = ? AND {_SANDBOX})", name
        )

    async def grant(self, grant: SandboxGrant) -> None:
        """Stores a grant. Does nothing if the box or the token has gone."""
        both = "SELECT boxes.id, digest FROM boxes, tokens WHERE boxes.id = ? AND digest = ?"
        await self._db.rows(f"INSERT OR IGNORE INTO sandbox_grants {both}", grant.box_id, grant.token)
