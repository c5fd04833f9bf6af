"""Readies a task's new machine: the user's files, the clone, the set-up, and then the baseline or saved work."""

import shlex
from dataclasses import dataclass

from box_guest.protocol import BOX_GUEST_FOLDER
from hopd.api.vocabulary import Status
from hopd.core.errors import HopdError
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.base.repo_urls import folder_for, host_of
from hopd.fleet.boxes.homes import HomeInstaller
from hopd.fleet.errands.errand import Command, ErrandUnderWay
from hopd.fleet.errands.starts import Starts
from hopd.fleet.runs.reasons import explain_failure, with_command
from hopd.fleet.runs.workdir import WorkdirError, Workdirs
from hopd.fleet.saves.save_files import SaveFiles
from hopd.store.queries import Store
from hopd.store.records import Box, Role, Run


@dataclass
class Preparation:
    _store: Store
    _workdirs: Workdirs
    _saves: SaveFiles
    _homes: HomeInstaller
    _secrets: SecretStore
    _starts: Starts

    async def prepare(self, errand: ErrandUnderWay) -> bool:
        """Prepares the task's own machine, and returns whether it is ready.

        What this makes is there before the baseline is noted, and so does not count as the task's work.
        """
        box = errand.box
        plan = errand.exact_plan
        options = errand.attempt.options
        clone = plan.repo and folder_for(plan.repo)
        if not errand.record.is_abandoned:
            await errand.resume()
            if errand.facts.runs.keys().isdisjoint(("clone", "setup")):
                if errand.record.start_id:
                    await self._give_identity(box)
                else:
                    await self._homes.install(box)
        await self._clone_and_set_up(errand, None, errand.record.restores)
        await errand.refresh()
        if errand.record.is_abandoned:
            return False
        await errand.resume()
        if (plan.repo or plan.setup) and errand.facts.needs_clean_machines and not errand.record.prepared_id:
            await self._starts.take_prepared(errand)
        if restores := errand.record.restores:
            label = f"{box.id} {errand.record.number}"
            save = await self._saves.read(box, restores)
            await self._workdirs.restore(box, options.cwd, label, save)
        else:
            workdir = await self._workdirs.describe(box, options.cwd, clone=clone, begin=True, pushes=plan.push)
            if workdir.cannot_push:
                raise HopdError(f"--push has nowhere to push to: {workdir.cannot_push}")
            notice = workdir.notice or errand.attempt.notice
            await self._store.delegations.set_folder(
                errand.attempt, options.model_copy(update={"cwd": workdir.cwd}), notice
            )
        return True

    async def prepare_clean_machine(self, errand: ErrandUnderWay, machine: Box, *, is_a_copy: bool) -> None:
        """Prepares a clean machine that could not be made as a copy of a prepared start."""
        if not is_a_copy:
            await self._homes.install(machine)
        if errand.task.plan.repo or errand.task.plan.setup:
            await self._clone_and_set_up(errand, machine, errand.attempt.number)

    async def _give_identity(self, box: Box) -> None:
        """Gives the box its owner's git name and address.

        A copy is not given the user's home files, and its source may be older than those.
        """
        if settings := await self._homes.git_settings(box):
            await self._workdirs.do(box, "identity", "the box could not be given your git identity", stdin=settings)

    async def _clone_and_set_up(self, errand: ErrandUnderWay, machine: Box | None, saved_attempt: int | None) -> None:
        """Runs the task's clone and set-up, in a clean machine or else in the task's own. Raises if either fails.

        A machine that is to be given an attempt's save is set up at that save's base, if the remote has that commit.
        """
        plan = errand.exact_plan
        masked_plan = errand.task.plan
        clone = plan.repo and folder_for(plan.repo)

        async def run_step(role: Role, text: str, shown: str, cwd: str | None) -> Run | None:
            command = Command("prepare" if machine else role, text, shown, cwd, machine, step=role)
            return await errand.run_command(command)

        if plan.repo and clone:
            base = next((save.base_commit for save in errand.history.saves if save.attempt == saved_attempt), None)
            secret = self._secrets.git_token_name(errand.box, host_of(plan.repo))
            argv = [
                f"{BOX_GUEST_FOLDER}/box_guest/bin/clone",
                plan.repo,
                clone,
                plan.ref or "",
                secret or "",
                base or "",
            ]
            run = await run_step("clone", shlex.join(argv), f"clone {masked_plan.repo}", None)
            _raise_if_failed(run, "the clone")
        if plan.setup:
            cwd = None if errand.record.is_abandoned else await self._folder_for_setup(errand, machine, clone)
            run = await run_step("setup", plan.setup, masked_plan.setup or "", cwd)
            _raise_if_failed(run, with_command("the set-up", masked_plan.setup))

    async def _folder_for_setup(self, errand: ErrandUnderWay, machine: Box | None, clone: str | None) -> str:
        """Returns the working folder, or the default folder if it is the set-up that makes the working folder."""
        if machine is None:
            await errand.resume()
        box = machine or errand.box
        try:
            workdir = await self._workdirs.describe(box, errand.attempt.options.cwd, clone=clone)
        except WorkdirError:
            workdir = await self._workdirs.describe(box, None, clone=clone)
        return workdir.cwd


def _raise_if_failed(run: Run | None, name: str) -> None:
    if run and run.outcome not in (Status.DONE, Status.CANCELLED):
        raise HopdError(explain_failure(name, run, output_lines=2))
