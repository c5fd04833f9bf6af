"""Tracks the rest of the home, outside the working folder: other repositories, and files that are in no repository.

A home can hold a large data set, so nothing of it is copied beforehand. Only each file's size and times are noted,
before the run and after it, and a save compares the two listings to find what the run changed.
"""

import os
import stat
from contextlib import suppress
from dataclasses import dataclass, field

from box_guest.protocol import MAX_OUTPUT_BYTES, MAX_OUTPUTS
from box_guest.protocol.failure import CommandError
from box_guest.saving import disposable
from box_guest.saving.repository import Repository, git_files_in

Signatures = dict[str, list[int]]
"""Each file's signature, by path. A signature changes whenever its file does.

It is the file's size, its mtime and, outside `.git`, its ctime. So its last item is always the time of the last change.
"""


def home_folder() -> str:
    return os.path.realpath(os.path.expanduser("~"))


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))


def is_installed(path: str) -> bool:
    """Returns whether the path is an installed program, or is where tools keep their downloads and records."""
    home = home_folder()
    if disposable.is_an_installed_program(path, home):
        return True
    return any(is_within(path, f"{home}/{name}") for name in disposable.INSTALLED_AT_HOME)


@dataclass
class Listing:
    """The home as it is at one moment. Paths are absolute."""

    files: Signatures = field(default_factory=dict)
    """The signatures of the files, and of the folders that cannot be entered."""
    repositories: dict[str, Signatures] = field(default_factory=dict)
    """For each repository's folder, the signatures of the files in its `.git`, except for its objects."""

    def changed_files(self, before: "Listing") -> set[str]:
        """Returns the paths that are new, changed or gone."""
        return {
            path for path in self.files.keys() | before.files.keys() if self.files.get(path) != before.files.get(path)
        }

    def changed_repositories(self, before: "Listing") -> list[str]:
        """Returns the folders of the repositories in which anything has changed, and of the repositories inside those.

        The inner ones count because a submodule keeps its `.git` in its parent's.
        """
        touched = {folder for folder, files in self.repositories.items() if files != before.repositories.get(folder)}
        touched |= folders_above(self.changed_files(before)) & self.repositories.keys()
        return [folder for folder in self.repositories if any(is_within(folder, outer) for outer in touched)]


def folders_above(paths: set[str]) -> set[str]:
    """Returns every folder that has one of the paths below it, at any depth."""
    folders: set[str] = set()
    for path in paths:
        parent = os.path.dirname(path)
        while parent not in folders:
            folders.add(parent)
            parent = os.path.dirname(parent)
    return folders


def list_home(root: str) -> Listing:
    """Lists the home, except for the working folder `root`, the caches and the installed tools."""
    home = home_folder()
    listing = Listing()
    if is_within(home, root):  # The working folder takes in the whole home, so nothing is left to list.
        return listing

    def note(path: str) -> None:
        with suppress(FileNotFoundError, PermissionError):
            status = os.lstat(path)
            if stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR):
                listing.files[path] = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]

    skipped = {root, *(f"{home}/{name}" for name in disposable.TOOLS_AT_HOME | disposable.INSTALLED_AT_HOME)}
    for folder, has_git, names in disposable.walk(home, skipped, lambda error: note(error.filename)):
        if not os.access(folder, os.X_OK):
            note(folder)
        for name in names:
            if not disposable.is_an_installed_program(f"{folder}/{name}", home):
                note(f"{folder}/{name}")
        if has_git:
            listing.repositories[folder] = git_files_in(f"{folder}/.git")
    return listing


@dataclass
class OtherRepositories:
    """The repositories of the home that are outside the working folder, by their absolute paths."""

    opened: dict[str, Repository] = field(default_factory=dict)
    worktrees: list[str] = field(default_factory=list)
    """Linked worktrees. Their files are not outputs, since each is checked for work with its own repository."""
    unreadable: list[str] = field(default_factory=list)
    """The folders that have a `.git` which git cannot read."""


def open_other_repositories(folders: list[str], root: str) -> OtherRepositories:
    """Opens the repositories in these folders. For a linked worktree, opens the repository that it belongs to.

    A repository within the working folder `root` is not opened for its worktree, since it is saved with that folder.
    A worktree whose repository is bare or outside the home is in none of the lists, so its files count as outputs.
    """
    others = OtherRepositories()
    for folder in folders:
        try:
            repository = Repository(folder)
        except CommandError:
            others.unreadable.append(folder)
            continue
        main_worktree = os.path.dirname(repository.common_dir)
        if repository.git_dir == repository.common_dir:  # They differ only in a linked worktree.
            others.opened[folder] = repository
        elif is_within(main_worktree, root):
            others.worktrees.append(folder)
        elif is_within(main_worktree, home_folder()) and os.path.isdir(f"{main_worktree}/.git"):
            others.worktrees.append(folder)
            others.opened[main_worktree] = Repository(main_worktree)
    return others


@dataclass
class Outputs:
    """The files that a run made or changed in its home, and that no repository's branch holds."""

    described: list[dict[str, object]] = field(default_factory=list)
    """Each file's path from the home, size, mode and time."""
    contents: list[bytes] = field(default_factory=list)
    """Each file's content, in the same order. A link's content is its target."""
    left_out: list[str] = field(default_factory=list)
    """Sentences that say why some files are not included."""


def read_outputs(paths: set[str]) -> Outputs:
    """Reads the files. Past the limits, the smallest are taken, since a report is small and a data set is large."""
    home = home_folder()
    outputs = Outputs()
    room = MAX_OUTPUT_BYTES
    statuses = {}
    for path in paths:
        with suppress(FileNotFoundError):
            statuses[path] = os.lstat(path)
    taken: dict[str, bytes] = {}
    for path in sorted(statuses, key=lambda path: (statuses[path].st_size, path)):
        name = os.path.relpath(path, home)
        if len(taken) == MAX_OUTPUTS:
            outputs.left_out.append(
                f"the run made more than {MAX_OUTPUTS:,} files outside a repository, such as ~/{name}"
            )
            break
        try:
            # One byte more than there is room for shows that a file is too large, without reading all of it.
            content = _content_of(path, statuses[path], room + 1)
        except OSError:
            outputs.left_out.append(f"~/{name} cannot be read")
            continue
        if len(content) > room:
            limit = f"{MAX_OUTPUT_BYTES >> 20} MiB"
            outputs.left_out.append(f"the files outside a repository are over the limit of {limit}, with ~/{name}")
            break
        room -= len(content)
        taken[path] = content
    for path, content in sorted(taken.items()):
        status = statuses[path]
        name = os.path.relpath(path, home)
        outputs.described.append(
            {"path": name, "size": len(content), "mode": status.st_mode, "time": int(status.st_mtime)}
        )
        outputs.contents.append(content)
    return outputs


def _content_of(path: str, status: os.stat_result, limit: int) -> bytes:
    if stat.S_ISLNK(status.st_mode):
        return os.fsencode(os.readlink(path))
    with open(path, "rb") as file:
        return file.read(limit)


def put_back_output(name: str, mode: int, time: int, content: bytes) -> None:
    """Writes a saved output back into the home, unless a folder is in its place or its path leads through a link.

    A link could lead to /wrk, where the write would replace a file that other boxes share. An output that is skipped
    is not lost, since it stays in the save that is being restored.
    """
    path = os.path.join(home_folder(), name)
    folder = os.path.dirname(path)
    leads_through_a_link = os.path.realpath(folder) != folder
    if leads_through_a_link or (os.path.isdir(path) and not os.path.islink(path)):
        return
    os.makedirs(folder, exist_ok=True)
    if os.path.lexists(path):
        os.unlink(path)
    if stat.S_ISLNK(mode):
        os.symlink(content, path)
        return
    with open(path, "wb") as file:
        file.write(content)
    os.chmod(path, stat.S_IMODE(mode))
    os.utime(path, (time, time))
