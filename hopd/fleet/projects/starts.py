"""Decides, as a project's task leaves the queue, what its machine is to be a copy of."""

from dataclasses import dataclass

from hopd.fleet.accounts.typed_text import TypedText
from hopd.fleet.base.clock import Clock
from hopd.fleet.projects.definitions import ProjectDefinitions
from hopd.fleet.projects.dev_images import DevImages
from hopd.fleet.projects.prepared_machines import PreparedMachines, Recipe
from hopd.fleet.projects.rounds import Rounds
from hopd.store.project_records import Project
from hopd.store.queries import Store
from hopd.store.records import Box
from hopd.store.task_records import Delegation, Errand, Plan


@dataclass
class ProjectStarts:
    _store: Store
    _definitions: ProjectDefinitions
    _prepared: PreparedMachines
    _rounds: Rounds
    _images: DevImages
    _typed: TypedText
    _clock: Clock

    def waiting_ids(self) -> set[str]:
        """Returns the queued boxes that the queue is to pass over for now."""
        return self._rounds.waiting_ids() | self._images.waiting_ids()

    async def choose(self, box: Box, errand: Errand) -> tuple[Box, Errand] | None:
        """Stores the errand's start, and returns the two records as they are then. Returns None if it has to wait.

        A task that is in no project, or that goes on from earlier work, is left as it is. Call `let_go` if the task
        is not started after all.
        """
        delegation = await self._store.delegations.of(box.id)
        if delegation is None or not _begins_from_its_project(delegation):
            return box, errand
        project = await self._store.projects.get(box.user_id, delegation.task.plan.project or "")
        if project is None:
            return box, errand
        plan = await self._renew_plan(box, delegation, project)
        if "image" in plan.from_project and self._definitions.options_of(project).devcontainer:
            image = self._images.current(project)
            if image is None:
                return await self._wait_for_the_image(box, delegation, project)
            if (box.image, box.build) != (image.name, image.build):
                await self._store.boxes.set_made_of(box.id, image=image.name, build=image.build)
                box = box.model_copy(update={"image": image.name, "build": image.build})
        if not (plan.repo or plan.setup):
            return box, errand
        recipe = await self._prepared.recipe_of(box, plan, delegation.attempt.options.cwd)
        other = self._rounds.under_way(recipe)
        if other and other.leader_id != box.id:
            other.waiting.add(box.id)
            await self._say_why_it_waits(box, f"waiting while {other.leader_name} prepares the project {project.name}")
            return None
        chosen = await self._store_choice(box, delegation, recipe)
        await self._prepared.discard([start for start in (errand.start_id, errand.prepared_id) if start])
        return (box, chosen) if chosen else None

    def let_go(self, box: Box) -> None:
        self._rounds.give_up(box.id)

    async def task_ended(self, box: Box) -> None:
        """The task may have pushed, so those after it have to fetch again."""
        delegation = await self._store.delegations.of(box.id)
        if delegation and delegation.task.plan.project and delegation.errand.outcome:
            self._rounds.forget_results(box.user_id, delegation.task.plan.project, even_failures=False)

    async def _store_choice(self, box: Box, delegation: Delegation, recipe: Recipe) -> Errand | None:
        """Has the task share the last round's result, or lead a new round."""
        errand = delegation.errand
        ended = None
        if not errand.from_scratch:
            ended = self._rounds.serving(recipe, box.id, delegation.attempt.created_at)
        changes: dict[str, object] = {"start_id": None, "prepared_id": None, "leads": False}
        # One transaction reads the prepared machine and pins it, so that it cannot be deleted in between.
        async with self._store.transaction():
            machine = None if errand.from_scratch else await self._prepared.nearest(recipe)
            if ended and ended.failure:
                changes |= {"failure": ended.failure, "shares_a_failure": True}
            elif ended and machine and machine.snapshot_id == ended.snapshot_id:
                changes |= {"start_id": machine.snapshot_id, "prepared_id": machine.snapshot_id}
            elif ended is None or ended.snapshot_id:
                self._rounds.begin(recipe, box.id, box.name)
                changes |= {"start_id": machine.snapshot_id if machine else None, "leads": True}
            # Otherwise the round made nothing that can be shared, and the task is cloned and set up by itself.
            if all(getattr(errand, name) == value for name, value in changes.items()):
                return errand  # A write would wake the queue, which asks again whenever it finds no room.
            return await self._store.delegations.update_errand(errand, **changes)

    async def _renew_plan(self, box: Box, delegation: Delegation, project: Project) -> Plan:
        """Gives the task the project's present clone and set-up, so that `retry` runs a set-up that has been mended."""
        task = delegation.task
        before = self._typed.exact_plan(box, task)
        options = self._definitions.options_of(project)
        if delegation.save and "repo" in before.from_project and options.repo != before.repo:
            return before  # Its earlier attempts, and its push, belong to the repository that it had.
        plan = before.model_copy(
            update={name: getattr(options, name) for name in ("repo", "ref", "setup") if name in before.from_project}
        )
        if plan != before:
            await self._store.delegations.set_plan(box.id, *self._typed.store_plan(box, plan))
        return plan

    async def _wait_for_the_image(
        self, box: Box, delegation: Delegation, project: Project
    ) -> tuple[Box, Errand] | None:
        build = self._images.build_for(project, delegation.attempt.created_at)
        if build.ended_at is None:
            build.waiting.add(box.id)
            await self._say_why_it_waits(box, f"waiting while the image of the project {project.name} is built")
            return None
        failure = {"failure": build.failure, "shares_a_failure": build.has_been_reported}
        build.has_been_reported = True
        errand = await self._store.delegations.update_errand(delegation.errand, **failure)
        return (box, errand) if errand else None

    async def _say_why_it_waits(self, box: Box, note: str) -> None:
        if box.note != note:
            await self._store.boxes.set_note(box.id, note, self._clock())


def _begins_from_its_project(delegation: Delegation) -> bool:
    errand = delegation.errand
    has_a_source = errand.source_box or errand.source_snapshot
    goes_on = errand.restores or errand.only_pushes or delegation.attempt.is_a_rewind
    return bool(delegation.task.plan.project) and not (has_a_source or goes_on)
