"""A run's working folder: finding it, and saving what the run changed there. The box does the git work."""

from dataclasses import dataclass

import anyio
from pydantic import BaseModel, Field, ValidationError

from hopd.errors import HopdError, NotFoundError, host_faults
from hopd.files import write_atomically
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.machines.exec import Captured, capture
from hopd.fleet.machines.manager import Machines
from hopd.store.layout import Layout
from hopd.store.records import Box
from hopd.store.sealing import Sealer, diff_place

MAX_DIFF = 32 * 1024 * 1024
_FILES_LISTED = 1000
_TIMEOUT = 1800


class WorkdirError(HopdError):
    pass


class Workdir(BaseModel):
    cwd: str = Field(max_length=4096)


class _File(BaseModel):
    path: str
    change: str


class _Changes(BaseModel):
    files: list[_File]
    aside: list[str]
    size: int = Field(ge=0, le=MAX_DIFF)
    """Of the first patch. That of the ignored files follows it."""


@dataclass
class Workdirs:
    _layout: Layout
    _machines: Machines
    _secrets: SecretStore
    _sealer: Sealer

    async def _run_in_box(self, box: Box, *words: str | None, limit: int = 2 * 1024 * 1024) -> Captured:
        argv = ["box-guest", "folder", *filter(None, words)]
        return await capture(self._machines, box, argv, timeout=_TIMEOUT, limit=limit, repeatable=True)

    def _error_in(self, box: Box, done: Captured) -> str:
        said = done.errors.strip().removeprefix("box-guest: ") or f"it exited {done.status}"
        return self._secrets.mask(box.user_id, said)[:300]

    async def describe(self, box: Box, cwd: str | None, *, begin: bool = False) -> Workdir:
        """With `begin` the box also notes the folder's contents, to compare with. If that fails, `save` says so."""
        done = await self._run_in_box(box, "begin" if begin else "describe", cwd)
        try:
            return Workdir.model_validate_json(done.output)
        except ValidationError:
            raise WorkdirError(
                f"the working folder cannot be used: {self._error_in(box, done)}", "check --cwd"
            ) from None

    async def save(self, box: Box, cwd: str | None) -> tuple[list[dict[str, str]] | None, str]:
        """Returns the files changed, if they are known, and why the diff is not all of the work, if it is not."""
        path = self._layout.diff(box.id)
        # An earlier attempt's diff must not pass for this one's. Nothing is lost: the box still has that work.
        path.unlink(missing_ok=True)
        done = await self._run_in_box(box, "end", cwd, limit=MAX_DIFF)
        if done.cut:
            return None, f"its changes are over the limit of {MAX_DIFF >> 20} MiB"
        listing, _, patch = bytes(done.output).partition(b"\n")
        try:
            changes = _Changes.model_validate_json(listing if done.status == 0 else b"")
        except ValidationError:
            return None, f"its changes could not be saved ({self._error_in(box, done)})"
        content = changes.size.to_bytes(8) + patch
        with host_faults("its changes could not be saved"):
            path.parent.mkdir(exist_ok=True)
            # The diff is sealed rather than masked, since it must stay exact and may hold a secret.
            await anyio.to_thread.run_sync(
                write_atomically, path, self._sealer.seal(content, diff_place(box.user_id, box.id))
            )
        mask = self._secrets.redactor(box.user_id).text
        files = [{"path": mask(it.path)[:500], "change": it.change[:10]} for it in changes.files[:_FILES_LISTED]]
        return files, "it has work on another branch, in a stash or in another worktree" if changes.aside else ""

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
