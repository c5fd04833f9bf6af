"""What is kept of a delegated run's work once its disk is gone. It must be exact, so it is sealed, not masked.

diff.sealed   the size of the first patch, in 8 bytes; that patch; and the patch of the ignored files
work.sealed   the box's description, as a line of JSON; a tar of the files that no branch has; a tar of the agent's
              conversation; and a pack for each branch
"""

import posixpath
import re
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Annotated, Self

import anyio
from pydantic import AfterValidator, BaseModel, Field, model_validator

from hopd.errors import NotFoundError, host_faults
from hopd.files import write_atomically
from hopd.link.results import load_json
from hopd.store.layout import Layout
from hopd.store.records import Box
from hopd.store.sealing import Sealer, diff_place, work_place

HOME = "/home/dev"
_PATCHES, _TARS = 2, 2
_REF = re.compile(r"refs/(heads|tags)/[^\x00-\x20\x7f\ufffd]{1,250}")

Oid = Annotated[str, Field(pattern="^([0-9a-f]{40}|[0-9a-f]{64})$")]
Path = Annotated[str, Field(max_length=4096)]


class Commit(BaseModel):
    id: Oid
    author: str
    subject: str


class SavedBranch(BaseModel):
    folder: Path
    base: Oid | None
    tip: Oid
    refs: Annotated[
        dict[str, Oid],
        Field(max_length=100),
        AfterValidator(lambda refs: {k: it for k, it in refs.items() if _REF.fullmatch(k)}),
    ]
    needs: list[Oid] = Field(max_length=1000)
    """The commits that the pack builds on."""
    commits: list[Commit] = Field([], max_length=1000)
    """The latest of the run's own, oldest first."""
    origin: str | None = None


class ChangedFile(BaseModel):
    path: str
    change: str


class Description(BaseModel):
    """The box's own account of a save, as `box_guest.saving.save` gives it."""

    root: Path
    files: list[ChangedFile]
    branches: list[SavedBranch]
    main: str | None
    leftovers: list[str]
    stragglers: bool
    sizes: list[Annotated[int, Field(ge=0)]]

    @model_validator(mode="after")
    def _has_a_size_for_each_part(self) -> Self:
        if len(self.sizes) != _PATCHES + _TARS + len(self.branches):
            raise ValueError("its sizes do not match its parts")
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
        return next((it for it in self.branches if it.folder == self.main), None)

    def folder_of(self, branch: SavedBranch) -> str:
        return posixpath.normpath(f"{self.root}/{branch.folder}")


def from_home(folder: str) -> str:
    """As it is written after the colon of BOX@HOST:."""
    return "~" if folder == HOME else folder.removeprefix(f"{HOME}/")


@dataclass
class SavedWork:
    _layout: Layout
    _sealer: Sealer

    def forget(self, box: Box) -> None:
        for path in (self._layout.diff(box.id), self._layout.work(box.id)):
            path.unlink(missing_ok=True)

    async def write(self, box: Box, line: bytes, description: Description, parts: memoryview) -> None:
        patches = sum(description.sizes[:_PATCHES])

        def write() -> None:
            self._layout.runs(box.id).mkdir(exist_ok=True)
            work, diff = b"%s\n%s" % (line, parts[patches:]), description.sizes[0].to_bytes(8) + parts[:patches]
            write_atomically(self._layout.work(box.id), self._sealer.seal(work, work_place(box.user_id, box.id)))
            write_atomically(self._layout.diff(box.id), self._sealer.seal(diff, diff_place(box.user_id, box.id)))

        with host_faults("its changes could not be saved"):
            await anyio.to_thread.run_sync(write)

    def diff(self, box: Box) -> tuple[bytes, bytes]:
        """The patch of the files that git would not ignore, and the patch of those that it would."""
        try:
            content = self._sealer.open(self._layout.diff(box.id).read_bytes(), diff_place(box.user_id, box.id))
        except FileNotFoundError:
            raise NotFoundError(
                f"{box.name} has no saved diff", f"one is saved when a delegated run ends; see show {box.name}"
            ) from None
        end = 8 + int.from_bytes(content[:8])
        return content[8:end], content[end:]

    def has_work(self, box: Box) -> bool:
        return self._layout.work(box.id).exists()

    async def work(self, box: Box) -> bytes:
        try:
            sealed = await anyio.to_thread.run_sync(self._layout.work(box.id).read_bytes)
        except FileNotFoundError:
            if self._layout.diff(box.id).exists():
                raise NotFoundError(f"{box.name} was archived with only a patch", f"use diff {box.name}") from None
            raise NotFoundError(f"{box.name} has no saved work", f"show {box.name} says why") from None
        return self._sealer.open(sealed, work_place(box.user_id, box.id))

    async def branch(self, box: Box, folder: str) -> tuple[SavedBranch, bytes]:
        """With its pack. `folder` is as git sends it."""
        line, _, parts = (await self.work(box)).partition(b"\n")
        description = Description.parse(line)
        asked = posixpath.normpath(posixpath.join(HOME, re.sub(r"\A/?~/?", "", folder)))
        spans = list(pairwise(accumulate(description.sizes[_PATCHES:], initial=0)))[_TARS:]
        for branch, (start, end) in zip(description.branches, spans, strict=True):
            if description.folder_of(branch) in (asked, asked.removesuffix(".git").rstrip("/")):
                return branch, parts[start:end]
        others = ", ".join(from_home(description.folder_of(it)) for it in description.branches[:10])
        hint = f"it has one for {others}" if others else f"its work is in no repository; use diff {box.name}"
        raise NotFoundError(f"{box.name} has no saved branch for {folder[:200]!r}", hint)
