"""Reads a task's branch on origin, where other people may have added commits or taken some off."""

import os

from box_guest.protocol.failure import CommandError
from box_guest.saving.git import Git

_GIVES_UP_WHEN_STALLED = ("-c", "http.lowSpeedLimit=1", "-c", "http.lowSpeedTime=60")
_NO_SUCH_REF = 2
"""The exit status of `git ls-remote --exit-code` when nothing matches."""


def git_for_fetching(place: str) -> Git:
    """Returns a `Git` that never waits for a person, or for ever."""
    ssh = os.environ.get("GIT_SSH_COMMAND", "ssh -o BatchMode=yes -o StrictHostKeyChecking=accept-new")
    return Git(place, *_GIVES_UP_WHEN_STALLED, env={"GIT_SSH_COMMAND": ssh})


def last_fetched(git: Git, name: str) -> str | None:
    return git.value("rev-parse", "--quiet", "--verify", f"refs/remotes/origin/{name}")


def fetch(git: Git, name: str) -> str | None:
    """Returns the branch's tip, or None if it has been deleted. Raises CommandError if origin cannot be read."""
    try:
        git.raw("fetch", "--quiet", "origin", f"+refs/heads/{name}:refs/remotes/origin/{name}")
    except CommandError:
        if git.raw("ls-remote", "--exit-code", "origin", f"refs/heads/{name}", allowed=(0, _NO_SUCH_REF)):
            raise
        return None
    return last_fetched(git, name)


def taken_off(git: Git, earlier_tips: list[str | None], their_tip: str, own_tip: str) -> str | None:
    """Returns the newest of the branch's earlier tips that the work still has, and that origin no longer has.

    Someone has then rewritten the branch, perhaps to remove a password. The work must not bring that commit back.
    """
    newest = None
    for commit in filter(None, earlier_tips):
        is_gone = git.is_ancestor(commit, own_tip) and not git.is_ancestor(commit, their_tip)
        if is_gone and (newest is None or git.is_ancestor(newest, commit)):
            newest = commit
    return newest
