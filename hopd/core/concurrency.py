"""Structured concurrency, in the few shapes that hopd needs."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

import anyio
import structlog
from anyio.abc import TaskGroup

from hopd.core.errors import DiskFullError

log = structlog.get_logger()
_RETRY_DELAY = 5
T = TypeVar("T")


@asynccontextmanager
async def task_group() -> AsyncIterator[TaskGroup]:
    """A task group that raises its first failure bare, so that callers can catch it by type."""
    try:
        async with anyio.create_task_group() as group:
            yield group
    except BaseExceptionGroup as failures:
        first = failures.exceptions[0]
        raise first from first.__cause__


@asynccontextmanager
async def until(ended: Callable[[], Awaitable[object]]) -> AsyncIterator[None]:
    """Leaves the block early, and quietly, once `ended` returns: for work that matters only while a peer is there."""

    async def watch(scope: anyio.CancelScope) -> None:
        await ended()
        scope.cancel()

    async with task_group() as group:
        group.start_soon(watch, group.cancel_scope)
        yield
        group.cancel_scope.cancel()


def _report(news: str, error: Exception) -> None:
    """A traceback is for a bug, which a full disk is not."""
    log.error(news, cause=str(error), exc_info=not isinstance(error, DiskFullError) and error)


class Background:
    """Owns work that outlives whoever asked for it. One piece failing does not disturb the rest."""

    def __init__(self, group: TaskGroup) -> None:
        self._group = group

    def start(self, work: Callable[[], Awaitable[object]]) -> None:
        async def guarded() -> None:
            try:
                await work()
            except Exception as error:
                _report("a task failed", error)

        self._group.start_soon(guarded)

    def start_with_retry(self, loop: Callable[[], Awaitable[object]]) -> None:
        """Starts the work again whenever it fails, as it may while the disk is full."""

        async def again() -> None:
            while True:
                try:
                    await loop()
                    return
                except Exception as error:
                    _report("a task failed, and will be started again", error)
                    await anyio.sleep(_RETRY_DELAY)

        self._group.start_soon(again)

    async def run_to_completion(self, work: Callable[[], Awaitable[T]]) -> T:
        """Waits for the work, which goes on to its end even if the caller is cancelled."""
        outcome: asyncio.Future[T] = asyncio.get_running_loop().create_future()

        async def deliver() -> None:
            try:
                result = await work()
            except Exception as error:
                if outcome.cancelled():
                    log.warning("work failed after its client left", error=repr(error))
                else:
                    outcome.set_exception(error)
            else:
                if not outcome.cancelled():
                    outcome.set_result(result)

        self._group.start_soon(deliver)
        return await outcome


@asynccontextmanager
async def background() -> AsyncIterator[Background]:
    """Cancels what is still running when the block ends."""
    async with task_group() as group:
        yield Background(group)
        group.cancel_scope.cancel()
