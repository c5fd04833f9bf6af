"""Finds the files that have changed in a folder.

The folder is tracked in the store, a git repository of hopd's own outside the folder. So it makes no difference what
the run commits, ignores or tells git to overlook.
"""

import hashlib
import os
import shutil
import stat
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from box_guest.programs import program_path
from box_guest.protocol import MAX_DIFF
from box_guest.saving import STORE as STORE
from box_guest.saving.disposable import CACHES, TOOLS_AT_HOME, walk
from box_guest.saving.git import Entries, Entry, Git, split_fields

_ENV = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
# Line ends stay as they are. `$Id$` and encodings are converted, since `git apply` converts before it compares.
_ATTRIBUTES = "* -text -filter !diff\n"
_PIECE = 1 << 20


@dataclass
class Survey:
    """What a search of the folder found."""

    paths: set[str] = field(default_factory=set)
    """The paths that may differ from the baseline, because they are new, changed or gone."""
    repositories: list[str] = field(default_factory=list)
    """The folders that have a `.git`. The root itself is ""."""


class Files:
    """The files under `root`, as the store sees them. Paths are relative to `root`."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.git = Git(
            root, f"--git-dir={STORE}", "--work-tree=.", "-c", "core.looseCompression=1", env=_ENV, strict=True
        )
        is_the_home = root == os.path.realpath(os.path.expanduser("~"))
        self._tools = TOOLS_AT_HOME if is_the_home else set()

    @cached_property
    def object_format(self) -> str:
        """The store's hash function, which is that of the root's repository. One further down may have another."""
        return self.git.lines("rev-parse", "--show-object-format")[0]

    def with_ids_in(self, object_format: str, entries: dict[str, Entry]) -> dict[str, Entry]:
        """Returns entries of the store with the ids that their files have under another hash function."""
        converted = {}
        with self.git.start("cat-file", "--batch") as process:
            assert process.stdin and process.stdout
            for path, (mode, oid) in entries.items():
                process.stdin.write(f"{oid}\n".encode())
                process.stdin.flush()
                size = int(process.stdout.readline().split()[2])
                digest = hashlib.new(object_format, b"blob %d\0" % size, usedforsecurity=False)
                for start in range(0, size, _PIECE):
                    digest.update(process.stdout.read(min(_PIECE, size - start)))
                process.stdout.readline()  # A line break follows the content.
                converted[path] = mode, digest.hexdigest()
        return converted

    def create_store(self, objects: str | None, object_format: str) -> None:
        """Replaces the store with a new one, which has hard links to the git objects in the folder `objects`.

        The links spare a copy of each tracked file, and outlast any `git gc` in the run's repository.
        """
        shutil.rmtree(STORE, ignore_errors=True)
        Git("/", env=_ENV).raw("init", "--quiet", "--bare", "--template=", f"--object-format={object_format}", STORE)
        os.mkdir(f"{STORE}/info")
        with open(f"{STORE}/info/attributes", "w") as attributes:
            attributes.write(_ATTRIBUTES)
        if not objects:
            return
        sources = [f"{objects}/{name}" for name in os.listdir(objects) if name != "info"]
        if sources:
            subprocess.run([program_path("cp"), "-rlf", *sources, f"{STORE}/objects"], stderr=subprocess.DEVNULL)

    def note(self, paths: Iterable[str]) -> str:
        """Makes these files the baseline, and returns its tree."""
        self.git.fields("update-index", "--add", "--replace", "-z", "--stdin", stdin=filter(self.is_file, paths))
        return self.git.lines("write-tree")[0]

    def is_skipped(self, path: str) -> bool:
        """Returns whether the path is in a cache, or among the files that tools write in the home."""
        steps = path.split("/")
        is_a_tools = any("/".join(steps[:depth]) in self._tools for depth in (1, 2, 3))
        return is_a_tools or not CACHES.isdisjoint(steps)

    def survey(self, folders: list[str]) -> Survey:
        """Finds the repositories, and the paths that may differ from the baseline. `folders` are the baseline's."""
        excludes = [f"--exclude={name}" for name in CACHES] + [f"--exclude=/{name}" for name in self._tools]
        listing_touched = self.git.start("diff-files", "--name-only", "-z")
        listing_new = self.git.start("ls-files", "--others", "--directory", "-z", *excludes)
        survey = Survey(repositories=[folder for folder in folders if self.mode(os.path.join(folder, ".git"))])
        survey.paths = set(split_fields(self.git.finish(listing_touched)))
        new_paths = [path.rstrip("/") for path in split_fields(self.git.finish(listing_new))]
        for path in {*survey.paths, *new_paths}:
            if not stat.S_ISDIR(self.mode(path)):
                survey.paths.add(path)
            elif not self.is_skipped(path):
                self._walk(path, survey)
        survey.paths |= self.survey_tracked_caches(folders).paths
        survey.repositories = sorted(set(survey.repositories))
        return survey

    def survey_tracked_caches(self, folders: list[str]) -> Survey:
        """Lists the files in each of `folders` that is named like a cache.

        `folders` are the folders that have files of the baseline. A cache is among them only if a repository tracks it.
        """
        survey = Survey()
        for folder in folders:
            if os.path.basename(folder) in CACHES and stat.S_ISDIR(self.mode(folder)):
                self._walk(folder, survey)
        return survey

    def _walk(self, top: str, survey: Survey) -> None:
        """Adds the files and repositories under `top` to the survey."""

        def fail(error: OSError) -> None:
            raise error

        skipped = {os.path.join(self.root, path) for path in self._tools}
        for parent, has_git, names in walk(os.path.join(self.root, top), skipped, fail):
            folder = os.path.relpath(parent, self.root)
            if has_git:
                survey.repositories.append(folder)
            for name in names:
                os.lstat(f"{parent}/{name}")  # This fails in a folder that can be listed, but not entered.
                survey.paths.add(f"{folder}/{name}")

    def mode(self, path: str) -> int:
        """Returns the path's `st_mode`, or 0 if nothing is there or the path leads through a link.

        Raises OSError if the path is in a folder that cannot be entered.
        """
        full = os.path.join(self.root, path)
        try:
            mode = os.lstat(full).st_mode
        except (FileNotFoundError, NotADirectoryError):
            return 0
        parent = os.path.dirname(full)
        return mode if os.path.realpath(parent) == parent else 0

    def is_file(self, path: str) -> bool:
        """Returns whether the path is a regular file or a link. Sockets and pipes hold nothing to save."""
        return stat.S_IFMT(self.mode(path)) in (stat.S_IFREG, stat.S_IFLNK)

    def signature(self, path: str) -> list[int] | None:
        """Returns a value that changes whenever the file does, or None if the path is not a file."""
        if not self.is_file(path):
            return None
        status = os.lstat(os.path.join(self.root, path))
        return [status.st_ino, status.st_size, status.st_ctime_ns]

    def entries(self, paths: set[str]) -> dict[str, Entry | None]:
        """Stores the files as they are now, and returns each path's entry, or None if it is not a file."""
        stored = self.git.with_index(f"{STORE}/scratch").hash_files(filter(self.is_file, paths), {})
        return {path: stored.get(path) for path in paths}

    def delete(self, paths: Iterable[str]) -> None:
        for path in filter(self.is_file, paths):
            os.unlink(os.path.join(self.root, path))

    def put_back(self, entries: Entries) -> None:
        """Writes each file from its entry in the store, and deletes each file whose entry is None."""
        self.delete(entries)
        scratch = self.git.with_index(f"{STORE}/scratch")
        scratch.set_entries({path: entry for path, entry in entries.items() if entry})
        scratch.raw("checkout-index", "--all", "--force")

    def patch(self, old: str, new: str, limit: int = MAX_DIFF) -> bytes:
        """Returns the patch between two trees of the store. Raises TooLargeError if it is over `limit` bytes."""
        if old == new:
            return b""
        return self.git.bounded("diff-tree", "-r", "--no-renames", "--binary", old, new, limit=limit)


def folders_of(paths: Iterable[str]) -> list[str]:
    """Returns every folder that has one of the paths below it, at any depth. The root, "", is always included."""
    folders = {""}
    for path in paths:
        parent = os.path.dirname(path)
        while parent not in folders:
            folders.add(parent)
            parent = os.path.dirname(parent)
    return sorted(folders)
