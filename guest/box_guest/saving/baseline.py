"""What the folder was before the run, and what its latest save held. Both are kept beside the store's objects."""

import json
import os
from dataclasses import dataclass, field

from box_guest.commands.failure import CommandError
from box_guest.saving.files import STORE, Files, folders_of
from box_guest.saving.git import Entry, Git
from box_guest.saving.processes import Moment, now
from box_guest.saving.repository import Before, Repository


@dataclass
class LastSave:
    tree: str = ""
    signatures: dict[str, list[int] | None] = field(default_factory=dict)
    """Of the paths that differed from the baseline."""
    tips: dict[str, list[str]] = field(default_factory=dict)
    """For each repository, those of all its saves so far."""
    heads: dict[str, list[object]] = field(default_factory=dict)
    """For each repository with no leftovers: its HEAD, and what was staged."""
    main: str | None = None
    """The repository whose branch is the run's own."""
    built: dict[str, list[int] | None] = field(default_factory=dict)
    """The signatures of what a check has changed since."""
    staged_by_the_check: dict[str, list[object]] = field(default_factory=dict)
    """The state in which it left each repository whose index it changed."""


@dataclass
class Baseline:
    """Paths are from `root`: the repository that the working folder is in, or else that folder."""

    root: str
    tree: str
    folders: list[str]
    repositories: dict[str, Before]
    sparse: list[str]
    """The files of `tree` that a sparse checkout had left out."""
    moment: Moment
    label: str = ""
    """Says which rebuild noted it."""
    last: LastSave = field(default_factory=LastSave)

    def write(self) -> None:
        with open(f"{STORE}/baseline.new", "w") as file:
            file.write(json.dumps(vars(self), default=vars))
        os.replace(f"{STORE}/baseline.new", f"{STORE}/baseline")


def root_of(cwd: str) -> str:
    folder = cwd
    while not os.path.lexists(f"{folder}/.git"):
        if folder == "/":
            return cwd
        folder = os.path.dirname(folder)
    return folder


def open_repositories(root: str, folders: list[str]) -> dict[str, Repository]:
    """A linked worktree below the root is left out: the repository that it belongs to accounts for it."""
    found = {folder: Repository(os.path.join(root, folder).rstrip("/")) for folder in folders}
    return {folder: it for folder, it in found.items() if it.git_dir == it.common_dir or not folder}


def sparse_entries(files: Files, repositories: dict[str, Repository]) -> dict[str, Entry]:
    """Also lets the store read their objects."""
    sparse = {folder: it for folder, it in repositories.items() if it.sparse}
    files.git.env["GIT_ALTERNATE_OBJECT_DIRECTORIES"] = ":".join(f"{it.common_dir}/objects" for it in sparse.values())
    return {os.path.join(folder, path): entry for folder, it in sparse.items() for path, entry in it.sparse.items()}


def note_baseline(cwd: str, label: str = "") -> Baseline:
    files, moment = Files(root := root_of(cwd)), now()
    own = Repository(root) if os.path.lexists(f"{root}/.git") else None
    files.create_store(f"{own.common_dir}/objects" if own else None, own.object_format if own else "sha1")
    survey = files.survey([""])
    repositories = open_repositories(root, survey.repositories)
    for folder, repository in repositories.items():
        # What a repository tracks is work, even in a folder that is usually a cache.
        survey.paths |= {os.path.join(folder, path) for path in repository.git.fields("ls-files", "-z")}
    survey.paths |= files.survey_tracked_caches(folders_of(survey.paths)).paths
    tree, sparse = files.note(survey.paths), sparse_entries(files, repositories)
    tree = files.git.edit_tree(tree, sparse) if sparse else tree
    before = {folder: it.note() for folder, it in repositories.items()}
    folders = folders_of(files.git.fields("ls-files", "-z"))
    (baseline := Baseline(root, tree, folders, before, list(sparse), moment, label)).write()
    return baseline


def read_baseline(cwd: str) -> Baseline:
    if not os.path.exists(f"{STORE}/baseline"):
        return _from_release_2(cwd)
    with open(f"{STORE}/baseline") as file:
        fields = json.load(file)
    repositories = {folder: Before(**it) for folder, it in fields["repositories"].items()}
    return Baseline(**fields | {"repositories": repositories, "last": LastSave(**fields["last"])})


def _from_release_2(cwd: str) -> Baseline:
    """For a run that release 270d932 began. That noted only the working folder's files, and each repository's tips."""
    if not os.path.exists(f"{STORE}/before"):
        raise CommandError("the folder could not be noted before the run, or that note is gone", "", 1)
    with open(f"{STORE}/before") as file:
        before = json.load(file)
    (files := Files(cwd)).git.raw("read-tree", before["tree"])
    repositories = {}
    for place, tips in before["tips"].items():
        if not (folder := os.path.relpath(os.path.join(cwd, place), cwd)).startswith(".."):
            git = Git(os.path.join(cwd, folder))
            base = git.lines("merge-base", "HEAD", *tips, allowed=(0, 1, 128)) if tips else []
            repositories["" if folder == "." else folder] = Before(
                head=next(iter(base), None), known=tips, excluded=tips, was_there=True
            )
    folders = folders_of(files.git.fields("ls-files", "-z"))
    return Baseline(cwd, before["tree"], folders, repositories, [], ["", 0, 0])
