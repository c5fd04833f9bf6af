"""A run's working folder: finding it, saving the work in it, and bringing that back. The box does the git work."""

import json
from dataclasses import dataclass
from typing import TypeVar

from pydantic import BaseModel, Field, ValidationError

from box_guest.protocol import MAX_DIFF, MAX_OUTPUT_BYTES
from hopd.core.errors import HopdError
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.machines.exec import Captured, capture, pipe
from hopd.fleet.machines.manager import Machines
from hopd.fleet.saves.save_format import IGNORED_PATCH, PATCH, Description, WholeSave
from hopd.link.results import load_json, reported_failure
from hopd.store.records import Box

_MAX_SAVE = 3 * MAX_DIFF + MAX_OUTPUT_BYTES
"""The patches, the same work again as branches, the conversation and the outputs."""
_MAX_DESCRIPTION = 8 * 1024 * 1024
_TIMEOUT = 1800
M = TypeVar("M", bound=BaseModel)


class WorkdirError(HopdError):
    pass


class Workdir(BaseModel):
    cwd: str = Field(max_length=4096)
    notice: str = Field("", max_length=4096)
    cannot_push: str = Field("", max_length=5000)
    """Why not, if that was asked."""


class FoundSecret(BaseModel):
    secret: str = ""
    place: str = ""


class Findings(BaseModel):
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

    async def _run_in_box(self, box: Box, argv: list[str], *, stdin: bytes = b"", limit: int = 1 << 20) -> Captured:
        env = self._secrets.environment(box)
        return await capture(
            self._machines, box, argv, env, stdin=stdin, timeout=_TIMEOUT, limit=limit, repeatable=True
        )

    def _clean(self, box: Box, text: str, most: int = 300) -> str:
        return self._secrets.mask(box.user_id, text)[:most]

    def _error_in(self, box: Box, done: Captured) -> str:
        last_line = done.errors.strip().rpartition("\n")[2]
        failure = reported_failure(last_line)
        return self._clean(box, failure.message if failure else last_line or f"it exited {done.status}")

    def _reply(self, box: Box, done: Captured, kind: type[M], failure: str, hint: str = "") -> M:
        try:
            return kind.model_validate(load_json(done.output.decode()))
        except (ValueError, RecursionError):
            raise WorkdirError(f"{failure}: {self._error_in(box, done)}", hint) from None

    async def describe(
        self, box: Box, cwd: str | None, *, clone: str | None = None, begin: bool = False, pushes: bool = False
    ) -> Workdir:
        """With `begin` the box also notes the folder's contents, to compare with. If that fails, `save` says so."""
        argv = folder_command("begin" if begin else "describe", cwd=cwd, clone=clone, pushes=pushes)
        done = await self._run_in_box(box, argv)
        found = self._reply(box, done, Workdir, "the working folder cannot be used", "check --cwd")
        return found.model_copy(update={key: self._clean(box, text) for key, text in found if key != "cwd"})

    async def save(self, box: Box, cwd: str | None, branch: str, subject: str, conversation: list[str]) -> WholeSave:
        """`subject` is for the commit of what the run left uncommitted. Raises WorkdirError."""
        argv = folder_command("end", cwd=cwd, branch=branch, subject=subject, conversation=conversation)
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
        if found.sizes[PATCH] + found.sizes[IGNORED_PATCH] > MAX_DIFF:
            raise WorkdirError(f"its changes are over the limit of {MAX_DIFF >> 20} MiB")
        return WholeSave(line, found, bytes(parts))

    async def review(self, box: Box, cwd: str | None, *, inside: bool, by_the_check: bool, outside: bool) -> Findings:
        """With `by_the_check`, what has changed inside is noted, for `reopen` to undo."""
        argv = folder_command("review", cwd=cwd, inside=inside, by_the_check=by_the_check, outside=outside)
        found = self._reply(
            box, await self._run_in_box(box, argv), Findings, "it could not be searched for later changes"
        )
        return Findings(**{name: path and self._clean(box, path) for name, path in found})

    async def reopen(self, box: Box, cwd: str | None, *, adopt: bool) -> None:
        """Undoes what the check built. With `adopt`, the last save's uncommitted work becomes a commit in the box.

        A failure only leaves more for the next save to hold.
        """
        await self._run_in_box(box, folder_command("reopen", cwd=cwd, adopt=adopt))

    async def restore(self, box: Box, cwd: str | None, label: str, save: WholeSave) -> None:
        """Safe to repeat with the same label."""
        argv = folder_command("restore", cwd=cwd, label=label)
        done = await self._run_in_box(box, argv, stdin=save.for_restoring())
        self._reply(box, done, Findings, "its work could not be brought back", "name another box with --fork")

    async def do(self, box: Box, action: str, failure: str, /, *, stdin: bytes = b"", **request: object) -> str:
        """Safe to repeat. `failure` begins the message if it fails. Returns the file that the action names, if any."""
        done = await self._run_in_box(box, folder_command(action, **request), stdin=stdin)
        return self._clean(box, self._reply(box, done, Findings, failure).inside or "")

    async def find_secret(self, box: Box, request: dict[str, object]) -> FoundSecret | None:
        """In what a push would send."""
        if not (forms := self._secrets.to_hold_back(box)):
            return None
        done = await self._run_in_box(box, folder_command("scan", **request), stdin=json.dumps(forms).encode())
        found = self._reply(box, done, FoundSecret, "it could not be searched for secrets")
        return FoundSecret(secret=found.secret[:128], place=self._clean(box, found.place)) if found.secret else None

    async def copy_large_files(self, source: Box, target: Box, place: str, span: list[str]) -> None:
        """Those of Git LFS that the commits in the span point to."""
        sending = folder_command("send-large-files", place=place, span=span)
        object_format = "sha1" if len(span[0]) == 40 else "sha256"
        receiving = folder_command("receive-large-files", place=place, object_format=object_format)
        if not await pipe(self._machines, source, sending, target, receiving, timeout=_TIMEOUT):
            raise WorkdirError("its large files could not be copied to a clean machine")
