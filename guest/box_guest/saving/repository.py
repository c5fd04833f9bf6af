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
"""A file in `.git` that lists the commits which the owner pushed, and so has. `bin/git-receive-pack` writes it."""
_ANOTHER_BOX = re.compile(rf"(ssh://)?([^/@]*@)?(hopd|{re.escape(FLEET_HOST)})[:/].*")
_OBJECT_STORES = ("objects", "lfs", "rr-cache")


@dataclass
class Before:
    """A repository as it was before the run."""

    head: str | None = None
    refs: dict[str, str] = field(default_factory=dict)
    known: list[str] = field(default_factory=list)
    """Commits that are not the run's work."""
    excluded: list[str] = field(default_factory=list)
    """Commits that a remote or the owner has, so that a long history need not be stored."""
    staged: dict[str, list[str] | None] = field(default_factory=dict)
    """The staged mode and object id of each path where the index differed from HEAD. None is a staged deletion."""
    git_files: dict[str, list[int]] | None = None
    """The size and time of each file in `.git`. None for a repository that the run made, in which every file is new."""
    config: list[str] = field(default_factory=list)
    worktrees: dict[str, list[str]] = field(default_factory=dict)
    head_log_size: int = 0
    """The number of entries in HEAD's reflog."""
    was_there: bool = False
    """False for a repository that the run made."""
    branch: str | None = None
    untracked: list[str] = field(default_factory=list)
    """The files that git neither tracked nor ignored."""
    merge_base: str | None = None
    """The merge base of the save that was restored in this machine, if one was."""
    origin: str | None = None
    push_url: str | None = None
    had_a_hook: bool | None = None
    """Whether there was a pre-commit hook. None if an earlier release, which did not note this, wrote the record."""


class Repository:
    """A git repository as it is now. Most properties are cached, so make a new object to see a later change."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.git = Git(folder, env={"GIT_CEILING_DIRECTORIES": os.path.dirname(folder)})
        options = ("--path-format=absolute", "--git-dir", "--git-common-dir", "--show-object-format")
        self.git_dir, self.common_dir, self.object_format = self.git.lines("rev-parse", *options)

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
        """The repository's own settings. Each is a key, a newline and a value."""
        return self.git.fields("config", "--local", "--list", "-z")

    @cached_property
    def staged(self) -> dict[str, tuple[Entry | None, Entry | None]]:
        """The entries in HEAD and in the index, for each path where they differ. `git add -N` does not count."""
        head_or_empty_tree = self.head or self.git.lines("mktree")[0]
        return self.git.changes("diff-index", "--cached", "--ita-invisible-in-index", head_or_empty_tree)

    @cached_property
    def sparse(self) -> dict[str, Entry]:
        """The tracked files that a sparse checkout leaves out."""
        if not os.path.exists(f"{self.git_dir}/info/sparse-checkout"):
            return {}
        entries = {}
        for line in self.git.fields("ls-files", "-t", "--stage", "-z"):
            if line[0] != "S":  # "S" marks a file with the skip-worktree bit.
                continue
            details, _, path = line.partition("\t")
            _tag, mode, oid, _stage = details.split()
            if mode != GITLINK and not os.path.lexists(f"{self.folder}/{path}"):
                entries[path] = mode, oid
        return entries

    def state(self) -> list[object]:
        """Returns HEAD and the staged changes, in a form that still compares equal after a round trip through JSON."""
        return [self.head, str(sorted(self.staged.items()))]

    def setting(self, key: str) -> str | None:
        """Returns the first value that the repository's own config has for the key."""
        for setting in self.config:
            name, _, value = setting.partition("\n")
            if name == key:
                return value
        return None

    def push_url(self) -> str | None:
        if self.setting("remote.origin.url") is None:
            return None
        return self.git.lines("remote", "get-url", "--push", "origin")[0]

    def pre_commit_hook(self) -> str | None:
        """Returns the absolute path of the pre-commit hook, if there is one that can be run."""
        # `Git` turns hooks off with a core.hooksPath of its own, which is listed last.
        *configured, _off = self.git.lines("config", "--type=path", "--get-all", "core.hooksPath")
        hooks = configured[-1] if configured else f"{self.common_dir}/hooks"
        path = os.path.join(self.folder, hooks, "pre-commit")
        return path if os.path.isfile(path) and os.access(path, os.X_OK) else None

    def log_of(self, ref: str) -> list[tuple[str, str, str]]:
        """Returns a ref's reflog, oldest first. Each entry is the old commit, the new commit and the message."""
        if not (self.head and self.git.succeeds("reflog", "exists", ref)):
            return []
        entries = []
        old = ""
        for line in reversed(self.git.lines("log", "-g", "--format=%H %gs", ref, "--")):
            new, _, message = line.partition(" ")
            entries.append((old, new, message))
            old = new
        return entries

    def pushed_tips(self, tracking_ref: str) -> list[str]:
        """Returns the last few commits that were pushed from this repository to that branch of a remote."""
        if tracking_ref not in self.refs:
            return []
        return [new for _, new, message in self.log_of(tracking_ref) if message == "update by push"][-10:]

    def git_files(self) -> dict[str, list[int]]:
        return git_files_in(self.common_dir)

    @property
    def has_its_whole_history(self) -> bool:
        """Whether the repository is neither a shallow clone nor a partial one."""
        return not self.shallow_commits and not glob.glob(f"{glob.escape(self.common_dir)}/objects/pack/*.promisor")

    @cached_property
    def shallow_commits(self) -> list[str]:
        """The commits at which a shallow clone's history is cut off."""
        return self._words_in("shallow")

    def _words_in(self, name: str) -> list[str]:
        """Returns the words of a file in `.git`, or none if the file is missing."""
        path = f"{self.common_dir}/{name}"
        if not os.path.exists(path):
            return []
        with open(path, errors="surrogateescape") as file:
            return file.read().split()

    def remote_outlives_the_box(self, ref: str) -> bool:
        """Returns whether the remote of a remote-tracking ref will still exist after this box is gone.

        A folder of this box will not, and another box may not.
        """
        url = self.setting(f"remote.{ref.split('/')[2]}.url")
        return not (url is None or _ANOTHER_BOX.fullmatch(url) or is_on_this_disk(url))

    def worktrees(self) -> dict[str, list[str]]:
        """Returns a list for each other worktree, by its path: its HEAD, followed by its uncommitted changes."""
        worktrees: dict[str, list[str]] = {}
        if os.path.isdir(f"{self.common_dir}/worktrees"):
            for line in self.git.fields("worktree", "list", "--porcelain", "-z"):
                kind, _, value = line.partition(" ")
                if kind == "worktree":
                    place = value
                elif kind == "HEAD" and os.path.realpath(place) != self.folder:
                    worktrees[place] = [value, *_uncommitted_changes(place)]
        return worktrees

    def note(self) -> Before:
        """Returns a record of the repository's present state, for the baseline."""
        stashes = [new for _, new, _ in self.log_of("refs/stash")] if "refs/stash" in self.refs else []
        worktrees = self.worktrees()
        worktree_heads = [head for head, *_ in worktrees.values()]
        known = [self.head, *self.refs.values(), *stashes, *worktree_heads]
        return Before(
            head=self.head,
            refs=self.refs,
            known=list(dict.fromkeys(filter(None, known))),
            excluded=self._held_elsewhere(),
            staged={path: _as_stored(new) for path, (_, new) in self.staged.items()},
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
        """Returns the starting state of a repository that the run made: what was cloned, or else nothing.

        `held_elsewhere` lists the excluded commits of the box's other repositories, since this may be a clone of one.
        """
        log = self.log_of("HEAD")
        if not log:
            return Before()
        _, head, message = log[0]
        if not message.startswith("clone: "):
            return Before()
        cloned = self._refs_from_the_clone()
        is_from_outside = self.remote_outlives_the_box("refs/remotes/origin/HEAD")
        excluded = [head, *cloned.values()] if is_from_outside else held_elsewhere
        return Before(head=head, refs=cloned, known=[head, *cloned.values()], excluded=excluded)

    def _refs_from_the_clone(self) -> dict[str, str]:
        """Returns the refs that came with the clone, or none if they cannot be told from later ones.

        A clone packs the tags and branches of its origin, and the refs that are made later are loose. That tells
        nothing once `git gc` has packed those too. `packed-refs` then has local branches, or is newer than the origin's
        HEAD, which a clone writes just after `packed-refs`.
        """
        packed = f"{self.common_dir}/packed-refs"
        origins_head = f"{self.common_dir}/refs/remotes/origin/HEAD"
        if not (os.path.exists(packed) and os.path.exists(origins_head)):
            return {}
        has_local_branches = any(word.startswith("refs/heads/") for word in self._words_in("packed-refs"))
        if has_local_branches or os.stat(packed).st_mtime_ns > os.stat(origins_head).st_mtime_ns:
            return {}
        return {ref: oid for ref, oid in self.refs.items() if not os.path.exists(f"{self.common_dir}/{ref}")}

    def _held_elsewhere(self) -> list[str]:
        """Returns the commits that the owner has pushed here, and the tips of remotes that outlive the box."""
        on_remotes = (
            oid
            for ref, oid in self.refs.items()
            if ref.startswith("refs/remotes/") and self.remote_outlives_the_box(ref)
        )
        return list(dict.fromkeys([*self._words_in(PUSHED_TIPS), *on_remotes]))

    def committed(self, before: Before, head: str | None) -> dict[str, tuple[Entry | None, Entry | None]]:
        """Returns what has been committed since the run began: the changes from `before.head` to `head`."""
        if before.head == head:
            return {}
        empty = self.git.lines("mktree")[0]
        return self.git.changes("diff-tree", before.head or empty, head or empty)

    def newly_staged(self, before: Before) -> dict[str, tuple[Entry | None, Entry | None]]:
        """Returns the staged changes, except those that were already staged before the run."""
        return {
            path: (old, new)
            for path, (old, new) in self.staged.items()
            if path not in before.staged or before.staged[path] != _as_stored(new)
        }

    def ignored(self, paths: Iterable[str], tracked: Callable[[set[str]], set[str]]) -> set[str]:
        """Returns the paths that git ignores.

        `tracked` is given the paths that match an ignore rule, and returns those that git tracks all the same.
        """
        # check-ignore refuses a path that leads through a link, as the path of a deleted file may.
        parents = {path: os.path.dirname(f"{self.folder}/{path}") for path in paths}
        real_parents = {parent for parent in set(parents.values()) if os.path.realpath(parent) == parent}
        to_check = [f"./{path}" for path, parent in parents.items() if parent in real_parents]
        matching: set[str] = set()
        if to_check:
            listed = self.git.fields("check-ignore", "--no-index", "-z", "--stdin", stdin=to_check, allowed=(0, 1))
            matching = {path[2:] for path in listed}
        return matching - tracked(matching)

    def scratch(self) -> Git:
        """Returns a `Git` for this repository that uses an empty scratch index."""
        return self.git.with_index(f"{STORE}/scratch")

    def log(self, tip: str, bases: list[str]) -> list[dict[str, str]]:
        """Returns the latest 200 commits that lead from the bases to the tip, oldest first."""
        options = ("-200", "--reverse", "--no-show-signature", "--encoding=UTF-8", "--format=%H%x00%an%x00%s")
        span = [tip, *(f"^{base}" for base in bases)]
        listed = self.git.raw("log", *options, "--ignore-missing", "--stdin", "--", stdin="\n".join(span).encode())
        commits = []
        for line in listed.split(b"\n"):
            fields = line.decode(errors="replace").split("\0")
            if len(fields) == 3:
                oid, author, subject = fields
                commits.append({"id": oid, "author": author[:200], "subject": subject[:1000]})
        return commits


def _as_stored(entry: Entry | None) -> list[str] | None:
    """Returns an entry as `Before.staged` holds it. That is a list, since JSON has no tuples."""
    return list(entry) if entry else None


def _uncommitted_changes(worktree: str) -> list[str]:
    """Returns the lines of a worktree's `git status`, followed by the change times of the files that they name."""
    if not os.path.isdir(worktree):
        return []
    lines = Git(worktree).fields("status", "--porcelain", "-z", "--untracked-files=all")
    paths = (os.path.join(worktree, line[3:]) for line in lines)
    times = [str(os.lstat(path).st_ctime_ns) for path in paths if os.path.lexists(path)]
    return lines + times


def git_files_in(git_dir: str) -> dict[str, list[int]]:
    """Returns the size and time of each file in a `.git`, by its path there. The stores of objects are left out."""
    signatures = {}
    for parent, folders, files in os.walk(git_dir):
        if "HEAD" in files:
            folders[:] = [name for name in folders if name not in _OBJECT_STORES]
        for name in files:
            path = f"{parent}/{name}"
            with suppress(FileNotFoundError):
                status = os.lstat(path)
                signatures[path[len(git_dir) + 1 :]] = [status.st_size, status.st_mtime_ns]
    return signatures


def is_on_this_disk(url: str) -> bool:
    """Returns whether a remote's URL is a path on the box's own disk. A path in the shared folder is not."""
    is_local = url.startswith(("/", ".", "~", "file:")) or ":" not in url
    return is_local and not url.removeprefix("file://").startswith(f"{SHARED_FOLDER}/")
