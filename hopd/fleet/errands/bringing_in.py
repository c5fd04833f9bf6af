"""Brings other work into a task's machine: the branch of the task before it, and what others have pushed to its own."""

import json
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from hopd.api.vocabulary import AttemptKind, Status
from hopd.core.errors import HopdError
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
    is_merged: bool = False


@dataclass(frozen=True)
class PackedBranch:
    """The main branch of another task's save."""

    place: str
    """The repository's folder in that task's machine."""
    content: bytes
    """What `box-guest folder` reads on stdin: a line that describes the branch, and then its pack."""


async def pack_branch(saves: SaveFiles, box: Box, attempt: int) -> PackedBranch | None:
    whole = await saves.read(box, attempt)
    branch = whole.description.main_branch
    if branch is None:
        return None
    pack, _ = whole.pack_of(branch)
    line = json.dumps(branch.model_dump(include={"tip", "needs", "origin"})).encode()
    return PackedBranch(whole.description.folder_of(branch), b"".join([line, b"\n", pack]))


def _good_save(delegation: Delegation, history: History) -> Save | None:
    """Returns the save that the task is done with or, if it has been taken up again since, the last that succeeded."""
    if delegation.errand.outcome is Status.DONE:
        return history.save_of(delegation.attempt)
    saves = (history.save_of(attempt) for attempt in reversed(history.attempts) if attempt.outcome is Status.DONE)
    return next(saves, None)


@dataclass
class BringingIn:
    _store: Store
    _workdirs: Workdirs
    _saves: SaveFiles

    async def branch_of_the_task_before(self, errand: ErrandUnderWay) -> PackedBranch | None:
        """Returns the branch of the task that --after names. A task with no branch was only to be waited for."""
        async with self._store.transaction(write=False):
            first = await self._store.boxes.get_even_if_removed(errand.task.after_box or "")
            if first is None:
                raise HopdError(f"{errand.task.plan.after}, which this task comes after, has been deleted")
            delegations = await self._store.delegations.among([first.id])
            save = _good_save(delegations[first.id], await History.read(self._store, first))
        if save is None:
            raise HopdError(f"{errand.task.plan.after}, which this task comes after, has no saved work that succeeded")
        return await pack_branch(self._saves, first, save.attempt) if save.head_commit else None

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
        request: dict[str, Any] = {"place": save.repository, "branch": branch, "pushed": record.pushed_commit}
        failure = f"what others have pushed to {branch} could not be taken in"
        found = await self._workdirs.ask(errand.box, "catch-up", CatchUp, failure, own_tips=errand.own_tips, **request)
        if found.commit is None:
            return ""
        await errand.update(their_commit=found.commit)
        if found.is_merged:
            return f"Someone else has pushed to {branch}. Your checkout has their commits. Do not rewrite them."
        return (
            f"Someone else has pushed to {branch}, and their commits conflict with yours. "
            f"First run `git merge {found.commit}` and resolve that. Do not rewrite their commits."
        )
