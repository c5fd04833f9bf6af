"""Brings a save back, in a machine that has just been made for it.

A shared folder is left as it is now. It still has the earlier work, and perhaps later work by others.
"""

import os
import subprocess
from typing import Any

from box_guest.programs import own
from box_guest.protocol import SHARED_FOLDER
from box_guest.protocol.failure import CommandError
from box_guest.saving import home
from box_guest.saving.baseline import Baseline, note_baseline, read_baseline
from box_guest.saving.files import STORE, Files
from box_guest.saving.git import Git
from box_guest.saving.repository import Before, Repository

SavedBranch = dict[str, Any]


def restore(cwd: str, label: str, description: dict[str, Any], parts: list[bytes]) -> None:
    """Takes the folder back to where the first run began, notes that as the baseline, and then brings the work back.

    `parts` are those of the save, without its two patches.
    """
    root, (loose, conversation, outputs, *packs_and_indexes) = description["root"], parts
    os.makedirs(root, exist_ok=True)
    saved = sorted(
        zip(description["branches"], packs_and_indexes[::2], strict=True), key=lambda it: len(it[0]["folder"])
    )
    branches = [(branch, pack) for branch, pack in saved if not _is_shared(os.path.join(root, branch["folder"]))]
    baseline = read_baseline(root) if os.path.exists(f"{STORE}/baseline") else None
    # If this is a repeat, some of the work may be back already, and must not be taken for the baseline.
    if baseline is None or baseline.label != label:
        for branch, pack in branches:
            if branch["was_there"] and branch["base"]:
                git = take_pack(root, branch, pack)
                if git.value("rev-parse", "--quiet", "--verify", "HEAD") != branch["base"]:
                    _check_out(git, "--detach", branch["base"])
        baseline = note_baseline(os.path.realpath(root), label)
    for branch, pack in branches:
        _restore_branch(baseline, branch, take_pack(root, branch, pack))
    baseline.last.main = description["main"]
    if baseline.is_shared:
        _go_on_in_a_shared_folder(baseline, description, saved)
    else:
        Files(root).put_back(dict.fromkeys(description["deleted"]))
        _unpack(loose, root)
    _unpack(conversation, home.home_folder())
    put_back_outputs(description, outputs)
    os.makedirs(cwd, exist_ok=True)
    for branch, _ in branches:
        baseline.last.heads[branch["folder"]] = Repository(baseline.place_of(branch["folder"])).state()
    baseline.write()


def put_back_outputs(description: dict[str, Any], contents: bytes) -> None:
    start = 0
    for output in description["outputs"]:
        home.put_back_output(output["path"], output["mode"], output["time"], contents[start : start + output["size"]])
        start += output["size"]


def _is_shared(place: str) -> bool:
    """A folder that was the box's own may be a link to a shared one in this machine."""
    return home.is_within(os.path.realpath(place), SHARED_FOLDER)


def _restore_branch(baseline: Baseline, branch: SavedBranch, git: Git) -> None:
    folder, checked_out = branch["folder"], branch["checked_out"]
    name = (checked_out or "").removeprefix("refs/heads/")
    target = (*(["-B", name] if name else ["--detach"]), branch["tip"])
    # Only the working folder's files are in the baseline. Elsewhere, what the set-up changed is kept if it can be.
    if not (os.path.isabs(folder) and git.succeeds("checkout", "--quiet", *target)):
        _check_out(git, *target)
    if branch["was_there"] and branch["base"] and not os.path.isabs(folder):
        _put_back_the_set_up(baseline, folder, set(git.changes("diff-tree", branch["base"], branch["tip"])))
    # A ref that clashes with one of this machine, as v1 does with v1/fix, is still in the earlier save.
    updates = [f"update {ref} {oid}" for ref, oid in branch["refs"].items() if ref != checked_out]
    git.lines("update-ref", "--stdin", stdin=updates, allowed=(0, 128))
    _build_on(baseline, branch)


def _build_on(baseline: Baseline, branch: SavedBranch) -> None:
    before = baseline.repositories.setdefault(branch["folder"], Before())
    before.head, before.was_there = branch["base"], branch["was_there"]
    before.excluded, before.known = branch["needs"], [*before.known, *branch["needs"]]
    before.had_a_hook = branch.get("had_a_hook") or before.had_a_hook
    before.branch, before.merge_base = branch.get("began_on"), branch.get("merge_base")
    baseline.last.tips[branch["folder"]] = [branch["tip"]]


def _go_on_in_a_shared_folder(
    baseline: Baseline, description: dict[str, Any], saved: list[tuple[SavedBranch, bytes]]
) -> None:
    """A repository there is given the saved commits, for a push. Its files, its index and its refs are not touched."""
    baseline.earlier_work = description["changed"]
    for branch, pack in saved:
        place = baseline.place_of(branch["folder"])
        if _is_shared(place) and os.path.lexists(f"{place}/.git"):
            if not Git(place).succeeds("cat-file", "-e", branch["tip"]):
                Git(place).raw("index-pack", "--stdin", "--fix-thin", stdin=pack, allowed=(0, 128))
            baseline.last.tips[branch["folder"]] = [branch["tip"]]
            if before := baseline.repositories.get(branch["folder"]):
                before.push_url = branch.get("push_url") or before.push_url


def _unpack(tar: bytes, folder: str) -> None:
    if tar:
        subprocess.run([own("tar"), "-xzC", folder], input=tar, check=True)


def _put_back_the_set_up(baseline: Baseline, folder: str, work: set[str]) -> None:
    """The checkout has also undone what was uncommitted before the run, such as an install's change to a lock file."""
    found = (files := Files(baseline.root)).survey(baseline.folders)
    inner = tuple(f"{it}/" for it in found.repositories if len(it) > len(folder))
    own = (path for path in found.paths if path.startswith(os.path.join(folder, "")) and not path.startswith(inner))
    paths = [path for path in own if os.path.relpath(path, folder or ".") not in work]
    before = files.git.entries_in(baseline.tree, paths)
    files.put_back({path: before.get(path) for path in paths})


def take_pack(root: str, branch: SavedBranch, pack: bytes) -> Git:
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
    update_submodules(git)


def update_submodules(git: Git) -> None:
    if os.path.exists(f"{git.folder}/.gitmodules"):
        # One that is at a commit of the run's own fails here, and gets its pack next.
        git.succeeds("submodule", "update", "--init", "--recursive")
