"""A save as a box makes it: a description in JSON, and then parts whose sizes that gives. None of it is trusted."""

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
"""The places of the parts. From the last on, each branch has a pack and then that pack's index."""
_REF = re.compile(r"refs/(heads|tags)/[^\x00-\x20\x7f\ufffd]{1,1000}")

Oid = Annotated[str, Field(pattern="^([0-9a-f]{40}|[0-9a-f]{64})$")]
Path = Annotated[str, Field(max_length=4096)]
Size = Annotated[int, Field(ge=0)]


def _well_formed_refs(refs: dict[str, str]) -> dict[str, str]:
    return {name: oid for name, oid in refs.items() if _REF.fullmatch(name)}


def _inside_the_home(path: str) -> str:
    if "\0" in path or not {"", ".", ".."}.isdisjoint(path.split("/")):
        raise ValueError("it is no path inside the home")
    return path


class Commit(BaseModel):
    id: Oid
    author: str
    subject: str


class SavedBranch(BaseModel):
    folder: Path
    """From the description's root, or whole."""
    base: Oid | None
    tip: Oid
    refs: Annotated[dict[str, Oid], Field(max_length=MAX_SAVED_REFS + 2), AfterValidator(_well_formed_refs)]
    needs: list[Oid] = Field(max_length=1000)
    """The commits that the pack builds on."""
    commits: list[Commit] = Field([], max_length=1000)
    """The latest of the run's own, oldest first."""
    origin: str | None = None
    push_url: str | None = None
    """Both are as they were when the task began."""
    merge_base: Oid | None = None
    """What the work builds on now. It is `base`, unless the run has merged or rebased."""
    had_a_hook: bool | None = None
    """A pre-commit hook, when the task began. An earlier release did not say."""
    changes_the_tree: bool = False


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
    has_only_a_patch: bool = False
    """The first releases saved nothing else, so no box can be rebuilt from it."""

    @model_validator(mode="after")
    def _has_a_size_for_each_part(self) -> Self:
        if len(self.sizes) != FIRST_PACK + 2 * len(self.branches):
            raise ValueError("its sizes do not match its parts")
        if self.sizes[OUTPUTS] != sum(output.size for output in self.outputs):
            raise ValueError("its sizes do not match its outputs")
        return self

    @classmethod
    def parse(cls, line: bytes) -> Self:
        """Raises ValueError."""
        try:
            return cls.model_validate(load_json(line.decode()))
        except RecursionError:
            raise ValueError("it is nested too deeply") from None

    @property
    def main_branch(self) -> SavedBranch | None:
        return next((branch for branch in self.branches if branch.folder == self.main), None)

    def folder_of(self, branch: SavedBranch) -> str:
        return posixpath.normpath(posixpath.join(self.root, branch.folder))

    def branch_in(self, folder: str) -> SavedBranch | None:
        """`folder` is as git sends it."""
        asked = posixpath.normpath(posixpath.join(HOME, re.sub(r"\A/?~/?", "", folder)))
        places = (asked, asked.removesuffix(".git").rstrip("/"))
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
        """With its index."""
        place = FIRST_PACK + 2 * self.description.branches.index(branch)
        return self.parts[place], self.parts[place + 1]

    def outputs(self) -> dict[str, tuple[SavedOutput, memoryview]]:
        """By their paths from the home."""
        described = self.description.outputs
        contents = _cut(self.parts[OUTPUTS], [output.size for output in described])
        return {output.path: (output, content) for output, content in zip(described, contents, strict=True)}

    def for_restoring(self) -> bytes:
        """What `box-guest folder restore` reads, which is all but the patches."""
        return b"".join([self.line, b"\n", *self.parts[LOOSE_FILES:]])

    def adds_nothing_to(self, earlier: "WholeSave") -> bool:
        """Packs differ in their bytes from one save to the next, so branches are compared by their refs."""
        if any(self.parts[place] != earlier.parts[place] for place in (PATCH, IGNORED_PATCH, OUTPUTS)):
            return False
        if [it.path for it in self.description.outputs] != [it.path for it in earlier.description.outputs]:
            return False
        before = {branch.folder: branch for branch in earlier.description.branches}
        for branch in self.description.branches:
            if (old := before.get(branch.folder)) is None or old.tip != branch.tip:
                return False
            if any(name not in old.refs or oid not in (old.refs[name], old.tip) for name, oid in branch.refs.items()):
                return False
        return True


def _cut(whole: memoryview, sizes: list[int]) -> list[memoryview]:
    return [whole[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]


def from_home(folder: str) -> str:
    """As it is written after the colon of BOX@HOST:."""
    return "~" if folder == HOME else folder.removeprefix(f"{HOME}/")
