"""Finds the commit that a branch's work builds on. That moves when the run merges a newer main, or rebases onto it."""

import os
import re
from collections.abc import Iterator

from box_guest.saving.repository import Before, Repository


def merge_base(repository: Repository, before: Before) -> str | None:
    git, base, head = repository.git, before.head, repository.head
    if not (base and head) or base == head:
        return base

    def leads_to(older: str, newer: str) -> bool:
        return git.succeeds("merge-base", "--is-ancestor", older, newer)

    for tip in dict.fromkeys(tip for tip in _tips_of_the_mainline(repository, before) if tip != before.head):
        shared = next(iter(git.lines("merge-base", head, tip, allowed=(0, 1, 128))), None)
        if shared and not leads_to(shared, base) and (leads_to(base, shared) or not leads_to(base, head)):
            base = shared
    return base


def _tips_of_the_mainline(repository: Repository, before: Before) -> Iterator[str]:
    """Those of the branch that the run began on and of the default branch. Nothing that the run committed counts."""
    names = {"main", "master", "HEAD", (before.branch or "").removeprefix("refs/heads/")}
    yield from filter(None, [before.merge_base, *(before.refs.get(f"refs/heads/{name}") for name in sorted(names))])
    for ref, oid in repository.refs.items():
        if not (ref.startswith("refs/remotes/") and ref.split("/", 3)[-1] in names):
            continue
        if before.refs.get(ref) == oid:
            yield oid
        else:
            target = repository.git.value("symbolic-ref", "--quiet", ref) or ref
            yield from [new for _, new, why in repository.log_of(target) if why.startswith(("fetch", "pull"))][-1:]
    if os.path.exists(path := f"{repository.git_dir}/FETCH_HEAD"):
        with open(path, errors="surrogateescape") as file:
            fetched = re.findall(r"(?m)^(\w+)\t.*\tbranch '(.*)' of (?!\.$)", file.read())
        yield from (oid for oid, name in fetched if name in names)
