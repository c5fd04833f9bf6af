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
    """Opens a task group that raises its first failure unwrapped, so that callers can catch it by type."""
    try:
        async with anyio.create_task_group() as group:
            yield group
    except BaseExceptionGroup as failures:
        first = failures.exceptions[0]
        raise first from first.__cause__


@asynccontextmanager
async def until(ended: Callable[[], Awaitable[object]]) -> AsyncIterator[None]:
    """Leaves the block early, without an error, once `ended` returns.

    This suits work that matters only while a peer is there.
    """

    async def watch(scope: anyio.CancelScope) -> None:
        await ended()
        scope.cancel()

    async with task_group() as group:
        group.start_soon(watch, group.cancel_scope)
        yield
        group.cancel_scope.cancel()


def _log_failure(event: str, error: Exception) -> None:
    """Logs the error with its traceback. A full disk is not a bug, so it gets no traceback."""
    log.error(event, cause=str(error), exc_info=False if isinstance(error, DiskFullError) else error)


class Background:
    """Owns work that outlives whoever asked for it. One piece failing does not disturb the rest."""

    def __init__(self, group: TaskGroup) -> None:
        self._group = group

    def start(self, work: Callable[[], Awaitable[object]]) -> None:
        """Starts the work in the background. If it fails, the failure is only logged."""

        async def guarded() -> None:
            try:
                await work()
            except Exception as error:
                _log_failure("background work failed", error)

        self._group.start_soon(guarded)

    def start_with_retry(self, loop: Callable[[], Awaitable[object]]) -> None:
        """Starts the work in the background, and starts it again whenever it fails, as it may on a full disk."""

        async def run_with_retry() -> None:
            while True:
                try:
                    await loop()
                    return
                except Exception as error:
                    _log_failure("background work failed, and will be started again", error)
                    await anyio.sleep(_RETRY_DELAY)

        self._group.start_soon(run_with_retry)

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
    """Yields a `Background`, and cancels whatever it is still running when the block ends."""
    async with task_group() as group:
        yield Background(group)
        group.cancel_scope.cancel()
