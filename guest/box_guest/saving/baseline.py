"""What the folder and the home were before the run, and what the latest save held. Both are kept in the store."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field

from box_guest.protocol import SHARED_FOLDER
from box_guest.protocol.failure import CommandError
from box_guest.saving import migrations
from box_guest.saving.files import STORE, Files, folders_of
from box_guest.saving.git import Entry
from box_guest.saving.home import Listing, Signatures, is_within, list_home, open_other_repositories
from box_guest.saving.processes import Moment, now
from box_guest.saving.repository import Before, Repository


@dataclass
class LastSave:
    tree: str = ""
    signatures: dict[str, list[int] | None] = field(default_factory=dict)
    """Of the paths that differed from the baseline."""
    home: Signatures = field(default_factory=dict)
    """Of the files elsewhere in the home that differed from the baseline."""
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
    """Paths are from `root`: the repository that the working folder is in, or else that folder.

    The paths of what is elsewhere in the home are whole, so joining either kind to `root` gives the right place.
    """

    root: str
    tree: str
    folders: list[str]
    repositories: dict[str, Before]
    sparse: list[str]
    """The files of `tree` that a sparse checkout had left out."""
    moment: Moment
    home: Listing
    label: str = ""
    """Says which rebuild noted it."""
    earlier_work: list[str] = field(default_factory=list)
    """In a shared folder: the files that earlier attempts changed, which the branch is to have too."""
    last: LastSave = field(default_factory=LastSave)

    @property
    def is_shared(self) -> bool:
        return is_within(self.root, SHARED_FOLDER)

    def place_of(self, folder: str) -> str:
        return os.path.join(self.root, folder).rstrip("/")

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
    home = list_home(root)
    for folder, repository in open_other_repositories(list(home.repositories), root).opened.items():
        with suppress(CommandError):  # It matters only if the run changes it, and the save then says so.
            before[folder] = repository.note()
    baseline = Baseline(root, tree, folders, before, list(sparse), moment, home, label)
    baseline.write()
    return baseline


def read_baseline(cwd: str) -> Baseline:
    if os.path.exists(f"{STORE}/baseline"):
        with open(f"{STORE}/baseline") as file:
            fields = json.load(file)
    elif os.path.exists(f"{STORE}/before"):
        fields = migrations.from_release_270d932(cwd)
    else:
        raise CommandError("the folder could not be noted before the run, or that note is gone", "", 1)
    is_old = "home" not in fields
    if is_old:
        migrations.add_the_home(fields)
    fields["repositories"] = {folder: Before(**noted) for folder, noted in fields["repositories"].items()}
    baseline = Baseline(**fields | {"home": Listing(**fields["home"]), "last": LastSave(**fields["last"])})
    if is_old:
        baseline.write()
    return baseline
