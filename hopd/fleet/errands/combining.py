"""Does the work of `merge`: each attempt combines some of the branches. `store/combinations.py` says which."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace

from hopd.api.vocabulary import AttemptKind, Status
from hopd.core.errors import HopdError
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.accounts.typed_text import TypedText
from hopd.fleet.errands.bringing_in import BringingIn, Merged, PackedBranch, UnusableBranchError, pack_branch
from hopd.fleet.errands.errand import ErrandUnderWay
from hopd.fleet.errands.prompts import asking_to_resolve
from hopd.fleet.runs.launch import SHELL, RunRequest
from hopd.fleet.runs.workdir import Workdirs
from hopd.fleet.saves.save_files import SaveFiles
from hopd.store.combinations import Combination, Part
from hopd.store.queries import Store
from hopd.store.task_records import Attempt, Delegation, LeftoverKind, Phase

_FEW_FILES = 3


def combination_of(names: dict[str, str], delegations: Mapping[str, Delegation], *, has_own_check: bool) -> Combination:
    """Returns the combination of some tasks, given their names by their boxes' ids.

    Each comes after the task that it builds on. One that has no ready branch is left out from the start.
    """
    parts: dict[str, Part] = {}

    def add(box_id: str) -> None:
        delegation = delegations.get(box_id)
        first = delegation.task.after_box if delegation else None
        if first in names and first not in parts:
            add(first)
        part = parts[box_id] = Part(box_id=box_id, name=names[box_id])
        if delegation and delegation.save and not _why_not_ready(delegation):
            part.attempt = delegation.save.attempt
            part.commit = delegation.save.head_commit
            part.check = delegation.attempt.check_command
            part.ref = None if delegation.task.plan.on_pr else delegation.task.plan.ref or ""
            part.setup = delegation.task.plan.setup
            part.builds_on = first if _has_a_branch(delegations.get(first or "")) else None

    for box_id in names:
        if box_id not in parts:
            add(box_id)
    combination = Combination(parts=list(parts.values()), has_own_check=has_own_check)
    for part in combination.parts:
        if reason := _why_not_ready(delegations.get(part.box_id)):
            combination.leave_out(part, reason)
    return combination


def _has_a_branch(delegation: Delegation | None) -> bool:
    save = delegation.save if delegation else None
    return save is not None and save.head_commit is not None and not save.branch_is_empty


def _why_not_ready(delegation: Delegation | None) -> str:
    if delegation is None:
        return "has no task, or has been removed"
    errand = delegation.errand
    if errand.phase is not Phase.FINISHED:
        return "was still at work"
    if errand.outcome is not Status.DONE:
        return f"is not ready: its status is {errand.outcome}"
    if errand.needs_changes:
        return "is not ready: its reviewer asks for changes"
    if not _has_a_branch(delegation):
        return "has no branch with changes"
    if any(leftover.kind is LeftoverKind.LFS for leftover in errand.unsaved):
        return "has LFS files that have not been pushed"
    return ""


def summary_of(combination: Combination) -> str:
    names = ", ".join(part.name for part in combination.kept[: combination.tried])
    left_out = [f"Left out: {part.name}, which {part.left_out}." for part in combination.parts if part.left_out]
    return "\n".join([f"Combined {names}.", *left_out] if names else left_out)


@dataclass
class Combining:
    _store: Store
    _workdirs: Workdirs
    _saves: SaveFiles
    _secrets: SecretStore
    _typed: TypedText
    _bringing_in: BringingIn

    async def arrange(self, errand: ErrandUnderWay, request: RunRequest) -> RunRequest:
        """Readies the machine's files for the attempt, and returns its run.

        That is the agent's, if there is a conflict to resolve. Otherwise it only prints what has been combined.
        """
        combination = _copy_of(errand)
        if combination.arranged_for != errand.attempt.number and not errand.record.is_abandoned:
            await errand.resume()
            try:
                await self._combine(errand, combination)
            finally:
                await errand.update(combination=combination.model_dump())
        if combination.conflicts:
            prompt = asking_to_resolve(combination.kept[combination.tried].name, combination.conflicts)
            return replace(request, task=prompt, shown=prompt)
        command = shlex.join(["echo", summary_of(combination)])
        return replace(request, task=command, shown="combine the branches", agent=SHELL, conversation=None)

    async def _combine(self, errand: ErrandUnderWay, combination: Combination) -> None:
        attempt = errand.attempt
        if attempt.kind is not AttemptKind.COMBINE and combination.begun_in != attempt.number:
            await self._begin(combination, attempt)
        if combination.arranged_for is not None:
            await self._learn_from_the_last_attempt(errand, combination)
            combination.arranged_for = None
        combination.conflicts = []
        combination.tried = 0
        while combination.tried < combination.next_to_try and not combination.conflicts:
            part = combination.kept[combination.tried]
            if part.merged_as:
                combination.tried += 1
            else:
                await self._merge(errand, combination, part)
        if not combination.kept:
            raise HopdError(f"no branch could be combined. {summary_of(combination)}")
        await self._check_out(errand, combination)
        if not combination.has_own_check:
            await self._set_the_check(errand, combination.kept[: combination.tried])
        combination.arranged_for = attempt.number

    async def _begin(self, combination: Combination, attempt: Attempt) -> None:
        """Starts from nothing. A retry takes each task as it is by then, so one that has been mended is let in."""
        if attempt.kind is AttemptKind.RETRY:
            names = {part.box_id: part.name for part in combination.parts}
            found = [await self._store.delegations.of(box_id) for box_id in names]
            delegations = {delegation.task.box_id: delegation for delegation in found if delegation}
            combination.parts = combination_of(names, delegations, has_own_check=combination.has_own_check).parts
        combination.begun_in = attempt.number
        combination.passing = 0
        combination.failing = None
        combination.arranged_for = None

    async def _learn_from_the_last_attempt(self, errand: ErrandUnderWay, combination: Combination) -> None:
        last = errand.history.attempts[(combination.arranged_for or 0) - 1]
        if not combination.conflicts:
            checks = [run for run in errand.history.steps_of(last) if run.role in ("refresh", "check")]
            has_passed = not checks or checks[-1].outcome is Status.DONE
            combination.learn(has_passed=has_passed, setup=errand.task.plan.setup)
            return
        part = combination.kept[combination.tried]
        save = errand.history.save_of(last)
        work = errand.history.work_of(last)
        is_unfinished = save and any(leftover.kind is LeftoverKind.UNFINISHED for leftover in save.leftovers)
        if save and save.head_commit and work and work.outcome is Status.DONE and not is_unfinished:
            missing = await self._workdirs.do(
                errand.box,
                "find-missing",
                "the agent's merge could not be read",
                cwd=errand.attempt.options.cwd,
                saved_place=combination.place,
                tip=save.head_commit,
                commits=[combination.conflicts_on, part.commit],
            )
            if not missing:
                part.merged_as = save.head_commit
                return
        reason = f"{_conflicts_in(combination.conflicts)}, and the agent did not resolve that"
        if work and work.outcome is not Status.DONE and work.reason:
            reason += f" ({work.reason})"
        combination.leave_out(part, reason)

    async def _packed(self, part: Part) -> PackedBranch | None:
        box = await self._store.boxes.get_even_if_removed(part.box_id)
        if box is None or not self._saves.has(box, part.attempt or 0):
            return None
        return await pack_branch(self._saves, box, part.attempt or 0)

    async def _merge(self, errand: ErrandUnderWay, combination: Combination, part: Part) -> None:
        """Merges one more branch, leaves it out, or notes its conflicts for the agent."""
        packed = await self._packed(part)
        if packed is None:
            combination.leave_out(part, "has been deleted")
            return
        combination.place = combination.place or packed.place
        cwd = errand.attempt.options.cwd
        try:
            packed = replace(packed, place=combination.place)
            packed = await self._bringing_in.as_origin_has_it(errand, cwd, part.box_id, packed)
        except UnusableBranchError as error:
            combination.leave_out(part, error.message)
            return
        part.commit = packed.tip
        has_another_ref = part.ref not in (None, errand.task.plan.ref or "") and part.builds_on is None
        merged = await self._workdirs.ask(
            errand.box,
            "merge",
            Merged,
            f"the branch of {part.name} could not be merged",
            stdin=packed.content,
            cwd=cwd,
            saved_place=combination.place,
            onto=_tip_of(combination),
            must_have=packed.base if has_another_ref else None,
            message=f"Merge {part.name}",
        )
        conflicts = [self._secrets.mask(errand.box.user_id, path)[:200] for path in merged.conflicts]
        if merged.commit:
            part.merged_as = merged.commit
        elif merged.lacks_its_base:
            ref = part.ref or "the default branch"
            combination.leave_out(part, f"starts from {ref}, and would bring along commits that no task made")
        elif conflicts and errand.task.agent != SHELL:
            combination.conflicts = conflicts
            combination.conflicts_on = merged.onto
        elif conflicts:
            combination.leave_out(part, _conflicts_in(conflicts))
        else:
            failure = self._secrets.mask(errand.box.user_id, merged.failure)[:200]
            combination.leave_out(part, f"could not be merged ({failure})")

    async def _check_out(self, errand: ErrandUnderWay, combination: Combination) -> None:
        conflicting = combination.kept[combination.tried] if combination.conflicts else None
        await self._workdirs.do(
            errand.box,
            "show-combination",
            "the combined branches could not be checked out",
            cwd=errand.attempt.options.cwd,
            saved_place=combination.place,
            branch=errand.task.branch,
            commit=combination.conflicts_on if conflicting else _tip_of(combination),
            conflicting=conflicting.commit if conflicting else None,
            message=f"Merge {conflicting.name}" if conflicting else "",
        )

    async def _set_the_check(self, errand: ErrandUnderWay, parts: list[Part]) -> None:
        """Gives the attempt the checks of all the branches that it has, each once."""
        commands = []
        for part in {part.check: part for part in parts if part.check}.values():
            commands.append(await self._exact_check_of(part))
        script = commands[0] if len(commands) == 1 else "\n".join(f"(\n{command}\n)" for command in commands)
        check = self._typed.store(errand.box, script)
        await self._store.delegations.set_check(errand.attempt, check.masked or None, check.sealed)

    async def _exact_check_of(self, part: Part) -> str:
        box = await self._store.boxes.get_even_if_removed(part.box_id)
        attempts = await self._store.delegations.attempts(part.box_id)
        if box is None or not attempts:
            return part.check or ""
        return self._typed.exact(box, part.check or "", attempts[(part.attempt or 0) - 1].sealed_check)


def _copy_of(errand: ErrandUnderWay) -> Combination:
    assert errand.record.combination
    return errand.record.combination.model_copy(deep=True)


def _tip_of(combination: Combination) -> str | None:
    """Returns the commit that has the branches which are being tried, or None if there are none yet."""
    return combination.kept[combination.tried - 1].merged_as if combination.tried else None


def _conflicts_in(paths: list[str]) -> str:
    more = " and more" if len(paths) > _FEW_FILES else ""
    return f"conflicts in {', '.join(paths[:_FEW_FILES])}{more}"
