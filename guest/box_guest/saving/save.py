"""Makes a save: the patches, a branch for each repository, the outputs, and what else a rebuilt box would need."""

import glob
import os
from collections.abc import Iterable
from functools import partial
from itertools import islice
from typing import Any

from box_guest.protocol import MAX_DIFF, MAX_SAVED_REFS
from box_guest.saving import elsewhere, home, processes
from box_guest.saving.baseline import Baseline, open_repositories, sparse_entries
from box_guest.saving.branch import Branch
from box_guest.saving.files import Files
from box_guest.saving.git import GITLINK, Entry, TooLargeError
from box_guest.saving.leftovers import Leftover, leftovers
from box_guest.saving.packs import MOST_UNSHARED_HISTORY, Pack, make_pack
from box_guest.saving.patch_base import at_the_base_of
from box_guest.saving.repository import Repository
from box_guest.saving.tars import make_tar

_MOST_LISTED = 1000
_MOST_LEFTOVERS = 10
Changes = dict[str, tuple[Entry | None, Entry | None]]
"""Each changed path's entry before and after."""


class Save:
    """Compares the working folder and the home with the baseline, and saves the differences.

    As in `Baseline`, paths are relative to the root, or absolute if they are elsewhere in the home. Only the paths of
    a `Branch` are relative to its own repository.
    """

    def __init__(self, baseline: Baseline) -> None:
        self._baseline = baseline
        self._files = Files(baseline.root)
        # Look for processes before looking at the folder, so that none can write and then end in between, unseen.
        self._has_stragglers = processes.any_started_since(baseline.moment)
        self._survey = self._files.survey(baseline.folders)
        repositories = open_repositories(baseline.root, self._survey.repositories)
        self._sparse = sparse_entries(self._files, repositories)
        self._home = home.list_home(baseline.root)
        self._others = home.open_other_repositories(self._home.changed_repositories(baseline.home), baseline.root)
        held_elsewhere = [oid for before in baseline.repositories.values() for oid in before.excluded]
        self._branches: dict[str, Branch] = {}
        for folder, repository in (repositories | self._others.opened).items():
            before = baseline.repositories.get(folder) or repository.as_it_was_made(held_elsewhere)
            noted = None if os.path.isabs(folder) else partial(self._noted_in, folder, repository)
            self._branches[folder] = Branch(repository, before, baseline.last.tips.get(folder, []), noted)
        self._leftovers: list[Leftover] = []

    def _noted_in(self, folder: str, repository: Repository, paths: set[str]) -> dict[str, Entry]:
        """Returns the baseline's entries for the paths, with the ids that the repository in `folder` would give them.

        Both these paths and the result's are relative to `folder`.
        """
        entries = self._files.git.entries_in(self._baseline.tree, (os.path.join(folder, path) for path in paths))
        if folder and entries and repository.object_format != self._files.object_format:
            entries = self._files.with_ids_in(repository.object_format, entries)
        return {path.removeprefix(os.path.join(folder, "")): entry for path, entry in entries.items()}

    def run(self, branch_name: str, subject: str, conversation: list[str]) -> tuple[dict[str, Any], list[bytes]]:
        """Makes the save. Returns its description, and the parts whose sizes the description gives.

        The parts are the patch, the patch of the ignored files, a tar of the folder's files that no branch has, a tar
        of the conversation, the outputs' contents end to end, and then a pack and its index for each branch.

        `conversation` holds glob patterns, relative to the home, for the files of the agent's conversation.
        """
        baseline = self._baseline
        before, after, tracked = self._compare()
        changes = self._files.git.changes("diff-tree", before, after)
        changed_at_home = self._home.changed_files(baseline.home)
        changed = {*changes, *changed_at_home, *baseline.earlier_work}
        ignored = self.ignored(changed | tracked)

        # Make the branches, and record them for the next save. The root's is saved even if it has no work.
        fully_saved = self._commit(changed, ignored, subject)
        saved = {
            folder: branch
            for folder, branch in self._branches.items()
            if branch.tip and (branch.has_work or not folder)
        }
        packed_branches = [self._describe(folder, branch, branch_name) for folder, branch in saved.items()]
        in_the_folder = [folder for folder in saved if not os.path.isabs(folder)]
        baseline.last.tree = after
        baseline.last.built = {}
        baseline.last.home = {path: self._home.files[path] for path in changed_at_home & self._home.files.keys()}
        baseline.last.main = in_the_folder[0] if "" in saved or len(in_the_folder) == 1 else None
        self._remember(saved, fully_saved, branch_name)

        # Make the patches, starting from the branches' bases.
        in_a_branch = _paths_in(saved)
        inherited = {
            os.path.join(folder, path) for folder, branch in saved.items() for path in branch.inherited.left_out
        }
        left_out = inherited - in_a_branch - ignored
        for folder in in_the_folder:
            before = at_the_base_of(saved[folder], folder, self._files, before, after)
        shown = self._files.git.changes("diff-tree", before, after)
        set_apart = ignored | left_out
        patch, ignored_patch = self._patches(before, after, shown, set_apart)

        # Collect the files that no branch has. Files that were too large for their patch stay out of the tar too.
        loose = {path: new for path, (_, new) in changes.items() if path not in in_a_branch}
        if ignored_patch is None:
            loose = {path: new for path, new in loose.items() if path not in set_apart}
        loose_files = [path for path, new in loose.items() if new] + self._changed_exclude_files(saved)
        outputs = home.read_outputs(self._outputs(changes, changed_at_home))
        self._leftovers += map(Leftover, outputs.left_out)
        if stray := elsewhere.find_work(baseline.root, baseline.top_names, float(baseline.moment[2])):
            self._leftovers.append(Leftover(f"the run wrote {stray}, which is outside its home and working folder"))
        conversation_files = [
            path for pattern in conversation for path in glob.glob(pattern, root_dir=home.home_folder())
        ]

        parts = [
            patch,
            ignored_patch or b"",
            make_tar(baseline.root, loose_files),
            make_tar(home.home_folder(), conversation_files),
            b"".join(outputs.contents),
        ]
        for _, pack in packed_branches:
            parts += [pack.data, pack.index]
        listed = sorted(shown, key=lambda path: (path in set_apart, path))[:_MOST_LISTED]
        verbs = dict.fromkeys(ignored, "ignored") | dict.fromkeys(left_out, "left out")
        distinct_leftovers = dict.fromkeys(self._leftovers)
        description = {
            "root": baseline.root,
            "files": [{"path": path, "change": verbs.get(path) or _verb(*shown[path])} for path in listed],
            "left_out": sorted(left_out)[:_MOST_LISTED],
            "repositories": self._survey.repositories,
            "deleted": [path for path, new in loose.items() if not new],
            "changed": sorted(changes.keys() | baseline.earlier_work) if baseline.is_shared else [],
            "branches": [described for described, _ in packed_branches],
            "main": baseline.last.main,
            "outputs": outputs.described,
            "leftovers": [leftover._asdict() for leftover in islice(distinct_leftovers, _MOST_LEFTOVERS)],
            "stragglers": self._has_stragglers,
            "sizes": [len(part) for part in parts],
        }
        return description, parts

    def _compare(self) -> tuple[str, str, set[str]]:
        """Returns the folder's tree before the run, its tree now, and the paths that the run committed or staged."""
        files = self._files
        baseline = self._baseline
        tracked: set[str] = set()
        for folder, branch in self._branches.items():
            if not os.path.isabs(folder):
                tracked.update(os.path.join(folder, path) for path in (*branch.committed, *branch.staged))
        populated = self._populated_submodules()
        paths = self._survey.paths | tracked | set(baseline.sparse) | populated.keys()
        baseline.last.signatures = {path: files.signature(path) for path in paths}
        entries = files.entries(paths - self._sparse.keys())
        entries |= {path: self._sparse[path] for path in tracked & self._sparse.keys()}
        before = baseline.tree
        if populated:
            object_folders = (f"{branch.repository.common_dir}/objects" for branch in self._branches.values())
            files.git.env["GIT_ALTERNATE_OBJECT_DIRECTORIES"] = ":".join(object_folders)
            before = files.git.edit_tree(baseline.tree, populated)
        # A path that is not a file now may be a folder, such as a submodule, and deleting it from the tree would delete
        # everything in that folder. So only the paths that were files are deleted.
        were_files = files.git.entries_in(before, [path for path, entry in entries.items() if not entry])
        entries = {path: entry for path, entry in entries.items() if entry or path in were_files}
        after = files.git.edit_tree(before, entries) if entries else before
        return before, after, tracked

    def _patches(self, before: str, after: str, changes: Changes, ignored: set[str]) -> tuple[bytes, bytes | None]:
        """Returns the patch of the work, and the patch of the ignored files.

        Ignored files get their own patch because they are mostly built, and would keep the first patch from applying.
        The second patch is None if it is too large. The branch can then still be fetched and pushed.
        """
        files = self._files
        main = {path: new for path, (_, new) in changes.items() if path not in ignored}
        between = after if len(main) == len(changes) else files.git.edit_tree(before, main)
        patch = files.patch(before, between)
        try:
            return patch, files.patch(between, after, MAX_DIFF - len(patch))
        except TooLargeError as error:
            self._leftovers.append(Leftover(f"the files that git ignores are too large to save: {error.message}"))
            return patch, None

    def _outputs(self, changes: Changes, changed_at_home: set[str]) -> set[str]:
        """Returns the absolute paths of the new and changed files in the home that no repository's branch has."""
        root = self._baseline.root
        for folder in self._others.unreadable:
            self._leftovers.append(Leftover(f"git cannot read the repository {_shown(folder)}"))
        in_no_branch = (changed_at_home & self._home.files.keys()) - _paths_in(self._branches)
        outputs = _outside(in_no_branch, self._others.worktrees)
        if "" not in self._survey.repositories:  # The working folder is not a repository, so its files count too.
            written = {path for path, (_, new) in changes.items() if new}
            places = (os.path.join(root, path) for path in _outside(written, self._survey.repositories))
            outputs |= {path for path in places if home.is_within(path, home.home_folder())}
            outputs = {path for path in outputs if not home.is_installed(path)}
        return outputs

    def _populated_submodules(self) -> dict[str, Entry]:
        """Returns the files of each submodule that the run checked out. They are not work, since the owner has them."""
        entries: dict[str, Entry] = {}
        new_repositories = self._branches.keys() - self._baseline.repositories.keys() - self._others.opened.keys()
        for folder in new_repositories:
            repository = self._branches[folder].repository
            if repository.object_format != self._files.object_format:  # The store cannot read its objects.
                continue
            git = repository.git
            for outer_folder, outer in self._branches.items():
                pointers = outer.repository.git.entries_in(outer.before.head, _below(outer_folder, {folder}))
                for mode, commit in pointers.values():
                    if mode == GITLINK and git.succeeds("cat-file", "-e", commit):
                        empty_tree = git.lines("mktree")[0]
                        added = git.changes("diff-tree", empty_tree, commit).items()
                        entries |= {f"{folder}/{path}": new for path, (_, new) in added if new and new[0] != GITLINK}
        return entries

    def _changed_exclude_files(self, saved: dict[str, Branch]) -> list[str]:
        """Returns the path of each `.git/info/exclude` in the working folder that the run changed.

        Without these files, a rebuilt box would commit what the run had told git to ignore.
        """
        name = "info/exclude"
        paths = []
        for folder, branch in saved.items():
            path = os.path.join(folder, ".git", name)
            if os.path.isabs(folder) or not self._files.is_file(path):
                continue
            if (branch.before.git_files or {}).get(name) != branch.repository.git_files().get(name):
                paths.append(path)
        return paths

    def ignored(self, paths: set[str]) -> set[str]:
        """Returns the paths that git ignores. Each is judged by the innermost repository that holds it."""
        unjudged = set(paths)
        ignored = set()
        for folder in sorted(self._branches, key=len, reverse=True):
            inside = _below(folder, unjudged)
            unjudged -= {os.path.join(folder, path) for path in inside}
            ignored |= {os.path.join(folder, path) for path in self._branches[folder].ignored(inside)}
        return ignored

    def _commit(self, changed: set[str], ignored: set[str], subject: str) -> set[str]:
        """Commits each repository's uncommitted work to its branch, and notes its leftovers.

        Returns the folders of the repositories whose branches hold all their work, except perhaps for LFS files.
        """
        fully_saved = set()
        git_dirs = [branch.repository.git_dir for branch in self._branches.values()]
        repositories = {*self._survey.repositories, *self._home.repositories}
        for folder, branch in self._branches.items():
            inner_repositories = _below(folder, repositories - {folder})
            submodules = branch.submodules(sorted(inner_repositories))
            without_a_branch = {path for path in inner_repositories if os.path.join(folder, path) not in self._branches}
            # Any other repository inside counts as plain files, unless this one ignores it.
            own_paths = _outside(_below(folder, changed), submodules | without_a_branch)
            nested_paths = own_paths - _outside(own_paths, inner_repositories)
            for path in submodules:
                submodule = self._branches.get(os.path.join(folder, path))
                if submodule and submodule.repository.head != submodule.before.head:
                    own_paths.add(path)
            also_ignored = branch.ignored(nested_paths)
            branch.commit(own_paths, _below(folder, ignored) | also_ignored, subject)
            unsaved = list(leftovers(branch, git_dirs))
            self._note_leftovers(folder, unsaved)
            if all(leftover.kind == "lfs" for leftover in unsaved):
                fully_saved.add(folder)
        return fully_saved

    def _note_leftovers(self, folder: str, unsaved: list[Leftover]) -> None:
        place = f" (in {_shown(folder)})" if folder else ""
        self._leftovers += [leftover._replace(text=leftover.text + place) for leftover in unsaved]

    def _describe(self, folder: str, branch: Branch, branch_name: str) -> tuple[dict[str, Any], Pack]:
        """Returns a branch's part of the save's description, and its pack."""
        repository = branch.repository
        before = branch.before
        refs = dict(islice(branch.new_refs.items(), MAX_SAVED_REFS))
        if repository.branch and branch.head:
            refs[repository.branch] = branch.head
        refs[f"refs/heads/{branch_name}"] = branch.tip or ""
        pack = make_pack(repository, list(dict.fromkeys(refs.values())), branch.before.head, branch.before.excluded)
        if pack.needs_this_disk and branch.has_work:
            history = f"over {MOST_UNSHARED_HISTORY >> 20} MiB of history"
            self._note_leftovers(folder, [Leftover(f"the work builds on {history} that no remote has")])
        bases = [*pack.needs, *filter(None, [before.head, branch.merge_base])]
        description = {
            "folder": folder,
            "base": branch.before.head,
            "tip": branch.tip,
            "checked_out": repository.branch,
            "refs": refs,
            "needs": pack.needs,
            "merge_base": branch.merge_base,
            "commits": repository.log(branch.tip or "", bases),
            "was_there": before.was_there,
            "began_on": before.branch,
            # A run may change where origin leads. That counts only for a repository that began without one.
            "origin": before.origin or repository.setting("remote.origin.url"),
            "push_url": before.push_url or repository.push_url(),
            "had_a_hook": before.had_a_hook if before.was_there else False,
            "changes_the_tree": branch.changes_the_tree,
            "pushed_by_the_run": repository.pushed_tips(f"refs/remotes/origin/{branch_name}"),
        }
        return description, pack

    def _remember(self, saved: dict[str, Branch], fully_saved: set[str], branch_name: str) -> None:
        """Records the saved branches in the baseline, and creates or moves the branch's ref in each repository.

        With that ref, a box that is kept can be fetched from in the same way as its save.
        """
        last = self._baseline.last
        ref = f"refs/heads/{branch_name}"
        last.heads = {folder: branch.repository.state() for folder, branch in saved.items() if folder in fully_saved}
        for folder, branch in saved.items():
            repository = branch.repository
            is_checked_out_and_behind = repository.branch == ref and repository.head != branch.tip
            if is_checked_out_and_behind and folder in fully_saved and not self._baseline.is_shared:
                repository.git.raw("reset", "--quiet", branch.tip or "", "--")
                last.heads[folder] = Repository(repository.folder).state()
        for folder, branch in saved.items():
            earlier_tips = [tip for tip in last.tips.get(folder, []) if tip != branch.tip]
            last.tips[folder] = [*earlier_tips, branch.tip or ""]
        self._baseline.write()
        for folder, branch in saved.items():
            repository = branch.repository
            # A ref of that name is moved only if it is at a tip that some save has.
            if repository.branch != ref and repository.refs.get(ref, branch.tip) in last.tips[folder]:
                repository.git.succeeds("update-ref", ref, branch.tip or "")


def _paths_in(branches: dict[str, Branch]) -> set[str]:
    return {os.path.join(folder, path) for folder, branch in branches.items() for path in branch.entries}


def _below(folder: str, paths: set[str]) -> set[str]:
    """Returns the paths that are inside the folder, made relative to it."""
    if not folder:
        return {path for path in paths if not os.path.isabs(path)}
    return {path[len(folder) + 1 :] for path in paths if path.startswith(f"{folder}/")}


def _outside(paths: set[str], folders: Iterable[str]) -> set[str]:
    """Returns the paths that are inside none of the folders."""
    starts = tuple(f"{folder}/" for folder in folders)
    return {path for path in paths if not path.startswith(starts)}


def _shown(folder: str) -> str:
    return folder.replace(home.home_folder(), "~", 1) if os.path.isabs(folder) else folder


def _verb(old: Entry | None, new: Entry | None) -> str:
    if not new:
        return "deleted"
    return "modified" if old else "added"
