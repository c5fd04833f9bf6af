"""Puts an attempt's saved work into a clean machine."""

from dataclasses import dataclass
from typing import Any

from hopd.core.errors import HopdError
from hopd.drivers import NoRoomError
from hopd.fleet.boxes.lifecycle import BoxLifecycle
from hopd.fleet.errands.errand import ErrandUnderWay
from hopd.fleet.runs.workdir import Workdirs
from hopd.fleet.saves.save_files import SaveFiles
from hopd.fleet.saves.save_format import SavedBranch, WholeSave
from hopd.store.records import Box
from hopd.store.task_records import LeftoverKind


@dataclass
class Handover:
    _lifecycle: BoxLifecycle
    _workdirs: Workdirs
    _saves: SaveFiles

    async def _save(self, errand: ErrandUnderWay) -> WholeSave:
        return await self._saves.read(errand.box, errand.attempt.number)

    async def check_out(
        self, errand: ErrandUnderWay, machine: Box, *, at_the_base: bool = False, keeps_files: bool = False
    ) -> str:
        """Gives the machine the attempt's commits, or its files if the work is in no repository.

        Returns the path of an untracked file that this removed, if there is one.
        """
        save = await self._save(errand)
        request: dict[str, Any] = {
            "cwd": errand.attempt.options.cwd,
            "branch": errand.task.branch,
            "at_the_base": at_the_base,
        }
        # If the set-up does not run a second time, nothing would make its files again, so they have to stay.
        request["keeps_files"] = keeps_files or errand.record.setup_runs_once or machine.purpose == "push"
        has_large_files = any(leftover.kind is LeftoverKind.LFS for leftover in errand.record.unsaved)
        if has_large_files and not at_the_base:
            for branch in save.description.branches:
                if not branch.folder.startswith("/"):
                    await self._send_large_files(errand, machine, save.description.folder_of(branch), branch)
        failure = "the saved work could not be put into a clean machine"
        return await self._workdirs.do(machine, "check-out", failure, stdin=save.for_restoring(), **request)

    async def _send_large_files(self, errand: ErrandUnderWay, machine: Box, place: str, branch: SavedBranch) -> None:
        """Copies the branch's Git LFS files from the task's own machine, since no save holds them."""
        try:
            await self._lifecycle.resume(errand.box)
        except NoRoomError:
            raise HopdError(
                "there is no room for both the task's machine and the one that needs its LFS files"
            ) from None
        excluded = [f"^{commit}" for commit in (branch.base, branch.merge_base) if commit]
        span = [branch.tip, *excluded]
        await self._workdirs.copy_large_files(errand.box, machine, place, span)

    async def return_to_the_tip(self, errand: ErrandUnderWay, machine: Box) -> str:
        """Checks out the saved commit again, since the set-up may have moved away from it.

        Returns the path of a file that `check_out` removed and that the set-up has not made again, if there is one.
        """
        save = errand.facts.save
        if save is None or not save.head_commit:
            return ""
        request: dict[str, Any] = {"place": save.repository, "commit": save.head_commit, "base": save.base_commit}
        failure = "the saved commit could not be checked out"
        return await self._workdirs.do(machine, "return-to", failure, branch=errand.task.branch, **request)

    async def add_outputs(self, errand: ErrandUnderWay, machine: Box) -> None:
        """Copies the attempt's outputs into the machine. Call it only once the check is over."""
        if errand.facts.save and errand.facts.save.outputs:
            stdin = (await self._save(errand)).for_restoring()
            await self._workdirs.do(machine, "outputs", "the task's outputs could not be copied", stdin=stdin)
