"""The client itself."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self, Unpack

from hopd.client._account import (
    AsyncAsks,
    AsyncEndpoints,
    AsyncForges,
    AsyncHome,
    AsyncSchedules,
    AsyncSecrets,
    AsyncSnapshots,
)
from hopd.client._box import AsyncBox
from hopd.client._boxes import AsyncBoxes
from hopd.client._caps import AsyncCaps
from hopd.client._connection import Connection
from hopd.client._control import Control, check_options, check_seconds, encoded, well_formed
from hopd.client._errors import InvalidRequestError
from hopd.client._images import AsyncImages
from hopd.client._models import Applied
from hopd.client._options import DelegateOptions, MergeOptions
from hopd.client._projects import AsyncProjects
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
        target = Target.of(host, key_file, known_hosts)
        timeout = check_seconds(connect_timeout, "connect_timeout")
        self._control = Control(Connection(target, timeout or float("inf")))
        self.boxes = AsyncBoxes(self._control)
        self.trash = AsyncTrash(self._control)
        self.snapshots = AsyncSnapshots(self._control)
        self.secrets = AsyncSecrets(self._control)
        self.endpoints = AsyncEndpoints(self._control)
        self.forges = AsyncForges(self._control)
        self.home = AsyncHome(self._control)
        self.projects = AsyncProjects(self._control)
        self.images = AsyncImages(self._control)
        self.schedules = AsyncSchedules(self._control)
        self.caps = AsyncCaps(self._control)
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
        """Returns the daemon's version."""
        return str((await self._control.call("version"))["version"])

    async def delegate(self, task: str | Sequence[str], **options: Unpack[DelegateOptions]) -> list[AsyncBox]:
        """Hands a task to bash or an agent, in a box for each copy, and returns without waiting for it.

        Given a list of tasks, of one line each, it makes boxes for them all. A `timeout` of 0 is no limit.
        """
        check_options(options, DelegateOptions, "a task")
        request = {**options, "timeout": options.get("timeout") or None}
        if not isinstance(task, str):
            if any("\n" in line or "\r" in line for line in task):
                raise InvalidRequestError("each task of a list is one line", "use apply for longer ones")
            request["each"] = True
            task = "\n".join(task)
        elif not options.get("agent"):
            task = task.replace("\r\n", "\n")  # bash would take each CR for part of a word.
        views = await self._control.call("delegate", task=well_formed(task), **request)
        return [AsyncBox(self._control, view, owned=True, has_a_task=True) for view in views]

    async def merge(self, boxes: Sequence[str], name: str, **options: Unpack[MergeOptions]) -> AsyncBox:
        """Starts a task whose branch combines those of the named boxes, in that order. `wait` says how that went."""
        check_options(options, MergeOptions, "a merge")
        view = await self._control.call("merge", box=list(boxes), name=name, **options)
        return AsyncBox(self._control, view, owned=True, has_a_task=True)

    async def apply(self, file: str | bytes, *, dry_run: bool = False) -> list[Applied]:
        """Delegates the tasks of a TOML file, given as its content. A key that was applied before starts nothing."""
        views = await self._control.call_with_input("apply", {"dry_run": dry_run}, encoded(file))
        return [Applied._parse(view) for view in views]

    async def digest(self, *, since: float | None = None, labels: Mapping[str, str] | None = None) -> dict[str, Any]:
        """Returns what `digest --json` gives, for the last day or that many seconds."""
        return dict(await self._control.call("digest", since=since, labels=labels))

    async def usage(
        self, *, since: float | None = None, month: str | None = None, by: Sequence[str] | None = None
    ) -> dict[str, Any]:
        """Returns what `usage --json` gives, for the last 30 days, that many seconds, or a month such as 2026-11."""
        return dict(await self._control.call("usage", since=since, month=month, by=by))
