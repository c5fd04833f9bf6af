"""Readies a delegated box for its run: the user's files, the clone, the set-up, and then the baseline or saved work."""

import shlex
from dataclasses import dataclass

from box_guest import HOME_FOLDER
from hopd.errors import HopdError
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.base.repo_urls import folder_for, host_of
from hopd.fleet.boxes.homes import HomeInstaller
from hopd.fleet.work.attempt import Attempt
from hopd.fleet.work.workdir import WorkdirError, Workdirs
from hopd.store.records import Run, Status


@dataclass
class Preparation:
    _workdirs: Workdirs
    _homes: HomeInstaller
    _secrets: SecretStore

    async def prepare(self, attempt: Attempt) -> None:
        """What all of this makes is there before the baseline, so it is no part of the work."""
        box, plan, it = attempt.box, attempt.exact_plan, attempt.record
        clone, cwd = plan.repo and folder_for(plan.repo), it.options.cwd
        if not attempt.is_abandoned:
            await attempt.resume()
            if it.snapshot_id is None and not await attempt.run_of("clone") and not await attempt.run_of("setup"):
                await self._homes.install(box)
        if plan.repo:
            secret = self._secrets.git_token_name(box, host_of(plan.repo))
            words = (plan.repo, clone, (it.rebuilding and it.base_commit) or plan.ref, secret)
            command = shlex.join([f"{HOME_FOLDER}/box_guest/bin/clone", *(word or "" for word in words)])
            _require(await attempt.run_command("clone", command, f"clone {it.plan.repo}", None), "clone")
        if plan.setup:
            place = None if attempt.is_abandoned else await self._folder_for_setup(attempt, clone)
            _require(await attempt.run_command("setup", plan.setup, it.plan.setup or "", place), "setup")
        await attempt.update()
        if attempt.is_abandoned:
            return
        await attempt.resume()
        if it.rebuilding:
            await self._workdirs.restore(box, cwd, it.attempt)
            return
        workdir = await self._workdirs.describe(box, cwd, clone=clone, begin=True)
        await attempt.update(options=it.options.model_copy(update={"cwd": workdir.cwd}), notice=workdir.notice)

    async def _folder_for_setup(self, attempt: Attempt, clone: str | None) -> str:
        """The working folder, unless it is the set-up that makes it."""
        await attempt.resume()
        try:
            return (await self._workdirs.describe(attempt.box, attempt.record.options.cwd, clone=clone)).cwd
        except WorkdirError:
            return (await self._workdirs.describe(attempt.box, None, clone=clone)).cwd


def _require(run: Run | None, step: str) -> None:
    if run and run.outcome not in (Status.DONE, Status.CANCELLED):
        said = [line for line in (run.result or "").strip().splitlines() if line.strip()][-2:]
        raise HopdError(f"its {step} failed: {'; '.join([run.reason, *said])[:500]}")
