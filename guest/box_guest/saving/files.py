"""Finds the files that have changed in a folder. It has a repository of its own, outside the folder, so it makes no
difference what the run commits, ignores or tells git to overlook.
"""

import os
import shutil
import stat
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass, field

from box_guest.programs import own
from box_guest.protocol import MAX_DIFF
from box_guest.saving.disposable import CACHES, TOOLS_AT_HOME, walk
from box_guest.saving.git import Entries, Entry, Git, split_fields

STORE = os.environ.get("HOPBOX_CHANGES", "/var/tmp/hopd-changes")
_ENV = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
# Line ends stay as they are. `$Id$` and encodings are converted, since `git apply` converts before it compares.
_ATTRIBUTES = "* -text -filter !diff\n"


@dataclass
class Survey:
    paths: set[str] = field(default_factory=set)
    """Those that may differ from the baseline: new, changed or gone."""
    repositories: list[str] = field(default_factory=list)
    """The folders that have a `.git`. The root itself is ""."""


class Files:
    def __init__(self, root: str) -> None:
        self.root = root
        self.git = Git(
            root, f"--git-dir={STORE}", "--work-tree=.", "-c", "core.looseCompression=1", env=_ENV, strict=True
        )
        self._tools = TOOLS_AT_HOME if root == os.path.realpath(os.path.expanduser("~")) else set()

    def create_store(self, objects: str | None, object_format: str) -> None:
        """Links to the folder's own objects spare a copy of each tracked file, and outlast any `git gc`."""
        shutil.rmtree(STORE, ignore_errors=True)
        Git("/", env=_ENV).raw("init", "--quiet", "--bare", "--template=", f"--object-format={object_format}", STORE)
        os.mkdir(f"{STORE}/info")
        with open(f"{STORE}/info/attributes", "w") as attributes:
            attributes.write(_ATTRIBUTES)
        if objects and (stores := [f"{objects}/{name}" for name in os.listdir(objects) if name != "info"]):
            subprocess.run([own("cp"), "-rlf", *stores, f"{STORE}/objects"], stderr=subprocess.DEVNULL)

    def note(self, paths: Iterable[str]) -> str:
        """Makes these files the baseline, and returns its tree."""
        self.git.fields("update-index", "--add", "--replace", "-z", "--stdin", stdin=filter(self.is_file, paths))
        return self.git.lines("write-tree")[0]

    def is_skipped(self, path: str) -> bool:
        steps = path.split("/")
        return steps[0] in self._tools or not CACHES.isdisjoint(steps)

    def survey(self, folders: list[str]) -> Survey:
        """`folders` are those of the baseline."""
        excludes = [f"--exclude={name}" for name in CACHES] + [f"--exclude=/{name}" for name in self._tools]
        touched = self.git.start("diff-files", "--name-only", "-z")
        new = self.git.start("ls-files", "--others", "--directory", "-z", *excludes)
        found = Survey(repositories=[folder for folder in folders if self.mode(os.path.join(folder, ".git"))])
        found.paths = set(split_fields(self.git.finish(touched)))
        for path in {*found.paths, *(path.rstrip("/") for path in split_fields(self.git.finish(new)))}:
            if not stat.S_ISDIR(self.mode(path)):
                found.paths.add(path)
            elif not self.is_skipped(path):
                self._walk(path, found)
        found.paths |= self.survey_tracked_caches(folders).paths
        found.repositories = sorted(set(found.repositories))
        return found

    def survey_tracked_caches(self, folders: list[str]) -> Survey:
        """`folders` are those that have files of the baseline. A cache is among them only if a repository tracks it."""
        found = Survey()
        for folder in folders:
            if os.path.basename(folder) in CACHES and stat.S_ISDIR(self.mode(folder)):
                self._walk(folder, found)
        return found

    def _walk(self, top: str, found: Survey) -> None:
        def fail(error: OSError) -> None:
            raise error

        for parent, has_git, names in walk(os.path.join(self.root, top), set(), fail):
            here = os.path.relpath(parent, self.root)
            if has_git:
                found.repositories.append(here)
            for name in names:
                os.lstat(f"{parent}/{name}")  # This fails in a folder that can be listed, but not entered.
                found.paths.add(f"{here}/{name}")

    def mode(self, path: str) -> int:
        """0 if nothing is there, or only by way of a link. Raises for a folder that cannot be entered."""
        full = os.path.join(self.root, path)
        try:
            mode = os.lstat(full).st_mode
        except (FileNotFoundError, NotADirectoryError):
            return 0
        return mode if os.path.realpath(parent := os.path.dirname(full)) == parent else 0

    def is_file(self, path: str) -> bool:
        """Sockets and pipes hold nothing."""
        return stat.S_IFMT(self.mode(path)) in (stat.S_IFREG, stat.S_IFLNK)

    def signature(self, path: str) -> list[int] | None:
        """Changes whenever the file does."""
        it = os.lstat(os.path.join(self.root, path)) if self.is_file(path) else None
        return it and [it.st_ino, it.st_size, it.st_ctime_ns]

    def entries(self, paths: set[str]) -> dict[str, Entry | None]:
        found = self.git.with_index(f"{STORE}/scratch").hash_files(filter(self.is_file, paths), {})
        return {path: found.get(path) for path in paths}

    def delete(self, paths: Iterable[str]) -> None:
        for path in filter(self.is_file, paths):
            os.unlink(os.path.join(self.root, path))

    def put_back(self, entries: Entries) -> None:
        self.delete(entries)
        scratch = self.git.with_index(f"{STORE}/scratch")
        scratch.set_entries({path: entry for path, entry in entries.items() if entry})
        scratch.raw("checkout-index", "--all", "--force")

    def patch(self, old: str, new: str, limit: int = MAX_DIFF) -> bytes:
        return (
            b""
            if old == new
            else self.git.bounded("diff-tree", "-r", "--no-renames", "--binary", old, new, limit=limit)
        )


def folders_of(paths: Iterable[str]) -> list[str]:
    """With all those above them, and the root."""
    found = {""}
    for path in paths:
        while (path := os.path.dirname(path)) not in found:
            found.add(path)
    return sorted(found)
