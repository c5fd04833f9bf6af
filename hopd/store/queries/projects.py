"""Projects, and their prepared machines."""

from hopd.store.project_records import PreparedMachine, Project
from hopd.store.queries.base import Queries

_ONE = "user_id = ? AND name = ?"


class ProjectQueries(Queries):
    async def of(self, user_id: int) -> list[Project]:
        return await self._db.select(Project, "user_id = ? ORDER BY name", user_id)

    async def get(self, user_id: int, name: str) -> Project | None:
        return await self._db.first(Project, _ONE, user_id, name)

    async def with_an_issue_label(self) -> list[Project]:
        return await self._db.select(Project, "issue_label IS NOT NULL")

    async def add(self, project: Project) -> None:
        await self._db.insert(project)

    async def update(self, project: Project, **changes: object) -> None:
        await self._db.update(Project, _ONE, project.user_id, project.name, **changes)

    async def delete(self, project: Project) -> None:
        await self._db.delete(Project, _ONE, project.user_id, project.name)

    async def prepared_machines(self, user_id: int, project: str) -> list[PreparedMachine]:
        """Returns the project's machines, with the one that was used last first."""
        where = "user_id = ? AND project = ? ORDER BY fetched_at DESC, rowid DESC"
        return await self._db.select(PreparedMachine, where, user_id, project)

    async def put_prepared(self, machine: PreparedMachine) -> None:
        await self._db.insert(machine, replace=True)

    async def delete_prepared(self, machine: PreparedMachine) -> None:
        where = "user_id = ? AND project = ? AND recipe = ? AND ref = ?"
        await self._db.delete(PreparedMachine, where, machine.user_id, machine.project, machine.recipe, machine.ref)

    async def delete_idle_prepared(self, idle_since: float, user_id: int | None) -> list[str]:
        """Deletes the rows that were last used by then, and returns the ids of their snapshots.

        A machine that an unfinished task was made of is kept, since dropping it would free no disk.
        """
        in_use = "SELECT start_id FROM errands WHERE phase != 'finished' AND start_id IS NOT NULL"
        idle = f"user_id = coalesce(?, user_id) AND fetched_at <= ? AND snapshot_id NOT IN ({in_use})"
        async with self._db.transaction():
            machines = await self._db.select(PreparedMachine, idle, user_id, idle_since)
            for machine in machines:
                await self.delete_prepared(machine)
        return [machine.snapshot_id for machine in machines]
