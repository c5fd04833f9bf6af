"""A run's working folder: finding it, saving the work in it, and bringing that back. The box does the git work."""

import json
from dataclasses import dataclass
from typing import TypeVar

import anyio
from pydantic import BaseModel, Field, ValidationError

from box_guest.protocol import MAX_DIFF, MAX_OUTPUT_BYTES
from box_guest.protocol.step_records import MAX_CHANGED_BYTES, StepRecord, decode
from hopd.core.errors import HopdError
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.machines.exec import Captured, capture, pipe
from hopd.fleet.machines.manager import Machines
from hopd.fleet.runs.reasons import exited
from hopd.fleet.saves.save_format import IGNORED_PATCH, PATCH, Description, WholeSave
from hopd.link.results import load_json, reported_failure
from hopd.store.records import Box

_MAX_SAVE = 3 * MAX_DIFF + MAX_OUTPUT_BYTES
"""The most bytes in a save. It holds the patches, the same work again as branches, the conversation and the outputs."""
_MAX_DESCRIPTION = 8 * 1024 * 1024
_TIMEOUT = 1800
M = TypeVar("M", bound=BaseModel)


class WorkdirError(HopdError):
    """The box could not do what was asked with a working folder."""


class Workdir(BaseModel):
    cwd: str = Field(max_length=4096)
    notice: str = Field("", max_length=4096)
    cannot_push: str = Field("", max_length=5000)
    """Why the folder's work cannot be pushed. It is empty if the work can be, or if that was not asked."""
    push_url: str = Field("", max_length=4096)


class FoundSecret(BaseModel):
    secret: str = ""
    place: str = ""


class SetUpState(BaseModel):
    """How a machine stands with regard to its last set-up."""

    commit: str | None = Field(None, pattern="^[0-9a-f]{40,64}$")
    inputs_changed: bool = False
    """Whether a lock file, a manifest or a script that the set-up names is not as it was when the set-up ran."""
    sources_changed: bool = False
    """Whether some other file that the set-up read has changed, so that whatever it built may be out of date."""
    left_running: str = Field("", max_length=100)
    """The name of a process that the set-up left running, if there is one."""
    has_services: bool = False
    image_inputs: str = Field("", max_length=64)
    """A hash of the files that a dev container is built from."""


class Findings(BaseModel):
    """The files that an action of `box-guest folder` names in its reply. The fields are described for `review`."""

    inside: str | None = Field(None, max_length=4096)
    """A file of the folder that has changed since the save."""
    outside: str | None = Field(None, max_length=4096)
    """A file elsewhere on the disk that has changed since the run began."""


def folder_command(action: str, **request: object) -> list[str]:
    """Returns the command line that has a box do one action on a working folder."""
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
        """Masks the owner's secrets in text from the box, and cuts it to `most` characters."""
        return self._secrets.mask(box.user_id, text)[:most]

    def _error_in(self, box: Box, done: Captured) -> str:
        """Returns why the command failed: what it reported, else its last line of stderr, else its exit status."""
        last_line = done.errors.strip().rpartition("\n")[2]
        if failure := reported_failure(last_line):
            return self._clean(box, failure.message)
        return self._clean(box, last_line or exited("box-guest", done.status))

    def _reply(self, box: Box, done: Captured, kind: type[M], failure: str, hint: str = "") -> M:
        """Parses the command's output as `kind`. If it cannot, raises a WorkdirError that begins with `failure`."""
        try:
            return kind.model_validate(load_json(done.output.decode()))
        except (ValueError, RecursionError):
            raise WorkdirError(f"{failure}: {self._error_in(box, done)}", hint) from None

    async def describe(
        self, box: Box, cwd: str | None, *, clone: str | None = None, begin: bool = False, pushes: bool = False
    ) -> Workdir:
        """Has the box find the working folder. Raises WorkdirError if that folder cannot be used.

        With `begin`, the box also notes the folder's contents, to compare with later. If only the noting fails, the
        error comes from `save`.
        """
        argv = folder_command("begin" if begin else "describe", cwd=cwd, clone=clone, pushes=pushes)
        done = await self._run_in_box(box, argv)
        workdir = self._reply(box, done, Workdir, "the working folder cannot be used", "check --cwd")
        masked = {"notice": self._clean(box, workdir.notice), "cannot_push": self._clean(box, workdir.cannot_push)}
        return workdir.model_copy(update=masked)

    async def save(self, box: Box, cwd: str | None, branch: str, subject: str, conversation: list[str]) -> WholeSave:
        """Has the box make a save of the work in the folder, and returns it. Raises WorkdirError if that fails.

        `subject` is for the commit of what the run left uncommitted. `conversation` has the patterns of the files in
        which the agent keeps its conversation.
        """
        argv = folder_command("end", cwd=cwd, branch=branch, subject=subject, conversation=conversation)
        done = await self._run_in_box(box, argv, limit=_MAX_SAVE)
        parts_start = done.output.find(b"\n", 0, _MAX_DESCRIPTION) + 1
        line = bytes(done.output[: max(0, parts_start - 1)])
        parts = memoryview(done.output)[parts_start:]
        if done.is_truncated:
            raise WorkdirError(f"the task's changes and conversation are over the limit of {_MAX_SAVE >> 20} MiB")
        try:
            description = Description.parse(line)
        except (ValueError, ValidationError):
            description = None
        if description is None or done.status != 0 or sum(description.sizes) != len(parts):
            raise WorkdirError(f"the task's changes could not be saved ({self._error_in(box, done)})")
        if description.sizes[PATCH] + description.sizes[IGNORED_PATCH] > MAX_DIFF:
            raise WorkdirError(f"the task's changes are over the limit of {MAX_DIFF >> 20} MiB")
        return WholeSave(line, description, bytes(parts))

    async def _content(self, box: Box, argv: list[str], limit: int, failure: str) -> bytes:
        """Returns what follows the line of JSON in an action's reply."""
        done = await self._run_in_box(box, argv, limit=limit)
        if done.is_truncated:
            raise WorkdirError(f"{failure}: that is over the limit of {limit >> 20} MiB")
        if done.status != 0:
            raise WorkdirError(f"{failure}: {self._error_in(box, done)}")
        return bytes(done.output.partition(b"\n")[2])

    async def conversation(self, box: Box, patterns: list[str]) -> bytes:
        """Returns a tar of the agent's files, as a save has it."""
        argv = folder_command("conversation", patterns=patterns)
        return await self._content(box, argv, _MAX_SAVE, "the conversation could not be read")

    async def steps(self, box: Box, run_id: str | None) -> list[StepRecord]:
        """Returns the records of a run's steps, or with no run, one record of the work as it is now."""
        failure = "the box could not tell what has changed"
        content = await self._content(box, folder_command("steps", run=run_id), 3 * MAX_CHANGED_BYTES, failure)
        try:
            return await anyio.to_thread.run_sync(decode, content)
        except ValueError as error:
            raise WorkdirError(f"{failure}: {error}") from None

    async def commits_since(self, box: Box, repository: str, base: str) -> list[dict[str, str]]:
        """Returns the latest commits that the repository's HEAD has and `base` lacks, oldest first."""
        log = ["log", "--reverse", "--max-count=100", "--no-show-signature", "--format=%H%x00%an%x00%s"]
        done = await self._run_in_box(box, ["git", "-C", repository, *log, f"{base}..HEAD"])
        rows = [line.split("\0") for line in done.output.decode(errors="replace").split("\n")[:100]]
        return [
            {"id": row[0][:64], "author": self._clean(box, row[1], 100), "subject": self._clean(box, row[2])}
            for row in rows
            if len(row) == 3
        ]

    async def inspect(self, box: Box, cwd: str | None, *, inside: bool, by_the_check: bool, outside: bool) -> Findings:
        """Looks for changes that the save does not hold: `inside` the folder, `outside` it, or both.

        With `by_the_check`, what has changed inside is noted as the check's doing, for `reopen` to undo.
        """
        argv = folder_command("inspect", cwd=cwd, inside=inside, by_the_check=by_the_check, outside=outside)
        done = await self._run_in_box(box, argv)
        findings = self._reply(box, done, Findings, "the disk could not be searched for changes since the save")
        return Findings(
            inside=findings.inside and self._clean(box, findings.inside),
            outside=findings.outside and self._clean(box, findings.outside),
        )

    async def reopen(self, box: Box, cwd: str | None, *, adopt: bool) -> None:
        """Undoes what the check built. With `adopt`, the last save's uncommitted work becomes a commit in the box.

        A failure only leaves more for the next save to hold.
        """
        await self._run_in_box(box, folder_command("reopen", cwd=cwd, adopt=adopt))

    async def restore(self, box: Box, cwd: str | None, label: str, save: WholeSave) -> None:
        """Puts the work of a save back into the box. It is safe to repeat with the same label."""
        argv = folder_command("restore", cwd=cwd, label=label)
        done = await self._run_in_box(box, argv, stdin=save.for_restoring())
        self._reply(box, done, Findings, "the saved work could not be restored", "name another box with --fork")

    async def do(self, box: Box, action: str, failure: str, /, *, stdin: bytes = b"", **request: object) -> str:
        """Runs an action of `box-guest folder` that is safe to repeat. Returns the file that its reply names, if any.

        If the action fails, the error's message begins with `failure`.
        """
        findings = await self.ask(box, action, Findings, failure, stdin=stdin, **request)
        return self._clean(box, findings.inside or "")

    async def ask(
        self, box: Box, action: str, kind: type[M], failure: str, /, *, stdin: bytes = b"", **request: object
    ) -> M:
        """Runs an action as `do` does, and returns its whole reply. No text in that has been masked."""
        done = await self._run_in_box(box, folder_command(action, **request), stdin=stdin)
        return self._reply(box, done, kind, failure)

    async def find_secret(self, box: Box, request: dict[str, object]) -> FoundSecret | None:
        """Searches what a push would send for the owner's secrets. Returns the one that it finds, if any."""
        forms = self._secrets.to_hold_back(box)
        if not forms:
            return None
        done = await self._run_in_box(box, folder_command("scan", **request), stdin=json.dumps(forms).encode())
        reply = self._reply(box, done, FoundSecret, "the branch could not be searched for secrets")
        if not reply.secret:
            return None
        return FoundSecret(secret=reply.secret[:128], place=self._clean(box, reply.place))

    async def set_up_state(self, box: Box, clone: str | None) -> SetUpState:
        """The box is given no secret for this, since a copy of the machine may be taken next."""
        argv = folder_command("set-up-state", clone=clone)
        done = await capture(self._machines, box, argv, {}, timeout=_TIMEOUT, limit=1 << 20, repeatable=True)
        state = self._reply(box, done, SetUpState, "the box could not tell whether its set-up still holds")
        return state.model_copy(update={"left_running": self._clean(box, state.left_running)})

    async def find_stored_secret(self, box: Box, since: float) -> FoundSecret | None:
        """Searches the files that were written since then for the secrets that the box is given."""
        forms = self._secrets.to_hold_back(box)
        if not forms:
            return None
        argv = folder_command("find-stored-secret", since=since)
        done = await self._run_in_box(box, argv, stdin=json.dumps(forms).encode())
        reply = self._reply(box, done, FoundSecret, "the machine could not be searched for secrets")
        return FoundSecret(secret=reply.secret[:128], place=self._clean(box, reply.place)) if reply.secret else None

    async def copy_large_files(self, source: Box, target: Box, place: str, span: list[str]) -> None:
        """Copies from one machine to another the Git LFS files that the commits in `span` point to."""
        sending = folder_command("send-large-files", place=place, span=span)
        object_format = "sha1" if len(span[0]) == 40 else "sha256"
        receiving = folder_command("receive-large-files", place=place, object_format=object_format)
        if not await pipe(self._machines, source, sending, target, receiving, timeout=_TIMEOUT):
            raise WorkdirError("the task's LFS files could not be copied to a clean machine")
