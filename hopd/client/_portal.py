"""Runs coroutines in an event loop that may be another thread's."""

import asyncio
import concurrent.futures
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import nullcontext
from typing import Any, TypeVar

T = TypeVar("T")
_starting = threading.Lock()
_loops: dict[int, asyncio.AbstractEventLoop] = {}
"""The shared loop, by process id. A forked child needs its own, since the loop's thread does not survive a fork."""


def shared_loop() -> asyncio.AbstractEventLoop:
    """Returns the loop behind all the sync clients of this process. Its thread does not hold up the exit."""
    pid = os.getpid()
    if pid not in _loops:
        with _starting:
            if pid not in _loops:
                loop = asyncio.new_event_loop()
                threading.Thread(target=loop.run_forever, name="hopd", daemon=True).start()
                _loops[pid] = loop
    return _loops[pid]


def _submit(
    work: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop
) -> tuple[concurrent.futures.Future[asyncio.Task[T]], Callable[[], object]]:
    """Starts the work in the loop. Returns a future for its asyncio task, and a function that cancels it.

    The future is set only when the work has ended, so that a caller who cancels it can wait while it tidies up.
    """
    ended: concurrent.futures.Future[asyncio.Task[T]] = concurrent.futures.Future()
    tasks: list[asyncio.Task[T]] = []

    def begin() -> None:
        tasks.append(loop.create_task(work))
        tasks[0].add_done_callback(ended.set_result)

    ended.set_running_or_notify_cancel()
    loop.call_soon_threadsafe(begin)
    return ended, lambda: loop.call_soon_threadsafe(lambda: tasks[0].cancel())


def run_blocking(work: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop | None = None) -> T:
    """Runs the coroutine in the loop, and waits. Ctrl-C cancels it, and a second Ctrl-C stops the waiting."""
    loop = loop or shared_loop()
    if asyncio._get_running_loop() is loop:
        work.close()
        raise RuntimeError("this call would block the event loop that it needs; use the async method")
    ended, cancel = _submit(work, loop)
    try:
        task = ended.result()
    except BaseException:
        cancel()
        ended.result()
        raise
    return task.result()


async def run_shielded(work: Awaitable[T]) -> T:
    """Awaits cleanup work to its end. A cancellation meanwhile is raised afterwards."""
    task = asyncio.ensure_future(work)
    cancelled = None
    anyio = sys.modules.get("anyio")
    # Shield from anyio too: its cancel scopes cancel again at every turn of the loop, so this would spin.
    with anyio.CancelScope(shield=True) if anyio else nullcontext():
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError as error:
                cancelled = error
    if cancelled:
        cause = None if task.cancelled() else task.exception()
        raise cancelled from cause
    return task.result()


async def await_in_loop(work: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop) -> T:
    """Awaits the work from any loop. No thread waits meanwhile, and a cancellation reaches the work."""
    if asyncio.get_running_loop() is loop:
        return await work
    ended, cancel = _submit(work, loop)
    try:
        task = await asyncio.wrap_future(ended)
    except asyncio.CancelledError:
        cancel()
        await run_shielded(asyncio.wrap_future(ended))
        raise
    return task.result()
