"""The snapshots that a project's tasks start from, each taken just after a clone and a set-up.

A task's own options may give it another machine than its project's, such as a larger one. So a project can have a few
prepared machines, one for each recipe and ref. No work depends on them, so they are dropped as a task's start is.
"""

import hashlib
import json
from dataclasses import dataclass

from hopd.fleet.boxes.snapshot_files import SnapshotFiles
from hopd.fleet.machines.placement import Placement
from hopd.store.layout import Layout
from hopd.store.project_records import PreparedMachine, Project
from hopd.store.queries import Store
from hopd.store.records import Box
from hopd.store.task_records import Plan
from hopd.system.files import disk_used

MOST_PER_PROJECT = 4
MOST_UPDATES = 50
"""Each update adds a layer to a VM's disk, and slows it a little. After this many, a machine is prepared afresh."""


@dataclass(frozen=True)
class Recipe:
    """Says which tasks can share a prepared machine."""

    user_id: int
    project: str
    digest: str
    """A hash of all that decides what the machine holds, but for the commit."""
    ref: str
    """The ref that a task chose for itself, or "" for the project's own."""


@dataclass
class PreparedMachines:
    _store: Store
    _layout: Layout
    _placement: Placement
    _files: SnapshotFiles

    async def recipe_of(self, box: Box, plan: Plan, cwd: str | None) -> Recipe:
        """Returns the recipe of a project's task. `plan` is as it was typed."""
        assert plan.project
        has_own_ref = "ref" not in plan.from_project
        homes = await self._store.homes.of(box.user_id)
        inputs = {
            "machine": box.model_dump(include={"workspace", "build", "size", "driver", "egress", "env"}),
            "steps": [plan.repo, plan.setup, cwd if plan.setup else None],
            "home files": sorted(home.updated_at for home in homes if home.workspace in ("", box.workspace)),
        }
        digest = hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()
        return Recipe(box.user_id, plan.project, digest, (plan.ref or "HEAD") if has_own_ref else "")

    async def nearest(self, recipe: Recipe) -> PreparedMachine | None:
        """Returns the machine to bring up to date for the recipe: its own, or else that of the project's own ref."""
        machines = await self._store.projects.prepared_machines(recipe.user_id, recipe.project)
        by_ref = {machine.ref: machine for machine in machines if machine.recipe == recipe.digest}
        machine = by_ref.get(recipe.ref) or by_ref.get("")
        if machine is None or machine.updates >= MOST_UPDATES:
            return None
        if self._placement.is_out_of_reach(self._layout.snapshot(machine.snapshot_id)):
            return None
        return machine

    async def publish(self, machine: PreparedMachine) -> list[str]:
        """Stores the machine in place of its recipe's last, unless its project is gone. Call it in a transaction.

        Returns the ids of the snapshots that the project no longer needs, for `discard`.
        """
        projects = self._store.projects
        if await projects.get(machine.user_id, machine.project) is None:
            return []
        before = await projects.prepared_machines(machine.user_id, machine.project)
        await projects.put_prepared(machine)
        newest_first = await projects.prepared_machines(machine.user_id, machine.project)
        # However many other refs are worked on, the project's own keeps its machine.
        own = next((other for other in newest_first if not other.ref), None)
        for surplus in [other for other in newest_first if other is not own][MOST_PER_PROJECT - 1 :]:
            await projects.delete_prepared(surplus)
        return [other.snapshot_id for other in before]

    async def discard(self, snapshot_ids: list[str]) -> None:
        """Deletes those of the snapshots that neither a project nor a task still needs."""
        for snapshot_id in snapshot_ids:
            await self._files.delete_if_unneeded(snapshot_id)

    async def drop_of(self, project: Project) -> None:
        machines = await self._store.projects.prepared_machines(project.user_id, project.name)
        for machine in machines:
            await self._store.projects.delete_prepared(machine)
        await self.discard([machine.snapshot_id for machine in machines])

    async def drop_idle(self, idle_since: float, user_id: int | None) -> None:
        """Drops the machines that no task has started from since then: one user's, or everyone's."""
        await self.discard(await self._store.projects.delete_idle_prepared(idle_since, user_id))

    async def size_of(self, project: Project) -> int:
        machines = await self._store.projects.prepared_machines(project.user_id, project.name)
        sizes = await disk_used(self._layout.snapshot(machine.snapshot_id) for machine in machines)
        return sum(sizes.values())
