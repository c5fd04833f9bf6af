"""Readies a task's new machine: the user's files, the clone, the set-up, and then the baseline or saved work."""

import shlex
from dataclasses import dataclass

from box_guest import HOME_FOLDER
from hopd.errors import HopdError
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.base.repo_urls import folder_for, host_of
from hopd.fleet.boxes.homes import HomeInstaller
from hopd.fleet.work.errand import ErrandUnderWay
from hopd.fleet.work.save_files import SaveFiles
from hopd.fleet.work.workdir import WorkdirError, Workdirs
from hopd.store.queries import Store
from hopd.store.records import Run, Status


@dataclass
class Preparation:
    _store: Store
    _workdirs: Workdirs
    _saves: SaveFiles
    _homes: HomeInstaller
    _secrets: SecretStore

    async def prepare(self, errand: ErrandUnderWay) -> bool:
        """Returns whether the machine is ready. What this makes is there before the baseline, and so is not work."""
        box, plan, options = errand.box, errand.exact_plan, errand.attempt.options
        clone = plan.repo and folder_for(plan.repo)
        if not errand.record.is_abandoned:
            await errand.resume()
            if errand.record.start_id is None and errand.facts.runs.keys().isdisjoint(("clone", "setup")):
                await self._homes.install(box)
        if plan.repo and clone:
            await self._clone(errand, plan.repo, clone, plan.ref)
        if plan.setup:
            place = None if errand.record.is_abandoned else await self._folder_for_setup(errand, clone)
            _require(await errand.run_command("setup", plan.setup, errand.task.plan.setup or "", place), "setup")
        await errand.refresh()
        if errand.record.is_abandoned:
            return False
        await errand.resume()
        if restores := errand.record.restores:
            label = f"{box.id} {errand.record.number}"
            await self._workdirs.restore(box, options.cwd, label, await self._saves.read(box, restores))
        else:
            workdir = await self._workdirs.describe(box, options.cwd, clone=clone, begin=True)
            notice = workdir.notice or errand.attempt.notice
            await self._store.delegations.set_folder(
                errand.attempt, options.model_copy(update={"cwd": workdir.cwd}), notice
            )
        return True

    async def _clone(self, errand: ErrandUnderWay, url: str, folder: str, ref: str | None) -> None:
        """A machine that is to be given a save is set up at that save's base, if the remote has it."""
        saves = (save for save in errand.history.saves if save.attempt == errand.record.restores)
        base = next((save.base_commit for save in saves), None)
        secret = self._secrets.git_token_name(errand.box, host_of(url))
        words = (url, folder, ref or "", secret or "", base or "")
        command = shlex.join([f"{HOME_FOLDER}/box_guest/bin/clone", *words])
        _require(await errand.run_command("clone", command, f"clone {errand.task.plan.repo}", None), "clone")

    async def _folder_for_setup(self, errand: ErrandUnderWay, clone: str | None) -> str:
        """The working folder, unless it is the set-up that makes it."""
        await errand.resume()
        try:
            return (await self._workdirs.describe(errand.box, errand.attempt.options.cwd, clone=clone)).cwd
        except WorkdirError:
            return (await self._workdirs.describe(errand.box, None, clone=clone)).cwd


def _require(run: Run | None, step: str) -> None:
    if run and run.outcome not in (Status.DONE, Status.CANCELLED):
        said = [line for line in (run.result or "").strip().splitlines() if line.strip()][-2:]
        raise HopdError(f"its {step} failed: {'; '.join([run.reason, *said])[:500]}")
