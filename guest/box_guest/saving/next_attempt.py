"""Readies a folder for more work: in a box that was kept, or in one that is rebuilt from a save."""

import os
import subprocess
from typing import Any

from box_guest.commands.failure import CommandError
from box_guest.programs import own
from box_guest.saving.baseline import Baseline, note_baseline, read_baseline
from box_guest.saving.files import STORE, Files
from box_guest.saving.git import Git
from box_guest.saving.repository import Before, Repository
from box_guest.saving.save import Save


def changed_since_the_save(baseline: Baseline, *, by_the_check: bool) -> list[str]:
    """Returns those that git does not ignore. With `by_the_check`, all are noted as no part of the work."""
    files, saved = Files(baseline.root), baseline.last.signatures
    now = {path: files.signature(path) for path in files.survey(baseline.folders).paths | saved.keys()}
    changed = {path for path, signature in now.items() if signature != saved.get(path, ())}
    baseline.last.built = {path: now[path] for path in changed if by_the_check}
    states = {folder: it.state() for folder, it in _saved_repositories(baseline).items() if by_the_check}
    heads = baseline.last.heads
    baseline.last.staged_by_the_check = {
        key: it for key, it in states.items() if it != heads[key] and it[0] == heads[key][0]
    }
    baseline.write()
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
    places = {folder: os.path.join(baseline.root, folder).rstrip("/") for folder in baseline.last.heads}
    return {folder: Repository(place) for folder, place in places.items() if os.path.lexists(f"{place}/.git")}


def adopt_last_commit(baseline: Baseline, folder: str, branch: str | None = None) -> Repository:
    """Moves HEAD onto the commit that the save made, so that the next save's branch grows from this one's.

    With `branch`, that is checked out first. Nothing is done where the repository has changed since the save.
    """
    repository, tip = Repository(os.path.join(baseline.root, folder).rstrip("/")), baseline.last.tips[folder][-1]
    if baseline.last.heads.get(folder) == repository.state():
        repository.git.raw("update-ref", "-m", "hopd: the saved branch", branch or "HEAD", tip)
        if branch:
            repository.git.raw("symbolic-ref", "HEAD", branch)
        repository.git.raw("reset", "--quiet")
    return repository


def restore(cwd: str, label: str, description: dict[str, Any], parts: list[bytes]) -> None:
    """Takes the folder back to where the first run began, notes that as the baseline, and then brings the work back."""
    root, (loose, conversation, *packs) = description["root"], parts
    os.makedirs(root, exist_ok=True)
    branches = sorted(zip(description["branches"], packs, strict=True), key=lambda it: len(it[0]["folder"]))
    baseline = read_baseline(root) if os.path.exists(f"{STORE}/baseline") else None
    # If this is a repeat, some of the work may be back already, and must not be taken for the baseline.
    if baseline is None or baseline.label != label:
        for branch, pack in branches:
            if branch["was_there"] and branch["base"]:
                git = _take_pack(root, branch, pack)
                if git.value("rev-parse", "--quiet", "--verify", "HEAD") != branch["base"]:
                    _check_out(git, "--detach", branch["base"])
        baseline = note_baseline(root, label)
    for branch, pack in branches:
        git = _take_pack(root, branch, pack)
        name = (branch["checked_out"] or "").removeprefix("refs/heads/")
        _check_out(git, *(["-B", name] if name else ["--detach"]), branch["tip"])
        if branch["was_there"] and branch["base"]:
            _put_back_the_set_up(
                baseline, branch["folder"], set(git.changes("diff-tree", branch["base"], branch["tip"]))
            )
        for ref, oid in branch["refs"].items():
            if ref.startswith("refs/tags/"):
                git.raw("update-ref", ref, oid)
        before = baseline.repositories.setdefault(branch["folder"], Before())
        before.head, before.was_there = branch["base"], branch["was_there"]
        before.excluded, before.known = branch["needs"], [*before.known, *branch["needs"]]
        baseline.last.tips[branch["folder"]] = [branch["tip"]]
    Files(root).put_back(dict.fromkeys(description["deleted"]))
    for folder, packed in ((root, loose), (os.path.expanduser("~"), conversation)):
        if packed:
            subprocess.run([own("tar"), "-xzC", folder], input=packed, check=True)
    os.makedirs(cwd, exist_ok=True)
    baseline.write()


def _put_back_the_set_up(baseline: Baseline, folder: str, work: set[str]) -> None:
    """The checkout has also undone what was uncommitted before the run, such as an install's change to a lock file."""
    found = (files := Files(baseline.root)).survey(baseline.folders)
    inner = tuple(f"{it}/" for it in found.repositories if len(it) > len(folder))
    own = (path for path in found.paths if path.startswith(os.path.join(folder, "")) and not path.startswith(inner))
    paths = [path for path in own if os.path.relpath(path, folder or ".") not in work]
    before = files.git.entries_in(baseline.tree, paths)
    files.put_back({path: before.get(path) for path in paths})


def _take_pack(root: str, branch: dict[str, Any], pack: bytes) -> Git:
    os.makedirs(folder := os.path.join(root, branch["folder"]).rstrip("/"), exist_ok=True)
    git = Git(folder)
    if not os.path.lexists(f"{folder}/.git"):
        git.raw("init", "--quiet", f"--object-format={'sha1' if len(branch['tip']) == 40 else 'sha256'}")
        if branch["origin"]:
            git.raw("remote", "add", "--", "origin", branch["origin"])
    for commit in branch["needs"]:
        for fetch in (("origin",), ("origin", commit)):
            if not git.succeeds("cat-file", "-e", commit):
                git.succeeds("fetch", "--quiet", *fetch)
        if not git.succeeds("cat-file", "-e", commit):
            raise CommandError(f"{folder} lacks the commit {commit[:12]}, which the work builds on", "", 1)
    git.raw("index-pack", "--stdin", "--fix-thin", stdin=pack)
    return git


def _check_out(git: Git, *what: str) -> None:
    git.raw("checkout", "--quiet", "--force", *what)
    if os.path.exists(f"{git.folder}/.gitmodules"):
        # One that is at a commit of the run's own fails here, and gets its pack next.
        git.succeeds("submodule", "update", "--init", "--recursive")
