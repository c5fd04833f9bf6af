"""Runs asyncio tasks whose failure must not end the supervisor, since the box would end with it."""

import asyncio
import traceback
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any

_running: set[asyncio.Task[Any]] = set()


def start(work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
    """Runs a coroutine in the background. If it fails, the error is printed, unless it is only a closed connection."""
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_finished)
    return task


def _finished(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    error = None if task.cancelled() else task.exception()
    if error and not isinstance(error, ConnectionError | EOFError):
        traceback.print_exception(error)


@asynccontextmanager
async def alongside(*works: Coroutine[Any, Any, Any]) -> AsyncIterator[list[asyncio.Task[Any]]]:
    """Runs the coroutines during the block, and cancels them at its end."""
    tasks = [start(work) for work in works]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def race(*works: Coroutine[Any, Any, Any]) -> None:
    """Runs the coroutines until the first one ends, and cancels the rest."""
    async with alongside(*works) as tasks:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
