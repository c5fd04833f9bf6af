"""The save itself: the patches, a branch for each repository, the outputs, and what else a rebuilt box would need."""

import glob
import os
from collections.abc import Iterable
from functools import partial
from itertools import islice
from typing import Any

from box_guest.protocol import MAX_DIFF, MAX_SAVED_REFS
from box_guest.saving import home, processes
from box_guest.saving.baseline import Baseline, open_repositories, sparse_entries
from box_guest.saving.branch import Branch
from box_guest.saving.files import Files
from box_guest.saving.git import GITLINK, Entry, TooLargeError
from box_guest.saving.leftovers import Leftover, leftovers
from box_guest.saving.packs import MOST_UNSHARED_HISTORY, Pack, make_pack
from box_guest.saving.patch_base import at_the_base_of
from box_guest.saving.repository import Repository
from box_guest.saving.tars import make_tar

_MOST_LISTED, _MOST_LEFTOVERS = 1000, 10
Changes = dict[str, tuple[Entry | None, Entry | None]]


class Save:
    """Paths are as in the `Baseline`, but for those of a `Branch`."""

    def __init__(self, baseline: Baseline) -> None:
        self._baseline, self._files = baseline, Files(baseline.root)
        # Before the folder is looked at, so that no process can write and end in between unseen.
        self._has_stragglers = processes.any_started_since(baseline.moment)
        self._survey = self._files.survey(baseline.folders)
        repositories = open_repositories(baseline.root, self._survey.repositories)
        self._sparse = sparse_entries(self._files, repositories)
        self._home = home.list_home(baseline.root)
        self._others = home.open_other_repositories(self._home.changed_repositories(baseline.home), baseline.root)
        held_elsewhere = [oid for before in baseline.repositories.values() for oid in before.excluded]
        self._branches = {
            folder: Branch(
                repository,
                baseline.repositories.get(folder) or repository.as_it_was_made(held_elsewhere),
                baseline.last.tips.get(folder, []),
                None if os.path.isabs(folder) else partial(self._noted_in, folder),
            )
            for folder, repository in (repositories | self._others.opened).items()
        }
        self._left: list[Leftover] = []

    def _noted_in(self, folder: str, paths: set[str]) -> dict[str, Entry]:
        found = self._files.git.entries_in(self._baseline.tree, (os.path.join(folder, path) for path in paths))
        return {path.removeprefix(os.path.join(folder, "")): entry for path, entry in found.items()}

    def run(self, branch_name: str, subject: str, conversation: list[str]) -> tuple[dict[str, Any], list[bytes]]:
        """Returns the description, and the parts whose sizes it gives.

        Those are the patch, the patch of the ignored files, a tar of the folder's files that no branch has, a tar of
        the conversation, the outputs' contents end to end, and then a pack and its index for each branch.
        """
        baseline = self._baseline
        before, after, tracked = self._compare()
        changes = self._files.git.changes("diff-tree", before, after)
        changed_at_home = self._home.changed_files(baseline.home)
        changed = {*changes, *changed_at_home, *baseline.earlier_work}
        ignored = self.ignored(changed | tracked)
        whole = self._commit(changed, ignored, subject)
        saved = {folder: it for folder, it in self._branches.items() if it.tip and (it.has_work or not folder)}
        branches = [self._describe(folder, branch, branch_name) for folder, branch in saved.items()]
        in_the_folder = [folder for folder in saved if not os.path.isabs(folder)]
        baseline.last.tree, baseline.last.built = after, {}
        baseline.last.home = {path: self._home.files[path] for path in changed_at_home & self._home.files.keys()}
        baseline.last.main = in_the_folder[0] if "" in saved or len(in_the_folder) == 1 else None
        self._remember(saved, whole, branch_name)

        in_a_branch = _paths_in(saved)
        inherited = (os.path.join(folder, path) for folder, it in saved.items() for path in it.inherited.left_out)
        left_out = set(inherited) - in_a_branch - ignored
        for folder in in_the_folder:
            before = at_the_base_of(saved[folder], folder, self._files, before, after)
        shown, apart = self._files.git.changes("diff-tree", before, after), ignored | left_out
        patch, ignored_patch = self._patches(before, after, shown, apart)
        loose = {
            path: new
            for path, (_, new) in changes.items()
            if path not in in_a_branch and (ignored_patch is not None or path not in apart)
        }
        unbranched = [path for path, new in loose.items() if new] + self._changed_exclude_files(saved)
        outputs = home.read_outputs(self._outputs(changes, changed_at_home))
        self._left += map(Leftover, outputs.left_out)
        talk = [path for pattern in conversation for path in glob.glob(pattern, root_dir=home.home_folder())]
        parts = [patch, ignored_patch or b"", make_tar(baseline.root, unbranched), make_tar(home.home_folder(), talk)]
        parts.append(b"".join(outputs.contents))
        parts += [part for _, pack in branches for part in (pack.data, pack.index)]
        listed = sorted(shown, key=lambda path: (path in apart, path))[:_MOST_LISTED]
        verbs = dict.fromkeys(ignored, "ignored") | dict.fromkeys(left_out, "left out")
        description = {
            "root": baseline.root,
            "files": [{"path": path, "change": verbs.get(path) or _verb(*shown[path])} for path in listed],
            "left_out": sorted(left_out)[:_MOST_LISTED],
            "repositories": self._survey.repositories,
            "deleted": [path for path, new in loose.items() if not new],
            "changed": sorted(changes.keys() | baseline.earlier_work) if baseline.is_shared else [],
            "branches": [described for described, _ in branches],
            "main": baseline.last.main,
            "outputs": outputs.described,
            "leftovers": [leftover._asdict() for leftover in islice(dict.fromkeys(self._left), _MOST_LEFTOVERS)],
            "stragglers": self._has_stragglers,
            "sizes": [len(part) for part in parts],
        }
        return description, parts

    def _compare(self) -> tuple[str, str, set[str]]:
        """Returns the folder's tree before the run, its tree now, and the paths that the run committed or staged."""
        files, baseline = self._files, self._baseline
        tracked = {
            os.path.join(folder, path)
            for folder, branch in self._branches.items()
            if not os.path.isabs(folder)
            for path in (*branch.committed, *branch.staged)
        }
        populated = self._populated_submodules()
        paths = self._survey.paths | tracked | set(baseline.sparse) | populated.keys()
        baseline.last.signatures = {path: files.signature(path) for path in paths}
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
        return before, files.git.edit_tree(before, entries) if entries else before, tracked

    def _patches(self, before: str, after: str, changes: Changes, ignored: set[str]) -> tuple[bytes, bytes | None]:
        """Ignored files get a patch of their own: they are mostly built, and would keep the first from applying.

        That one is None if it is too large. The branch can then still be fetched and pushed.
        """
        files = self._files
        main = {path: new for path, (_, new) in changes.items() if path not in ignored}
        between = after if len(main) == len(changes) else files.git.edit_tree(before, main)
        patch = files.patch(before, between)
        try:
            return patch, files.patch(between, after, MAX_DIFF - len(patch))
        except TooLargeError as error:
            self._left.append(Leftover(f"the files that git ignores are too large to save: {error.message}"))
            return patch, None

    def _outputs(self, changes: Changes, changed_at_home: set[str]) -> set[str]:
        """The whole paths of the new and changed files in the home that no repository's branch has."""
        root = self._baseline.root
        for folder in self._others.unreadable:
            self._left.append(Leftover(f"git cannot read the repository {_shown(folder)}"))
        elsewhere = (changed_at_home & self._home.files.keys()) - _paths_in(self._branches)
        found = _outside(elsewhere, self._others.worktrees)
        if "" not in self._survey.repositories:
            own = _outside({path for path, (_, new) in changes.items() if new}, self._survey.repositories)
            places = (os.path.join(root, path) for path in own)
            found |= {path for path in places if home.is_within(path, home.home_folder())}
            found = {path for path in found if not home.is_installed(path)}
        return found

    def _populated_submodules(self) -> dict[str, Entry]:
        """The files of each submodule that the run checked out. Its owner has those already."""
        found: dict[str, Entry] = {}
        for folder in self._branches.keys() - self._baseline.repositories.keys() - self._others.opened.keys():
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
            if not os.path.isabs(folder)
            and self._files.is_file(path := os.path.join(folder, ".git", name))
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

    def _commit(self, changed: set[str], ignored: set[str], subject: str) -> set[str]:
        """Returns the repositories whose branches hold all their work, but perhaps for LFS files."""
        whole, git_dirs = set(), [it.repository.git_dir for it in self._branches.values()]
        repositories = {*self._survey.repositories, *self._home.repositories}
        for folder, branch in self._branches.items():
            inner = _below(folder, repositories - {folder})
            submodules = branch.submodules(sorted(inner))
            # Any other repository inside counts as plain files, unless this one ignores it.
            apart = submodules | {it for it in inner if os.path.join(folder, it) not in self._branches}
            own = _outside(_below(folder, changed), apart)
            nested = own - _outside(own, inner)
            inside = ((it, self._branches.get(os.path.join(folder, it))) for it in submodules)
            own |= {path for path, it in inside if it and it.repository.head != it.before.head}
            also_ignored = branch.ignored(nested)
            branch.commit(own, _below(folder, ignored) | also_ignored, subject)
            found = list(leftovers(branch, git_dirs))
            self._note_leftovers(folder, found)
            if all(leftover.kind == "lfs" for leftover in found):
                whole.add(folder)
        return whole

    def _note_leftovers(self, folder: str, found: list[Leftover]) -> None:
        place = f" (in {_shown(folder)})" if folder else ""
        self._left += [leftover._replace(text=leftover.text + place) for leftover in found]

    def _describe(self, folder: str, branch: Branch, branch_name: str) -> tuple[dict[str, Any], Pack]:
        repository, before = branch.repository, branch.before
        refs = dict(islice(branch.new_refs.items(), MAX_SAVED_REFS))
        if repository.branch and branch.head:
            refs[repository.branch] = branch.head
        refs[f"refs/heads/{branch_name}"] = branch.tip or ""
        pack = make_pack(repository, list(dict.fromkeys(refs.values())), branch.before.head, branch.before.excluded)
        if pack.needs_this_disk and branch.has_work:
            history = f"over {MOST_UNSHARED_HISTORY >> 20} MiB of history"
            self._note_leftovers(folder, [Leftover(f"its work builds on {history} that no remote has")])
        description = {
            "folder": folder,
            "base": branch.before.head,
            "tip": branch.tip,
            "checked_out": repository.branch,
            "refs": refs,
            "needs": pack.needs,
            "merge_base": branch.merge_base,
            "commits": repository.log(branch.tip or "", [*pack.needs, *filter(None, [before.head, branch.merge_base])]),
            "was_there": before.was_there,
            "began_on": before.branch,
            # A run may change where origin leads. That counts only for a repository that began without one.
            "origin": before.origin or repository.setting("remote.origin.url"),
            "push_url": before.push_url or repository.push_url(),
            "had_a_hook": before.had_a_hook if before.was_there else False,
            "changes_the_tree": branch.changes_the_tree,
        }
        return description, pack

    def _remember(self, saved: dict[str, Branch], whole: set[str], branch_name: str) -> None:
        """Also gives each repository the branch, so that a box that is kept can be fetched from in the same way."""
        last, ref = self._baseline.last, f"refs/heads/{branch_name}"
        last.heads = {folder: it.repository.state() for folder, it in saved.items() if folder in whole}
        for folder, it in saved.items():
            is_behind = it.repository.branch == ref and it.repository.head != it.tip
            if is_behind and folder in whole and not self._baseline.is_shared:
                it.repository.git.raw("reset", "--quiet", it.tip or "", "--")
                last.heads[folder] = Repository(it.repository.folder).state()
        for folder, it in saved.items():
            last.tips[folder] = [*(tip for tip in last.tips.get(folder, []) if tip != it.tip), it.tip or ""]
        self._baseline.write()
        for folder, it in saved.items():
            if it.repository.branch != ref and it.repository.refs.get(ref, it.tip) in last.tips[folder]:
                it.repository.git.succeeds("update-ref", ref, it.tip or "")


def _paths_in(branches: dict[str, Branch]) -> set[str]:
    return {os.path.join(folder, path) for folder, branch in branches.items() for path in branch.entries}


def _below(folder: str, paths: set[str]) -> set[str]:
    """Those inside the folder, from there."""
    if not folder:
        return {path for path in paths if not os.path.isabs(path)}
    return {path[len(folder) + 1 :] for path in paths if path.startswith(f"{folder}/")}


def _outside(paths: set[str], folders: Iterable[str]) -> set[str]:
    starts = tuple(f"{folder}/" for folder in folders)
    return {path for path in paths if not path.startswith(starts)}


def _shown(folder: str) -> str:
    return folder.replace(home.home_folder(), "~", 1) if os.path.isabs(folder) else folder


def _verb(old: Entry | None, new: Entry | None) -> str:
    return "modified" if old and new else "added" if new else "deleted"
