"""What a clean machine is given of an attempt's work."""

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

    async def check_out(self, errand: ErrandUnderWay, machine: Box, *, at_the_base: bool = False) -> str:
        """Its commits, or for work that is in no repository its files. Returns an untracked file that this removed."""
        save = await self._save(errand)
        request: dict[str, Any] = {
            "cwd": errand.attempt.options.cwd,
            "branch": errand.task.branch,
            "at_the_base": at_the_base,
        }
        # Without a second set-up, nothing would make the files of the first again.
        request["keeps_files"] = errand.record.setup_runs_once or machine.purpose == "push"
        if not at_the_base and any(leftover.kind is LeftoverKind.LFS for leftover in errand.record.unsaved):
            for branch in save.description.branches:
                if not branch.folder.startswith("/"):
                    await self._send_large_files(errand, machine, save.description.folder_of(branch), branch)
        return await self._workdirs.do(
            machine, "check-out", "a clean machine could not take its work", stdin=save.for_restoring(), **request
        )

    async def _send_large_files(self, errand: ErrandUnderWay, machine: Box, place: str, branch: SavedBranch) -> None:
        try:
            await self._lifecycle.resume(errand.box)
        except NoRoomError:
            raise HopdError("there is no room for both its own machine and the one that needs its LFS files") from None
        span = [branch.tip, *(f"^{commit}" for commit in filter(None, [branch.base, branch.merge_base]))]
        await self._workdirs.copy_large_files(errand.box, machine, place, span)

    async def return_to_the_tip(self, errand: ErrandUnderWay, machine: Box) -> str:
        """Returns a file that `check_out` removed, and that the set-up has not made again."""
        if not ((save := errand.facts.save) and save.head_commit):
            return ""
        request: dict[str, Any] = {"place": save.repository, "commit": save.head_commit, "base": save.base_commit}
        failure = "its commit could not be checked out"
        return await self._workdirs.do(machine, "return-to", failure, branch=errand.task.branch, **request)

    async def add_outputs(self, errand: ErrandUnderWay, machine: Box) -> None:
        """Only once the check is over."""
        if errand.facts.save and errand.facts.save.outputs:
            stdin = (await self._save(errand)).for_restoring()
            await self._workdirs.do(machine, "outputs", "its outputs could not be copied", stdin=stdin)
