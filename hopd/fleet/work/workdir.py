"""A run's working folder: finding it, saving the work in it, and bringing that back. The box does the git work."""

import json
from dataclasses import dataclass
from typing import TypeVar

from pydantic import BaseModel, Field, ValidationError

from box_guest import MAX_DIFF
from hopd.errors import HopdError
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.machines.exec import Captured, capture
from hopd.fleet.machines.manager import Machines
from hopd.fleet.work.saved_work import Description, SavedWork
from hopd.link.results import load_json
from hopd.store.records import Box

_MAX_SAVE = 3 * MAX_DIFF
"""The patches, and the same work again as branches, with the conversation."""
_MAX_DESCRIPTION = 8 * 1024 * 1024
_FILES_LISTED = 1000
_TIMEOUT = 1800
M = TypeVar("M", bound=BaseModel)


class WorkdirError(HopdError):
    pass


class Workdir(BaseModel):
    cwd: str = Field(max_length=4096)
    notice: str = Field("", max_length=4096)


class Review(BaseModel):
    inside: str | None = Field(None, max_length=4096)
    """A file of the folder that has changed since the save."""
    outside: str | None = Field(None, max_length=4096)
    """A file elsewhere on the disk that has changed since the run began."""


def folder_command(action: str, **request: object) -> list[str]:
    return ["box-guest", "folder", action, json.dumps(request)]


@dataclass
class Workdirs:
    _machines: Machines
    _secrets: SecretStore
    _saved: SavedWork

    async def _run_in_box(self, box: Box, argv: list[str], *, stdin: bytes = b"", limit: int = 1 << 20) -> Captured:
        env = self._secrets.environment(box)
        return await capture(
            self._machines, box, argv, env, stdin=stdin, timeout=_TIMEOUT, limit=limit, repeatable=True
        )

    def _clean(self, box: Box, text: str, most: int = 300) -> str:
        return self._secrets.mask(box.user_id, text)[:most]

    def _error_in(self, box: Box, done: Captured) -> str:
        said = done.errors.strip().rpartition("\n")[2].removeprefix("box-guest: ")
        return self._clean(box, said or f"it exited {done.status}")

    def _reply(self, box: Box, done: Captured, kind: type[M], failure: str, hint: str = "") -> M:
        try:
            return kind.model_validate(load_json(done.output.decode()))
        except (ValueError, RecursionError):
            raise WorkdirError(f"{failure}: {self._error_in(box, done)}", hint) from None

    async def describe(self, box: Box, cwd: str | None, *, clone: str | None = None, begin: bool = False) -> Workdir:
        """With `begin` the box also notes the folder's contents, to compare with. If that fails, `save` says so."""
        done = await self._run_in_box(box, folder_command("begin" if begin else "describe", cwd=cwd, clone=clone))
        found = self._reply(box, done, Workdir, "the working folder cannot be used", "check --cwd")
        return found.model_copy(update={"notice": self._clean(box, found.notice)})

    async def save(self, box: Box, cwd: str | None, conversation: list[str]) -> Description:
        """Raises WorkdirError. The files and leftovers of what it returns are masked."""
        # An earlier attempt's save must not pass for this one's. Nothing is lost: the box still has that work.
        self._saved.forget(box)
        argv = folder_command("end", cwd=cwd, box=box.name, conversation=conversation)
        done = await self._run_in_box(box, argv, limit=_MAX_SAVE)
        end = done.output.find(b"\n", 0, _MAX_DESCRIPTION) + 1
        line, parts = bytes(done.output[: max(0, end - 1)]), memoryview(done.output)[end:]
        if done.cut:
            raise WorkdirError(f"its changes and conversation are over the limit of {_MAX_SAVE >> 20} MiB")
        try:
            found = Description.parse(line)
        except (ValueError, ValidationError):
            found = None
        if found is None or done.status != 0 or sum(found.sizes) != len(parts):
            raise WorkdirError(f"its changes could not be saved ({self._error_in(box, done)})")
        if sum(found.sizes[:2]) > MAX_DIFF:
            raise WorkdirError(f"its changes are over the limit of {MAX_DIFF >> 20} MiB")
        await self._saved.write(box, line, found, parts)
        del found.files[_FILES_LISTED:]
        for it in found.files:
            it.path, it.change = self._clean(box, it.path, 500), it.change[:10]
        for commit in found.main_branch.commits if found.main_branch else ():
            commit.author, commit.subject = self._clean(box, commit.author, 100), self._clean(box, commit.subject)
        found.leftovers = [self._clean(box, reason) for reason in found.leftovers[:10]]
        return found

    async def review(self, box: Box, cwd: str | None, *, inside: bool, by_the_check: bool, outside: bool) -> Review:
        """With `by_the_check`, what has changed inside is noted, for `reopen` to undo."""
        argv = folder_command("review", cwd=cwd, inside=inside, by_the_check=by_the_check, outside=outside)
        found = self._reply(
            box, await self._run_in_box(box, argv), Review, "it could not be searched for later changes"
        )
        return Review(**{name: path and self._clean(box, path) for name, path in found})

    async def reopen(self, box: Box, cwd: str | None, *, adopt: bool) -> None:
        """Undoes what the check built. With `adopt`, the last save's uncommitted work becomes a commit in the box.

        A failure only leaves more for the next save to hold.
        """
        await self._run_in_box(box, folder_command("reopen", cwd=cwd, adopt=adopt))

    async def restore(self, box: Box, cwd: str | None, attempt: int) -> None:
        """Safe to repeat."""
        argv = folder_command("restore", cwd=cwd, label=f"{box.id} {attempt}")
        done = await self._run_in_box(box, argv, stdin=await self._saved.work(box))
        self._reply(box, done, Review, "its work could not be brought back", "name another box with --fork")
