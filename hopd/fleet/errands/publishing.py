"""Pushes a task's branch, unless that would publish a secret or its repository's hook refuses. Then runs --then.

The push is made from a clean machine, so nothing that the run did to its remotes, hooks or settings has a say in it.
"""

import shlex
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import BaseModel, Field

from hopd.api.vocabulary import Status
from hopd.core.errors import HopdError
from hopd.fleet.errands.checking import Checking
from hopd.fleet.errands.clean_machines import CleanMachines
from hopd.fleet.errands.errand import Command, ErrandUnderWay
from hopd.fleet.errands.handover import Handover
from hopd.fleet.errands.proposing import Proposing
from hopd.fleet.forges.destinations import free_branch, patterns_for
from hopd.fleet.machines.manager import Machines
from hopd.fleet.runs.workdir import Workdirs, folder_command
from hopd.fleet.saves.save_files import SaveFiles
from hopd.fleet.saves.save_format import Oid
from hopd.store.queries import Store
from hopd.store.records import Box
from hopd.store.task_records import LeftoverKind, Save

_LONGEST_VARIABLE = 30_000


class Survey(BaseModel):
    """How origin's branches stand before a push."""

    tips: dict[str, Oid] = Field({}, max_length=10_000)
    is_ahead: bool = False
    """Whether the work has all the commits of the branch that it is for."""
    is_within: bool = False
    """Whether that branch has all the commits of the work."""
    is_rewritten: bool = False
    """Whether someone has taken a commit of the work off that branch."""


@dataclass
class Publishing:
    _store: Store
    _machines: Machines
    _clean: CleanMachines
    _checking: Checking
    _handover: Handover
    _proposing: Proposing
    _workdirs: Workdirs
    _saves: SaveFiles

    async def publish(self, errand: ErrandUnderWay) -> None:
        facts = errand.facts
        if errand.record.only_pushes or (facts.is_good and errand.task.plan.push):
            if facts.has_nothing_to_push and not errand.record.only_pushes:
                return
            has_a_pull_request = errand.task.plan.has_a_pull_request
            if (
                has_a_pull_request
                and "push" not in facts.runs
                and not (facts.is_under_way or errand.record.is_abandoned)
            ):
                await self._proposing.before_the_push(errand)
            await self._push(errand)
            if not errand.facts.succeeded("push"):
                return
            if has_a_pull_request and facts.is_good and not errand.record.is_proposed:
                await self._proposing.propose(errand)
            elif errand.record.only_pushes and not facts.is_good:
                await self._proposing.owe_a_comment(errand)
        if facts.is_good and errand.exact_plan.then and not errand.facts.has_ended("then", even_if_cut_short=True):
            await self._run_then(errand)

    async def _push(self, errand: ErrandUnderWay) -> None:
        save = _save_to_push(errand)
        if not errand.facts.has_ended("push"):
            if save.may_have_a_hook and not (errand.record.no_verify or errand.facts.succeeded("hook")):
                await self._clean.again_if_one_fails(errand, partial(self._ask_the_hook, errand, save))
            await self._clean.again_if_one_fails(errand, partial(self._send, errand, save))
        if not errand.facts.succeeded("push"):
            return
        # The push has carried the large files, which a save cannot hold, so they no longer count as unsaved.
        unsaved = [leftover for leftover in errand.record.unsaved if leftover.kind is not LeftoverKind.LFS]
        await errand.update(pushed_commit=save.head_commit, unsaved=unsaved)
        await self._store.delegations.mark_its_branches_fetched(errand.record, save.attempt)
        await self._clean.discard(errand.box, "push")
        may_be_kept = errand.task.keep or unsaved or errand.record.visited
        if may_be_kept and errand.box.id in self._machines.running:
            with suppress(HopdError):  # The note is only a convenience for whoever works in the kept box.
                await self._note_the_push(errand, save, None)

    async def _ask_the_hook(self, errand: ErrandUnderWay, save: Save) -> None:
        """Runs the repository's pre-commit hook on the saved work. Raises HopdError if the hook refuses.

        The hook runs the branch's code, so it runs where the check does. In a shared folder, HEAD is not moved for it.
        """
        is_shared = errand.facts.works_in_a_shared_folder
        machine = None if is_shared else await self._at_the_tip(errand)
        base = None if is_shared else save.base_commit
        branch = (await self._saves.describe(errand.box, save.attempt)).main_branch
        is_known = bool(branch and branch.had_a_hook)
        argv = folder_command("hook", place=save.repository, tip=save.head_commit, base=base, is_known=is_known)
        run = await errand.run_command(Command("hook", shlex.join(argv), "pre-commit", save.repository, machine))
        if run and run.outcome is not Status.DONE:
            name = errand.box.name
            ways = f"log {name} --run {run.number} says why, and push {name} --no-verify pushes it all the same"
            verdict = "ran out of time" if run.outcome is Status.TIMED_OUT else "refused the change"
            raise HopdError(f"the repository's pre-commit hook {verdict}; {ways}")

    async def _at_the_tip(self, errand: ErrandUnderWay) -> Box:
        if (machine := await self._checking.at_the_tip(errand)) is None:
            raise HopdError("the set-up fails on the task's branch")
        return machine

    async def _send(self, errand: ErrandUnderWay, save: Save) -> None:
        """Searches the saved branch for secrets and then pushes it, or rejoins a push that is under way."""
        if errand.record.is_abandoned and not errand.facts.is_under_way:
            return
        description = await self._saves.describe(errand.box, save.attempt)
        is_shared = errand.facts.works_in_a_shared_folder
        branch = description.main_branch
        machine = None if is_shared else await self._clean.get(errand, "push")
        url = (branch.push_url or branch.origin) if branch else None
        request = {"place": save.repository, "url": url, "is_shared": is_shared, "tip": save.head_commit}
        if not errand.facts.is_under_way:
            if machine:
                await self._handover.check_out(errand, machine)
            else:
                await errand.resume()
            await self._choose_the_branch(errand, machine, request)
            if not errand.record.no_verify:
                await self._look_for_secrets(errand, machine, request | {"base": save.base_commit})
        folders = [saved_branch.folder for saved_branch in description.branches]
        inner_repositories = [folder for folder in folders if folder and not folder.startswith("/")]
        argv = folder_command(
            "push",
            **request,
            own_tips=errand.own_tips,
            pushed=errand.record.pushed_commit,
            their_commit=errand.record.their_commit,
            inner=inner_repositories,
            no_verify=errand.record.no_verify,
            branch=errand.branch_on_origin,
        )
        shown = f"push {errand.branch_on_origin}"
        await errand.run_command(Command("push", shlex.join(argv), shown, save.repository, machine))

    async def _choose_the_branch(self, errand: ErrandUnderWay, machine: Box | None, request: dict[str, Any]) -> None:
        """Stores which branch of origin the push goes to, and what others have pushed there.

        Only a task's first push may go to another name than the last, which it does if its own is taken.
        """
        record = errand.record
        is_settled = bool(record.pushed_commit or record.their_commit or record.pull_id)
        branch = errand.branch_on_origin if is_settled else errand.task.branch
        patterns = [branch] if is_settled else patterns_for(branch)
        failure = "the branches of origin could not be listed"
        earlier_tips = [record.pushed_commit, record.their_commit]
        request = request | {"branch": branch, "patterns": patterns, "earlier_tips": earlier_tips}
        survey = await self._workdirs.ask(machine or errand.box, "survey", Survey, failure, **request)
        tip = survey.tips.get(branch)
        is_theirs = tip is not None and tip not in errand.own_tips
        if is_theirs and survey.is_ahead:
            await errand.update(remote_branch=branch, their_commit=tip)
        elif is_settled:
            await errand.update(is_behind=survey.is_rewritten or (is_theirs and not survey.is_within))
        else:
            await errand.update(remote_branch=free_branch(branch, survey.tips, errand.own_tips))

    async def _look_for_secrets(self, errand: ErrandUnderWay, machine: Box | None, request: dict[str, object]) -> None:
        if leak := await self._workdirs.find_secret(machine or errand.box, request):
            name = errand.box.name
            ways = f"continue {name} can take it out of the commits, and push {name} --no-verify pushes it all the same"
            raise HopdError(f"the branch would publish the secret {leak.secret}, which is in {leak.place}; {ways}")

    async def _note_the_push(self, errand: ErrandUnderWay, save: Save, machine: Box | None) -> None:
        """Leaves a machine's repository as if the push had been made from it, which commands such as `gh` expect.

        In the task's own machine the branch is checked out too. That is skipped for a later push from a shared folder,
        where others may be at work by then.
        """
        is_a_later_shared_push = errand.record.only_pushes and errand.facts.works_in_a_shared_folder
        adopts = machine is None and not is_a_later_shared_push
        request: dict[str, Any] = {"place": save.repository, "branch": errand.branch_on_origin, "tip": save.head_commit}
        request["adopts_in"] = errand.attempt.options.cwd if adopts else None
        failure = "the pushed branch could not be checked out"
        await self._workdirs.do(machine or errand.box, "pushed", failure, **request)

    async def _run_then(self, errand: ErrandUnderWay) -> None:
        """Runs the --then command, in the check's machine if the task has one.

        The command may do what cannot be done twice, so it is never repeated.
        """
        facts = errand.facts
        task = errand.task
        if errand.record.is_abandoned and not facts.is_under_way:
            return
        machine = await self._at_the_tip(errand) if facts.has_a_clean_check else None
        if machine is None:
            await self._clean.discard_and_return_the_room(errand.box)
        if "then" not in facts.runs:
            if machine:
                await self._handover.add_outputs(errand, machine)
            else:
                await errand.resume()
            if facts.save and facts.succeeded("push"):
                await self._note_the_push(errand, facts.save, machine)
        result = facts.work.result if facts.work else None
        texts = {"HOPBOX_TASK": task.text, "HOPBOX_RESULT": result or ""}
        env = {name: text[:_LONGEST_VARIABLE].replace("\0", "") for name, text in texts.items()}
        env |= {"HOPBOX_BRANCH": errand.branch_on_origin, "HOPBOX_ATTEMPT": str(errand.attempt.number)}
        then = errand.exact_plan.then or ""
        cwd = errand.attempt.options.cwd
        await errand.run_command(Command("then", then, task.plan.then or "", cwd, machine, env=env))


def _save_to_push(errand: ErrandUnderWay) -> Save:
    """Returns the attempt's save. Raises HopdError if that has no branch which is fit to push."""
    save = errand.facts.save
    record = errand.record
    if save is None or save.head_commit is None:
        raise HopdError(record.why_unsaved or "the work is not in a single git repository")
    if save.branch_is_empty and not save.commits:
        raise HopdError("the task changed nothing")
    for leftover in record.unsaved:
        if leftover.kind is LeftoverKind.UNFINISHED:
            raise HopdError(leftover.text)
    return save
