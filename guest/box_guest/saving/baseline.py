"""Records the state of the working folder and the home before the run, and what the latest save held.

Both records are kept in the store, as one JSON file.
"""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field

from box_guest.protocol import SHARED_FOLDER
from box_guest.protocol.failure import CommandError
from box_guest.saving import elsewhere, migrations
from box_guest.saving.files import STORE, Files, folders_of
from box_guest.saving.git import Entry
from box_guest.saving.home import Listing, Signatures, is_within, list_home, open_other_repositories
from box_guest.saving.processes import Moment, now
from box_guest.saving.repository import Before, Repository


@dataclass
class LastSave:
    """What the latest save held, and what a check has changed since. Repositories are keyed by their folders."""

    tree: str = ""
    """The store's tree of the working folder, as the save found it."""
    signatures: dict[str, list[int] | None] = field(default_factory=dict)
    """The signatures of the paths in the working folder that differed from the baseline."""
    home: Signatures = field(default_factory=dict)
    """The signatures of the files elsewhere in the home that differed from the baseline."""
    tips: dict[str, list[str]] = field(default_factory=dict)
    """The tips of all the saves so far, oldest first, for each repository."""
    heads: dict[str, list[object]] = field(default_factory=dict)
    """The HEAD and staged changes, as `Repository.state` gives them, of each repository that had no leftovers."""
    main: str | None = None
    """The folder of the repository whose branch is the run's result."""
    built: dict[str, list[int] | None] = field(default_factory=dict)
    """The signatures of the files that a check has changed since the save."""
    staged_by_the_check: dict[str, list[object]] = field(default_factory=dict)
    """The state in which a check left each repository whose index it changed."""


@dataclass
class Baseline:
    """The state of the working folder and the home before the run.

    Paths in the working folder are relative to `root`. Paths elsewhere in the home are absolute, so joining either
    kind to `root` gives the right place.
    """

    root: str
    """The top of the repository that the working folder is in, or else the working folder itself."""
    tree: str
    """The store's tree of the files under `root`."""
    folders: list[str]
    """The folders that have files of `tree` below them."""
    repositories: dict[str, Before]
    sparse: list[str]
    """The files of `tree` that a sparse checkout had left out."""
    moment: Moment
    home: Listing
    label: str = ""
    """The label of the restore that noted this baseline, if one did. A repeat of that restore has the same label."""
    earlier_work: list[str] = field(default_factory=list)
    """The files of a shared folder that earlier attempts changed. The branch must include them too."""
    last: LastSave = field(default_factory=LastSave)
    top_names: list[str] | None = None
    """The names at the top of the disk. It is None in a baseline that an earlier release noted."""

    @property
    def is_shared(self) -> bool:
        return is_within(self.root, SHARED_FOLDER)

    def place_of(self, folder: str) -> str:
        """Returns the absolute path of a folder."""
        return os.path.join(self.root, folder).rstrip("/")

    def write(self) -> None:
        with open(f"{STORE}/baseline.new", "w") as file:
            file.write(json.dumps(vars(self), default=vars))
        os.replace(f"{STORE}/baseline.new", f"{STORE}/baseline")


def root_of(cwd: str) -> str:
    """Returns the top of the repository that `cwd` is in, or `cwd` itself if it is in none."""
    folder = cwd
    while not os.path.lexists(f"{folder}/.git"):
        if folder == "/":
            return cwd
        folder = os.path.dirname(folder)
    return folder


def open_repositories(root: str, folders: list[str]) -> dict[str, Repository]:
    """Opens the repository in each of the folders.

    A linked worktree below the root is left out, since the repository that it belongs to accounts for it.
    """
    repositories = {}
    for folder in folders:
        repository = Repository(os.path.join(root, folder).rstrip("/"))
        if repository.git_dir == repository.common_dir or not folder:
            repositories[folder] = repository
    return repositories


def sparse_entries(files: Files, repositories: dict[str, Repository]) -> dict[str, Entry]:
    """Returns the files that sparse checkouts leave out, and lets the store read the objects of their repositories."""
    entries: dict[str, Entry] = {}
    object_folders = []
    for folder, repository in repositories.items():
        # The store cannot read the objects of a repository that has another hash function.
        if repository.sparse and repository.object_format == files.object_format:
            object_folders.append(f"{repository.common_dir}/objects")
            entries |= {os.path.join(folder, path): entry for path, entry in repository.sparse.items()}
    files.git.env["GIT_ALTERNATE_OBJECT_DIRECTORIES"] = ":".join(object_folders)
    return entries


def note_baseline(cwd: str, label: str = "") -> Baseline:
    """Creates a new store, and records in it the present state of the working folder and the home."""
    root = root_of(cwd)
    files = Files(root)
    moment = now()
    if os.path.lexists(f"{root}/.git"):
        outermost = Repository(root)
        files.create_store(f"{outermost.common_dir}/objects", outermost.object_format)
    else:
        files.create_store(None, "sha1")
    survey = files.survey([""])
    repositories = open_repositories(root, survey.repositories)
    for folder, repository in repositories.items():
        # What a repository tracks is work, even in a folder that is usually a cache.
        survey.paths |= {os.path.join(folder, path) for path in repository.git.fields("ls-files", "-z")}
    survey.paths |= files.survey_tracked_caches(folders_of(survey.paths)).paths
    tree = files.note(survey.paths)
    sparse = sparse_entries(files, repositories)
    if sparse:
        tree = files.git.edit_tree(tree, sparse)
    before = {folder: repository.note() for folder, repository in repositories.items()}
    folders = folders_of(files.git.fields("ls-files", "-z"))
    home = list_home(root)
    for folder, repository in open_other_repositories(list(home.repositories), root).opened.items():
        # A repository that cannot be noted matters only if the run changes it, and the save then says so.
        with suppress(CommandError):
            before[folder] = repository.note()
    baseline = Baseline(
        root, tree, folders, before, list(sparse), moment, home, label, top_names=elsewhere.names_at_the_top()
    )
    baseline.write()
    return baseline


def read_baseline(cwd: str) -> Baseline:
    """Reads the baseline from the store, and migrates it if an earlier release wrote it."""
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
    fields["home"] = Listing(**fields["home"])
    fields["last"] = LastSave(**fields["last"])
    baseline = Baseline(**fields)
    if is_old:
        baseline.write()
    return baseline
