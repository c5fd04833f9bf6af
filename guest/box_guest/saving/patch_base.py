"""Makes a save's patch agree with its branches. The folder as it was before the run need not be a branch's base."""

import os
import tempfile

from box_guest.saving.branch import Branch
from box_guest.saving.files import STORE, Files
from box_guest.saving.git import GITLINK, Entry


def at_the_base_of(branch: Branch, folder: str, files: Files, before: str, after: str) -> str:
    """Returns the store's tree `before`, changed so that it differs from `after` as the branch does from its base."""
    if not (branch.before.was_there and branch.merge_base and branch.tip and branch.entries):
        return before
    changes = branch.repository.git.changes("diff-tree", branch.merge_base, branch.tip)
    # The branch's paths are relative to its repository. `places` gives the path of each in the store's trees.
    places = {path: os.path.join(folder, path) for path in branch.entries.keys() | changes.keys()}
    noted = files.git.entries_in(before, places.values())

    # A file that the branch changes is set to what it is at the base.
    at_the_base = {path: old if old and old[0] != GITLINK else None for path, (old, _) in changes.items()}
    differing = {path: old for path, old in at_the_base.items() if old != noted.get(places[path])}
    checked_out = _as_checked_out(branch, {path: old for path, old in differing.items() if old})
    edits = {places[path]: checked_out.get(path) for path, old in differing.items() if not old or path in checked_out}

    # A file that the run touched but the branch does not change is set to what it is now, so that the patch omits it.
    unchanged = [place for path, place in places.items() if path not in changes]
    now = files.git.entries_in(after, unchanged)
    edits |= {place: now.get(place) for place in unchanged if now.get(place) != noted.get(place)}
    return files.git.edit_tree(before, edits) if edits else before


def _as_checked_out(branch: Branch, entries: dict[str, Entry]) -> dict[str, Entry]:
    """Converts a repository's entries to entries of the store, by checking them out in a temporary folder.

    The store has files as they are in a folder, with their line ends and the content of large files.
    """
    if not entries:
        return {}
    with tempfile.TemporaryDirectory(dir=STORE) as folder:
        scratch = branch.repository.scratch()
        scratch.set_entries(entries)
        scratch.succeeds("checkout-index", "--all", f"--prefix={folder}/")  # A large file may be out of reach.
        stored = Files(os.path.realpath(folder)).entries(set(entries))
        return {path: entry for path, entry in stored.items() if entry}
