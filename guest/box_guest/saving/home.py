"""The rest of the home, outside the working folder: other repositories, and files that are in none.

A home can hold a large data set, so nothing of it is copied beforehand. Only each file's size and times are noted.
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
"""By whole path. A signature changes whenever its file does, and ends with the time of that change."""


def home_folder() -> str:
    return os.path.realpath(os.path.expanduser("~"))


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))


def is_installed(path: str) -> bool:
    home = home_folder()
    return any(is_within(path, f"{home}/{name}") for name in disposable.INSTALLED_AT_HOME)


@dataclass
class Listing:
    """The home as it is at one moment. Paths are whole."""

    files: Signatures = field(default_factory=dict)
    """With the folders that cannot be entered."""
    repositories: dict[str, Signatures] = field(default_factory=dict)
    """The files in each one's `.git`, but for its objects."""

    def changed_files(self, before: "Listing") -> set[str]:
        """With those that are gone."""
        return {
            path for path in self.files.keys() | before.files.keys() if self.files.get(path) != before.files.get(path)
        }

    def changed_repositories(self, before: "Listing") -> list[str]:
        """With those inside them, since a submodule keeps its `.git` in its parent's."""
        touched = {folder for folder, files in self.repositories.items() if files != before.repositories.get(folder)}
        touched |= folders_above(self.changed_files(before)) & self.repositories.keys()
        return [folder for folder in self.repositories if any(is_within(folder, outer) for outer in touched)]


def folders_above(paths: set[str]) -> set[str]:
    found: set[str] = set()
    for path in paths:
        while (path := os.path.dirname(path)) not in found:
            found.add(path)
    return found


def list_home(root: str) -> Listing:
    """Leaves out the working folder `root`, the caches and the installed tools."""
    home, listing = home_folder(), Listing()
    if is_within(home, root):
        return listing

    def note(path: str) -> None:
        with suppress(FileNotFoundError, PermissionError):
            about = os.lstat(path)
            if stat.S_IFMT(about.st_mode) in (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR):
                listing.files[path] = [about.st_size, about.st_mtime_ns, about.st_ctime_ns]

    skipped = {root, *(f"{home}/{name}" for name in disposable.TOOLS_AT_HOME | disposable.INSTALLED_AT_HOME)}
    for folder, has_git, names in disposable.walk(home, skipped, lambda error: note(error.filename)):
        if not os.access(folder, os.X_OK):
            note(folder)
        for name in names:
            note(f"{folder}/{name}")
        if has_git:
            listing.repositories[folder] = git_files_in(f"{folder}/.git")
    return listing


@dataclass
class OtherRepositories:
    opened: dict[str, Repository] = field(default_factory=dict)
    worktrees: list[str] = field(default_factory=list)
    """Linked worktrees. The repository that each belongs to accounts for it."""
    unreadable: list[str] = field(default_factory=list)


def open_other_repositories(folders: list[str], root: str) -> OtherRepositories:
    found = OtherRepositories()
    for folder in folders:
        try:
            repository = Repository(folder)
        except CommandError:
            found.unreadable.append(folder)
            continue
        owner = os.path.dirname(repository.common_dir)
        if repository.git_dir == repository.common_dir:
            found.opened[folder] = repository
        elif is_within(owner, root):
            found.worktrees.append(folder)
        elif is_within(owner, home_folder()) and os.path.isdir(f"{owner}/.git"):
            found.worktrees.append(folder)
            found.opened[owner] = Repository(owner)
    return found


@dataclass
class Outputs:
    described: list[dict[str, object]] = field(default_factory=list)
    contents: list[bytes] = field(default_factory=list)
    """That of a link is its target."""
    left_out: list[str] = field(default_factory=list)
    """Why some are not here, as sentences."""


def read_outputs(paths: set[str]) -> Outputs:
    """Past the limits, the smallest are taken, since a report is small and a data set is large."""
    home, outputs, room = home_folder(), Outputs(), MAX_OUTPUT_BYTES
    found = {}
    for path in paths:
        with suppress(FileNotFoundError):
            found[path] = os.lstat(path)
    taken: dict[str, bytes] = {}
    for path in sorted(found, key=lambda path: (found[path].st_size, path)):
        name = os.path.relpath(path, home)
        if len(taken) == MAX_OUTPUTS:
            outputs.left_out.append(f"it made more than {MAX_OUTPUTS:,} files outside a repository, such as ~/{name}")
            break
        try:
            content = _content_of(path, found[path], room + 1)
        except OSError:
            outputs.left_out.append(f"~/{name} cannot be read")
            continue
        if len(content) > room:
            limit = f"{MAX_OUTPUT_BYTES >> 20} MiB"
            outputs.left_out.append(f"its files outside a repository are over the limit of {limit}, with ~/{name}")
            break
        room -= len(content)
        taken[path] = content
    for path, content in sorted(taken.items()):
        about = found[path]
        name = os.path.relpath(path, home)
        outputs.described.append(
            {"path": name, "size": len(content), "mode": about.st_mode, "time": int(about.st_mtime)}
        )
        outputs.contents.append(content)
    return outputs


def _content_of(path: str, about: os.stat_result, most: int) -> bytes:
    if stat.S_ISLNK(about.st_mode):
        return os.fsencode(os.readlink(path))
    with open(path, "rb") as file:
        return file.read(most)


def put_back_output(name: str, mode: int, time: int, content: bytes) -> None:
    """Nothing is written by way of a link, which may lead to /wrk. The earlier save still has such a file."""
    path = os.path.join(home_folder(), name)
    folder = os.path.dirname(path)
    if os.path.realpath(folder) != folder or (os.path.isdir(path) and not os.path.islink(path)):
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
