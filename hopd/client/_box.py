"""One box."""

import asyncio
import base64
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from types import EllipsisType
from typing import Any, Self, Unpack

from hopd.client._control import Control, check_options, check_seconds, well_formed
from hopd.client._errors import NotFoundError, PermissionDeniedError, SandboxUnavailableError, TimedOutError
from hopd.client._files import AsyncFiles
from hopd.client._models import BoxDetail, BoxInfo, Event, ExecResult, SnapshotInfo
from hopd.client._options import AttemptOptions, PushOptions, SessionOptions
from hopd.client._portal import run_shielded
from hopd.client._process import MAX_OUTPUT, AsyncProcess, Data, check_max_output, start
from hopd.client._sessions import AsyncSession

EXEC_TIMEOUT = 1800
READY_TIMEOUT = 300
_READY_RETRY_INTERVAL = 0.5


def attempt_fields(changes: AttemptOptions) -> dict[str, Any]:
    """Returns the changes as fields of a request. A `timeout` of 0 takes the limit away."""
    check_options(changes, AttemptOptions, "an attempt")
    return {**changes, "timeout": "never"} if changes.get("timeout") == 0 else {**changes}


class AsyncBox:
    """A box. If it came from `create`, `fork` or `delegate`, a `with` block deletes it at its end."""

    def __init__(
        self, control: Control, view: Mapping[str, Any], *, owned: bool = False, has_a_task: bool = False
    ) -> None:
        self._owned = owned
        self._has_a_task = has_a_task
        self._control = control
        self._info = BoxInfo._parse(view)
        self._files = AsyncFiles(control.connection, self.id)

    def __repr__(self) -> str:
        return f"<box {self.name} ({self.id})>"

    async def __aenter__(self) -> Self:
        self._check_owned()
        return self

    def _check_owned(self) -> None:
        if not self._owned:
            raise RuntimeError(
                f"`with` would delete {self.name}, and is only for a box from create, fork or delegate;"
                " use this one without it, and call delete() if it should go"
            )

    async def __aexit__(self, *_: object) -> None:
        with suppress(NotFoundError):
            await run_shielded(self.delete() if self._has_a_task else self._discard())

    async def _discard(self) -> None:
        """Deletes the box for good. A program may make thousands to throw away, and they would fill the trash."""
        try:
            await self.delete(purge=True)
        except PermissionDeniedError:  # A box may not purge its children.
            await self.delete()

    @property
    def id(self) -> str:
        return self._info.id

    @property
    def name(self) -> str:
        return self._info.name

    @property
    def info(self) -> BoxInfo:
        """The box as the daemon last described it. `show` asks again."""
        return self._info

    @property
    def files(self) -> AsyncFiles:
        return self._files

    async def exec(
        self,
        command: str | Sequence[str],
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        stdin: Data | None = None,
        timeout: float = EXEC_TIMEOUT,
        max_output: int = MAX_OUTPUT,
    ) -> ExecResult:
        """Runs a line of bash, or a program and its arguments, waking the box if need be.

        After `timeout` seconds the whole process group is killed, and the exit code is 124. 0 waits for ever.
        """
        check_max_output(max_output)
        async with self.stream(command, cwd=cwd, env=env, stdin=stdin, timeout=timeout) as process:
            return await process.wait(max_output=max_output)

    def stream(
        self,
        command: str | Sequence[str],
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        stdin: Data | None = None,
        timeout: float = EXEC_TIMEOUT,
    ) -> AbstractAsyncContextManager[AsyncProcess]:
        """Like `exec`, but gives the output as it comes. Leaving the block kills a command that has not ended."""
        return start(self._control.connection, self.id, command, cwd=cwd, env=env, stdin=stdin, timeout=timeout)

    async def show(self, *, attempt: int | None = None) -> BoxDetail:
        """Returns all that is known of the box, or of an earlier attempt at its task. Looking does not wake it."""
        detail = BoxDetail._parse(await self._control.call("show", box=self.id, attempt=attempt))
        if attempt is None:
            self._info = detail
        return detail

    async def wait_until_ready(self, timeout: float = READY_TIMEOUT) -> None:
        """Wakes the box, and waits while it is queued or the host has no room. 0 waits for ever."""
        reason = "it is still starting"
        with suppress(TimeoutError):
            async with asyncio.timeout(check_seconds(timeout, "timeout") or None):
                while True:
                    try:
                        return await self.resume()
                    except SandboxUnavailableError as error:
                        reason = error.message
                    await asyncio.sleep(_READY_RETRY_INTERVAL)
        raise TimedOutError(f"{self.name} was not ready within {timeout:g}s: {reason}", "wait again")

    async def suspend(self) -> None:
        await self._change("suspend")

    async def resume(self) -> None:
        await self._change("resume")

    async def extend(
        self,
        *,
        ttl: float | str | None = None,
        delete_after: float | str | EllipsisType | None = ...,
        always_on: bool = False,
    ) -> None:
        """Sets when it is suspended (`ttl`) or deleted, in seconds from now. `delete_after=None` is never."""
        deletion: float | str | None = None
        if not isinstance(delete_after, EllipsisType):
            deletion = "never" if delete_after is None else delete_after
        await self._change("extend", always_on=always_on, ttl=ttl, delete_after=deletion)

    async def _postpone_deletion(self, seconds: float) -> None:
        """Keeps the box for at least that long. It never adds a deletion deadline, or brings one forward."""
        deadline = (await self.show()).delete_at
        if deadline and deadline.timestamp() < time.time() + seconds:
            await self.extend(delete_after=seconds)

    async def _change(self, operation: str, **request: object) -> None:
        self._info = BoxInfo._parse(await self._control.call(operation, box=self.id, **request))

    async def fork(self, *names: str) -> list["AsyncBox"]:
        """Makes one copy for each name, all of the same instant."""
        views = await self._control.call("fork", box=self.id, names=names)
        return [AsyncBox(self._control, view, owned=True) for view in views]

    async def snapshot(self, name: str) -> SnapshotInfo:
        return SnapshotInfo._parse(await self._control.call("snapshot save", box=self.id, name=name))

    async def delete(self, *, purge: bool = False) -> None:
        """Moves the box to the trash. With `purge` it is deleted for good."""
        await self._control.call("rm", box=self.id, purge=purge)

    async def expose(self, port: int) -> str:
        """Returns the URL at which a web server in the box can be reached."""
        return str((await self._control.call("expose", box=self.id, port=port))["url"])

    async def unexpose(self, port: int) -> None:
        await self._control.call("unexpose", box=self.id, port=port)

    async def wait(self, timeout: float = 0) -> BoxDetail:
        """Waits until it has no run or turn under way. Failed work is a `status`, not an error. 0 waits for ever."""
        (view,) = await self._control.call("wait", box=self.id, timeout=timeout or None)
        detail = BoxDetail._parse(view)
        self._info = detail
        return detail

    def log(
        self, *, run: int | None = None, attempt: int | None = None, start: int = 0, follow: bool = False
    ) -> AsyncGenerator[Event, None]:
        """Yields the delegated or latest run's transcript. With `follow`, it goes on until the run ends."""
        return self._control.events("log", box=self.id, start=start, follow=follow, run=run, attempt=attempt)

    def trace(self, *, run: int | None = None, start: int = 0, follow: bool = False) -> AsyncGenerator[Event, None]:
        """Yields what crossed the gateway, for the latest run that used it. Run 0 has what was outside any run."""
        return self._control.events("trace", box=self.id, start=start, follow=follow, run=run)

    async def diff(
        self, *, include_ignored: bool = False, attempt: int | None = None, step: int | None = None
    ) -> bytes:
        """Returns a delegated run's changes, for `git apply`."""
        patch = await self._control.call("diff", box=self.id, all=include_ignored, attempt=attempt, step=step)
        return base64.b64decode(patch["base64"]) if "base64" in patch else str(patch["diff"]).encode()

    async def diff_stat(self, *, include_ignored: bool = False, attempt: int | None = None) -> list[dict[str, Any]]:
        """Lists the files of `diff`, each with its `path`, the lines `added` and `removed`, and `is_binary`."""
        summary = await self._control.call("diff", box=self.id, stat=True, all=include_ignored, attempt=attempt)
        return list(summary["files"])

    async def output(self, path: str, *, attempt: int | None = None) -> bytes:
        """Reads a file that the task made in its home, outside any repository. The receipt lists them as `outputs`."""
        output = await self._control.call("output", box=self.id, path=path, attempt=attempt)
        return base64.b64decode(output["base64"])

    async def stop_run(self) -> None:
        await self._control.call("stop", box=self.id)

    async def continue_run(
        self,
        text: str | None = None,
        *,
        attach: str | None = None,
        attachment: bytes | None = None,
        **changes: Unpack[AttemptOptions],
    ) -> None:
        """Picks up an agent's conversation. An archived box is rebuilt, from the box `fork` if that is given."""
        await self._control.call(
            "continue",
            box=self.id,
            text=text and well_formed(text),
            attach=attach,
            attachment=attachment,
            **attempt_fields(changes),
        )

    async def say(
        self, text: str, *, now: bool = False, attach: str | None = None, attachment: bytes | None = None
    ) -> None:
        """Gives the working agent a message, with a file if that is named. If it has finished, this is a follow-up."""
        await self._control.call(
            "say", box=self.id, text=well_formed(text), now=now, attach=attach, attachment=attachment
        )

    async def steps(self) -> list[dict[str, Any]]:
        """Lists the task's tool calls, each with its `number`, `tool`, `subject` and the `files` that it changed."""
        return list(await self._control.call("steps", box=self.id))

    async def rewind(self, step: int, text: str | None = None, *, name: str | None = None) -> "AsyncBox":
        """Goes on from just after that step: in a new task if `name` is given, and else in this one."""
        view = await self._control.call("rewind", box=self.id, step=step, text=text and well_formed(text), name=name)
        return AsyncBox(self._control, view, owned=False)

    async def conversation(self) -> str:
        """Returns the agent's session file."""
        return str((await self._control.call("conversation", box=self.id))["content"])

    async def retry(self, **changes: Unpack[AttemptOptions]) -> None:
        """Runs the task again from its beginning, as a new attempt. The earlier ones are kept."""
        await self._control.call("retry", box=self.id, **attempt_fields(changes))

    async def push(self, **options: Unpack[PushOptions]) -> None:
        """Has a finished task's work pushed to origin, as hopd/NAME. `wait` then says how that went."""
        check_options(options, PushOptions, "a push")
        await self._control.call("push", box=self.id, **options)

    async def review(self, reviewer: str | None = None, *, endpoint: str | None = None) -> None:
        """Has a second agent, given as AGENT[:MODEL], review a finished task. `wait` then has its verdict."""
        await self._control.call("review", box=self.id, reviewer=reviewer, endpoint=endpoint)

    async def start_session(self, prompt: str | None = None, **options: Unpack[SessionOptions]) -> AsyncSession:
        check_options(options, SessionOptions, "a session")
        started = await self._control.call(
            "session start", box=self.id, prompt=prompt and well_formed(prompt), **options
        )
        return AsyncSession(self._control, started["session"])
