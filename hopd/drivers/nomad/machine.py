"""The daemon's handle on a box that runs on a node."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from pathlib import Path

import anyio

from box_guest.protocol.streams import StreamClosedError
from hopd.core.concurrency import Background, until
from hopd.drivers.cluster import OutOfReachError
from hopd.drivers.nomad import location
from hopd.drivers.nomad.cleanup import CleanupQueue
from hopd.drivers.nomad.dispatch import Dispatcher
from hopd.drivers.nomad.location import Files
from hopd.drivers.nomad.task_server import TaskHandle
from hopd.drivers.nomad.tunnel import splice
from hopd.drivers.protocol import DriverError

_CALL_TIMEOUT = 15
_MAX_SIGNAL_SIZE = 100


class RemoteMachine:
    """A `Machine` that a task runs on a node.

    A lost connection does not end the machine. It has ended only when its task or Nomad says so.
    """

    def __init__(
        self,
        folder: Path,
        task: TaskHandle,
        dispatch: Dispatcher,
        cleanup: CleanupQueue,
        background: Background,
        keeps_memory: bool,
    ) -> None:
        self._folder = folder
        self._handle = task
        self._dispatch = dispatch
        self._cleanup = cleanup
        self._background = background
        self._keeps_memory = keeps_memory
        self._reason = ""
        self._console = ""
        self._ended = asyncio.Event()
        self._released = asyncio.Event()
        files = location.read(folder).files
        assert files
        self._files = files

    async def follow(self) -> None:
        """Watches the task, across reconnections, until the machine has ended or is released."""
        async with until(self._released.wait):
            while True:
                ending = await self._dispatch.wait_for_link_or_exit(self._handle)
                if ending:
                    self.end_from_exit_status(*ending)
                    return
                try:
                    async with self._handle.request("wait") as stream:
                        # A message before the answer means that Nomad is stopping the job.
                        while await stream.receive(_MAX_SIGNAL_SIZE) is not None:
                            self._dispatch.node_watcher.set_leaving(self._folder, True)
                        answer = await self._handle.answer(stream)
                except OutOfReachError:
                    continue
                self._console = answer.console
                self._end(answer.reason, memory=answer.memory)
                return

    def end_from_exit_status(self, status: int | None, description: str) -> None:
        """Ends the machine when its task has exited without reporting.

        A task that Nomad stops suspends its box and exits 0. If the status is unknown, the next start looks for saved
        memory.
        """
        if status == 0:
            self._end("suspended when Nomad stopped its job", memory=self._keeps_memory)
            return
        self._cleanup.kill_orphan(self._files)
        memory = True if status is None and self._keeps_memory else None
        self._end(f"its task on the node {self._handle.node} ended ({description})", memory=memory)

    def _end(self, reason: str, *, memory: bool | None) -> None:
        """Records the machine's end and stops its job, unless the machine has already ended or been released.

        `memory` says whether the box has saved memory to restore. None leaves that as it is recorded.
        """
        if not self._released.is_set():
            if memory is None:
                memory = location.read(self._folder).memory
            self._cleanup.stop_job(self._handle.job)
            with suppress(OSError):  # If the disk is full, the next daemon finds out from Nomad that the job is gone.
                location.update(self._folder, memory=memory, job="", allocation="", token="")
            self._reason = reason
            self._ended.set()
            self._mark_released()

    def _mark_released(self) -> None:
        self._released.set()
        self._dispatch.node_watcher.set_leaving(self._folder, False)

    async def connect(self) -> socket.socket:
        async with until(self._released.wait):
            link = await self._handle.wait_for_link()
            stream = await link.open({"op": "connect"})
            try:
                tunnel_end, caller_end = socket.socketpair()
            except OSError:
                stream.close()
                raise
            self._background.start(partial(splice, stream, tunnel_end))
            return caller_end
        raise StreamClosedError

    async def wait(self) -> str:
        await self._ended.wait()
        return self._reason

    async def kill(self) -> None:
        """Asks the task to kill the machine. If the task is unreachable, stops its job instead.

        The node's file lock delays any restart until the old machine is gone.
        """
        if self._released.is_set():
            return
        with anyio.move_on_after(_CALL_TIMEOUT), suppress(DriverError):
            await self._handle.call("kill")
            await self._ended.wait()
        self._end(f"it was stopped while the node {self._handle.node} was out of touch", memory=False)

    async def suspend(self) -> None:
        try:
            answer = await self._handle.call("suspend")
        except OutOfReachError:
            if self._ended.is_set():  # `follow` saw the suspend first, and closed the tunnel.
                return
            raise
        self._end("the box was suspended", memory=answer.memory)

    async def save(self, target: Path, still: Callable[[], AbstractAsyncContextManager[None]], durable: bool) -> None:
        copy = Files.new(self._files.node, self._files.driver)
        location.update(target, files=copy)
        async with self._handle.request("save", **copy.request, durable=durable) as stream:
            # The task sends one message to ask for a silent link, and another when it no longer needs that.
            if await stream.receive(_MAX_SIGNAL_SIZE) is not None:
                async with still():
                    await stream.send({})
                    await stream.receive(_MAX_SIGNAL_SIZE)
            await self._handle.answer(stream)

    async def console(self) -> str:
        with anyio.move_on_after(_CALL_TIMEOUT), suppress(DriverError):
            answer = await self._handle.call("console")
            self._console = answer.console
        return self._console

    async def release(self) -> None:
        if not self._released.is_set():
            self._dispatch.task_server.forget(self._handle.job)
            self._mark_released()
