"""Brings other work into a task's repository: another task's saved branch, or what someone has pushed to its own."""

import os
from contextlib import suppress
from typing import Any

from box_guest.protocol.failure import CommandError
from box_guest.saving.baseline import read_baseline, root_of
from box_guest.saving.git import Git
from box_guest.saving.restoring import SavedBranch, take_pack, update_submodules

_GIVES_UP_WHEN_STALLED = ("-c", "http.lowSpeedLimit=1", "-c", "http.lowSpeedTime=60")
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


def catch_up(place: str, name: str, own_tips: list[str], pushed: str | None) -> dict[str, Any]:
    """Takes in what others have pushed to origin's branch `name`. Returns the fields of the daemon's `CatchUp`.

    A branch that has been deleted, or cannot be fetched, has nothing to take in.
    """
    git = Git(place, *_GIVES_UP_WHEN_STALLED, env={"GIT_SSH_COMMAND": _ssh_command()})
    tracking_ref = f"refs/remotes/origin/{name}"
    git.succeeds("fetch", "--quiet", "--prune", "origin")
    if not git.succeeds("fetch", "--quiet", "origin", f"+refs/heads/{name}:{tracking_ref}"):
        return {}
    theirs = git.value("rev-parse", "--verify", tracking_ref) or ""
    if theirs in own_tips:
        return {}
    head = git.value("rev-parse", "--verify", "HEAD")
    if git.is_ancestor(theirs, "HEAD"):
        return {"commit": theirs, "is_merged": True}
    if head == pushed:
        # All of the task's work has been pushed, so their commit replaces it, even if they have rewritten the branch.
        is_merged = git.succeeds("reset", "--quiet", "--keep", theirs)
    else:
        is_merged = not _is_merging(git) and _merge_or_undo(git, theirs, f"Merge what was pushed to {name}")
    if is_merged:
        update_submodules(git)
    return {"commit": theirs, "is_merged": is_merged}


def _ssh_command() -> str:
    return os.environ.get("GIT_SSH_COMMAND", "ssh -o BatchMode=yes -o StrictHostKeyChecking=accept-new")


def _is_merging(git: Git) -> bool:
    return git.succeeds("rev-parse", "--quiet", "--verify", "MERGE_HEAD")


def _merge_or_undo(git: Git, commit: str, message: str) -> bool:
    if git.succeeds("merge", "--quiet", "--ff", "--no-gpg-sign", "--message", message, commit):
        return True
    git.succeeds("merge", "--abort")
    return False


def merge_commits(place: str, onto: str | None, message: str, branch: SavedBranch, pack: bytes) -> dict[str, Any]:
    """Merges a saved branch into the commit `onto`, and touches no file. Returns the fields of the daemon's `Merged`.

    If `onto` is None, that is the commit on which the task began.
    """
    try:
        git = take_pack(place, branch | {"folder": ""}, pack)
        tip = branch["tip"]
        onto = onto or _first_commit(place)
        if onto is None or git.is_ancestor(tip, onto):
            return {"onto": onto, "commit": onto or tip}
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
