"""Working with a box's streams under anyio."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import anyio

from box_guest.streams import Message
from hopd.errors import HopdError
from hopd.tasks import task_group


@asynccontextmanager
async def until(ended: Callable[[], Awaitable[object]]) -> AsyncIterator[None]:
    """Leaves the block early, and quietly, once `ended` returns: for work that only matters while a peer is there."""

    async def watch(scope: anyio.CancelScope) -> None:
        await ended()
        scope.cancel()

    async with task_group() as group:
        group.start_soon(watch, group.cancel_scope)
        yield
        group.cancel_scope.cancel()


def checked(result: Message, doing: str) -> Message:
    """A stream's result, unless it is the guest's report of a failure."""
    error = result.get("error")
    if error is None:
        return result
    cause = error.get("message") if isinstance(error, dict) else error
    raise HopdError(f"the box could not {doing}: {str(cause)[:500]}")
