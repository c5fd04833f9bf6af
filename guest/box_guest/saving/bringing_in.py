"""Brings other work into a task's repository: another task's saved branch, or what someone has pushed to its own."""

import os
from contextlib import suppress
from typing import Any

from box_guest.protocol.failure import CommandError
from box_guest.saving import origin_branch
from box_guest.saving.baseline import read_baseline, root_of
from box_guest.saving.git import Git
from box_guest.saving.restoring import SavedBranch, take_pack, update_submodules

_MOST_CONFLICTS_NAMED = 20


def place_for(cwd: str, saved_place: str) -> str:
    """Returns the repository that `cwd` is in. If it is in none, a saved branch goes where its own task had it."""
    root = root_of(cwd)
    return root if os.path.lexists(f"{root}/.git") else saved_place


def start_from(place: str, branch: SavedBranch, pack: bytes) -> None:
    """Checks out another task's saved branch. HEAD is left on no branch, so that this commit stays the work's base."""
    git = take_pack(place, branch | {"folder": ""}, pack)
    # What the set-up has changed is kept if it can be.
    if not git.succeeds("checkout", "--quiet", "--detach", branch["tip"]):
        git.raw("checkout", "--quiet", "--force", "--detach", branch["tip"])
    update_submodules(git)


def latest_of(place: str, name: str, pushed: str, branch: SavedBranch, pack: bytes) -> dict[str, Any]:
    """Finds the commit that has a saved branch as its reviewers have left it on origin's branch `name`.

    `pushed` is what its task last pushed. Returns the fields of the daemon's `Latest`.
    """
    tip = branch["tip"]
    try:
        take_pack(place, branch | {"folder": ""}, pack)
        git = origin_branch.git_for_fetching(place)
        theirs = origin_branch.fetch(git, name)
    except CommandError as error:
        return {"failure": error.message}
    if theirs in (None, pushed):
        return {"commit": tip}
    if tip == pushed:
        return {"commit": theirs}
    has_their_changes = git.is_ancestor(theirs, tip) and not origin_branch.taken_off(git, [pushed], theirs, tip)
    return {"commit": tip} if has_their_changes else {}


def catch_up(
    place: str, name: str, own_tips: list[str], pushed: str | None, their_commit: str | None
) -> dict[str, Any]:
    """Takes in what others have done to origin's branch `name`. Returns the fields of the daemon's `CatchUp`.

    A branch that has been deleted, or cannot be fetched, has nothing to take in.
    """
    git = origin_branch.git_for_fetching(place)
    earlier_tips = [pushed, their_commit, origin_branch.last_fetched(git, name)]
    git.succeeds("fetch", "--quiet", "--prune", "origin")
    try:
        theirs = origin_branch.fetch(git, name)
    except CommandError:
        theirs = None
    if theirs is None:
        return {}
    if removed := origin_branch.taken_off(git, earlier_tips, theirs, "HEAD"):
        is_merged = not _is_merging(git) and _rebase_or_undo(git, theirs, removed)
    else:
        if theirs in own_tips:
            # After a retry, the work lacks even what someone pushed before the task's last push.
            is_lacking = their_commit and not git.is_ancestor(their_commit, "HEAD")
            if not (their_commit and is_lacking and git.is_ancestor(their_commit, theirs)):
                return {}
            theirs = their_commit
        is_merged = git.is_ancestor(theirs, "HEAD") or (
            not _is_merging(git) and _merge_or_undo(git, theirs, f"Merge what was pushed to {name}")
        )
    if is_merged:
        update_submodules(git)
    return {"commit": theirs, "removed": removed, "is_merged": is_merged}


def _rebase_or_undo(git: Git, onto: str, after: str) -> bool:
    """Moves the commits that follow `after` onto another commit."""
    if git.succeeds("rebase", "--quiet", "--rebase-merges", "--no-gpg-sign", "--onto", onto, after):
        return True
    git.succeeds("rebase", "--abort")
    return False


def _is_merging(git: Git) -> bool:
    return git.succeeds("rev-parse", "--quiet", "--verify", "MERGE_HEAD")


def _merge_or_undo(git: Git, commit: str, message: str) -> bool:
    if git.succeeds("merge", "--quiet", "--ff", "--no-gpg-sign", "--message", message, commit):
        return True
    git.succeeds("merge", "--abort")
    return False


def merge_commits(
    place: str, onto: str | None, message: str, must_have: str | None, branch: SavedBranch, pack: bytes
) -> dict[str, Any]:
    """Merges a saved branch into the commit `onto`, and touches no file. Returns the fields of the daemon's `Merged`.

    If `onto` is None, that is the commit on which the task began. Nothing is merged if it lacks the commit `must_have`.
    """
    try:
        git = take_pack(place, branch | {"folder": ""}, pack)
        tip = branch["tip"]
        onto = git.value("rev-parse", "--verify", onto) if onto else _first_commit(place)
        if onto is None or git.is_ancestor(tip, onto):
            return {"onto": onto, "commit": onto or tip}
        if must_have and not git.is_ancestor(must_have, onto):
            return {"onto": onto, "lacks_its_base": True}
        tree, *conflicts = git.fields(
            "merge-tree", "--write-tree", "--name-only", "--no-messages", "-z", onto, tip, allowed=(0, 1)
        )
    except CommandError as error:
        return {"failure": error.message}
    if conflicts:
        return {"onto": onto, "conflicts": list(dict.fromkeys(conflicts))[:_MOST_CONFLICTS_NAMED]}
    (commit,) = git.lines("commit-tree", "--no-gpg-sign", "-p", onto, "-p", tip, tree, stdin=[message])
    return {"onto": onto, "commit": commit}


def _first_commit(place: str) -> str | None:
    baseline = read_baseline(place)
    heads = (before.head for folder, before in baseline.repositories.items() if baseline.place_of(folder) == place)
    return next(heads, None)


def show_combination(place: str, name: str, commit: str, conflicting: str | None, message: str) -> None:
    """Checks out a commit as the branch `name`, in place of all that an earlier attempt left.

    With `conflicting`, it then begins to merge that commit, and leaves the conflicts for an agent to resolve.
    """
    git = Git(place)
    for unfinished in ("merge", "rebase"):
        git.succeeds(unfinished, "--quit")
    git.raw("checkout", "--quiet", "--force", "-B", name, commit)
    baseline = read_baseline(place)
    there_before = set()
    for folder, before in baseline.repositories.items():
        if baseline.place_of(folder) == place:
            there_before.update(before.untracked)
    for path in git.fields("ls-files", "--others", "--exclude-standard", "-z"):
        if path.rstrip("/") not in there_before:
            with suppress(IsADirectoryError):
                os.unlink(os.path.join(place, path))
    update_submodules(git)
    if conflicting:
        git.succeeds("merge", "--no-ff", "--no-commit", "--message", message, conflicting)
