"""Readies a box that was kept for more work. Nothing in a shared folder is undone, since others write there too."""

import os

from box_guest.saving.baseline import Baseline
from box_guest.saving.files import Files
from box_guest.saving.home import list_home
from box_guest.saving.repository import Repository
from box_guest.saving.save import Save


def changed_since_the_save(baseline: Baseline, *, by_the_check: bool) -> list[str]:
    """Returns those that git does not ignore. With `by_the_check`, all are noted as no part of the work."""
    files, saved = Files(baseline.root), baseline.last.signatures
    paths = set() if baseline.is_shared else files.survey(baseline.folders).paths | saved.keys()
    now = {path: files.signature(path) for path in paths}
    changed = {path for path, signature in now.items() if signature != saved.get(path, ())}
    baseline.last.built = {path: now[path] for path in changed if by_the_check}
    states = {folder: it.state() for folder, it in _saved_repositories(baseline).items() if by_the_check}
    heads = baseline.last.heads
    baseline.last.staged_by_the_check = {
        key: it for key, it in states.items() if it != heads[key] and it[0] == heads[key][0]
    }
    at_the_save, at_home = baseline.home.files | baseline.last.home, list_home(baseline.root)
    changed_at_home = {path for path, signature in at_home.files.items() if signature != at_the_save.get(path)}
    if by_the_check:
        # These are not undone, but taken to have been there before. What the run had made stays its own.
        baseline.home.files |= {path: at_home.files[path] for path in changed_at_home - baseline.last.home.keys()}
    baseline.write()
    changed |= changed_at_home
    return [] if by_the_check else sorted(changed - Save(baseline).ignored(changed))


def undo_the_check(baseline: Baseline) -> None:
    """What anyone has touched since the check stays."""
    files = Files(baseline.root)
    paths = [path for path, signature in baseline.last.built.items() if files.signature(path) == signature]
    saved = files.git.entries_in(baseline.last.tree, paths)
    files.put_back({path: saved.get(path) for path in paths})
    for folder, repository in _saved_repositories(baseline).items():
        if baseline.last.staged_by_the_check.get(folder) == repository.state():
            repository.git.raw("reset", "--quiet")
            baseline.last.heads[folder] = Repository(repository.folder).state()


def _saved_repositories(baseline: Baseline) -> dict[str, Repository]:
    """Those whose branches hold all their work, but for any in a shared folder."""
    places = {folder: baseline.place_of(folder) for folder in baseline.last.heads}
    own = {folder: place for folder, place in places.items() if os.path.isabs(folder) or not baseline.is_shared}
    return {folder: Repository(place) for folder, place in own.items() if os.path.lexists(f"{place}/.git")}


def adopt_last_commits(baseline: Baseline) -> None:
    for folder in _saved_repositories(baseline):
        adopt_last_commit(baseline, folder)


def adopt_last_commit(baseline: Baseline, folder: str, branch: str | None = None) -> Repository:
    """Moves HEAD onto the commit that the save made, so that the next save's branch grows from this one's.

    With `branch`, that is checked out first. Nothing is done where the repository has changed since the save.
    """
    repository, tip = Repository(baseline.place_of(folder)), baseline.last.tips[folder][-1]
    if baseline.last.heads.get(folder) == repository.state():
        repository.git.raw("update-ref", "-m", "hopd: the saved branch", branch or "HEAD", tip)
        if branch:
            repository.git.raw("symbolic-ref", "HEAD", branch)
        repository.git.raw("reset", "--quiet")
    return repository
