"""Says what would be lost with a box, once its time in the trash is over."""

from hopd.api.vocabulary import State
from hopd.fleet.saves.history import History
from hopd.store.queries.reports import BoxFacts
from hopd.store.task_records import Delegation, Save

_MOST_NAMED = 5


def losses_of(facts: BoxFacts, history: History, dependants: list[str]) -> list[str]:
    """Returns a phrase for each loss. `dependants` are the names of the tasks that start from this box."""
    delegation = facts.delegation
    losses = ["the work that is under way"] if facts.busy else []
    if delegation and delegation.save:
        losses += _of_the_latest_save(delegation, delegation.save)
        losses += _of_abandoned_attempts(delegation, delegation.save, history)
    if facts.box.state not in (State.ARCHIVED, State.QUEUED):
        unsaved = delegation.errand.why_unsaved if delegation else ""
        losses.append(f"its disk ({unsaved})" if unsaved else "its disk")
    if dependants:
        losses.append(f"the starting point of {_some_of(dependants)}, which may then be impossible to continue or push")
    return losses


def _some_of(names: list[str]) -> str:
    listed = ", ".join(names[:_MOST_NAMED])
    return listed if len(names) <= _MOST_NAMED else f"{listed} and {len(names) - _MOST_NAMED} more"


def _is_safe(delegation: Delegation, save: Save) -> bool:
    """Returns whether the save's branch has no changes, or hopd has seen it fetched or pushed."""
    errand = delegation.errand
    was_taken = save.head_commit is not None and save.head_commit in (errand.pushed_commit, errand.fetched_commit)
    return was_taken or not (save.file_count or save.commits)


def _of_the_latest_save(delegation: Delegation, save: Save) -> list[str]:
    losses = []
    if not _is_safe(delegation, save):
        branch = f"the branch {delegation.task.branch}" if save.head_commit else "its patch"
        files = f"{save.file_count} changed {'file' if save.file_count == 1 else 'files'}"
        losses.append(f"{branch}, with {files}, which has not been fetched or pushed")
    if outside := [file["path"] for file in save.files or () if file["change"] in ("ignored", "left out")]:
        losses.append(
            f"files that are in no branch, since git ignores them or they were untracked: {_some_of(outside)}"
        )
    if save.other_repositories:
        losses.append(f"its work in {_some_of(save.other_repositories)}")
    if save.outputs and save.head_commit:
        losses.append(f"its outputs, such as {save.outputs[0].path}")
    return losses


def _of_abandoned_attempts(delegation: Delegation, latest: Save, history: History) -> list[str]:
    """The latest save has the work of its own lineage, but none of an attempt that a retry or a rewind left behind."""
    lineage = history.lineage(latest.attempt)
    abandoned = [
        str(save.attempt)
        for save in history.saves
        if save.attempt not in lineage and (save.outputs or not _is_safe(delegation, save))
    ]
    return (
        [f"the work of {'attempt' if len(abandoned) == 1 else 'attempts'} {_some_of(abandoned)}"] if abandoned else []
    )
