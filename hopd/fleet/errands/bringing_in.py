"""Brings other work into a task's machine: the branch of the task before it, and what others have pushed to its own."""

import json
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel, Field

from hopd.api.vocabulary import AttemptKind, Status
from hopd.core.errors import HopdError
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.errands.errand import ErrandUnderWay
from hopd.fleet.runs.workdir import SetUpState, Workdirs
from hopd.fleet.saves.history import History
from hopd.fleet.saves.save_files import SaveFiles
from hopd.fleet.saves.save_format import Oid
from hopd.store.queries import Store
from hopd.store.records import Box
from hopd.store.task_records import Delegation, Save


class CatchUp(BaseModel):
    commit: Oid | None = None
    """The tip of the task's branch on origin, if someone else has pushed that."""
    removed: Oid | None = None
    """The last of the work's commits that someone has taken off that branch."""
    is_merged: bool = False


class Latest(BaseModel):
    commit: Oid | None = None
    """It is None if origin cannot be read, or if the task and someone else each have commits that the other lacks."""
    failure: str = ""


class Merged(BaseModel):
    """What came of merging one branch: a commit, the files that conflict, or why git did not try."""

    onto: Oid | None = None
    commit: Oid | None = None
    conflicts: list[str] = Field([], max_length=100)
    lacks_its_base: bool = False
    failure: str = ""


class UnusableBranchError(HopdError):
    """Its message is words to follow the name of the branch's task."""


@dataclass(frozen=True)
class PackedBranch:
    """The main branch of another task's save."""

    place: str
    """The repository's folder in that task's machine."""
    tip: str
    base: str | None
    needs: list[str]
    origin: str | None
    pack: memoryview

    @property
    def content(self) -> bytes:
        """What `box-guest folder` reads on stdin: a line that describes the branch, and then its pack."""
        line = json.dumps({"tip": self.tip, "needs": self.needs, "origin": self.origin})
        return b"".join([line.encode(), b"\n", self.pack])


async def pack_branch(saves: SaveFiles, box: Box, attempt: int) -> PackedBranch | None:
    whole = await saves.read(box, attempt)
    branch = whole.description.main_branch
    if branch is None:
        return None
    pack, _ = whole.pack_of(branch)
    return PackedBranch(whole.description.folder_of(branch), branch.tip, branch.base, branch.needs, branch.origin, pack)


def _good_save(delegation: Delegation, history: History) -> Save | None:
    """Returns the save that the task is done with or, if it has been taken up again since, the last that succeeded."""
    usable = [attempt for attempt in history.attempts if not (attempt.needs_changes or attempt.is_planning)]
    if delegation.errand.outcome is Status.DONE and delegation.attempt in usable:
        return history.save_of(delegation.attempt)
    good = [attempt for attempt in usable if attempt.outcome is Status.DONE]
    return history.save_of(good[-1]) if good else None


@dataclass
class BringingIn:
    _store: Store
    _workdirs: Workdirs
    _saves: SaveFiles
    _secrets: SecretStore

    async def branch_of_the_task_before(self, errand: ErrandUnderWay, cwd: str | None) -> PackedBranch | None:
        """Returns the branch of the task that --after names. A task with no branch was only to be waited for."""
        async with self._store.transaction(write=False):
            first = await self._store.boxes.get_even_if_removed(errand.task.after_box or "")
            if first is None:
                raise HopdError(f"{errand.task.plan.after}, which this task comes after, has been deleted")
            delegations = await self._store.delegations.among([first.id])
            save = _good_save(delegations[first.id], await History.read(self._store, first))
        if save is None:
            raise HopdError(f"{errand.task.plan.after}, which this task comes after, has no saved work that succeeded")
        packed = await pack_branch(self._saves, first, save.attempt) if save.head_commit else None
        if packed is None:
            return None
        try:
            packed = await self.as_origin_has_it(errand, cwd, first.id, packed)
        except UnusableBranchError as error:
            raise HopdError(f"{errand.task.plan.after}, which this task comes after, {error.message}") from None
        return await self._merged_into_its_pull_request(errand, cwd, packed) if errand.task.plan.on_pr else packed

    async def as_origin_has_it(
        self, errand: ErrandUnderWay, cwd: str | None, box_id: str, packed: PackedBranch
    ) -> PackedBranch:
        """Returns another task's branch with what others have done to it since it was pushed.

        Once its pull request is merged, that is the branch which it was merged into. Raises UnusableBranchError.
        """
        other = (await self._store.delegations.among([box_id])).get(box_id)
        if other is None or other.errand.pushed_commit is None:
            return packed
        pushed = other.errand.pushed_commit
        pull = await self._store.pulls.get(other.errand.pull_id)
        branch = pull.base if pull and pull.state == "merged" and pushed == packed.tip else other.branch_on_origin
        request: dict[str, Any] = {"cwd": cwd, "saved_place": packed.place, "branch": branch, "pushed": pushed}
        failure = f"origin's {branch} could not be read"
        latest = await self._workdirs.ask(errand.box, "latest", Latest, failure, stdin=packed.content, **request)
        if latest.failure:
            reason = self._secrets.mask(errand.box.user_id, latest.failure)[:200]
            raise UnusableBranchError(f"could not be compared with origin's {branch} ({reason})")
        if latest.commit is None:
            raise UnusableBranchError(f"lacks what someone has done to {branch} since; continue takes that in")
        return replace(packed, tip=latest.commit)

    async def _merged_into_its_pull_request(
        self, errand: ErrandUnderWay, cwd: str | None, packed: PackedBranch
    ) -> PackedBranch:
        """A scheduled task that adds to its last pull request needs both that and the work of the task before it."""
        first = errand.task.plan.after
        failure = f"the branch of {first} could not be merged into pull request {errand.task.plan.on_pr}"
        request: dict[str, Any] = {"cwd": cwd, "saved_place": packed.place, "onto": "HEAD", "must_have": None}
        merged = await self._workdirs.ask(
            errand.box, "merge", Merged, failure, stdin=packed.content, message=f"Merge {first}", **request
        )
        if merged.commit is None:
            raise HopdError(f"{failure}; merge or close that, or resolve its conflicts")
        return replace(packed, tip=merged.commit)

    async def check_out(self, errand: ErrandUnderWay, cwd: str | None, packed: PackedBranch) -> None:
        failure = "the branch that the work builds on could not be checked out"
        await self._workdirs.do(
            errand.box, "start-from", failure, stdin=packed.content, cwd=cwd, saved_place=packed.place
        )

    async def changes_the_set_up(self, errand: ErrandUnderWay, packed: PackedBranch) -> bool:
        """Returns whether the branch changes a file that the machine's set-up depends on, such as a lock file."""
        failure = "the branch that the work builds on could not be read"
        state = await self._workdirs.ask(errand.box, "set-up-state-at", SetUpState, failure, stdin=packed.content)
        return state.inputs_changed

    async def catch_up(self, errand: ErrandUnderWay) -> str:
        """Before a follow-up, takes in what others have pushed to the task's branch. Returns what to tell the agent."""
        record = errand.record
        facts = errand.facts
        save = next(iter(errand.history.saves_behind(errand.attempt.number)), None)
        is_due = errand.attempt.kind is AttemptKind.FOLLOW_UP and facts.work is None and not record.is_abandoned
        is_on_origin = record.pushed_commit or record.their_commit
        if not (is_due and is_on_origin and save and save.repository) or facts.works_in_a_shared_folder:
            return ""
        await errand.resume()
        branch = errand.branch_on_origin
        tips = {"own_tips": errand.own_tips, "pushed": record.pushed_commit, "their_commit": record.their_commit}
        request: dict[str, Any] = {"place": save.repository, "branch": branch, **tips}
        failure = f"what others have pushed to {branch} could not be taken in"
        found = await self._workdirs.ask(errand.box, "catch-up", CatchUp, failure, **request)
        if found.commit is None:
            return ""
        # Until the work has been moved, the push has to know which commit was taken off.
        if found.is_merged or not found.removed:
            await errand.update(their_commit=found.commit)
        return _about_their_commits(branch, found)


def _about_their_commits(branch: str, found: CatchUp) -> str:
    if found.removed and found.is_merged:
        return f"Someone else has rewritten {branch}. Your checkout is on their version. Do not undo that."
    if found.removed:
        return (
            f"Someone else has rewritten {branch}, and their version conflicts with your commits. "
            f"First run `git rebase --onto {found.commit} {found.removed}` and resolve that. Do not merge it."
        )
    if found.is_merged:
        return f"Someone else has pushed to {branch}. Your checkout has their commits. Do not rewrite them."
    return (
        f"Someone else has pushed to {branch}, and their commits conflict with yours. "
        f"First run `git merge {found.commit}` and resolve that. Do not rewrite their commits."
    )
