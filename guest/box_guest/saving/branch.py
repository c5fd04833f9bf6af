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
"""More new tags than this on commits that only a remote has came with a fetch."""


@dataclass
class Branch:
    """Paths are from the repository's root."""

    repository: Repository
    before: Before
    earlier_tips: list[str]
    """Those of the earlier saves, oldest first."""
    noted: Noted | None
    entries: dict[str, Entry | None] = field(default_factory=dict)
    """Each path that the run touched, as the branch's last commit has it."""
    tip: str | None = None
    flattened: set[str] = field(default_factory=set)
    """Repositories inside this one that were added by accident, as by `git add -A`. The branch has their files."""

    def __post_init__(self) -> None:
        repository, before = self.repository, self.before
        self.merge_base = merge_base(repository, before)
        settled = dict.fromkeys(filter(None, [before.head, self.merge_base, *self.earlier_tips[-1:]]))
        self.inherited = Inherited(repository, before, self.noted, self.merge_base, list(settled))
        self.head = self.inherited.take_out_of(repository.head, [*before.known, *self.on_remotes.values()])
        """The last of the run's own commits."""
        self.committed = repository.committed(before, self.head)
        staged = repository.newly_staged(before)
        left_out = self.inherited.untracked(set(staged))
        left_out |= {path for path, pairs in self.inherited.changes(set(staged)).items() if staged[path][1] in pairs}
        self.staged = {path: change for path, change in staged.items() if path not in left_out}

    def ignored(self, paths: set[str]) -> set[str]:
        def tracked(matching: set[str]) -> set[str]:
            staged = self.repository.staged
            in_head = self.repository.git.entries_in(self.repository.head, matching)
            return {
                path
                for path in matching
                if (staged[path][1] if path in staged else path in in_head or path in self.committed)
            }

        return self.repository.ignored(paths, tracked)

    def submodules(self, folders: list[str]) -> set[str]:
        """Picks them from the repositories inside this one, and notes as `flattened` those that only look like one.

        A pointer to a commit is of no use to whoever fetches, unless `.gitmodules` says where that commit is.
        """
        found = self.repository.git.entries_in(self.head, folders)
        found |= {path: new for path, (_, new) in self.repository.staged.items() if new}
        links = {path for path in folders if found.get(path, ("",))[0] == GITLINK}
        if new := links - self.repository.git.entries_in(self.before.head, links).keys():
            query = ("config", "--file", ".gitmodules", "-z", "--get-regexp", r"\.path$")
            registered = {setting.partition("\n")[2] for setting in self.repository.git.fields(*query, allowed=(0, 1))}
            self.flattened = new - registered
        return links - self.flattened

    def commit(self, changed: set[str], ignored: set[str], subject: str) -> None:
        """Only what the run touched is added, so what was there before it, as a set-up leaves it, stays out."""
        repository, files = self.repository, Files(self.repository.folder)
        git, head = repository.git, self.head
        untracked = self.inherited.untracked(changed - ignored - self.committed.keys())
        self.inherited.left_out |= untracked
        paths = (changed - ignored - untracked) | self.committed.keys() | self.staged.keys()
        known = git.entries_in(head, paths)
        links = {path for path, (_, new) in self.staged.items() if new and new[0] == GITLINK}
        links |= {path for path, entry in known.items() if entry[0] == GITLINK}
        links -= self.flattened
        present = [path for path in paths - ignored if files.is_file(path) or (path in links and files.mode(path))]
        now = repository.scratch().hash_files(present, {path: known[path] for path in present if path in known})
        self.entries = {path: now.get(path) or repository.sparse.get(path) for path in paths}
        if self.committed:  # Otherwise each of the files differs from what it was before the run.
            differing = {path for path, entry in self.entries.items() if entry != known.get(path)}
            for path, pairs in self.inherited.changes(differing).items():
                self.entries[path] = pairs.get(self.entries[path], self.entries[path])
        uncommitted = {path: entry for path, entry in self.entries.items() if entry != known.get(path)}
        self.tip = head
        if uncommitted:
            tree = git.edit_tree(head and git.lines("rev-parse", f"{head}^{{tree}}")[0], uncommitted)
            same = f"{tree} {head or ''}"
            for earlier_tip in self.earlier_tips[-1:]:
                if git.value("log", "-1", "--ignore-missing", "--format=%T %P", earlier_tip) == same:
                    self.tip = earlier_tip
                    return
            # The task's words describe this commit only if the run has made none of its own.
            is_all_the_work = head in (self.before.head, self.merge_base, *self.earlier_tips)
            message = commit_message(subject if is_all_the_work else "", uncommitted, known)
            parents = ["-p", head] if head else []
            (self.tip,) = git.lines("commit-tree", "--no-gpg-sign", *parents, tree, stdin=[message.rstrip()])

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
        git, own = self.repository.git, filter(None, (self.tip, self.before.head))
        span = [*self.on_remotes.values(), *(f"^{oid}" for oid in own)]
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
        """Commits that undo each other do not."""
        if self.tip == self.merge_base or not (self.tip and self.merge_base):
            return self.tip != self.merge_base
        return (
            len(set(self.repository.git.lines("rev-parse", f"{self.tip}^{{tree}}", f"{self.merge_base}^{{tree}}"))) > 1
        )

    def filters(self) -> set[str]:
        """Those through which the branch's new files went. What a filter takes out is in no commit."""
        paths = [
            path
            for path, entry in self.entries.items()
            if entry and os.path.lexists(f"{self.repository.folder}/{path}")
        ]
        git = self.repository.scratch()
        names = set(git.fields("check-attr", "-z", "--stdin", "filter", stdin=paths)[2::3] if paths else ())
        names -= {"unspecified", "unset", "set"}
        return {
            name for name in names if any(git.value("config", f"filter.{name}.{it}") for it in ("clean", "process"))
        }
