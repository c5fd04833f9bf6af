"""Brings the baseline of a run that an earlier release began to today's form. Each step is taken once, on its disk."""

import json
import os
from typing import Any

from box_guest.saving.files import STORE, Files, folders_of
from box_guest.saving.git import Git
from box_guest.saving.home import list_home
from box_guest.saving.repository import Before


def from_release_270d932(cwd: str) -> dict[str, Any]:
    """That release noted only the working folder's files, and each repository's tips, in a file called `before`."""
    with open(f"{STORE}/before") as file:
        before = json.load(file)
    files = Files(cwd)
    files.git.raw("read-tree", before["tree"])
    repositories = {}
    for place, tips in before["tips"].items():
        if not (folder := os.path.relpath(os.path.join(cwd, place), cwd)).startswith(".."):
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
    """Earlier releases did not list the home. What has not changed since the run began is taken to have been there."""
    began = fields["moment"][2] * 1e9
    listing = list_home(fields["root"])
    files = {path: signature for path, signature in listing.files.items() if signature[-1] < began}
    repositories = {
        folder: git_files
        for folder, git_files in listing.repositories.items()
        if all(signature[-1] < began for signature in git_files.values())
    }
    fields["home"] = {"files": files, "repositories": repositories}
