"""One repository that a run may work in: what it holds now, and what it was before the run."""

import glob
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from box_guest.protocol import FLEET_HOST, SHARED_FOLDER
from box_guest.saving.files import STORE
from box_guest.saving.git import GITLINK, Entry, Git

PUSHED_TIPS = "hopd-pushed"
"""In `.git`, written by `bin/git-receive-pack`: commits that the owner has, since they pushed them."""
_ANOTHER_BOX = re.compile(rf"(ssh://)?([^/@]*@)?(hopd|{re.escape(FLEET_HOST)})[:/].*")
_BULK = ("objects", "lfs", "rr-cache")


@dataclass
class Before:
    """A repository as it was before the run."""

    head: str | None = None
    refs: dict[str, str] = field(default_factory=dict)
    known: list[str] = field(default_factory=list)
    """Commits that are no work of the run."""
    excluded: list[str] = field(default_factory=list)
    """Commits that a remote or the owner has, so that a long history need not be stored."""
    staged: dict[str, list[str] | None] = field(default_factory=dict)
    git_files: dict[str, list[int]] | None = None
    """None for a repository that the run made, in which every file is new."""
    config: list[str] = field(default_factory=list)
    worktrees: dict[str, list[str]] = field(default_factory=dict)
    head_log_size: int = 0
    was_there: bool = False
    branch: str | None = None
    untracked: list[str] = field(default_factory=list)
    """The files that git neither tracked nor ignored."""
    merge_base: str | None = None
    """That of the save which this machine was given."""
    origin: str | None = None
    push_url: str | None = None
    had_a_hook: bool | None = None
    """An earlier release did not note it."""


class Repository:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.git = Git(folder, env={"GIT_CEILING_DIRECTORIES": os.path.dirname(folder)})
        asked = ("--path-format=absolute", "--git-dir", "--git-common-dir", "--show-object-format")
        self.git_dir, self.common_dir, self.object_format = self.git.lines("rev-parse", *asked)

    @cached_property
    def head(self) -> str | None:
        return self.git.value("rev-parse", "--quiet", "--verify", "HEAD")

    @cached_property
    def branch(self) -> str | None:
        return self.git.value("symbolic-ref", "--quiet", "HEAD")

    @cached_property
    def refs(self) -> dict[str, str]:
        return {
            line.split()[1]: line.split()[0]
            for line in self.git.lines("for-each-ref", "--format=%(objectname) %(refname)")
        }

    @cached_property
    def config(self) -> list[str]:
        return self.git.fields("config", "--local", "--list", "-z")

    @cached_property
    def staged(self) -> dict[str, tuple[Entry | None, Entry | None]]:
        """Where the index differs from HEAD. A file that is only meant to be added does not count."""
        return self.git.changes(
            "diff-index", "--cached", "--ita-invisible-in-index", self.head or self.git.lines("mktree")[0]
        )

    @cached_property
    def sparse(self) -> dict[str, Entry]:
        """The tracked files that a sparse checkout leaves out."""
        if not os.path.exists(f"{self.git_dir}/info/sparse-checkout"):
            return {}
        listed = (line.partition("\t") for line in self.git.fields("ls-files", "-t", "--stage", "-z") if line[0] == "S")
        found = {path: (about.split()[1], about.split()[2]) for about, _, path in listed}
        return {
            path: it for path, it in found.items() if it[0] != GITLINK and not os.path.lexists(f"{self.folder}/{path}")
        }

    def state(self) -> list[object]:
        """Its HEAD and what is staged, in a form that JSON gives back equal."""
        return [self.head, str(sorted(self.staged.items()))]

    def setting(self, key: str) -> str | None:
        return next((it.partition("\n")[2] for it in self.config if it.partition("\n")[0] == key), None)

    def push_url(self) -> str | None:
        if self.setting("remote.origin.url") is None:
            return None
        return self.git.lines("remote", "get-url", "--push", "origin")[0]

    def pre_commit_hook(self) -> str | None:
        """Its whole path. `Git` turns hooks off by a setting of its own, which comes last."""
        *configured, _off = self.git.lines("config", "--type=path", "--get-all", "core.hooksPath")
        path = os.path.join(self.folder, configured[-1] if configured else f"{self.common_dir}/hooks", "pre-commit")
        return path if os.path.isfile(path) and os.access(path, os.X_OK) else None

    def log_of(self, ref: str) -> list[tuple[str, str, str]]:
        """Its reflog, oldest first: the old commit, the new one, and the message."""
        if not (self.head and self.git.succeeds("reflog", "exists", ref)):
            return []
        entries = [line.partition(" ") for line in reversed(self.git.lines("log", "-g", "--format=%H %gs", ref, "--"))]
        olds = ["", *(it[0] for it in entries)]
        return [(old, new, message) for old, (new, _, message) in zip(olds, entries, strict=False)]

    def git_files(self) -> dict[str, list[int]]:
        return git_files_in(self.common_dir)

    @property
    def has_its_whole_history(self) -> bool:
        return not self.shallow_commits and not glob.glob(f"{glob.escape(self.common_dir)}/objects/pack/*.promisor")

    @cached_property
    def shallow_commits(self) -> list[str]:
        """Where a shallow clone's history is cut off."""
        return self._words_in("shallow")

    def _words_in(self, name: str) -> list[str]:
        if not os.path.exists(path := f"{self.common_dir}/{name}"):
            return []
        with open(path, errors="surrogateescape") as file:
            return file.read().split()

    def remote_outlives_the_box(self, ref: str) -> bool:
        """For a remote-tracking ref. A folder of this box does not, and another box need not."""
        url = self.setting(f"remote.{ref.split('/')[2]}.url")
        return not (url is None or _ANOTHER_BOX.fullmatch(url) or is_on_this_disk(url))

    def worktrees(self) -> dict[str, list[str]]:
        """For each other one, its HEAD and then its changes."""
        found: dict[str, list[str]] = {}
        if os.path.isdir(f"{self.common_dir}/worktrees"):
            for line in self.git.fields("worktree", "list", "--porcelain", "-z"):
                kind, _, value = line.partition(" ")
                if kind == "worktree":
                    place = value
                elif kind == "HEAD" and os.path.realpath(place) != self.folder:
                    status = ("status", "--porcelain", "-z", "--untracked-files=all")
                    dirty = Git(place).fields(*status) if os.path.isdir(place) else []
                    times = (os.path.join(place, it[3:]) for it in dirty)
                    found[place] = [
                        value,
                        *dirty,
                        *(str(os.lstat(it).st_ctime_ns) for it in times if os.path.lexists(it)),
                    ]
        return found

    def note(self) -> Before:
        stashes = [new for _, new, _ in self.log_of("refs/stash")] if "refs/stash" in self.refs else []
        worktrees = self.worktrees()
        known = [self.head, *self.refs.values(), *stashes, *(it[0] for it in worktrees.values())]
        return Before(
            head=self.head,
            refs=self.refs,
            known=list(dict.fromkeys(filter(None, known))),
            excluded=self._held_elsewhere(),
            staged={path: new and list(new) for path, (_, new) in self.staged.items()},
            git_files=self.git_files(),
            config=self.config,
            worktrees=worktrees,
            head_log_size=len(self.log_of("HEAD")),
            was_there=True,
            branch=self.branch,
            untracked=[
                path.rstrip("/") for path in self.git.fields("ls-files", "--others", "--exclude-standard", "-z")
            ],
            origin=self.setting("remote.origin.url"),
            push_url=self.push_url(),
            had_a_hook=self.pre_commit_hook() is not None,
        )

    def as_it_was_made(self, held_elsewhere: list[str]) -> Before:
        """For one that the run made: it starts from what was cloned, or from nothing.

        `held_elsewhere` is that of the box's other repositories, since this may be a clone of one of them.
        """
        first = next(iter(self.log_of("HEAD")), None)
        if not (first and first[2].startswith("clone: ")):
            return Before()
        head, cloned = first[1], self._refs_from_the_clone()
        is_from_outside = self.remote_outlives_the_box("refs/remotes/origin/HEAD")
        excluded = [head, *cloned.values()] if is_from_outside else held_elsewhere
        return Before(head=head, refs=cloned, known=[head, *cloned.values()], excluded=excluded)

    def _refs_from_the_clone(self) -> dict[str, str]:
        """A clone packs the tags and branches of its origin, and the refs that are made later are loose.

        That tells nothing once `git gc` has packed those too. The file then has local branches, or is newer than the
        origin's HEAD, which a clone writes just after it.
        """
        packed, origins_head = f"{self.common_dir}/packed-refs", f"{self.common_dir}/refs/remotes/origin/HEAD"
        if not (os.path.exists(packed) and os.path.exists(origins_head)):
            return {}
        has_local_branches = any(word.startswith("refs/heads/") for word in self._words_in("packed-refs"))
        if has_local_branches or os.stat(packed).st_mtime_ns > os.stat(origins_head).st_mtime_ns:
            return {}
        return {ref: oid for ref, oid in self.refs.items() if not os.path.exists(f"{self.common_dir}/{ref}")}

    def _held_elsewhere(self) -> list[str]:
        on_remotes = (
            oid
            for ref, oid in self.refs.items()
            if ref.startswith("refs/remotes/") and self.remote_outlives_the_box(ref)
        )
        return list(dict.fromkeys([*self._words_in(PUSHED_TIPS), *on_remotes]))

    def committed(self, before: Before, head: str | None) -> dict[str, tuple[Entry | None, Entry | None]]:
        if before.head == head:
            return {}
        empty = self.git.lines("mktree")[0]
        return self.git.changes("diff-tree", before.head or empty, head or empty)

    def newly_staged(self, before: Before) -> dict[str, tuple[Entry | None, Entry | None]]:
        return {path: it for path, it in self.staged.items() if before.staged.get(path, ()) != (it[1] and list(it[1]))}

    def ignored(self, paths: Iterable[str], tracked: Callable[[set[str]], set[str]]) -> set[str]:
        """`tracked` picks those of some paths that git tracks all the same."""
        # check-ignore refuses a path that leads through a link, as one that has been deleted may.
        parents = {path: os.path.dirname(f"{self.folder}/{path}") for path in paths}
        real = {parent for parent in set(parents.values()) if os.path.realpath(parent) == parent}
        asked = [f"./{path}" for path, parent in parents.items() if parent in real]
        found = (
            self.git.fields("check-ignore", "--no-index", "-z", "--stdin", stdin=asked, allowed=(0, 1)) if asked else []
        )
        matching = {path[2:] for path in found}
        return matching - tracked(matching)

    def scratch(self) -> Git:
        return self.git.with_index(f"{STORE}/scratch")

    def log(self, tip: str, bases: list[str]) -> list[dict[str, str]]:
        """The latest commits that lead from the bases to the tip, oldest first."""
        options = ("-200", "--reverse", "--no-show-signature", "--encoding=UTF-8", "--format=%H%x00%an%x00%s")
        listed = self.git.raw(
            "log",
            *options,
            "--ignore-missing",
            "--stdin",
            "--",
            stdin="\n".join([tip, *(f"^{it}" for it in bases)]).encode(),
        )
        rows = (line.decode(errors="replace").split("\0") for line in listed.split(b"\n"))
        return [{"id": it[0], "author": it[1][:200], "subject": it[2][:1000]} for it in rows if len(it) == 3]


def git_files_in(git_dir: str) -> dict[str, list[int]]:
    """The size and time of each file in a `.git`, by its path there, but for the stores of objects."""
    found = {}
    for parent, folders, files in os.walk(git_dir):
        folders[:] = [name for name in folders if not (name in _BULK and "HEAD" in files)]
        for name in files:
            with suppress(FileNotFoundError):
                about = os.lstat(f"{parent}/{name}")
                found[f"{parent}/{name}"[len(git_dir) + 1 :]] = [about.st_size, about.st_mtime_ns]
    return found


def is_on_this_disk(url: str) -> bool:
    is_local = url.startswith(("/", ".", "~", "file:")) or ":" not in url
    return is_local and not url.removeprefix("file://").startswith(f"{SHARED_FOLDER}/")
