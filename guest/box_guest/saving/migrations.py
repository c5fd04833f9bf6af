"""Converts a baseline that an earlier release noted to the present format. Each step is taken once for a box's disk."""

import json
import os
from typing import Any

from box_guest.saving.files import STORE, Files, folders_of
from box_guest.saving.git import Git
from box_guest.saving.home import list_home
from box_guest.saving.repository import Before


def from_release_270d932(cwd: str) -> dict[str, Any]:
    """Returns the fields of a baseline, from the file called `before` that this release wrote.

    That file has only the working folder's files, and each repository's tips.
    """
    with open(f"{STORE}/before") as file:
        before = json.load(file)
    files = Files(cwd)
    files.git.raw("read-tree", before["tree"])
    repositories = {}
    for place, tips in before["tips"].items():
        folder = os.path.relpath(os.path.join(cwd, place), cwd)
        if not folder.startswith(".."):
            git = Git(os.path.join(cwd, folder))
            bases = git.lines("merge-base", "HEAD", *tips, allowed=(0, 1, 128)) if tips else []
            noted = Before(head=next(iter(bases), None), known=tips, excluded=tips, was_there=True)
            repositories["" if folder == "." else folder] = vars(noted)
    return {
        "root": cwd,
        "tree": before["tree"],
        "folders": folders_of(files.git.fields("ls-files", "-z")),
        "repositories": repositories,
        "sparse": [],
        "moment": ["", 0, os.stat(f"{STORE}/before").st_mtime],
        "last": {},
    }


def add_the_home(fields: dict[str, Any]) -> None:
    """Adds a listing of the home, which earlier releases did not note, to the fields of a baseline.

    Whatever has not changed since the run began is taken to have been there before it.
    """
    began = fields["moment"][2] * 1e9
    listing = list_home(fields["root"])
    files = {path: signature for path, signature in listing.files.items() if signature[-1] < began}
    repositories = {
        folder: git_files
        for folder, git_files in listing.repositories.items()
        if all(signature[-1] < began for signature in git_files.values())
    }
    fields["home"] = {"files": files, "repositories": repositories}
