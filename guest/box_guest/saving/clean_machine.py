"""Gives a saved branch to a machine that the run never touched. Only git objects are taken from a saved repository."""

import os
import re
import subprocess
from typing import Any

from box_guest.programs import as_root, program_path
from box_guest.protocol import SHARED_FOLDER
from box_guest.protocol.failure import CommandError
from box_guest.saving.baseline import root_of
from box_guest.saving.disposable import CACHES
from box_guest.saving.files import Files
from box_guest.saving.git import GITLINK, Git
from box_guest.saving.home import home_folder
from box_guest.saving.restoring import SavedBranch, take_pack, update_submodules

_REMOVED = "/var/tmp/hopd-removed"
"""A file that lists the untracked paths which `check_out` found as it cleaned the folder. Each ends with a NUL."""
_SCRATCH_DRIVE = "/dev/shm/hopd-wrk"


def check_out(
    cwd: str, description: dict[str, Any], parts: list[bytes], name: str, *, at_the_base: bool, keeps_files: bool
) -> None:
    """Checks out the saved work on the branch `name`, or with `at_the_base`, the commit that the work builds on.

    `parts` are the save's parts, without its patches. With `keeps_files`, files that no commit has stay as they are.
    """
    with open(_REMOVED, "w"):
        pass
    root = description["root"]
    loose_files, _conversation, _outputs, *packs_and_indexes = parts
    # The save comes from a machine that the run did touch, so it is not allowed to turn a repository into loose files.
    own_root = root_of(cwd)
    if os.path.lexists(f"{own_root}/.git") and (root != own_root or description["main"] != ""):
        raise CommandError(f"the run did not leave {own_root} a repository", "", 1)
    saved = _in_the_folder(description, packs_and_indexes)
    checked_out: dict[str, Git] = {}
    for folder, (branch, pack) in saved.items():
        enclosing = [outer for outer in checked_out if not outer or folder.startswith(f"{outer}/")]
        if not enclosing:
            commit = _base_of(branch) if at_the_base else branch["tip"]
            if commit:
                checked_out[folder] = take_pack(root, branch, pack)
                had_commits = branch["was_there"] and branch["base"]
                _switch(checked_out[folder], name, commit, keeps_files=keeps_files or not had_commits)
        else:
            parent = max(enclosing, key=len)
            commit = _submodule_commit(checked_out[parent], os.path.relpath(folder, parent or "."))
            if commit:
                checked_out[folder] = take_pack(root, branch, pack)
                checked_out[folder].raw("checkout", "--quiet", "--force", "--detach", commit)
    if "" not in saved and not at_the_base:
        _add_loose_files(description, loose_files)
    os.makedirs(cwd, exist_ok=True)


def _in_the_folder(description: dict[str, Any], packs_and_indexes: list[bytes]) -> dict[str, tuple[SavedBranch, bytes]]:
    """Returns the branch and pack of each saved repository in the working folder, outermost first.

    The other repositories of the home are left as they were, since the result names one commit.
    """
    branches_and_packs = zip(description["branches"], packs_and_indexes[::2], strict=True)
    saved = sorted(branches_and_packs, key=lambda pair: pair[0]["folder"])
    return {branch["folder"]: (branch, pack) for branch, pack in saved if not os.path.isabs(branch["folder"])}


def _submodule_commit(git: Git, path: str) -> str | None:
    """Returns the commit that HEAD has for the submodule at `path`, or None if no submodule is there.

    An inner repository that is not a submodule is in HEAD as plain files, or not at all.
    """
    mode, commit = git.entries_in("HEAD", [path]).get(path, ("", ""))
    return commit if mode == GITLINK else None


def _base_of(branch: SavedBranch) -> str | None:
    base: str | None = branch.get("merge_base") or branch["base"]
    return base


def _switch(git: Git, name: str, commit: str, *, keeps_files: bool) -> None:
    """Checks out the commit as the branch `name`. Unless `keeps_files` is set, also removes the untracked files."""
    if not (keeps_files and git.succeeds("checkout", "--quiet", "-B", name, commit)):
        git.raw("checkout", "--quiet", "--force", "-B", name, commit)
    update_submodules(git)
    if not keeps_files and git.folder != home_folder():
        # What has been installed stays, even in a repository that has forgotten to ignore it.
        untracked = git.fields("ls-files", "--others", "--exclude-standard", "-z")
        virtualenvs = [os.path.dirname(path) for path in untracked if path.endswith("/pyvenv.cfg")]
        kept = [*CACHES, *map(_ignore_pattern_for, virtualenvs)]
        git.raw("clean", "-fdq", *(f"--exclude={pattern}" for pattern in kept))
        with open(_REMOVED, "a", errors="surrogateescape") as file:
            file.writelines(f"{git.folder}/{path}\0" for path in untracked)


def _ignore_pattern_for(path: str) -> str:
    """Returns the gitignore pattern that matches only this path."""
    return "/" + re.sub(r"[\\*?\[ ]", r"\\\g<0>", path)


def missing_files() -> list[str]:
    """Returns the files that `check_out` removed, and no set-up has made again. A check may fail for lack of them."""
    with open(_REMOVED, errors="surrogateescape") as file:
        return [path for path in file.read().split("\0") if path and not os.path.lexists(path)]


def _add_loose_files(description: dict[str, Any], tar: bytes) -> None:
    """Applies the work that is in no repository. Files that a repository below the root ignores are left out."""
    root = description["root"]
    repositories = description.get("repositories", [])
    os.makedirs(root, exist_ok=True)
    inside = tuple(f"{folder}/" for folder in repositories)
    Files(root).delete(path for path in description["deleted"] if not path.startswith(inside))
    if tar:
        excludes = ["--anchored", "--no-wildcards", *(f"--exclude={folder}" for folder in repositories)]
        subprocess.run([program_path("tar"), "-xzC", root, *excludes], input=tar, check=True)


def return_to(place: str, name: str, commit: str, base: str | None) -> None:
    """Brings the repository back to the commit after the set-up has run.

    The set-up may have moved HEAD, as `git pull` does, or written over a file of the work.
    """
    git = Git(place)
    if git.value("rev-parse", "--quiet", "--verify", "HEAD") != commit:
        git.raw("checkout", "--quiet", "--force", "-B", name, commit)
        update_submodules(git)
        return
    changes = git.changes("diff-tree", base or git.lines("mktree")[0], commit)
    work = {path for path, (_, new) in changes.items() if new}
    overwritten = [path for path in git.fields("diff-index", "--name-only", "-z", commit) if path in work]
    if overwritten:
        restore = ("--literal-pathspecs", "checkout", commit, "--pathspec-from-file=-", "--pathspec-file-nul")
        git.fields(*restore, stdin=overwritten)


def keep_writes_off_the_shared_folder() -> None:
    """Mounts an overlay on /wrk. This machine can still read /wrk, but what it writes there is discarded with it."""
    if os.path.exists(_SCRATCH_DRIVE):
        return
    for folder in ("upper", "work"):
        os.makedirs(f"{_SCRATCH_DRIVE}/{folder}")
    layers = f"lowerdir={SHARED_FOLDER},upperdir={_SCRATCH_DRIVE}/upper,workdir={_SCRATCH_DRIVE}/work"
    done = subprocess.run(
        [*as_root(program_path("mount")), "-t", "overlay", "-o", layers, "overlay", SHARED_FOLDER], capture_output=True
    )
    if done.returncode:
        raise CommandError(done.stderr.decode(errors="replace").partition("\n")[0], "", 1)
