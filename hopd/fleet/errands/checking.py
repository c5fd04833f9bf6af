"""Runs a task's check: by default on exactly the saved commit, in a clean machine."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import anyio

from hopd.api.vocabulary import Status
from hopd.core.errors import HopdError
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.locks import Locks
from hopd.fleet.errands.clean_machines import CleanMachines
from hopd.fleet.errands.errand import Command, ErrandUnderWay
from hopd.fleet.errands.handover import Handover
from hopd.fleet.runs.workdir import Workdirs
from hopd.fleet.saves.patch_files import listing_of
from hopd.fleet.saves.save_files import SaveFiles
from hopd.fleet.saves.save_format import PATCH
from hopd.store.queries import Store
from hopd.store.records import Box, Role, Run
from hopd.store.task_records import Errand

_BASE_VERDICT_LASTS = 86400
_AGAIN = "again"
_RUNS_ONCE = "the set-up fails when it is run a second time, so it was not tried on the branch"
_NO_START = "the copy that the task began with is gone, so the check's machine has only the image and the set-up"


@dataclass
class Checking:
    _store: Store
    _clean: CleanMachines
    _handover: Handover
    _workdirs: Workdirs
    _saves: SaveFiles
    _locks: Locks
    _clock: Clock

    async def check(self, errand: ErrandUnderWay) -> None:
        """Runs the check. If it fails in a clean machine, also finds out whether it fails without the work."""
        if errand.facts.checks_in_place:
            command = await self._check_command(errand, "check", None)
            await errand.run_command(command)
            return
        if not errand.facts.has_ended("check"):
            await self._clean.again_if_one_fails(errand, partial(self._check_cleanly, errand))
        check = errand.facts.runs.get("check")
        if check and check.outcome is Status.FAILED and not (errand.record.is_abandoned or errand.facts.is_combining):
            await self._clean.discard(errand.box, "check")
            await self._try_the_base(errand)

    async def _check_cleanly(self, errand: ErrandUnderWay) -> None:
        if machine := await self.at_the_tip(errand):
            command = await self._check_command(errand, "check", machine)
            await errand.run_command(command)

    async def at_the_tip(self, errand: ErrandUnderWay) -> Box | None:
        """Returns the check's machine, with the branch checked out and the set-up run on it.

        Returns None if that set-up fails or is stopped. A set-up that fails on the base too is skipped from then on.
        """
        if errand.record.is_abandoned and not errand.facts.is_under_way:
            return None
        machine = await self._clean.get(errand, "check")
        if not await self._check_out(errand, machine):
            return machine
        refresh = await self._set_up_again(errand, "refresh", machine)
        if refresh and refresh.outcome is Status.DONE:
            if errand.roles_run_in(machine) == {"refresh"}:
                errand.missing_file = await self._handover.return_to_the_tip(errand, machine)
            return machine
        await self._clean.discard(errand.box, "check")
        if refresh is None or refresh.outcome is not Status.FAILED:
            return None
        if not await self._set_up_fails_on_the_base(errand):
            return None
        await errand.update(setup_runs_once=True)
        return await self.at_the_tip(errand)

    async def _check_out(self, errand: ErrandUnderWay, machine: Box, *, at_the_base: bool = False) -> bool:
        """Checks out the work or its base, unless that has been done. Returns whether the set-up is to run again.

        A project's set-up runs again only if a file that it needs has changed, or to restart what it left running.
        """
        can_run_again = bool(errand.task.plan.setup) and not errand.record.setup_runs_once
        if errand.roles_run_in(machine):
            keys = (run.key for run in errand.history.runs if run.machine_id == machine.id)
            return can_run_again and any(key.endswith(f" {_AGAIN}") for key in keys)
        if can_run_again and errand.task.plan.project:
            await self._handover.check_out(errand, machine, at_the_base=at_the_base, keeps_files=True)
            state = await self._workdirs.set_up_state(machine, None)
            if not (state.inputs_changed or state.sources_changed or state.left_running):
                return False
        missing_file = await self._handover.check_out(errand, machine, at_the_base=at_the_base)
        if not at_the_base:
            errand.missing_file = missing_file
        return can_run_again

    async def _set_up_again(self, errand: ErrandUnderWay, role: Role, machine: Box) -> Run | None:
        """Runs the set-up again in a clean machine, in the folder where it ran the first time."""
        folders = (run.options.cwd for run in reversed(errand.history.runs) if run.role == "setup")
        cwd = next(folders, errand.attempt.options.cwd)
        shown = errand.task.plan.setup or ""
        command = Command(role, errand.exact_plan.setup or "", shown, cwd, machine, step=_AGAIN, is_a_set_up=True)
        return await errand.run_command(command)

    async def _check_command(self, errand: ErrandUnderWay, role: Role, machine: Box | None) -> Command:
        """Returns the check as a step to run: on the work if `role` is "check", and without it if `role` is "base"."""
        attempt = errand.attempt
        record = errand.record
        save = errand.facts.save
        changed_paths = ""
        if role == "check" and save and not save.has_failed:
            whole = await self._saves.read(errand.box, save.attempt)
            changed_paths = await anyio.to_thread.run_sync(listing_of, bytes(whole.parts[PATCH]))
        base_commit = save.base_commit if save else None
        return Command(
            role,
            errand.exact(attempt.check_command, attempt.sealed_check),
            attempt.check_command or "",
            attempt.options.cwd,
            machine,
            env={"HOPBOX_BASE": base_commit or ""},
            files={"HOPBOX_CHANGED": changed_paths},
            notices=_clean_machine_notices(record, errand.missing_file) if machine else [],
        )

    async def _set_up_fails_on_the_base(self, errand: ErrandUnderWay) -> bool:
        """Returns whether the set-up also fails when it is run again without the work.

        If so, the branch is not to blame. The set-up cannot be repeated, as when it clones or makes a folder.
        """
        machine = await self._clean.get(errand, "base")
        if not errand.roles_run_in(machine):
            await self._handover.check_out(errand, machine, at_the_base=True)
        again = await self._set_up_again(errand, "base", machine)
        await self._clean.discard(errand.box, "base")
        return again is not None and again.outcome is Status.FAILED

    async def _try_the_base(self, errand: ErrandUnderWay) -> None:
        """Records whether the check fails without the work too. Tasks with the same start share that verdict."""
        key = _base_key(errand)
        async with self._locks.lock(("base", key)):
            fails = await self._store.delegations.base_verdict(key, self._clock() - _BASE_VERDICT_LASTS)
            if fails is None:
                # The check has failed either way. After an error here, nothing is said of the base.
                with suppress(HopdError):
                    fails = await self._fails_on_the_base(errand)
            await self._store.delegations.set_base_verdict(errand.attempt, key, fails)

    async def _fails_on_the_base(self, errand: ErrandUnderWay) -> bool | None:
        """Returns whether the check fails without the work, or None if that could not be found out."""
        if errand.facts.save and errand.facts.save.branch_is_empty:
            return True
        await errand.refresh()
        if errand.record.is_abandoned:
            return None
        machine = await self._clean.get(errand, "base")
        if await self._check_out(errand, machine, at_the_base=True):
            again = await self._set_up_again(errand, "base", machine)
            if again is None or again.outcome is not Status.DONE:
                return None
        command = await self._check_command(errand, "base", machine)
        run = await errand.run_command(command)
        if run is None or run.outcome not in (Status.DONE, Status.FAILED):
            return None
        return run.outcome is Status.FAILED


def _clean_machine_notices(record: Errand, missing_file: str) -> list[str]:
    """Returns the ways in which the check's machine differs from what the owner would expect."""
    notices = []
    if record.setup_runs_once:
        notices.append(_RUNS_ONCE)
    had_a_source = record.source_box or record.source_snapshot
    has_a_start = record.start_id or record.prepared_id
    if had_a_source and not has_a_start:
        notices.append(_NO_START)
    if missing_file:
        notices.append(f"what git neither tracks nor ignores was removed first, such as {missing_file}")
    return notices


def _base_key(errand: ErrandUnderWay) -> str:
    """Returns a key that is the same for tasks whose checks would be tried on the same machine and base."""
    box = errand.box
    plan = errand.task.plan
    attempt = errand.attempt
    save = errand.facts.save
    base_commit = save.base_commit if save else None
    machine = [box.user_id, box.workspace, box.size, box.egress, box.env, errand.record.start_id or box.build]
    work = [plan.repo, plan.setup, base_commit, attempt.check_command, attempt.options.cwd]
    return hashlib.sha256(json.dumps([machine, work]).encode()).hexdigest()
