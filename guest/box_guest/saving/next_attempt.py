"""Readies a box that was kept for more work. Nothing in a shared folder is undone, since others write there too."""

import os

from box_guest.saving.baseline import Baseline
from box_guest.saving.files import Files
from box_guest.saving.home import list_home
from box_guest.saving.repository import Repository
from box_guest.saving.save import Save


def changed_since_the_save(baseline: Baseline, *, by_the_check: bool) -> list[str]:
    """Returns the paths that have changed since the last save, and that git does not ignore.

    With `by_the_check`, every change is instead recorded as the check's and not part of the work, and none is returned.
    """
    files = Files(baseline.root)
    saved = baseline.last.signatures
    paths = set() if baseline.is_shared else files.survey(baseline.folders).paths | saved.keys()
    signatures = {path: files.signature(path) for path in paths}
    changed = {path for path, signature in signatures.items() if path not in saved or signature != saved[path]}
    baseline.last.built = {path: signatures[path] for path in changed} if by_the_check else {}

    repositories = _saved_repositories(baseline)
    baseline.last.staged_by_the_check = {}
    if by_the_check:
        for folder, repository in repositories.items():
            state = repository.state()
            saved_state = baseline.last.heads[folder]
            has_the_same_head = state[0] == saved_state[0]
            if has_the_same_head and state != saved_state:
                baseline.last.staged_by_the_check[folder] = state

    home_at_the_save = baseline.home.files | baseline.last.home
    home_now = list_home(baseline.root).files
    changed_at_home = {path for path, signature in home_now.items() if signature != home_at_the_save.get(path)}
    if by_the_check:
        # The check's changes elsewhere in the home are not undone, but taken to have been there before the run. A file
        # that the run had made or changed still counts as the run's.
        baseline.home.files |= {path: home_now[path] for path in changed_at_home - baseline.last.home.keys()}
    baseline.write()
    if by_the_check:
        return []
    changed |= changed_at_home
    return sorted(changed - Save(baseline).ignored(changed))


def undo_the_check(baseline: Baseline) -> None:
    """Undoes the check's changes to files and indexes. Whatever anyone has touched since the check stays."""
    files = Files(baseline.root)
    paths = [path for path, signature in baseline.last.built.items() if files.signature(path) == signature]
    saved = files.git.entries_in(baseline.last.tree, paths)
    files.put_back({path: saved.get(path) for path in paths})
    for folder, repository in _saved_repositories(baseline).items():
        if baseline.last.staged_by_the_check.get(folder) == repository.state():
            repository.git.raw("reset", "--quiet")
            baseline.last.heads[folder] = Repository(repository.folder).state()


def _saved_repositories(baseline: Baseline) -> dict[str, Repository]:
    """Opens the repositories whose saved branches hold all their work, except for any in a shared folder."""
    repositories = {}
    for folder in baseline.last.heads:
        place = baseline.place_of(folder)
        is_shared = baseline.is_shared and not os.path.isabs(folder)
        if not is_shared and os.path.lexists(f"{place}/.git"):
            repositories[folder] = Repository(place)
    return repositories


def adopt_last_commits(baseline: Baseline) -> None:
    for folder in _saved_repositories(baseline):
        adopt_last_commit(baseline, folder)


def adopt_last_commit(baseline: Baseline, folder: str, branch: str | None = None) -> Repository:
    """Moves HEAD onto the commit that the save made, so that the next save's branch grows from this one's.

    With `branch`, that branch is moved there and checked out. Nothing is done if the repository has changed since the
    save.
    """
    repository = Repository(baseline.place_of(folder))
    tip = baseline.last.tips[folder][-1]
    if baseline.last.heads.get(folder) == repository.state():
        repository.git.raw("update-ref", "-m", "hopd: the saved branch", branch or "HEAD", tip)
        if branch:
            repository.git.raw("symbolic-ref", "HEAD", branch)
        repository.git.raw("reset", "--quiet")
    return repository
