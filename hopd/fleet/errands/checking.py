"""Runs a task's check: by default on exactly the saved commit, in a clean machine."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import anyio

from hopd.core.errors import HopdError
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.locks import Locks
from hopd.fleet.errands.clean_machines import CleanMachines
from hopd.fleet.errands.errand import Command, ErrandUnderWay
from hopd.fleet.errands.handover import Handover
from hopd.fleet.saves.patch_files import files_of
from hopd.fleet.saves.save_files import SaveFiles
from hopd.fleet.saves.save_format import PATCH
from hopd.store.queries import Store
from hopd.store.records import Box, Role, Run, Status

_BASE_VERDICT_LASTS = 86400
_RUNS_ONCE = "the set-up fails when it is run a second time, so it was not tried on the branch"
_NO_START = "the copy that the task began with is gone, so the check's machine has only the image and the set-up"


@dataclass
class Checking:
    _store: Store
    _clean: CleanMachines
    _handover: Handover
    _saves: SaveFiles
    _locks: Locks
    _clock: Clock

    async def check(self, errand: ErrandUnderWay) -> None:
        if errand.facts.checks_in_place:
            await errand.run_command(await self._check_command(errand, "check", None))
            return
        if not errand.facts.has_ended("check"):
            await self._clean.again_if_one_fails(errand, partial(self._check_cleanly, errand))
        check = errand.facts.runs.get("check")
        if check and check.outcome is Status.FAILED and not errand.record.is_abandoned:
            await self._clean.discard(errand.box, "check")
            await self._try_the_base(errand)

    async def _check_cleanly(self, errand: ErrandUnderWay) -> None:
        if machine := await self.at_the_tip(errand):
            await errand.run_command(await self._check_command(errand, "check", machine))

    async def at_the_tip(self, errand: ErrandUnderWay) -> Box | None:
        """The check's machine, with the branch checked out and set up. None if that set-up fails, or is stopped."""
        if errand.record.is_abandoned and not errand.facts.is_under_way:
            return None
        machine = await self._clean.get(errand, "check")
        if not errand.roles_run_in(machine):
            errand.missing_file = await self._handover.check_out(errand, machine)
        if not errand.exact_plan.setup or errand.record.setup_runs_once:
            return machine
        refresh = await self._set_up_again(errand, "refresh", machine)
        if refresh and refresh.outcome is Status.DONE:
            if errand.roles_run_in(machine) == {"refresh"}:
                errand.missing_file = await self._handover.return_to_the_tip(errand, machine)
            return machine
        await self._clean.discard(errand.box, "check")
        if not (refresh and refresh.outcome is Status.FAILED and await self._set_up_fails_on_the_base(errand)):
            return None
        await errand.update(setup_runs_once=True)
        return await self.at_the_tip(errand)

    async def _set_up_again(self, errand: ErrandUnderWay, role: Role, machine: Box) -> Run | None:
        """Where it ran the first time."""
        folders = (run.options.cwd for run in reversed(errand.history.runs) if run.role == "setup")
        cwd, shown = next(folders, errand.attempt.options.cwd), errand.task.plan.setup or ""
        return await errand.run_command(Command(role, errand.exact_plan.setup or "", shown, cwd, machine, step="again"))

    async def _check_command(self, errand: ErrandUnderWay, role: Role, machine: Box | None) -> Command:
        attempt, record, save, changed = errand.attempt, errand.record, errand.facts.save, []
        if role == "check" and save and not save.has_failed:
            patch = bytes((await self._saves.read(errand.box, save.attempt)).parts[PATCH])
            changed = await anyio.to_thread.run_sync(files_of, patch)
        has_lost_its_start = (record.source_box or record.source_snapshot) and not (
            record.start_id or record.prepared_id
        )
        removed = f"what git neither tracks nor ignores was removed first, such as {errand.missing_file}"
        notices = {_RUNS_ONCE: record.setup_runs_once, _NO_START: has_lost_its_start, removed: errand.missing_file}
        return Command(
            role,
            errand.exact(attempt.check_command, attempt.sealed_check),
            attempt.check_command or "",
            attempt.options.cwd,
            machine,
            env={"HOPBOX_BASE": (save and save.base_commit) or ""},
            files={"HOPBOX_CHANGED": "".join(f"{file.path}\n" for file in changed)},
            notices=[notice for notice, applies in notices.items() if machine and applies],
        )

    async def _at_the_base(self, errand: ErrandUnderWay) -> Box:
        machine = await self._clean.get(errand, "base")
        if not errand.roles_run_in(machine):
            await self._handover.check_out(errand, machine, at_the_base=True)
        return machine

    async def _set_up_fails_on_the_base(self, errand: ErrandUnderWay) -> bool:
        """If so the branch is not to blame: the set-up cannot be repeated, as one that clones or makes a folder."""
        again = await self._set_up_again(errand, "base", await self._at_the_base(errand))
        await self._clean.discard(errand.box, "base")
        return again is not None and again.outcome is Status.FAILED

    async def _try_the_base(self, errand: ErrandUnderWay) -> None:
        """Finds out whether the check fails without the work too. Of tasks with one start, only the first has to."""
        key = _base_key(errand)
        async with self._locks.lock(("base", key)):
            fails = await self._store.delegations.base_verdict(key, self._clock() - _BASE_VERDICT_LASTS)
            if fails is None:
                with suppress(HopdError):  # The check has failed either way, and its base is then not spoken of.
                    fails = await self._fails_on_the_base(errand)
            await self._store.delegations.set_base_verdict(errand.attempt, key, fails)

    async def _fails_on_the_base(self, errand: ErrandUnderWay) -> bool | None:
        if errand.facts.save and errand.facts.save.branch_is_empty:
            return True
        await errand.refresh()
        if errand.record.is_abandoned:
            return None
        machine = await self._at_the_base(errand)
        if errand.exact_plan.setup and not errand.record.setup_runs_once:
            again = await self._set_up_again(errand, "base", machine)
            if again is None or again.outcome is not Status.DONE:
                return None
        run = await errand.run_command(await self._check_command(errand, "base", machine))
        return {Status.DONE: False, Status.FAILED: True}.get(run.outcome) if run and run.outcome else None


def _base_key(errand: ErrandUnderWay) -> str:
    """It is the same for tasks whose checks would be tried on the same thing."""
    box, plan, attempt, save = errand.box, errand.task.plan, errand.attempt, errand.facts.save
    machine = [box.user_id, box.workspace, box.size, box.egress, box.env, errand.record.start_id or box.build]
    work = [plan.repo, plan.setup, save and save.base_commit, attempt.check_command, attempt.options.cwd]
    return hashlib.sha256(json.dumps([machine, work]).encode()).hexdigest()
