"""Makes the branch of one repository: the run's commits, and one more for what it left uncommitted."""

import os
from dataclasses import dataclass, field

from box_guest.saving.files import Files
from box_guest.saving.git import GITLINK, Entry
from box_guest.saving.repository import Before, Repository

_MOST_TAGS = 50
"""More new ones than this were fetched, not made."""


@dataclass
class Branch:
    """Paths are from the repository's root."""

    repository: Repository
    before: Before
    committed: dict[str, tuple[Entry | None, Entry | None]] = field(init=False)
    staged: dict[str, tuple[Entry | None, Entry | None]] = field(init=False)
    entries: dict[str, Entry | None] = field(default_factory=dict)
    """Each path that the run touched, as the branch's last commit has it."""
    tip: str | None = None

    def __post_init__(self) -> None:
        self.committed, self.staged = self.repository.committed(self.before), self.repository.newly_staged(self.before)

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
        found = self.repository.git.entries_in(self.repository.head, folders)
        found |= {path: new for path, (_, new) in self.repository.staged.items() if new}
        return {path for path in folders if found.get(path, ("",))[0] == GITLINK}

    def commit(self, changed: set[str], ignored: set[str], earlier_tip: str | None, box: str) -> None:
        """Only what the run touched is added, so what was there before it, as a set-up leaves it, stays out."""
        repository, files = self.repository, Files(self.repository.folder)
        git, head = repository.git, repository.head
        paths = (changed - ignored) | self.committed.keys() | self.staged.keys()
        known = git.entries_in(head, paths)
        links = {path for path, (_, new) in self.staged.items() if new and new[0] == GITLINK}
        links |= {path for path, entry in known.items() if entry[0] == GITLINK}
        present = [path for path in paths - ignored if files.is_file(path) or (path in links and files.mode(path))]
        now = repository.scratch().hash_files(present, {path: known[path] for path in present if path in known})
        self.entries = {path: now.get(path) or repository.sparse.get(path) for path in paths}
        uncommitted = {path: entry for path, entry in self.entries.items() if entry != known.get(path)}
        self.tip = head
        if uncommitted:
            tree = git.edit_tree(head and git.lines("rev-parse", f"{head}^{{tree}}")[0], uncommitted)
            same = f"{tree} {head or ''}"
            if earlier_tip and git.value("log", "-1", "--ignore-missing", "--format=%T %P", earlier_tip) == same:
                self.tip = earlier_tip
            else:
                message = f"Commit what the run in {box} left uncommitted"
                (self.tip,) = git.lines(
                    "commit-tree", "--no-gpg-sign", "-m", message, *(["-p", head] if head else []), tree
                )

    @property
    def new_tags(self) -> dict[str, str]:
        refs = self.repository.refs.items()
        tags = {ref: oid for ref, oid in refs if ref.startswith("refs/tags/") and self.before.refs.get(ref) != oid}
        return tags if len(tags) <= _MOST_TAGS else {}

    @property
    def has_work(self) -> bool:
        return self.tip != self.before.head or bool(self.new_tags)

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
