"""The format of a save as a box makes it. None of a save is trusted.

It begins with a description in JSON. The parts follow, and the description gives their sizes.
"""

import posixpath
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, Field, model_validator

from box_guest.protocol import MAX_OUTPUTS, MAX_SAVED_REFS
from hopd.link.results import load_json
from hopd.store.task_records import Leftover

HOME = "/home/dev"
PATCH, IGNORED_PATCH, LOOSE_FILES, CONVERSATION, OUTPUTS, FIRST_PACK = range(6)
"""The positions of the parts. From FIRST_PACK on, each branch has a pack and then that pack's index."""
_REF = re.compile(r"refs/(heads|tags)/[^\x00-\x20\x7f\ufffd]{1,1000}")

Oid = Annotated[str, Field(pattern="^([0-9a-f]{40}|[0-9a-f]{64})$")]
Path = Annotated[str, Field(max_length=4096)]
Size = Annotated[int, Field(ge=0)]


def _well_formed_refs(refs: dict[str, str]) -> dict[str, str]:
    return {name: oid for name, oid in refs.items() if _REF.fullmatch(name)}


def _inside_the_home(path: str) -> str:
    if "\0" in path or not {"", ".", ".."}.isdisjoint(path.split("/")):
        raise ValueError("the path is not inside the home")
    return path


class Commit(BaseModel):
    id: Oid
    author: str
    subject: str


class SavedBranch(BaseModel):
    folder: Path
    """The repository's folder, either relative to the description's root or absolute."""
    base: Oid | None
    tip: Oid
    refs: Annotated[dict[str, Oid], Field(max_length=MAX_SAVED_REFS + 2), AfterValidator(_well_formed_refs)]
    needs: list[Oid] = Field(max_length=1000)
    """The commits that the pack builds on."""
    commits: list[Commit] = Field([], max_length=1000)
    """The latest of the run's own commits, oldest first."""
    origin: str | None = None
    """The URL of origin, as it was when the task began."""
    push_url: str | None = None
    """Where a push to origin led when the task began."""
    merge_base: Oid | None = None
    """What the work builds on now. It is `base`, unless the run has merged or rebased."""
    had_a_hook: bool | None = None
    """Whether the repository had a pre-commit hook when the task began. None in the save of an earlier release."""
    changes_the_tree: bool = False
    began_on: Path | None = None
    """The ref of the branch that was checked out when the task began."""
    pushed_by_the_run: list[Oid] = Field([], max_length=100)


class ChangedFile(BaseModel):
    path: str
    change: str


class SavedOutput(BaseModel):
    path: Annotated[Path, AfterValidator(_inside_the_home)]
    size: Size
    mode: int = Field(ge=0, lt=1 << 16)
    time: Annotated[int, AfterValidator(lambda seconds: min(max(seconds, 0), (1 << 32) - 1))]


class Description(BaseModel):
    """The box's own account of a save, as `box_guest.saving.save` gives it."""

    root: Path
    files: list[ChangedFile]
    branches: list[SavedBranch]
    main: str | None
    outputs: list[SavedOutput] = Field(max_length=MAX_OUTPUTS)
    leftovers: list[Leftover]
    stragglers: bool
    sizes: list[Size]
    left_out: list[str] = []
    has_steps: bool = False
    has_only_a_patch: bool = False
    """True for a save of the first releases, which saved nothing but a patch. No box can be rebuilt from one."""

    @model_validator(mode="after")
    def _has_a_size_for_each_part(self) -> Self:
        if len(self.sizes) != FIRST_PACK + 2 * len(self.branches):
            raise ValueError("the description's sizes do not match its parts")
        if self.sizes[OUTPUTS] != sum(output.size for output in self.outputs):
            raise ValueError("the description's sizes do not match its outputs")
        return self

    @classmethod
    def parse(cls, line: bytes) -> Self:
        """Parses the description's line of JSON. Raises ValueError if it is not valid."""
        try:
            return cls.model_validate(load_json(line.decode()))
        except RecursionError:
            raise ValueError("the description is nested too deeply") from None

    @property
    def main_branch(self) -> SavedBranch | None:
        return next((branch for branch in self.branches if branch.folder == self.main), None)

    def folder_of(self, branch: SavedBranch) -> str:
        return posixpath.normpath(posixpath.join(self.root, branch.folder))

    def branch_in(self, folder: str) -> SavedBranch | None:
        """Returns the branch that was saved for a folder. `folder` is as git sends it, such as `~/app` or `app.git`."""
        without_tilde = re.sub(r"\A/?~/?", "", folder)
        path = posixpath.normpath(posixpath.join(HOME, without_tilde))
        places = (path, path.removesuffix(".git").rstrip("/"))
        return next((branch for branch in self.branches if self.folder_of(branch) in places), None)


@dataclass(frozen=True)
class WholeSave:
    line: bytes
    """The description as the box wrote it. Only that keeps the names of files which are not UTF-8."""
    description: Description
    content: bytes
    """The parts, end to end."""

    @cached_property
    def parts(self) -> list[memoryview]:
        return _cut(memoryview(self.content), self.description.sizes)

    def pack_of(self, branch: SavedBranch) -> tuple[memoryview, memoryview]:
        """Returns the branch's pack, and that pack's index."""
        place = FIRST_PACK + 2 * self.description.branches.index(branch)
        return self.parts[place], self.parts[place + 1]

    def outputs(self) -> dict[str, tuple[SavedOutput, memoryview]]:
        """Returns each output with its content, by its path from the home."""
        described = self.description.outputs
        contents = _cut(self.parts[OUTPUTS], [output.size for output in described])
        return {output.path: (output, content) for output, content in zip(described, contents, strict=True)}

    def for_restoring(self) -> bytes:
        """Returns what `box-guest folder restore` reads, which is all of the save but the patches."""
        return b"".join([self.line, b"\n", *self.parts[LOOSE_FILES:]])

    def adds_nothing_to(self, earlier: "WholeSave") -> bool:
        """Returns whether the earlier save already holds all the work that this one does.

        Packs differ in their bytes from one save to the next, so branches are compared by their refs.
        """
        if any(self.parts[place] != earlier.parts[place] for place in (PATCH, IGNORED_PATCH, OUTPUTS)):
            return False
        paths = [output.path for output in self.description.outputs]
        earlier_paths = [output.path for output in earlier.description.outputs]
        if paths != earlier_paths:
            return False
        earlier_branches = {branch.folder: branch for branch in earlier.description.branches}
        for branch in self.description.branches:
            old = earlier_branches.get(branch.folder)
            if old is None or old.tip != branch.tip:
                return False
            for name, oid in branch.refs.items():
                if name not in old.refs or oid not in (old.refs[name], old.tip):
                    return False
        return True


def _cut(whole: memoryview, sizes: list[int]) -> list[memoryview]:
    return [whole[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]


def from_home(folder: str) -> str:
    """Returns the folder as a user writes it after the colon of BOX@HOST:, which is relative to the home."""
    return "~" if folder == HOME else folder.removeprefix(f"{HOME}/")
