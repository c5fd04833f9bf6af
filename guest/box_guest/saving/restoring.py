"""Brings a save back, in a machine that has just been made for it.

A shared folder is left as it is now. It still has the earlier work, and perhaps later work by others.
"""

import os
import subprocess
from typing import Any

from box_guest.programs import program_path
from box_guest.protocol import SHARED_FOLDER
from box_guest.protocol.failure import CommandError
from box_guest.saving import home
from box_guest.saving.baseline import Baseline, note_baseline, read_baseline
from box_guest.saving.files import STORE, Files
from box_guest.saving.git import Git
from box_guest.saving.repository import Before, Repository

SavedBranch = dict[str, Any]
"""One item of the "branches" in a save's description."""


def restore(cwd: str, label: str, description: dict[str, Any], parts: list[bytes]) -> None:
    """Takes the folder back to where the first run began, notes that as the baseline, and then brings the work back.

    `parts` are the save's parts, without its two patches. It is safe to repeat a restore with the same `label`.
    """
    root = description["root"]
    loose_files, conversation, outputs, *packs_and_indexes = parts
    os.makedirs(root, exist_ok=True)
    branches_and_packs = zip(description["branches"], packs_and_indexes[::2], strict=True)
    saved = sorted(branches_and_packs, key=lambda pair: len(pair[0]["folder"]))
    branches = [(branch, pack) for branch, pack in saved if not is_shared(os.path.join(root, branch["folder"]))]
    baseline = read_baseline(root) if os.path.exists(f"{STORE}/baseline") else None
    # If this is a repeat, some of the work may be back already, and must not be taken for the baseline.
    if baseline is None or baseline.label != label:
        for branch, pack in branches:
            if branch["was_there"] and branch["base"]:
                git = take_pack(root, branch, pack)
                if git.value("rev-parse", "--quiet", "--verify", "HEAD") != branch["base"]:
                    check_out(git, "--detach", branch["base"])
        baseline = note_baseline(os.path.realpath(root), label)
    for branch, pack in branches:
        _restore_branch(baseline, branch, take_pack(root, branch, pack))
    baseline.last.main = description["main"]
    if baseline.is_shared:
        _go_on_in_a_shared_folder(baseline, description, saved)
    else:
        Files(root).put_back(dict.fromkeys(description["deleted"]))
        unpack(loose_files, root)
    unpack(conversation, home.home_folder())
    put_back_outputs(description, outputs)
    os.makedirs(cwd, exist_ok=True)
    for branch, _ in branches:
        baseline.last.heads[branch["folder"]] = Repository(baseline.place_of(branch["folder"])).state()
    baseline.write()


def put_back_outputs(description: dict[str, Any], contents: bytes) -> None:
    """Writes a save's outputs back into the home. `contents` holds their contents, end to end."""
    start = 0
    for output in description["outputs"]:
        home.put_back_output(output["path"], output["mode"], output["time"], contents[start : start + output["size"]])
        start += output["size"]


def is_shared(place: str) -> bool:
    """Returns whether a path leads into the shared folder. A folder that was the box's own may be a link here."""
    return home.is_within(os.path.realpath(place), SHARED_FOLDER)


def _restore_branch(baseline: Baseline, branch: SavedBranch, git: Git) -> None:
    """Checks out a saved branch's tip, and brings back its other refs. The repository must have its pack already."""
    folder = branch["folder"]
    checked_out = branch["checked_out"]
    name = (checked_out or "").removeprefix("refs/heads/")
    target = ["-B", name, branch["tip"]] if name else ["--detach", branch["tip"]]
    # Only the working folder's files are in the baseline. Elsewhere, what the set-up changed is kept if it can be, so
    # the checkout is tried without force first.
    if not (os.path.isabs(folder) and git.succeeds("checkout", "--quiet", *target)):
        check_out(git, *target)
    if branch["was_there"] and branch["base"] and not os.path.isabs(folder):
        work = set(git.changes("diff-tree", branch["base"], branch["tip"]))
        _put_back_the_set_up(baseline, folder, work)
    # The update may fail for a ref that clashes with one of this machine's, as v1 does with v1/fix. The earlier save
    # still has that ref.
    updates = [f"update {ref} {oid}" for ref, oid in branch["refs"].items() if ref != checked_out]
    git.lines("update-ref", "--stdin", stdin=updates, allowed=(0, 128))
    _build_on(baseline, branch)


def _build_on(baseline: Baseline, branch: SavedBranch) -> None:
    """Records a restored branch in the baseline, so that the next save has the same base and grows from its tip."""
    before = baseline.repositories.setdefault(branch["folder"], Before())
    before.head = branch["base"]
    before.was_there = branch["was_there"]
    before.excluded = branch["needs"]
    before.known = [*before.known, *branch["needs"]]
    before.had_a_hook = branch.get("had_a_hook") or before.had_a_hook
    before.branch = branch.get("began_on")
    before.merge_base = branch.get("merge_base")
    baseline.last.tips[branch["folder"]] = [branch["tip"]]


def _go_on_in_a_shared_folder(
    baseline: Baseline, description: dict[str, Any], saved: list[tuple[SavedBranch, bytes]]
) -> None:
    """Gives each repository in the shared folder its saved commits, for a push, and notes the earlier work.

    The repositories' files, indexes and refs are not touched.
    """
    baseline.earlier_work = description["changed"]
    for branch, pack in saved:
        place = baseline.place_of(branch["folder"])
        if is_shared(place) and os.path.lexists(f"{place}/.git"):
            if not Git(place).succeeds("cat-file", "-e", branch["tip"]):
                Git(place).raw("index-pack", "--stdin", "--fix-thin", stdin=pack, allowed=(0, 128))
            baseline.last.tips[branch["folder"]] = [branch["tip"]]
            if before := baseline.repositories.get(branch["folder"]):
                before.push_url = branch.get("push_url") or before.push_url


def unpack(tar: bytes, folder: str) -> None:
    if tar:
        subprocess.run([program_path("tar"), "-xzC", folder], input=tar, check=True)


def _put_back_the_set_up(baseline: Baseline, folder: str, work: set[str]) -> None:
    """Returns a repository's files to their state in the baseline, except for the paths in `work`.

    A forced checkout also undoes what was uncommitted before the run, such as an install's change to a lock file.
    """
    files = Files(baseline.root)
    survey = files.survey(baseline.folders)
    prefix = os.path.join(folder, "")
    inner_prefixes = tuple(f"{inner}/" for inner in survey.repositories if len(inner) > len(folder))
    own_paths = (path for path in survey.paths if path.startswith(prefix) and not path.startswith(inner_prefixes))
    paths = [path for path in own_paths if os.path.relpath(path, folder or ".") not in work]
    before = files.git.entries_in(baseline.tree, paths)
    files.put_back({path: before.get(path) for path in paths})


def take_pack(root: str, branch: SavedBranch, pack: bytes) -> Git:
    """Adds a saved pack to its repository, and returns a `Git` for that repository.

    The repository is created if it is missing, and any missing commit that the pack needs is fetched from origin.
    """
    folder = os.path.join(root, branch["folder"]).rstrip("/")
    os.makedirs(folder, exist_ok=True)
    git = Git(folder)
    if not os.path.lexists(f"{folder}/.git"):
        object_format = "sha1" if len(branch["tip"]) == 40 else "sha256"
        git.raw("init", "--quiet", f"--object-format={object_format}")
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


def check_out(git: Git, *target: str) -> None:
    git.raw("checkout", "--quiet", "--force", *target)
    update_submodules(git)


def update_submodules(git: Git) -> None:
    if os.path.exists(f"{git.folder}/.gitmodules"):
        # This fails for a submodule that is at a commit of the run's own. Such a submodule gets its pack next.
        git.succeeds("submodule", "update", "--init", "--recursive")
