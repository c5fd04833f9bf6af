"""Finds the commit that a branch's work builds on. That moves when the run merges a newer main, or rebases onto it."""

import os
import re
from collections.abc import Iterator

from box_guest.saving.git import Git
from box_guest.saving.repository import Before, Repository


def merge_base(repository: Repository, before: Before) -> str | None:
    """Returns the commit that the run began on, or a commit of the mainline that HEAD has since come to build on."""
    git = repository.git
    base = before.head
    head = repository.head
    if not (base and head) or base == head:
        return base

    for tip in dict.fromkeys(tip for tip in _tips_of_the_mainline(repository, before) if tip != before.head):
        shared = next(iter(git.lines("merge-base", head, tip, allowed=(0, 1, 128))), None)
        if not shared or git.is_ancestor(shared, base):
            continue
        # Move to the shared commit if it is newer than the base, or if the base is no longer in HEAD's history.
        if git.is_ancestor(base, shared) or not git.is_ancestor(base, head) or _has_absorbed(git, shared, base):
            base = shared
    return base


def _has_absorbed(git: Git, mainline: str, commit: str) -> bool:
    """Returns whether the mainline has all of a commit's changes under other commits, as after a squash."""
    merged = git.lines("merge-tree", "--write-tree", "--no-messages", mainline, commit, allowed=(0, 1, 128, 129))
    return merged == [git.value("rev-parse", f"{mainline}^{{tree}}")]


def _tips_of_the_mainline(repository: Repository, before: Before) -> Iterator[str]:
    """Yields the known tips of the branch that the run began on, and of the default branch.

    Only tips from before the run and fetched tips count, so that nothing which the run committed is among them.
    """
    names = {"main", "master", "HEAD", (before.branch or "").removeprefix("refs/heads/")}
    local_tips = [before.refs.get(f"refs/heads/{name}") for name in sorted(names)]
    yield from filter(None, [before.merge_base, *local_tips])
    for ref, oid in repository.refs.items():
        if not (ref.startswith("refs/remotes/") and ref.split("/", 3)[-1] in names):
            continue
        if before.refs.get(ref) == oid:
            yield oid
            continue
        target = repository.git.value("symbolic-ref", "--quiet", ref) or ref
        fetched_tips = [new for _, new, message in repository.log_of(target) if message.startswith(("fetch", "pull"))]
        if fetched_tips:
            yield fetched_tips[-1]
    fetch_head = f"{repository.git_dir}/FETCH_HEAD"
    if os.path.exists(fetch_head):
        with open(fetch_head, errors="surrogateescape") as file:
            fetched = re.findall(r"(?m)^(\w+)\t.*\tbranch '(.*)' of (?!\.$)", file.read())
        yield from (oid for oid, name in fetched if name in names)
