"""The save itself: the patches, a branch for each repository, and what else a rebuilt box would need."""

import glob
import io
import os
from typing import Any

from box_guest import LFS_LEFTOVER, MAX_DIFF
from box_guest.saving import processes
from box_guest.saving.baseline import Baseline, open_repositories, sparse_entries
from box_guest.saving.branch import Branch
from box_guest.saving.files import Files
from box_guest.saving.git import GITLINK, Entry, TooLargeError
from box_guest.saving.leftovers import leftovers

_MOST_LISTED = 1000


class Save:
    """Paths are from the baseline's root, but for those of a `Branch`."""

    def __init__(self, baseline: Baseline) -> None:
        self._baseline, self._files = baseline, Files(baseline.root)
        # Before the folder is looked at, so that no process can write and end in between unseen.
        self._has_stragglers = processes.any_started_since(baseline.moment)
        self._survey = self._files.survey(baseline.folders)
        repositories = open_repositories(baseline.root, self._survey.repositories)
        self._sparse = sparse_entries(self._files, repositories)
        self._branches = {
            folder: Branch(it, baseline.repositories.get(folder) or it.as_it_was_made())
            for folder, it in repositories.items()
        }

    def run(self, box: str, conversation: list[str]) -> tuple[dict[str, Any], list[bytes]]:
        """Returns the description, and the parts whose sizes it gives."""
        files, baseline = self._files, self._baseline
        tracked = {
            os.path.join(folder, path) for folder, it in self._branches.items() for path in (*it.committed, *it.staged)
        }
        populated = self._populated_submodules()
        paths = self._survey.paths | tracked | set(baseline.sparse) | populated.keys()
        signatures = {path: files.signature(path) for path in paths}
        entries = files.entries(paths - self._sparse.keys()) | {
            path: self._sparse[path] for path in tracked & self._sparse.keys()
        }
        if populated:
            stores = (f"{it.repository.common_dir}/objects" for it in self._branches.values())
            files.git.env["GIT_ALTERNATE_OBJECT_DIRECTORIES"] = ":".join(stores)
        before = files.git.edit_tree(baseline.tree, populated) if populated else baseline.tree
        # A path that is no file now may be a folder, such as a submodule, and deleting it would take all of that.
        were_files = files.git.entries_in(before, [path for path, entry in entries.items() if not entry])
        entries = {path: entry for path, entry in entries.items() if entry or path in were_files}
        after = files.git.edit_tree(before, entries) if entries else before
        changes = files.git.changes("diff-tree", before, after)
        ignored = self.ignored(set(changes) | tracked)
        # Ignored files get a patch of their own: they are mostly built, and would keep the first from applying.
        main = {path: new for path, (_, new) in changes.items() if path not in ignored}
        between = after if len(main) == len(changes) else files.git.edit_tree(before, main)

        left = self._commit(set(changes), ignored, box)
        saved = {folder: it for folder, it in self._branches.items() if it.tip and (it.has_work or not folder)}
        branches = [self._describe(folder, it, box) for folder, it in saved.items()]
        in_a_branch = {os.path.join(folder, path) for folder, it in saved.items() for path in it.entries}
        loose = {path: new for path, (_, new) in changes.items() if path not in in_a_branch}
        baseline.last.tree, baseline.last.signatures, baseline.last.built = after, signatures, {}
        baseline.last.main = next(iter(saved), None) if "" in saved or len(saved) == 1 else None
        self._remember(saved, left, box)

        home = os.path.expanduser("~")
        talk = [path for pattern in conversation for path in glob.glob(pattern, root_dir=home)]
        parts = [files.patch(before, between), b""]
        try:
            parts[1] = files.patch(between, after, MAX_DIFF - len(parts[0]))
        except TooLargeError as error:  # The branch can still be fetched and pushed.
            left[".ignored"] = [f"the files that git ignores are too large to save: {error.message}"]
            loose = {path: new for path, new in loose.items() if path not in ignored}
        unbranched = [path for path, new in loose.items() if new] + self._changed_exclude_files(saved)
        parts += [_tar(baseline.root, unbranched), _tar(home, talk)]
        parts += [pack for _, pack in branches]
        listed = sorted(changes, key=lambda path: (path in ignored, path))[:_MOST_LISTED]
        description = {
            "root": baseline.root,
            "files": [
                {"path": path, "change": "ignored" if path in ignored else _verb(*changes[path])} for path in listed
            ],
            "deleted": [path for path, new in loose.items() if not new],
            "branches": [it for it, _ in branches],
            "main": baseline.last.main,
            "leftovers": list(dict.fromkeys(reason for reasons in left.values() for reason in reasons))[:10],
            "stragglers": self._has_stragglers,
            "sizes": [len(part) for part in parts],
        }
        return description, parts

    def _populated_submodules(self) -> dict[str, Entry]:
        """The files of each submodule that the run checked out. Its owner has those already."""
        found: dict[str, Entry] = {}
        for folder in self._branches.keys() - self._baseline.repositories.keys():
            git = self._branches[folder].repository.git
            for above, branch in self._branches.items():
                for mode, commit in branch.repository.git.entries_in(
                    branch.before.head, _below(above, {folder})
                ).values():
                    if mode == GITLINK and git.succeeds("cat-file", "-e", commit):
                        added = git.changes("diff-tree", git.lines("mktree")[0], commit).items()
                        found |= {f"{folder}/{path}": new for path, (_, new) in added if new and new[0] != GITLINK}
        return found

    def _changed_exclude_files(self, saved: dict[str, Branch]) -> list[str]:
        """Without them, a rebuilt box would commit what the run had told git to ignore."""
        name = "info/exclude"
        return [
            path
            for folder, it in saved.items()
            if self._files.is_file(path := os.path.join(folder, ".git", name))
            and (it.before.git_files or {}).get(name) != it.repository.git_files().get(name)
        ]

    def ignored(self, paths: set[str]) -> set[str]:
        """Each path is judged by the innermost repository that holds it."""
        left, found = set(paths), set()
        for folder in sorted(self._branches, key=len, reverse=True):
            own = _below(folder, left)
            left -= {os.path.join(folder, path) for path in own}
            found |= {os.path.join(folder, path) for path in self._branches[folder].ignored(own)}
        return found

    def _commit(self, changed: set[str], ignored: set[str], box: str) -> dict[str, list[str]]:
        """Returns each repository's leftovers."""
        left, git_dirs = {}, [it.repository.git_dir for it in self._branches.values()]
        for folder, branch in self._branches.items():
            inner = _below(folder, set(self._survey.repositories) - {folder})
            submodules = branch.submodules(sorted(inner))
            # Any other repository inside counts as plain files, unless this one ignores it.
            apart = submodules | {it for it in inner if os.path.join(folder, it) not in self._branches}
            own = {path for path in _below(folder, changed) if not path.startswith(tuple(f"{it}/" for it in apart))}
            nested = {path for path in own if path.startswith(tuple(f"{it}/" for it in inner))}
            inside = ((it, self._branches.get(os.path.join(folder, it))) for it in submodules)
            own |= {path for path, it in inside if it and it.repository.head != it.before.head}
            tips = self._baseline.last.tips.get(folder, [])
            branch.commit(own, _below(folder, ignored) | branch.ignored(nested), next(reversed(tips), None), box)
            left[folder] = [
                f"{reason} (in {folder})" if folder else reason for reason in leftovers(branch, tips, git_dirs)
            ]
        return left

    def _describe(self, folder: str, branch: Branch, box: str) -> tuple[dict[str, Any], bytes]:
        repository = branch.repository
        own = {repository.branch: repository.head} if repository.branch and repository.head else {}
        refs = branch.new_tags | own | {f"refs/heads/hopd/{box}": branch.tip or ""}
        pack, needed = repository.pack(list(dict.fromkeys(refs.values())), branch.before.excluded)
        description = {
            "folder": folder,
            "base": branch.before.head,
            "tip": branch.tip,
            "checked_out": repository.branch,
            "refs": refs,
            "needs": needed,
            "commits": repository.log(branch.tip or "", [*needed, *filter(None, [branch.before.head])]),
            "was_there": branch.before.was_there,
            "origin": repository.setting("remote.origin.url"),
        }
        return description, pack

    def _remember(self, saved: dict[str, Branch], left: dict[str, list[str]], box: str) -> None:
        """Also gives each repository the branch, so that a box that is kept can be fetched from in the same way."""
        last, ref = self._baseline.last, f"refs/heads/hopd/{box}"
        last.heads = {
            folder: it.repository.state()
            for folder, it in saved.items()
            if all(LFS_LEFTOVER in reason for reason in left[folder])
        }
        for folder, it in saved.items():
            last.tips[folder] = [*(tip for tip in last.tips.get(folder, []) if tip != it.tip), it.tip or ""]
        self._baseline.write()
        for folder, it in saved.items():
            if it.repository.branch != ref and it.repository.refs.get(ref, it.tip) in last.tips[folder]:
                it.repository.git.succeeds("update-ref", ref, it.tip or "")


def _below(folder: str, paths: set[str]) -> set[str]:
    return {path[len(folder) + 1 :] for path in paths if path.startswith(f"{folder}/")} if folder else set(paths)


def _verb(old: Entry | None, new: Entry | None) -> str:
    return "modified" if old and new else "added" if new else "deleted"


def _tar(folder: str, paths: list[str]) -> bytes:
    if not paths:
        return b""
    import tarfile

    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1) as archive:
        for path in paths:
            archive.add(os.path.join(folder, path), path)
    return packed.getvalue()
