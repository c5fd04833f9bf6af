"""Readies a task's new machine: the user's files, the clone, the set-up, and then the baseline or saved work."""

import shlex
from dataclasses import dataclass

from box_guest.protocol import BOX_GUEST_FOLDER, CHECKOUT_CONFLICT, SHARED_FOLDER
from box_guest.protocol.step_records import encode, since_the_first
from hopd.api.vocabulary import Status
from hopd.core.errors import HopdError
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.base.repo_urls import folder_for, host_of
from hopd.fleet.boxes.homes import HomeInstaller
from hopd.fleet.errands.bringing_in import BringingIn, PackedBranch, pack_branch
from hopd.fleet.errands.errand import Command, ErrandOverError, ErrandUnderWay
from hopd.fleet.errands.project_rounds import ProjectRounds
from hopd.fleet.errands.starts import Starts
from hopd.fleet.forges.clients import ForgeClients
from hopd.fleet.runs.reasons import explain_failure, with_command
from hopd.fleet.runs.workdir import SetUpState, WorkdirError, Workdirs
from hopd.fleet.saves.save_files import SaveFiles
from hopd.fleet.saves.seeds import Seeds
from hopd.store.queries import Store
from hopd.store.records import Box, Role, Run, Snapshot

_SCRIPTS = f"{BOX_GUEST_FOLDER}/box_guest/bin"


@dataclass
class Preparation:
    _store: Store
    _workdirs: Workdirs
    _saves: SaveFiles
    _seeds: Seeds
    _homes: HomeInstaller
    _secrets: SecretStore
    _starts: Starts
    _rounds: ProjectRounds
    _bringing_in: BringingIn
    _forges: ForgeClients

    async def prepare(self, errand: ErrandUnderWay) -> bool:
        """Prepares the task's own machine, and returns whether it is ready.

        What this makes is there before the baseline is noted, and so does not count as the task's work.
        """
        if errand.record.starts_over:  # The last daemon ended while it was replacing this machine.
            await self._rounds.start_over(errand)
        try:
            await self._install(errand)
        except ErrandOverError:
            raise
        except HopdError as error:
            if errand.record.leads:
                await self._rounds.share_a_failure(errand, error)
            raise
        await errand.refresh()
        if errand.record.is_abandoned:
            return False
        await errand.resume()
        if errand.task.plan.has_steps and errand.facts.needs_clean_machines and not errand.record.prepared_id:
            await self._starts.take_prepared(errand)
        if errand.record.restores:
            await self._set_up_for_the_saved_work(errand, errand.record.restores)
        elif errand.task.after_box and not errand.attempt.is_a_rewind:
            await self._start_from_the_task_before(errand)
        if errand.record.restores or not errand.attempt.is_a_rewind:
            await self._begin_the_work(errand)
        if errand.attempt.seed and not errand.record.restores:
            await self._plant_the_seed(errand)
        return True

    async def _plant_the_seed(self, errand: ErrandUnderWay) -> None:
        """Gives the machine the conversation that the attempt goes on with, and for a rewind, the work of that step."""
        box = errand.box
        seed = await self._seeds.read(box, errand.attempt.number)
        if errand.attempt.is_a_rewind:
            content = seed.base + encode(since_the_first(seed.records))
            request = {"cwd": errand.attempt.options.cwd, "label": f"{box.id} {errand.record.number}"}
            await self._workdirs.do(
                box, "go-back", "the step's work could not be brought back", stdin=content, **request
            )
        await self._workdirs.do(
            box, "unpack", "the conversation could not be put into the box", stdin=seed.conversation
        )

    async def _start_from_the_task_before(self, errand: ErrandUnderWay) -> None:
        cwd = await self._working_folder(errand, None)
        packed = await self._bringing_in.branch_of_the_task_before(errand, cwd)
        if packed is None:
            return
        if await self._needs_another_set_up(errand, packed):
            name = (
                f"{with_command('the set-up', errand.task.plan.setup)}, run on the branch of {errand.task.plan.after},"
            )
            _raise_if_failed(await self._set_up_at(errand, packed), name)
        else:
            await self._bringing_in.check_out(errand, cwd, packed)

    async def _set_up_for_the_saved_work(self, errand: ErrandUnderWay, attempt: int) -> None:
        """Installs what an earlier attempt has added to a lock file. A failure is the agent's to mend."""
        if not errand.task.plan.setup or errand.record.only_pushes or errand.record.setup_runs_once:
            return
        packed = await pack_branch(self._saves, errand.box, attempt)
        if packed and not errand.facts.works_in_a_shared_folder and await self._needs_another_set_up(errand, packed):
            run = await self._set_up_at(errand, packed)
            if run and run.outcome is not Status.DONE:
                where = f"log {errand.box.name} --run {run.number} says why"
                await errand.update(notice=f"the set-up failed when it was run again on the saved work; {where}")

    async def _needs_another_set_up(self, errand: ErrandUnderWay, packed: PackedBranch) -> bool:
        if "prepare" in errand.facts.runs:
            return True
        return bool(errand.task.plan.setup) and await self._bringing_in.changes_the_set_up(errand, packed)

    async def _set_up_at(self, errand: ErrandUnderWay, packed: PackedBranch) -> Run | None:
        """Checks out the branch, and runs the set-up again on that."""
        cwd = await self._working_folder(errand, None)
        if "prepare" not in errand.facts.runs:
            await self._bringing_in.check_out(errand, cwd, packed)
        shown = errand.task.plan.setup or ""
        return await errand.run_command(Command("prepare", errand.exact_plan.setup or "", shown, cwd, is_a_set_up=True))

    async def _install(self, errand: ErrandUnderWay) -> None:
        """Gives the machine its repository and its set-up, unless it is a copy of one that has them."""
        record = errand.record
        start = await self._store.snapshots.get(record.start_id) if record.start_id else None
        if record.leads:
            await self._rounds.take_the_lead(errand)
        if not record.is_abandoned:
            await errand.resume()
        if start and start.is_prepared:
            await self._go_on_from_a_prepared_start(errand, start)
            return
        if not record.is_abandoned and errand.facts.runs.keys().isdisjoint(("clone", "setup")):
            await (self._give_identity(errand.box) if start else self._homes.install(errand.box))
        await self._get_the_commit(errand, None, record.restores)
        await self._set_up(errand, None)
        if errand.record.leads and not errand.record.is_abandoned:
            state = await self._state_of(errand)
            if await self._rounds.has_a_stale_image(errand, state):
                await self._rounds.start_over(errand)
            await self._rounds.share_a_set_up(errand, state)

    async def _go_on_from_a_prepared_start(self, errand: ErrandUnderWay, start: Snapshot) -> None:
        needs_its_set_up = start.needs_setup_again
        if errand.record.leads:
            needs_its_set_up |= not await self._bring_up_to_date(errand, start)
        elif "clone" not in errand.facts.runs and not errand.record.prepared_id:
            await errand.update(prepared_id=start.id)
        if needs_its_set_up or "setup" in errand.facts.runs:
            await self._set_up(errand, None)

    async def _bring_up_to_date(self, errand: ErrandUnderWay, start: Snapshot) -> bool:
        """Fetches the newest commit, and shares the machine. Returns whether its set-up still holds for that commit.

        The machine is given no secret meanwhile, since a copy would keep that in its memory.
        """
        has_a_conflict = False
        if errand.task.plan.repo:
            run = await self._fetch(errand, None, None, without_secrets=True)
            has_a_conflict = run is not None and run.is_plain_exit and run.exit_code == CHECKOUT_CONFLICT
            if not has_a_conflict:
                _raise_if_failed(run, "the fetch")
        if errand.record.is_abandoned:
            return True
        state = await self._state_of(errand)
        has_a_stale_image = await self._rounds.has_a_stale_image(errand, state)
        if not (has_a_conflict or has_a_stale_image or state.inputs_changed):
            await self._rounds.share_an_update(errand, start, state)
            return True
        await self._rounds.start_over(errand)
        # Someone has entered the box, so it has to make do with the machine that it has.
        await self._rounds.step_down(errand)
        if has_a_conflict:
            _raise_if_failed(run, "the fetch")
        return False

    async def _state_of(self, errand: ErrandUnderWay) -> SetUpState:
        await errand.resume()
        return await self._workdirs.set_up_state(errand.box, _clone_folder(errand))

    async def _begin_the_work(self, errand: ErrandUnderWay) -> None:
        """Brings back the saved work if there is any, and else notes what the folder holds before the run."""
        box = errand.box
        options = errand.attempt.options
        if restores := errand.record.restores:
            label = f"{box.id} {errand.record.number}"
            save = await self._saves.read(box, restores)
            await self._workdirs.restore(box, options.cwd, label, save)
            return
        pushes = errand.task.plan.push
        workdir = await self._workdirs.describe(
            box, options.cwd, clone=_clone_folder(errand), begin=True, pushes=pushes
        )
        if errand.attempt.is_planning and f"{workdir.cwd}/".startswith(f"{SHARED_FOLDER}/"):
            raise HopdError("--plan cannot be used in /wrk, where nothing that the agent writes can be taken back")
        if workdir.cannot_push:
            raise HopdError(f"--push has nowhere to push to: {workdir.cannot_push}")
        if errand.task.plan.has_a_pull_request and not errand.task.plan.repo:
            await self._forges.find(box.user_id, box.workspace, workdir.push_url)
        notice = workdir.notice or errand.attempt.notice
        await self._store.delegations.set_folder(
            errand.attempt, options.model_copy(update={"cwd": workdir.cwd}), notice
        )

    async def prepare_clean_machine(self, errand: ErrandUnderWay, machine: Box, *, is_a_copy: bool) -> None:
        """Prepares a clean machine that could not be made as a copy of a prepared start."""
        if not is_a_copy:
            await self._homes.install(machine)
        await self._get_the_commit(errand, machine, errand.attempt.number)
        await self._set_up(errand, machine)

    async def _give_identity(self, box: Box) -> None:
        """Gives the box its owner's git name and address.

        A copy is not given the user's home files, and its source may be older than those.
        """
        if settings := await self._homes.git_settings(box):
            await self._workdirs.do(box, "identity", "the box could not be given your git identity", stdin=settings)

    async def _get_the_commit(self, errand: ErrandUnderWay, machine: Box | None, saved_attempt: int | None) -> None:
        """Clones --repo, or fetches --ref into a fork: in a clean machine, or else in the task's own.

        A machine that is to be given an attempt's save is set up at that save's base, if the remote has that commit.
        """
        plan = errand.exact_plan
        base = next((save.base_commit for save in errand.history.saves if save.attempt == saved_attempt), None)
        if base is None and errand.attempt.seed:
            base = errand.attempt.seed.base_commit
        if plan.repo:
            secret = self._secrets.git_token_name(errand.box, host_of(plan.repo))
            argv = [f"{_SCRIPTS}/clone", plan.repo, folder_for(plan.repo), plan.ref or "", secret or "", base or ""]
            run = await _run_step(errand, machine, "clone", shlex.join(argv), f"clone {errand.task.plan.repo}", None)
            _raise_if_failed(run, "the clone")
        elif plan.ref:
            _raise_if_failed(await self._fetch(errand, machine, base), "the fetch")

    async def _fetch(
        self, errand: ErrandUnderWay, machine: Box | None, base: str | None, *, without_secrets: bool = False
    ) -> Run | None:
        """Moves a repository that the machine already has to the task's ref, as its origin has that now."""
        ref = errand.exact_plan.ref
        clone = _clone_folder(errand)
        cwd = None if clone else await self._working_folder(errand, machine)
        argv = [f"{_SCRIPTS}/fetch", clone or "", ref or "", base or ""]
        shown = f"fetch {ref or 'the newest commit'}"
        return await _run_step(errand, machine, "clone", shlex.join(argv), shown, cwd, without_secrets=without_secrets)

    async def _set_up(self, errand: ErrandUnderWay, machine: Box | None) -> None:
        setup = errand.exact_plan.setup
        shown = errand.task.plan.setup
        if setup:
            cwd = await self._working_folder(errand, machine)
            run = await _run_step(errand, machine, "setup", setup, shown or "", cwd)
            _raise_if_failed(run, with_command("the set-up", shown))

    async def _working_folder(self, errand: ErrandUnderWay, machine: Box | None) -> str | None:
        """Returns the working folder, or the default folder if it is the set-up that makes the working folder."""
        if errand.record.is_abandoned:
            return None
        if machine is None:
            await errand.resume()
        box = machine or errand.box
        clone = _clone_folder(errand)
        try:
            workdir = await self._workdirs.describe(box, errand.attempt.options.cwd, clone=clone)
        except WorkdirError:
            workdir = await self._workdirs.describe(box, None, clone=clone)
        return workdir.cwd


def _clone_folder(errand: ErrandUnderWay) -> str | None:
    repo = errand.exact_plan.repo
    return folder_for(repo) if repo else None


async def _run_step(
    errand: ErrandUnderWay,
    machine: Box | None,
    role: Role,
    text: str,
    shown: str,
    cwd: str | None,
    *,
    without_secrets: bool = False,
) -> Run | None:
    """Runs a clone, a fetch or a set-up. In a clean machine, all of those have the role `prepare`."""
    command = Command(
        "prepare" if machine else role,
        text,
        shown,
        cwd,
        machine,
        step=role,
        is_a_set_up=role == "setup",
        without_secrets=without_secrets,
    )
    return await errand.run_command(command)


def _raise_if_failed(run: Run | None, name: str) -> None:
    if run and run.outcome not in (Status.DONE, Status.CANCELLED):
        raise HopdError(explain_failure(name, run))
