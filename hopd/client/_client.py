"""The client itself."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

from hopd.client._account import AsyncAsks, AsyncHome, AsyncSchedules, AsyncSecrets, AsyncSnapshots
from hopd.client._box import AsyncBox
from hopd.client._boxes import AsyncBoxes
from hopd.client._connection import Connection
from hopd.client._control import Control, check_seconds, duration, encoded, format_command, joined
from hopd.client._errors import InvalidRequestError
from hopd.client._images import AsyncImages
from hopd.client._models import Applied
from hopd.client._sessions import AsyncSessions
from hopd.client._target import Target
from hopd.client._trash import AsyncTrash

CONNECT_TIMEOUT = 30


class AsyncHopd:
    """A daemon, for asyncio. It connects at the first call, or on entering its block.

    `host`, `key_file` and `known_hosts` default to HOPD_HOST, HOPD_KEY_FILE and HOPD_KNOWN_HOSTS, and then to
    localhost:2222, the keys of ~/.ssh and the SSH agent, and ~/.ssh/known_hosts. In a box made with `spawn` it needs
    none of them, and reaches that box's own boxes.
    """

    def __init__(
        self,
        host: str | None = None,
        *,
        key_file: str | os.PathLike[str] | None = None,
        known_hosts: str | os.PathLike[str] | None = None,
        connect_timeout: float = CONNECT_TIMEOUT,
    ) -> None:
        target, timeout = Target.of(host, key_file, known_hosts), check_seconds(connect_timeout, "connect_timeout")
        self._control = Control(Connection(target, timeout or float("inf")))
        self.boxes = AsyncBoxes(self._control)
        self.trash = AsyncTrash(self._control)
        self.snapshots = AsyncSnapshots(self._control)
        self.secrets = AsyncSecrets(self._control)
        self.home = AsyncHome(self._control)
        self.images = AsyncImages(self._control)
        self.schedules = AsyncSchedules(self._control)
        self.asks = AsyncAsks(self._control)
        self.sessions = AsyncSessions(self._control)

    async def __aenter__(self) -> Self:
        await self._control.connection.connect()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Ends the connection, and any command that is running over it. The boxes stay."""
        await self._control.connection.close()

    async def version(self) -> str:
        """The daemon's."""
        return str((await self._control.call("version"))["version"])

    async def delegate(
        self,
        task: str | Sequence[str],
        *,
        agent: bool = False,
        keep: bool = False,
        name: str | None = None,
        image: str | None = None,
        workspace: str | None = None,
        size: str | None = None,
        fork: str | None = None,
        copies: int = 1,
        egress: str | None = None,
        labels: Mapping[str, str] | None = None,
        check: str | None = None,
        check_in_place: bool = False,
        timeout: float = 0,
        max_cost: float | None = None,
        cwd: str | None = None,
        model: str | None = None,
        effort: str | None = None,
        tools: Sequence[str] | None = None,
        trust_repo: bool = False,
        snapshot: str | None = None,
        env: Mapping[str, str] | None = None,
        repo: str | None = None,
        ref: str | None = None,
        setup: str | None = None,
        retries: int = 0,
        push: bool = False,
        then: str | None = None,
        wait_for_limit: bool = False,
        answer_within: float | None = None,
        stall: float | None = None,
        parallel: int | None = None,
        batch_cost: float | None = None,
        spawn: int | None = None,
    ) -> list[AsyncBox]:
        """Hands a task to bash or an agent, in a box for each copy, and returns without waiting for it.

        Given a list of tasks, of one line each, it makes boxes for them all.
        """
        if not isinstance(task, str) and any("\n" in it or "\r" in it for it in task):
            raise InvalidRequestError("each task of a list is one line", "use apply for longer ones")
        views = await self._control.call_with_text(
            task if isinstance(task, str) else "\n".join(task),
            "delegate",
            each=not isinstance(task, str),
            agent=agent,
            keep=keep,
            name=name,
            image=image,
            workspace=workspace,
            size=size,
            fork=fork,
            copies=copies,
            egress=egress,
            label=labels,
            check=check,
            check_in_place=check_in_place,
            timeout=duration(timeout or None, "timeout"),
            max_cost=max_cost,
            cwd=cwd,
            model=model,
            effort=effort,
            tools=joined(tools),
            trust_repo=trust_repo,
            snapshot=snapshot,
            env=env,
            repo=repo,
            ref=ref,
            setup=setup,
            retries=retries or None,
            push=push,
            then=then,
            wait_for_limit=wait_for_limit,
            answer_within=duration(answer_within, "answer_within"),
            stall=duration(stall, "stall"),
            parallel=parallel,
            batch_cost=batch_cost,
            spawn=spawn,
        )
        return [AsyncBox(self._control, view, owned=True, has_a_task=True) for view in views]

    async def apply(self, file: str | bytes, *, dry_run: bool = False) -> list[Applied]:
        """Delegates the tasks of a TOML file, given as its content. A key that was applied before starts nothing."""
        views = await self._control.run(format_command("apply", dry_run=dry_run), encoded(file))
        return [Applied._parse(view) for view in views]

    async def digest(self, *, since: float | None = None, labels: Mapping[str, str] | None = None) -> dict[str, Any]:
        """As `digest --json` gives it, for the last day or that many seconds."""
        return dict(await self._control.call("digest", since=duration(since, "since"), label=labels))

    async def usage(
        self, *, since: float | None = None, month: str | None = None, by: Sequence[str] | None = None
    ) -> dict[str, Any]:
        """As `usage --json` gives it, for the last 30 days, that many seconds, or a month such as 2026-11."""
        return dict(await self._control.call("usage", since=duration(since, "since"), month=month, by=joined(by)))
