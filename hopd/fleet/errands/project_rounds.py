"""What the task that leads a project's round does beyond preparing its own machine: it shares that machine."""

from contextlib import suppress
from dataclasses import dataclass

from hopd.api.vocabulary import State, Status
from hopd.core.errors import HopdError, UnavailableError
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.base.progress import ignore_progress
from hopd.fleet.boxes.lifecycle import BoxLifecycle
from hopd.fleet.boxes.snapshot_files import SnapshotFiles
from hopd.fleet.errands.errand import ErrandOverError, ErrandUnderWay
from hopd.fleet.machines.manager import Machines
from hopd.fleet.projects.dev_images import IMAGE_PREFIX
from hopd.fleet.projects.prepared_machines import PreparedMachines, Recipe
from hopd.fleet.projects.rounds import Round, Rounds
from hopd.fleet.runs.workdir import SetUpState, Workdirs
from hopd.store.project_records import PreparedMachine, Project
from hopd.store.queries import Store
from hopd.store.records import Box, Snapshot
from hopd.store.task_records import Phase

_CLOCK_SKEW = 5
_RUNS_IN_EACH = "so each task runs the set-up itself"


@dataclass
class ProjectRounds:
    _store: Store
    _machines: Machines
    _lifecycle: BoxLifecycle
    _files: SnapshotFiles
    _workdirs: Workdirs
    _secrets: SecretStore
    _prepared: PreparedMachines
    _rounds: Rounds

    async def _round_of(self, errand: ErrandUnderWay) -> tuple[Recipe, Round]:
        recipe = await self._prepared.recipe_of(errand.box, errand.exact_plan, errand.attempt.options.cwd)
        return recipe, self._rounds.begin(recipe, errand.box.id, errand.box.name)

    async def take_the_lead(self, errand: ErrandUnderWay) -> None:
        """Has the project's other tasks wait for this one. After a restart, nothing else tells them to."""
        await self._round_of(errand)

    async def _project_of(self, errand: ErrandUnderWay) -> Project | None:
        return await self._store.projects.get(errand.box.user_id, errand.task.plan.project or "")

    async def has_a_stale_image(self, errand: ErrandUnderWay, state: SetUpState) -> bool:
        """Returns whether the dev container's files have changed, and if so marks the image to be built again."""
        project = await self._project_of(errand)
        is_the_projects_own = {"repo", "ref", "image"} <= set(errand.task.plan.from_project)
        if project is None or not is_the_projects_own or errand.box.image != IMAGE_PREFIX + project.name:
            return False
        if project.image_inputs in ("", state.image_inputs):
            await self._store.projects.update(project, image_inputs=state.image_inputs)
            return False
        await self._store.projects.update(project, image_inputs=None)
        return True

    async def start_over(self, errand: ErrandUnderWay) -> None:
        """Queues the task again, for a machine that is set up from nothing. Raises ErrandOverError once it has.

        Running the set-up over an earlier one would leave what the new commit has dropped, and many cannot run twice.
        It returns if someone has entered the box, since that disk is then not ours to throw away.
        """

        async def replace_the_machine(box: Box) -> bool:
            await errand.refresh()
            if errand.record.visited and box.state is not State.ARCHIVED:
                await errand.update(starts_over=False)
                return False
            await self._machines.archive(box)
            async with self._store.transaction():
                fresh = {"phase": Phase.QUEUED, "starts_over": False, "from_scratch": True, "leads": False}
                await errand.update(number=errand.record.number + 1, start_id=None, visited="", **fresh)
                await self._machines.requeue(box, **box.model_dump(include={"image", "build"}))
            return True

        start_id = errand.record.start_id
        await errand.update(starts_over=True)
        if await self._lifecycle.with_lock(errand.box, replace_the_machine):
            await self._files.delete_if_unneeded(start_id)
            raise ErrandOverError(f"{errand.box.name} has been queued again")

    async def share_an_update(self, errand: ErrandUnderWay, start: Snapshot, state: SetUpState) -> None:
        """Shares a machine that has only been given newer commits. If there were none, no copy is taken."""
        recipe, _ = await self._round_of(errand)
        machines = await self._store.projects.prepared_machines(recipe.user_id, recipe.project)
        before = next((machine for machine in machines if machine.snapshot_id == start.id), None)
        has_moved = before is None or before.head_commit != state.commit
        snapshot = await self._take(errand, state) if has_moved else start
        set_up_at = before.set_up_at if before else start.created_at
        updates = before.updates if before else 0
        await self._finish(errand, snapshot, state, set_up_at, updates + 1 if has_moved else updates)

    async def share_a_set_up(self, errand: ErrandUnderWay, state: SetUpState) -> None:
        """Shares a machine whose set-up has just run, unless it may hold a secret."""
        reason = await self._why_it_cannot_be_shared(errand, state)
        if reason:
            await self._finish(errand, None, state, notice=f"{reason}, {_RUNS_IN_EACH}")
            return
        if self._has_secrets_in_memory(errand.box):
            await self._lifecycle.with_lock(errand.box, self._lifecycle.restart_locked)
        snapshot = await self._take(errand, state)
        notice = ""
        if state.left_running:
            notice = f"the set-up leaves {state.left_running} running, {_RUNS_IN_EACH}; use box-guest service add"
        await self._finish(errand, snapshot, state, snapshot.created_at if snapshot else 0, notice=notice)

    def _has_secrets_in_memory(self, box: Box) -> bool:
        """A copy of a VM has its memory too, where the values that a command was given linger until it boots again."""
        return self._machines.keeps_memory and bool(self._secrets.in_box_values(box))

    async def _why_it_cannot_be_shared(self, errand: ErrandUnderWay, state: SetUpState) -> str:
        if state.commit and not errand.task.plan.repo:
            return "the set-up makes a repository, and hopd keeps only that of `repo` up to date"
        if self._has_secrets_in_memory(errand.box) and (state.left_running or state.has_services):
            return "a process that the set-up leaves running has your secrets in its memory"
        found = await self._workdirs.find_stored_secret(errand.box, _began_at(errand) - _CLOCK_SKEW)
        return f"the set-up leaves the secret {found.secret} in {found.place}" if found else ""

    async def _take(self, errand: ErrandUnderWay, state: SetUpState) -> Snapshot | None:
        """Returns a copy of the machine, or None if there is no room for one or someone has been in the machine."""
        with suppress(UnavailableError):
            snapshot = await self._files.take(
                errand.box, None, ignore_progress, check_quota=False, even_half_built=True
            )
            try:
                await self._store.snapshots.mark_prepared(snapshot.id, needs_setup_again=bool(state.left_running))
                await errand.refresh()
            except HopdError:
                await self._files.delete(snapshot)
                raise
            if not errand.record.visited:
                return snapshot
            await self._files.delete(snapshot)
        return None

    async def _finish(
        self,
        errand: ErrandUnderWay,
        snapshot: Snapshot | None,
        state: SetUpState,
        set_up_at: float = 0,
        updates: int = 0,
        notice: str | None = None,
    ) -> None:
        """Makes the snapshot the project's prepared machine and the task's own start, and ends the round."""
        recipe, current = await self._round_of(errand)
        current.fetched_at = _began_at(errand)
        unneeded = [start for start in (errand.record.start_id, snapshot and snapshot.id) if start]
        try:
            async with self._store.transaction():
                await errand.update(leads=False, notice=notice or errand.record.notice)
                if snapshot:
                    await errand.update(start_id=snapshot.id, prepared_id=snapshot.id)
                    machine = PreparedMachine(
                        user_id=recipe.user_id,
                        project=recipe.project,
                        recipe=recipe.digest,
                        ref=recipe.ref,
                        snapshot_id=snapshot.id,
                        head_commit=state.commit,
                        set_up_at=set_up_at,
                        fetched_at=current.fetched_at,
                        updates=updates,
                    )
                    unneeded += await self._prepared.publish(machine)
                if notice is not None:
                    await self._tell_the_project(errand, notice)
            if snapshot or notice:
                current.snapshot_id = snapshot.id if snapshot else None
                self._rounds.end(current)
            else:
                self._rounds.give_up(errand.box.id)
        finally:
            await self._prepared.discard(unneeded)

    async def step_down(self, errand: ErrandUnderWay) -> None:
        """Ends the lead of a task whose machine is not fit to share, so that the next task leads."""
        await errand.update(leads=False)
        self._rounds.give_up(errand.box.id)

    async def share_a_failure(self, errand: ErrandUnderWay, error: HopdError) -> None:
        """Has the tasks that wait fail with the leader's clone or set-up, since theirs would fail the same way."""
        runs = errand.facts.runs
        failed = runs.get("setup") or runs.get("clone")
        if failed is None or failed.outcome is not Status.FAILED or failed.cut_short or errand.record.visited:
            return
        recipe, current = await self._round_of(errand)
        where = f"log {errand.box.name} --run {failed.number} has its output"
        current.failure = f"the project {recipe.project} could not be prepared: {error.message}; {where}"
        current.fetched_at = _began_at(errand)
        current.fails_the_whole_queue = failed.role == "setup"
        await self._tell_the_project(errand, current.failure)
        self._rounds.end(current)
        raise HopdError(current.failure) from error

    async def _tell_the_project(self, errand: ErrandUnderWay, notice: str) -> None:
        """Stores what `project show` says, unless the task has a clone or a set-up of its own."""
        project = await self._project_of(errand)
        if project and {"repo", "ref", "setup"} <= set(errand.task.plan.from_project):
            await self._store.projects.update(project, notice=notice)


def _began_at(errand: ErrandUnderWay) -> float:
    """Returns when the errand's clone or fetch began, or its set-up if it has no repository."""
    runs = errand.facts.runs
    first = runs.get("clone") or runs.get("setup")
    return first.started_at if first else errand.now()
