"""Keeps out of the branch whatever was in a repository's folder before the run, but in none of its commits.

Such inherited content is of two kinds. An untracked file such as `.env` stays out whatever the run does to it. An
uncommitted change, such as an install makes to a lock file, stays out unless the run changes that file too. If the run
commits inherited content, as by `git add -A`, its commits are rewritten without it.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from box_guest.saving.files import STORE
from box_guest.saving.git import GITLINK, Entry, Git, split_fields
from box_guest.saving.repository import Before, Repository

Noted = Callable[[set[str]], dict[str, Entry]]
"""A function that takes paths, and returns the entries that the baseline has for them."""
_HEADERS_TO_REPLACE = re.compile(rb"(?m)^(tree|parent|gpgsig|gpgsig-sha256|mergetag) .*\n( .*\n)*")


@dataclass
class Inherited:
    """Finds one repository's inherited files and changes, and takes them out of the run's commits."""

    _repository: Repository
    _before: Before
    _noted: Noted | None
    """Looks up files in the baseline. None for a repository outside the working folder, whose files are not there."""
    _merge_base: str | None
    _settled: list[str]
    """Commits whose files are no longer in question: the base, and what earlier attempts saved."""
    replacements: dict[str, str | None] = field(default_factory=dict)
    """The replacement of each rewritten commit. It is None for a first commit of which nothing is left."""
    left_out: set[str] = field(default_factory=set)
    """The paths whose inherited content was kept out of the branch."""

    def untracked(self, paths: set[str]) -> set[str]:
        """Returns the paths that existed before the run, and are in no settled commit."""
        if not (paths and self._before.was_there):
            return set()
        untracked = paths.intersection(self._before.untracked)
        if self._noted:
            untracked.update(self._noted(paths))
        for commit in self._settled:
            untracked -= self._repository.git.entries_in(commit, untracked).keys()
        return untracked

    def changes(self, paths: set[str]) -> dict[str, dict[Entry | None, Entry]]:
        """Finds the paths that had an uncommitted change before the run.

        Returns a mapping for each such path, from its entry with that change to its clean entry, without the change.
        If the base has moved and changed the file too, the mapping has a second pair, for the change on top of the new
        base.
        """
        if not (paths and self._noted and self._before.was_there):
            return {}
        git = self._repository.git
        noted = self._noted(paths)
        committed = {path: old for path, old in git.entries_in(self._before.head, paths).items() if old[0] != GITLINK}
        changes = {path: {noted.get(path): old} for path, old in committed.items() if noted.get(path) != old}
        if not changes:
            return {}
        for path, newer in git.entries_in(self._merge_base, changes).items():
            if newer != committed[path] and path in noted:
                merged = self._merged(newer, committed[path], noted[path])
                if merged:
                    changes[path][merged] = newer
        # A version that a settled commit has is no longer in question.
        for commit in self._settled:
            settled_entries = git.entries_in(commit, changes)
            for path, clean_entries in changes.items():
                clean_entries.pop(settled_entries.get(path), None)
        return {path: clean_entries for path, clean_entries in changes.items() if clean_entries}

    def _merged(self, *versions: Entry) -> Entry | None:
        """Merges three versions of a file: ours, the common ancestor and theirs. Returns None if they conflict."""
        git = Git(self._repository.folder, env={"GIT_ALTERNATE_OBJECT_DIRECTORIES": f"{STORE}/objects"})
        files = [f"{STORE}/version-{number}" for number in range(len(versions))]
        for path, (_, oid) in zip(files, versions, strict=True):
            with open(path, "wb") as file:
                file.write(git.raw("cat-file", "blob", oid, allowed=(0, 128)))
        if not git.succeeds("merge-file", "--quiet", *files):
            return None
        return versions[0][0], git.lines("hash-object", "--no-filters", files[0])[0]

    def take_out_of(self, head: str | None, others: Iterable[str]) -> str | None:
        """Rewrites the run's commits without the inherited files and changes, and returns the new head.

        `others` are commits that are not the run's to change.
        """
        if not (head and self._before.was_there) or head in self._settled:
            return head
        git = self._repository.git
        span = [head, *(f"^{oid}" for oid in (*self._settled, *others))]
        listed = git.lines(
            "rev-list", "--reverse", "--topo-order", "--parents", "--ignore-missing", "--stdin", stdin=span
        )
        commits = {commit: parents for commit, *parents in map(str.split, listed)}
        diff = ("diff-tree", "--stdin", "-r", "-c", "--root", "--name-only", "--no-commit-id", "--no-renames", "-z")
        commit_lines = "".join(f"{commit}\n" for commit in commits).encode()
        touched = set(split_fields(git.raw(*diff, stdin=commit_lines)))
        untracked = self.untracked(touched)
        changes = self.changes(touched)
        if untracked or changes:
            for commit, parents in commits.items():
                entries = git.entries_in(commit, untracked | changes.keys())
                edits: dict[str, Entry | None] = dict.fromkeys(untracked & entries.keys())
                for path, clean_entries in changes.items():
                    if entries.get(path) in clean_entries:
                        edits[path] = clean_entries[entries.get(path)]
                if edits or any(parent in self.replacements for parent in parents):
                    self.left_out |= edits.keys()
                    self.replacements[commit] = self._rewrite(commit, parents, edits)
        return self.replacements.get(head, head)

    def _rewrite(self, commit: str, parents: list[str], edits: dict[str, Entry | None]) -> str | None:
        """Returns a copy of the commit with these edits, on top of its parents' replacements.

        The copy has the same author, times and message, so that each save arrives at the same commit. If the copy would
        change nothing and is not a merge, its parent is returned instead, or None if it has no parent.
        """
        git = self._repository.git
        headers, _, message = git.raw("cat-file", "commit", commit).partition(b"\n\n")
        old_tree = headers.split(None, 2)[1].decode()
        tree = git.edit_tree(old_tree, edits)
        replaced_parents = (self.replacements.get(parent, parent) for parent in parents)
        new_parents = list(dict.fromkeys(filter(None, replaced_parents)))
        if not new_parents and git.lines("mktree") == [tree]:
            return None
        if len(new_parents) == 1 and git.lines("rev-parse", f"{new_parents[0]}^{{tree}}") == [tree]:
            return new_parents[0]
        new_headers = "".join([f"tree {tree}\n", *(f"parent {parent}\n" for parent in new_parents)]).encode()
        kept_headers = _HEADERS_TO_REPLACE.sub(b"", headers + b"\n")
        content = new_headers + kept_headers + b"\n" + message
        return git.raw("hash-object", "-t", "commit", "-w", "--stdin", stdin=content).decode().strip()
