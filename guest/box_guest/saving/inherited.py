"""Keeps what was in a repository's folder before the run, and in none of its commits, out of the branch.

That is an untracked file such as `.env`, whatever the run does to it, and a change such as an install makes to a lock
file, unless the run changes that file too. A run that commits them, as by `git add -A`, has its commits made again.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from box_guest.saving.files import STORE
from box_guest.saving.git import GITLINK, Entry, Git, split_fields
from box_guest.saving.repository import Before, Repository

Noted = Callable[[set[str]], dict[str, Entry]]
"""Gives those of some paths that the baseline has."""
_HEADERS_TO_REPLACE = re.compile(rb"(?m)^(tree|parent|gpgsig|gpgsig-sha256|mergetag) .*\n( .*\n)*")


@dataclass
class Inherited:
    _repository: Repository
    _before: Before
    _noted: Noted | None
    """None for a repository outside the working folder, whose files are not in the baseline."""
    _merge_base: str | None
    _settled: list[str]
    """Commits whose files are no longer in question: the base, and what earlier attempts saved."""
    replacements: dict[str, str | None] = field(default_factory=dict)
    """For each commit that was made again, the new one. It is None for a first commit of which nothing is left."""
    left_out: set[str] = field(default_factory=set)

    def untracked(self, paths: set[str]) -> set[str]:
        if not (paths and self._before.was_there):
            return set()
        found = paths.intersection(self._before.untracked) | (self._noted(paths) if self._noted else {}).keys()
        for commit in self._settled:
            found -= self._repository.git.entries_in(commit, found).keys()
        return found

    def changes(self, paths: set[str]) -> dict[str, dict[Entry | None, Entry]]:
        """For each of those that had an uncommitted change: the entry with that change, and the one without.

        If the base has moved and changed the file too, there is a second pair, for the change on top of the new base.
        """
        if not (paths and self._noted and self._before.was_there):
            return {}
        git, noted = self._repository.git, self._noted(paths)
        committed = {path: old for path, old in git.entries_in(self._before.head, paths).items() if old[0] != GITLINK}
        found = {path: {noted.get(path): old} for path, old in committed.items() if noted.get(path) != old}
        for path, newer in git.entries_in(self._merge_base, found).items():
            if (
                newer != committed[path]
                and path in noted
                and (both := self._merged(newer, committed[path], noted[path]))
            ):
                found[path][both] = newer
        for commit in self._settled if found else ():
            theirs = git.entries_in(commit, found)
            for path, pairs in found.items():
                pairs.pop(theirs.get(path), None)
        return {path: pairs for path, pairs in found.items() if pairs}

    def _merged(self, *versions: Entry) -> Entry | None:
        """Of ours, the common one and theirs. None if they conflict."""
        git = Git(self._repository.folder, env={"GIT_ALTERNATE_OBJECT_DIRECTORIES": f"{STORE}/objects"})
        files = [f"{STORE}/version-{number}" for number in range(len(versions))]
        for path, (_, oid) in zip(files, versions, strict=True):
            with open(path, "wb") as file:
                file.write(git.raw("cat-file", "blob", oid, allowed=(0, 128)))
        if not git.succeeds("merge-file", "--quiet", *files):
            return None
        return versions[0][0], git.lines("hash-object", "--no-filters", files[0])[0]

    def take_out_of(self, head: str | None, others: Iterable[str]) -> str | None:
        """Returns the head without them. `others` are commits that are not the run's to change."""
        if not (head and self._before.was_there) or head in self._settled:
            return head
        git, span = self._repository.git, [head, *(f"^{oid}" for oid in (*self._settled, *others))]
        listed = git.lines(
            "rev-list", "--reverse", "--topo-order", "--parents", "--ignore-missing", "--stdin", stdin=span
        )
        commits = {commit: parents for commit, *parents in map(str.split, listed)}
        names = ("diff-tree", "--stdin", "-r", "-c", "--root", "--name-only", "--no-commit-id", "--no-renames", "-z")
        touched = set(split_fields(git.raw(*names, stdin="".join(f"{commit}\n" for commit in commits).encode())))
        untracked, changes = self.untracked(touched), self.changes(touched)
        for commit, parents in commits.items() if untracked or changes else ():
            entries = git.entries_in(commit, untracked | changes.keys())
            edits: dict[str, Entry | None] = dict.fromkeys(untracked & entries.keys())
            edits |= {path: pairs[entries.get(path)] for path, pairs in changes.items() if entries.get(path) in pairs}
            if edits or not self.replacements.keys().isdisjoint(parents):
                self.left_out |= edits.keys()
                self.replacements[commit] = self._make_again(commit, parents, edits)
        return self.replacements.get(head, head)

    def _make_again(self, commit: str, parents: list[str], edits: dict[str, Entry | None]) -> str | None:
        """With the same author, times and message, so that each save arrives at the same commit."""
        git = self._repository.git
        headers, _, message = git.raw("cat-file", "commit", commit).partition(b"\n\n")
        tree = git.edit_tree(headers.split(None, 2)[1].decode(), edits)
        new_parents = list(dict.fromkeys(filter(None, (self.replacements.get(parent, parent) for parent in parents))))
        if len(new_parents) <= 1:
            before = git.lines("rev-parse", f"{new_parents[0]}^{{tree}}") if new_parents else git.lines("mktree")
            if before == [tree]:
                return next(iter(new_parents), None)
        links = "".join([f"tree {tree}\n", *(f"parent {parent}\n" for parent in new_parents)]).encode()
        content = links + _HEADERS_TO_REPLACE.sub(b"", headers + b"\n") + b"\n" + message
        return git.raw("hash-object", "-t", "commit", "-w", "--stdin", stdin=content).decode().strip()
