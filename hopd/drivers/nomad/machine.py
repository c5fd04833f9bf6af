"""A box that runs on a node, as the daemon holds it."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from pathlib import Path

import anyio

from box_guest.streams import StreamClosedError
from hopd.drivers.cluster import OutOfReachError
from hopd.drivers.nomad import whereabouts
from hopd.drivers.nomad.dispatch import Dispatch
from hopd.drivers.nomad.litter import Litter
from hopd.drivers.nomad.switchboard import Line
from hopd.drivers.nomad.tunnel import splice
from hopd.drivers.nomad.whereabouts import Files
from hopd.drivers.protocol import DriverError
from hopd.tasks import Background, until

_PATIENCE = 15
_SMALL = 100


class RemoteMachine:
    """Silence never ends it. Only its task or Nomad can say that it is over."""

    def __init__(
        self, folder: Path, line: Line, dispatch: Dispatch, litter: Litter, tasks: Background, keeps_memory: bool
    ) -> None:
        self._folder = folder
        self._line = line
        self._dispatch = dispatch
        self._litter = litter
        self._tasks = tasks
        self._keeps_memory = keeps_memory
        self._reason = self._console = ""
        self._ended = asyncio.Event()
        self._let_go = asyncio.Event()
        files = whereabouts.read(folder).files
        assert files
        self._files = files

    async def follow(self) -> None:
        async with until(self._let_go.wait):
            while not (ending := await self._dispatch.link_or_ending(self._line)):
                try:
                    async with self._line.request("wait") as stream:
                        while await stream.receive(_SMALL) is not None:
                            self._dispatch.roster.note_leaving(self._folder, True)
                        end = await self._line.answer(stream)
                except OutOfReachError:
                    continue
                self._console = end.console
                return self._end(end.reason, memory=end.memory)
            self.end_unheard(*ending)
        return None

    def end_unheard(self, status: int | None, words: str) -> None:
        """A task that is stopped suspends its box and exits 0. In doubt, the next start looks for memory."""
        if status == 0:
            return self._end("suspended when Nomad stopped its job", memory=self._keeps_memory)
        self._litter.end_stray(self._files)
        memory = True if status is None and self._keeps_memory else None
        return self._end(f"its task on the node {self._line.node} ended ({words})", memory=memory)

    def _end(self, reason: str, *, memory: bool | None) -> None:
        if not self._let_go.is_set():
            memory = whereabouts.read(self._folder).memory if memory is None else memory
            self._litter.stop_job(self._line.job)
            with suppress(OSError):  # On a full disk the next daemon finds the job gone.
                whereabouts.note(self._folder, memory=memory, job="", allocation="", token="")
            self._reason = reason
            self._ended.set()
            self._leave()

    def _leave(self) -> None:
        self._let_go.set()
        self._dispatch.roster.note_leaving(self._folder, False)

    async def connect(self) -> socket.socket:
        async with until(self._let_go.wait):
            stream = await (await self._line.wait_for_link()).open({"op": "connect"})
            try:
                ours, theirs = socket.socketpair()
            except OSError:
                stream.close()
                raise
            self._tasks.start(partial(splice, stream, ours))
            return theirs
        raise StreamClosedError

    async def wait(self) -> str:
        await self._ended.wait()
        return self._reason

    async def kill(self) -> None:
        """Out of touch, its job is stopped instead. The node's lock on its files keeps any next start waiting."""
        if self._let_go.is_set():
            return
        with anyio.move_on_after(_PATIENCE), suppress(DriverError):
            await self._line.call("kill")
            await self._ended.wait()
        self._end(f"it was stopped while the node {self._line.node} was out of touch", memory=False)

    async def suspend(self) -> None:
        try:
            answer = await self._line.call("suspend")
        except OutOfReachError:
            if self._ended.is_set():  # The news of its end came first, and the tunnel was closed.
                return
            raise
        self._end("the box was suspended", memory=answer.memory)

    async def save(self, target: Path, still: Callable[[], AbstractAsyncContextManager[None]], durable: bool) -> None:
        copy = Files.new(self._files.node, self._files.driver)
        whereabouts.note(target, files=copy)
        async with self._line.request("save", **copy.request, durable=durable) as stream:
            if await stream.receive(_SMALL) is not None:
                async with still():
                    await stream.send({})
                    await stream.receive(_SMALL)
            await self._line.answer(stream)

    async def console(self) -> str:
        with anyio.move_on_after(_PATIENCE), suppress(DriverError):
            self._console = (await self._line.call("console")).console
        return self._console

    async def release(self) -> None:
        if not self._let_go.is_set():
            self._dispatch.switchboard.forget(self._line.job)
            self._leave()
