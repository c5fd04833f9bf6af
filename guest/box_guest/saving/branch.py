"""Makes the branch of one repository: the run's commits, and one more for what it left uncommitted."""

import os
from dataclasses import dataclass, field
from functools import cached_property

from box_guest.saving.commit_message import commit_message
from box_guest.saving.files import Files
from box_guest.saving.git import GITLINK, Entry
from box_guest.saving.inherited import Inherited, Noted
from box_guest.saving.merge_base import merge_base
from box_guest.saving.repository import Before, Repository

_FEW_TAGS = 50
"""If more new tags than this point to commits that only a remote has, they are taken to have come with a fetch."""


@dataclass
class Branch:
    """The branch that a save makes of one repository. Paths are relative to the repository's root."""

    repository: Repository
    before: Before
    earlier_tips: list[str]
    """The tips of the earlier saves, oldest first."""
    noted: Noted | None
    entries: dict[str, Entry | None] = field(default_factory=dict)
    """Each path that the run touched, as the branch's last commit has it."""
    tip: str | None = None
    flattened: set[str] = field(default_factory=set)
    """Repositories inside this one that were added by accident, as by `git add -A`. The branch has their files."""

    def __post_init__(self) -> None:
        repository = self.repository
        before = self.before
        self.merge_base = merge_base(repository, before)
        settled = dict.fromkeys(filter(None, [before.head, self.merge_base, *self.earlier_tips[-1:]]))
        self.inherited = Inherited(repository, before, self.noted, self.merge_base, list(settled))
        self.head = self.inherited.take_out_of(repository.head, [*before.known, *self.on_remotes.values()])
        """The last of the run's own commits."""
        self.committed = repository.committed(before, self.head)
        staged = repository.newly_staged(before)
        left_out = self.inherited.untracked(set(staged))
        for path, clean_entries in self.inherited.changes(set(staged)).items():
            _, staged_entry = staged[path]
            if staged_entry in clean_entries:
                left_out.add(path)
        self.staged = {path: change for path, change in staged.items() if path not in left_out}
        """The changes that the run staged, except for files and changes that were there before it."""

    def ignored(self, paths: set[str]) -> set[str]:
        """Returns the paths that match an ignore rule, and that git does not track."""
        return self.repository.ignored(paths, self._tracked)

    def _tracked(self, paths: set[str]) -> set[str]:
        """Returns the paths that git tracks, or whose deletion the run has committed."""
        staged = self.repository.staged
        in_head = self.repository.git.entries_in(self.repository.head, paths)
        tracked = set()
        for path in paths:
            if path in staged:
                _, staged_entry = staged[path]
                if staged_entry:
                    tracked.add(path)
            elif path in in_head or path in self.committed:
                tracked.add(path)
        return tracked

    def submodules(self, folders: list[str]) -> set[str]:
        """Returns the submodules among `folders`, which are the repositories inside this one.

        A repository that the run added with no entry in `.gitmodules` is noted as `flattened` instead. A pointer to a
        commit is of no use to whoever fetches, unless `.gitmodules` says where that commit is.
        """
        git = self.repository.git
        entries = git.entries_in(self.head, folders)
        entries |= {path: new for path, (_, new) in self.repository.staged.items() if new}
        links = {path for path in folders if path in entries and entries[path][0] == GITLINK}
        new_links = links - git.entries_in(self.before.head, links).keys()
        if new_links:
            query = ("config", "--file", ".gitmodules", "-z", "--get-regexp", r"\.path$")
            registered = {setting.partition("\n")[2] for setting in git.fields(*query, allowed=(0, 1))}
            self.flattened = new_links - registered
        return links - self.flattened

    def commit(self, changed: set[str], ignored: set[str], subject: str) -> None:
        """Commits what the run left uncommitted, without moving any ref, and sets `entries` and `tip`.

        Only paths that the run touched are added, so what was there before the run, as a set-up leaves it, stays out.
        """
        untracked = self.inherited.untracked(changed - ignored - self.committed.keys())
        self.inherited.left_out |= untracked
        paths = (changed - ignored - untracked) | self.committed.keys() | self.staged.keys()
        in_head = self.repository.git.entries_in(self.head, paths)
        self.entries = self._present_entries(paths, ignored, in_head)
        # Undo inherited changes. If the run committed nothing, each of the files differs from what it was before the
        # run, so there are none to undo.
        if self.committed:
            differing = {path for path, entry in self.entries.items() if entry != in_head.get(path)}
            for path, clean_entries in self.inherited.changes(differing).items():
                entry = self.entries[path]
                self.entries[path] = clean_entries.get(entry, entry)
        uncommitted = {path: entry for path, entry in self.entries.items() if entry != in_head.get(path)}
        self.tip = self._commit_on_head(uncommitted, in_head, subject) if uncommitted else self.head

    def _present_entries(
        self, paths: set[str], ignored: set[str], in_head: dict[str, Entry]
    ) -> dict[str, Entry | None]:
        """Stores the files in the repository, and returns each path's entry, or None if it is gone or ignored."""
        repository = self.repository
        files = Files(repository.folder)
        links = {path for path, (_, new) in self.staged.items() if new and new[0] == GITLINK}
        links |= {path for path, (mode, _) in in_head.items() if mode == GITLINK}
        links -= self.flattened
        present = [path for path in paths - ignored if files.is_file(path) or (path in links and files.mode(path))]
        known = {path: in_head[path] for path in present if path in in_head}
        stored = repository.scratch().hash_files(present, known)
        return {path: stored.get(path) or repository.sparse.get(path) for path in paths}

    def _commit_on_head(self, uncommitted: dict[str, Entry | None], in_head: dict[str, Entry], subject: str) -> str:
        """Returns a commit of these changes on top of `head`. The last save's tip is reused if it is such a commit."""
        git = self.repository.git
        head = self.head
        head_tree = git.lines("rev-parse", f"{head}^{{tree}}")[0] if head else None
        tree = git.edit_tree(head_tree, uncommitted)
        if self.earlier_tips:
            last_tip = self.earlier_tips[-1]
            tree_and_parents = git.value("log", "-1", "--ignore-missing", "--format=%T %P", last_tip)
            if tree_and_parents == f"{tree} {head or ''}":
                return last_tip
        # The task's words describe this commit only if the run has made none of its own.
        is_all_the_work = head in (self.before.head, self.merge_base, *self.earlier_tips)
        message = commit_message(subject if is_all_the_work else "", uncommitted, in_head)
        parents = ["-p", head] if head else []
        (commit,) = git.lines("commit-tree", "--no-gpg-sign", *parents, tree, stdin=[message.rstrip()])
        return commit

    @cached_property
    def on_remotes(self) -> dict[str, str]:
        """The remote-tracking refs whose commits are safe: they were fetched, or pushed to outside this box."""
        repository = self.repository

        def is_safe(ref: str) -> bool:
            if self.before.refs.get(ref) == repository.refs[ref] or repository.remote_outlives_the_box(ref):
                return True
            has_remote = repository.setting(f"remote.{ref.split('/')[2]}.url") is not None
            return has_remote and not any("by push" in message for *_, message in repository.log_of(ref))

        return {ref: oid for ref, oid in repository.refs.items() if ref.startswith("refs/remotes/") and is_safe(ref)}

    @cached_property
    def new_refs(self) -> dict[str, str]:
        """The branches and tags that the run made or moved, other than by following a remote."""
        moved = {
            ref: self.inherited.replacements.get(oid) or oid
            for ref, oid in self.repository.refs.items()
            if ref.startswith(("refs/heads/", "refs/tags/")) and self.before.refs.get(ref) != oid
        }
        moved.pop(self.repository.branch or "", None)
        if not (moved and self.on_remotes):
            return moved
        git = self.repository.git
        own_commits = filter(None, (self.tip, self.before.head))
        span = [*self.on_remotes.values(), *(f"^{oid}" for oid in own_commits)]
        only_on_remotes = set(git.lines("rev-list", "--ignore-missing", "--stdin", stdin=span))
        commits = git.lines("cat-file", "--batch-check=%(objectname)", stdin=(f"{oid}^{{}}" for oid in moved.values()))
        followed = {ref for ref, commit in zip(moved, commits, strict=True) if commit in only_on_remotes}
        tags = {ref for ref in followed if ref.startswith("refs/tags/")}
        left_out = followed if len(tags) > _FEW_TAGS else followed - tags
        return {ref: oid for ref, oid in moved.items() if ref not in left_out}

    @property
    def new_tags(self) -> dict[str, str]:
        return {ref: oid for ref, oid in self.new_refs.items() if ref.startswith("refs/tags/")}

    @property
    def has_work(self) -> bool:
        return self.tip != self.before.head or bool(self.new_refs)

    @property
    def changes_the_tree(self) -> bool:
        """Whether the tip's files differ from the merge base's. They do not if the commits undo each other."""
        if self.tip == self.merge_base:
            return False
        if not (self.tip and self.merge_base):
            return True
        trees = self.repository.git.lines("rev-parse", f"{self.tip}^{{tree}}", f"{self.merge_base}^{{tree}}")
        return len(set(trees)) > 1

    def filters(self) -> set[str]:
        """Returns the names of the git filters that the branch's new files went through.

        Whatever a filter takes out of a file is in no commit.
        """
        paths = [
            path
            for path, entry in self.entries.items()
            if entry and os.path.lexists(f"{self.repository.folder}/{path}")
        ]
        git = self.repository.scratch()
        if not paths:
            return set()
        # check-attr prints three fields for each file: its path, the attribute's name and the attribute's value.
        names = set(git.fields("check-attr", "-z", "--stdin", "filter", stdin=paths)[2::3])
        names -= {"unspecified", "unset", "set"}

        def is_configured(name: str) -> bool:
            return any(git.value("config", f"filter.{name}.{key}") for key in ("clean", "process"))

        return set(filter(is_configured, names))
