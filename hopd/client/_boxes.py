"""Making and finding boxes."""

import asyncio
import builtins
import hashlib
import logging
import secrets
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, Unpack

from hopd.client._box import READY_TIMEOUT, AsyncBox, attempt_fields
from hopd.client._control import Control, check_options, check_seconds
from hopd.client._errors import (
    ConnectionLostError,
    HopdError,
    InvalidRequestError,
    NameTakenError,
    NotFoundError,
    SandboxUnavailableError,
    TimedOutError,
)
from hopd.client._models import BoxDetail, Ensured
from hopd.client._options import AttemptOptions, BoxOptions
from hopd.client._portal import run_shielded

_WEEK = 7 * 86400
_ENSURE_ATTEMPTS = 8
_RETRY_INTERVAL = 0.1
_CLEANUP_TIMEOUT = 30
# Records the box id $2 in the file $1, on /wrk so that it outlives the box. Only the first caller prints "first" and
# the ids recorded before. The marker file in the box covers the case where $1 has been deleted.
_CLAIM = """
exec 9</; flock 9
grep -qxF -e "$2" "$1" && exit
[ -e "/var/tmp/hopd-$2" ] || { echo first; touch "/var/tmp/hopd-$2"; cat "$1"; }
mkdir -p "${1%/*}" && echo "$2" >> "$1"
"""
_CLAIMS_FOLDER = "/wrk/.hopd/conversations"
_CLAIM_TIMEOUT = 60


class AsyncBoxes:
    def __init__(self, control: Control) -> None:
        self._control = control

    async def create(
        self, name: str | None = None, *, ready_timeout: float = READY_TIMEOUT, **options: Unpack[BoxOptions]
    ) -> AsyncBox:
        """Returns once the box is ready. If that takes too long, or the call is cut off, it removes the box."""
        name = f"box-{secrets.token_hex(5)}" if name is None else name
        check_options(options, BoxOptions, "a box")
        timeout = check_seconds(ready_timeout, "ready_timeout")
        name_is_ours = asyncio.Event()

        async def make() -> Any:
            view = None
            async for reply in self._control.replies("new", {"box": name, "announce": True, **options}):
                if "making" in reply:  # Until the daemon says this, the name may belong to another box.
                    name_is_ours.set()
                else:
                    view = reply
            return view

        await self._control.connection.connect()
        creation = asyncio.create_task(make())
        try:
            await asyncio.wait([creation], timeout=timeout or None)
            if creation.done():
                return AsyncBox(self._control, creation.result(), owned=True)
            failure: HopdError = TimedOutError(
                f"{name} was not ready within {timeout:g}s", "give a longer ready_timeout"
            )
        except ConnectionLostError:
            failure = SandboxUnavailableError(f"the connection to hopd was lost while {name} was made", "try again")
        except asyncio.CancelledError:
            await run_shielded(self._abandon(name, creation, name_is_ours))
            raise
        if not await run_shielded(self._abandon(name, creation, name_is_ours)):
            failure.hint = f"it may be left, so look for it and delete it; then {failure.hint}"
        raise failure

    async def _abandon(self, name: str, creation: asyncio.Task[Any], name_is_ours: asyncio.Event) -> bool:
        """Removes a box whose creation was given up. Returns whether it is certain that no box is left."""
        try:
            async with asyncio.timeout(_CLEANUP_TIMEOUT):
                await self._remove(name, creation, name_is_ours)
        except (HopdError, TimeoutError, RuntimeError):  # RuntimeError means that the client has been closed.
            logging.getLogger("hopd.client").warning("the box %s was given up, and may not have been removed", name)
            return False
        finally:
            creation.cancel()
            await asyncio.gather(creation, return_exceptions=True)
        return True

    async def _remove(self, name: str, creation: asyncio.Task[Any], name_is_ours: asyncio.Event) -> None:
        """Removes the box as soon as it has a record. The daemon goes on making a box whose client has left."""
        while not creation.done():
            if name_is_ours.is_set():
                with suppress(NotFoundError):
                    await (await self.get(name))._discard()
                    return
            await asyncio.wait([creation], timeout=_RETRY_INTERVAL)
        failure = creation.exception()
        if failure is None:
            await AsyncBox(self._control, creation.result())._discard()
        elif isinstance(failure, ConnectionLostError):  # After any other error, the daemon has removed the box.
            if not name_is_ours.is_set():
                raise failure
            await (await self.get(name))._discard()

    async def get(self, box: str) -> AsyncBox:
        """Finds a box by its name or id. This neither makes nor wakes one."""
        return AsyncBox(self._control, await self._control.call("show", box=box))

    async def list(
        self, *, labels: Mapping[str, str] | None = None, status: str | None = None, search: str | None = None
    ) -> builtins.list[AsyncBox]:
        """Lists the boxes that have all these labels, that status and those words, oldest first."""
        views = await self._control.call("ps", labels=labels, status=[status] if status else None, search=search)
        return [AsyncBox(self._control, view) for view in views]

    async def wait(self, *, labels: Mapping[str, str], timeout: float = 0) -> builtins.list[BoxDetail]:
        """Waits for all the boxes that have these labels. 0 waits for ever."""
        views = await self._control.call("wait", labels=labels, timeout=timeout or None)
        return [BoxDetail._parse(view) for view in views]

    async def stop_runs(self, *, labels: Mapping[str, str]) -> builtins.list[str]:
        """Stops the boxes that have these labels, and returns the names of those that were at work."""
        return list((await self._control.call("stop", labels=labels))["stopped"])

    async def retry(
        self, *, labels: Mapping[str, str], status: str | None = None, **changes: Unpack[AttemptOptions]
    ) -> builtins.list[AsyncBox]:
        """Runs again the tasks that have these labels, and that status if one is given. Returns their boxes."""
        views = await self._control.call("retry", labels=labels, status=status, **attempt_fields(changes))
        return [AsyncBox(self._control, view) for view in views]

    async def delete(self, *, labels: Mapping[str, str], purge: bool = False) -> builtins.list[str]:
        """Moves the boxes to the trash, and returns their names. With `purge` they are deleted for good."""
        return list((await self._control.call("rm", labels=labels, purge=purge))["removed"])

    async def ensure(self, key: str, **options: Unpack[BoxOptions]) -> Ensured[AsyncBox]:
        """Returns the one box of a conversation, running.

        The box is deleted `delete_after` seconds after the latest call, or never if that is None. Without
        `delete_after` it gets a week, unless it already has a later deadline or none.
        """
        if not key:
            raise InvalidRequestError("the key is empty", "give the conversation's id")
        # The daemon gives a name to one box only, so callers who race for it end up with the same.
        name = f"chat-{hashlib.sha256(key.encode(errors='surrogatepass')).hexdigest()[:24]}"
        check_options(options, BoxOptions, "a box")
        request = {"box": name, "delete_after": _WEEK, **options}
        for attempt in range(1, _ENSURE_ATTEMPTS + 1):
            with suppress(NotFoundError):
                return await self._rejoin(await self.get(name), options)
            try:
                box = AsyncBox(self._control, await self._control.call("new", **request))
            except NameTakenError:
                await asyncio.sleep(_RETRY_INTERVAL * attempt)
            else:
                return Ensured(box, await _claim(box) or "reconnected")
        raise SandboxUnavailableError(f"the box {name} is still being removed", "try again")

    async def _rejoin(self, box: AsyncBox, options: BoxOptions) -> Ensured[AsyncBox]:
        # A box that is still being created is also briefly "off", but has no message.
        asleep = box.info.state == "suspended" or (box.info.state == "off" and box.info.message)
        if "delete_after" not in options:
            await box._postpone_deletion(_WEEK)
        if "delete_after" in options or options.get("ttl"):
            await box.extend(ttl=options.get("ttl"), delete_after=options.get("delete_after", ...))
        await box.resume()
        return Ensured(box, await _claim(box) or ("woken" if asleep else "reconnected"))


async def _claim(box: AsyncBox) -> Literal["created", "replaced"] | None:
    """Tells exactly one caller that the box is new. That may not be its creator, which may have died first."""
    claim = await box.exec(["sh", "-c", _CLAIM, "sh", f"{_CLAIMS_FOLDER}/{box.name}", box.id], timeout=_CLAIM_TIMEOUT)
    if not claim.stdout.strip():
        return None
    earlier_boxes = claim.stdout.split()[1:]
    return "replaced" if earlier_boxes else "created"
