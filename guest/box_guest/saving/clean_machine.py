"""Gives a saved branch to a machine that the run never touched. Of a repository it takes only git objects."""

import os
import re
import subprocess
from typing import Any

from box_guest.programs import as_root, own
from box_guest.protocol import SHARED_FOLDER
from box_guest.protocol.failure import CommandError
from box_guest.saving.baseline import root_of
from box_guest.saving.disposable import CACHES
from box_guest.saving.files import Files
from box_guest.saving.git import GITLINK, Git
from box_guest.saving.home import home_folder
from box_guest.saving.restoring import SavedBranch, take_pack, update_submodules

_REMOVED = "/var/tmp/hopd-removed"
_SCRATCH_DRIVE = "/dev/shm/hopd-wrk"


def check_out(
    cwd: str, description: dict[str, Any], parts: list[bytes], name: str, *, at_the_base: bool, keeps_files: bool
) -> None:
    """`parts` are those of the save, without its patches. With `keeps_files`, what no commit has stays as it is."""
    with open(_REMOVED, "w"):
        pass
    root, (loose, _conversation, _outputs, *packs_and_indexes) = description["root"], parts
    # The save is the word of a machine that the run did touch, so it cannot turn a repository into loose files.
    own_root = root_of(cwd)
    if os.path.lexists(f"{own_root}/.git") and (root, description["main"]) != (own_root, ""):
        raise CommandError(f"the run did not leave {own_root} a repository", "", 1)
    saved = _in_the_folder(description, packs_and_indexes)
    done: dict[str, Git] = {}
    for folder, (branch, pack) in saved.items():
        above = max((it for it in done if not it or folder.startswith(f"{it}/")), key=len, default=None)
        if above is None and (commit := _base_of(branch) if at_the_base else branch["tip"]):
            done[folder] = take_pack(root, branch, pack)
            _switch(done[folder], name, commit, keeps_files=keeps_files or not (branch["was_there"] and branch["base"]))
        elif above is not None and (commit := _submodule(done[above], os.path.relpath(folder, above or "."))):
            done[folder] = take_pack(root, branch, pack)
            done[folder].raw("checkout", "--quiet", "--force", "--detach", commit)
    if "" not in saved and not at_the_base:
        _add_loose_files(description, loose)
    os.makedirs(cwd, exist_ok=True)


def _in_the_folder(description: dict[str, Any], packs_and_indexes: list[bytes]) -> dict[str, tuple[SavedBranch, bytes]]:
    """Outermost first. Other repositories of the home are left as they were, since the result names one commit."""
    saved = sorted(zip(description["branches"], packs_and_indexes[::2], strict=True), key=lambda it: it[0]["folder"])
    return {branch["folder"]: (branch, pack) for branch, pack in saved if not os.path.isabs(branch["folder"])}


def _submodule(git: Git, path: str) -> str | None:
    """The commit that HEAD has for it. Any other repository inside is there as HEAD's own files, or not at all."""
    mode, commit = git.entries_in("HEAD", [path]).get(path, ("", ""))
    return commit if mode == GITLINK else None


def _base_of(branch: SavedBranch) -> str | None:
    base: str | None = branch.get("merge_base") or branch["base"]
    return base


def _switch(git: Git, name: str, commit: str, *, keeps_files: bool) -> None:
    if not (keeps_files and git.succeeds("checkout", "--quiet", "-B", name, commit)):
        git.raw("checkout", "--quiet", "--force", "-B", name, commit)
    update_submodules(git)
    if not keeps_files and git.folder != home_folder():
        # What has been installed stays, even in a repository that has forgotten to ignore it.
        untracked = git.fields("ls-files", "--others", "--exclude-standard", "-z")
        marks = (path for path in untracked if path.endswith("/pyvenv.cfg"))
        virtualenvs = ("/" + re.sub(r"[\\*?\[ ]", r"\\\g<0>", os.path.dirname(mark)) for mark in marks)
        git.raw("clean", "-fdq", *(f"--exclude={pattern}" for pattern in (*CACHES, *virtualenvs)))
        with open(_REMOVED, "a", errors="surrogateescape") as file:
            file.writelines(f"{git.folder}/{path}\0" for path in untracked)


def missing_files() -> list[str]:
    """Those that `check_out` removed, and that no set-up has made again. A check may fail for lack of them."""
    with open(_REMOVED, errors="surrogateescape") as file:
        return [path for path in file.read().split("\0") if path and not os.path.lexists(path)]


def _add_loose_files(description: dict[str, Any], tar: bytes) -> None:
    """For work that is in no repository. What a repository below it ignores is left out."""
    root, repositories = description["root"], description.get("repositories", [])
    os.makedirs(root, exist_ok=True)
    inside = tuple(f"{folder}/" for folder in repositories)
    Files(root).delete(path for path in description["deleted"] if not path.startswith(inside))
    if tar:
        excludes = ["--anchored", "--no-wildcards", *(f"--exclude={folder}" for folder in repositories)]
        subprocess.run([own("tar"), "-xzC", root, *excludes], input=tar, check=True)


def return_to(place: str, name: str, commit: str, base: str | None) -> None:
    """After the set-up, which may have moved HEAD, as `git pull` does, or written over a file of the work."""
    git = Git(place)
    if git.value("rev-parse", "--quiet", "--verify", "HEAD") != commit:
        git.raw("checkout", "--quiet", "--force", "-B", name, commit)
        update_submodules(git)
        return
    changes = git.changes("diff-tree", base or git.lines("mktree")[0], commit)
    work = {path for path, (_, new) in changes.items() if new}
    if paths := [path for path in git.fields("diff-index", "--name-only", "-z", commit) if path in work]:
        restore = ("--literal-pathspecs", "checkout", commit, "--pathspec-from-file=-", "--pathspec-file-nul")
        git.fields(*restore, stdin=paths)


def keep_writes_off_the_shared_folder() -> None:
    """From now on this machine still reads /wrk, and what it writes there goes with it."""
    if os.path.exists(_SCRATCH_DRIVE):
        return
    for folder in ("upper", "work"):
        os.makedirs(f"{_SCRATCH_DRIVE}/{folder}")
    layers = f"lowerdir={SHARED_FOLDER},upperdir={_SCRATCH_DRIVE}/upper,workdir={_SCRATCH_DRIVE}/work"
    done = subprocess.run(
        [*as_root(own("mount")), "-t", "overlay", "-o", layers, "overlay", SHARED_FOLDER], capture_output=True
    )
    if done.returncode:
        raise CommandError(done.stderr.decode(errors="replace").partition("\n")[0], "", 1)
